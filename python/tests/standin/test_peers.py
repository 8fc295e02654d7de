"""Arrays on one of the stand-in's two devices, used from the other. It fails a process that has no access."""

import ctypes
import sys

import ebbflow
import pytest
from ebbflow import _driver, _native, _peers
from standin_driver import MIB, call, first_byte, required, status, use_device

pytestmark = required


def allocate(device, size=4 * MIB):
    """As the CuPy and Numba fronts do."""
    block = _native.Block("cupy", device, size, 0)
    _peers.note_allocation(device)
    return block


def fill_from(device, block, value):
    _native.fill_many(device, [(block.address, 16), (block.address + block.size - 16, 16)], value, 0, [])
    use_device(device)
    assert first_byte(block.address) == value


def an_unused_gpu_gets_no_context():
    allocate(1)
    _peers.open_pools()
    ebbflow.trim()
    assert _driver.devices_with_context() == [1]


def allocating_opens_both_ways_and_leaves_enabling_to_the_program():
    blocks = [allocate(0), allocate(1)]
    contexts = [use_device(0), use_device(1)]
    for device in (0, 1):
        use_device(device)
        call("cuCtxEnablePeerAccess", contexts[1 - device], 0)
        fill_from(device, blocks[1 - device], 1)
        fill_from(device, allocate(1 - device, 64 * MIB), 2)


def enabling_opens_to_a_gpu_that_allocates_nothing():
    block, owner = allocate(0), use_device(0)
    use_device(1)
    _peers.after_enabling(call, "cuCtxEnablePeerAccess", owner, 0)
    fill_from(1, block, 3)


def memory_that_a_peer_still_uses_stays_mapped():
    block, owner = allocate(0), use_device(0)
    use_device(1)
    _peers.after_enabling(call, "cuCtxEnablePeerAccess", owner, 0)
    call("cuMemsetD8Async", block.address, 1, block.size, 0)
    del block
    assert ebbflow.trim() > 0


def a_refusal_warns_and_is_tried_again():
    block = allocate(0)
    use_device(1)
    refuse = ctypes.CFUNCTYPE(None)(lambda: status("ebbflow_standin_fail", 0, 801))
    status("ebbflow_standin_interrupt", b"cuMemSetAccess", refuse)
    with pytest.warns(RuntimeWarning, match="GPU 0's arrays to GPU 1"):
        _peers.open_pools()
    _peers.open_pools()
    fill_from(1, block, 4)


CASES = [
    an_unused_gpu_gets_no_context,
    allocating_opens_both_ways_and_leaves_enabling_to_the_program,
    enabling_opens_to_a_gpu_that_allocates_nothing,
    memory_that_a_peer_still_uses_stays_mapped,
]


@pytest.mark.parametrize("mode", ["pages", "chunks"])
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_peers(launch, case, mode):
    launch(__file__, case, EBBFLOW_CONF=f"mode={mode}")


def test_a_refusal(launch):
    launch(__file__, a_refusal_warns_and_is_tried_again.__name__)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
