"""Device guards whose addresses go to other streams, on the stand-in driver, which fails a process that races."""

import sys

import ebbflow
import pytest
from standin_driver import call, make, required, use_device

pytestmark = required


@pytest.mark.parametrize("own", ["default", "per-thread", "created"])
def test_a_guards_end_follows_its_consumer(launch, own):
    launch(__file__, own)


if __name__ == "__main__":
    use_device(0)
    consumer, data = make("cuStreamCreate", 1), ebbflow.Synced(4096, "u1")
    own = {"default": 0, "per-thread": 2, "created": make("cuStreamCreate", 1)}[sys.argv[1]]
    with data.write(device=0, stream=own) as view:
        view.__dlpack__(stream=consumer)
        call("cuMemsetD8Async", view._guard.address, 7, 4096, consumer)
    with data.read() as values:
        assert (values == 7).all()
