"""The driver's callers and a front in one process under `ebbflow run --preload`, on the stand-in driver."""

import ctypes
import sys

from standin_driver import MIB, call, required, use_device

pytestmark = required


def test_they_take_turns_under_one_limit(launch):
    launch("-m", "ebbflow", "run", "--preload", "--limit", "64MiB", sys.executable, __file__)


def main():
    import ebbflow
    from ebbflow import _native

    use_device(0)
    address = ctypes.c_uint64()
    for _ in range(2):
        call("cuMemAlloc_v2", ctypes.addressof(address), 48 * MIB)
        assert ebbflow.stats().libraries["driver"].live_bytes == 48 * MIB
        call("cuMemFree_v2", address.value)
        _native.Block("cupy", 0, 48 * MIB)
        _native.free_as_driver(0, _native.alloc_as_driver(0, 48 * MIB, 1), 2)
    stats = ebbflow.stats()
    assert (stats.libraries["driver"].allocations, stats.libraries["cupy"].allocations) == (4, 2)
    assert stats.peak_held_bytes <= 64 * MIB


if __name__ == "__main__":
    main()
