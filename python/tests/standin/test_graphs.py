"""Captures as CuPy and other libraries make them, on the stand-in driver, which fails a process that races."""

import ctypes
import itertools
import sys

import ebbflow
import pytest
from ebbflow import _driver, _native
from standin_driver import MIB, call, first_byte, make, required, status, use_device

pytestmark = required
SIZE = 4 * MIB
RELAXED, INVALIDATED = 2, 901


def new_stream():
    return make("cuStreamCreate", 1)


def filled(value, stream):
    block = _native.Block("cupy", 0, SIZE, stream)
    call("cuMemsetD8Async", block.address, value, SIZE, stream)
    return block


def copy_of(source, stream):
    block = _native.Block("cupy", 0, SIZE, stream)
    call("cuMemcpyDtoDAsync_v2", block.address, source.address, SIZE, stream)
    return block


def wait(stream, other):
    event = make("cuEventCreate", 2)
    call("cuEventRecord", event, other)
    call("cuStreamWaitEvent", stream, event, 0)


def announced(stream):
    arena = _native.Arena(0)
    arena.begin_capture(stream)
    call("cuStreamBeginCapture_v2", stream, RELAXED)
    arena.follow_capture()


def unannounced(stream):
    call("cuStreamBeginCapture_v2", stream, 0)


def end(stream):
    """Keeps only the executable graph, as PyTorch does."""
    graph = ctypes.c_uint64()
    call("cuStreamEndCapture", stream, ctypes.byref(graph))
    executable = make("cuGraphInstantiateWithFlags", graph.value, 0)
    call("cuGraphDestroy", graph.value)
    return executable


def held_after_trim():
    call("cuCtxSynchronize")
    ebbflow.trim()
    return ebbflow.stats().held_bytes


def temporaries_last_as_long_as_the_graph(begin):
    stream = new_stream()
    filled(1, stream)  # An unfenced free, which a fence during the capture would pay for with the capture.
    begin(stream)
    result = filled(5, stream)
    for _ in range(10):
        result = copy_of(result, stream)
    graph = end(stream)
    assert held_after_trim() == 2 * SIZE
    bystanders = [filled(7, stream) for _ in range(3)]
    call("cuGraphLaunch", graph, stream)
    assert [first_byte(block.address) for block in (result, *bystanders)] == [5, 7, 7, 7]

    del result, bystanders
    call("cuGraphLaunch", graph, stream)
    call("cuGraphExecDestroy", graph)
    ebbflow.trim()  # The launch is still queued.
    assert held_after_trim() == 0


def streams_that_join_may_be_destroyed_afterwards(begin):
    origin, branch = new_stream(), new_stream()
    begin(origin)
    wait(branch, origin)
    theirs = copy_of(filled(3, branch), branch)
    ours = copy_of(filled(4, origin), origin)
    wait(origin, branch)
    graph = end(origin)
    for stream in (origin, branch):
        call("cuStreamDestroy_v2", stream)
    assert held_after_trim() == 4 * SIZE
    call("cuGraphLaunch", graph, 0)
    assert (first_byte(theirs.address), first_byte(ours.address)) == (3, 4)
    call("cuGraphExecDestroy", graph)
    del theirs
    assert (held_after_trim(), first_byte(ours.address)) == (SIZE, 4)


def an_input_freed_during_the_capture_is_kept(begin):
    stream = new_stream()
    source = filled(9, stream)
    begin(stream)
    result = copy_of(source, stream)
    del source
    graph = end(stream)
    assert ebbflow.stats().libraries["cupy"].live_bytes == SIZE
    filled(1, stream)
    assert held_after_trim() == 2 * SIZE
    call("cuGraphLaunch", graph, stream)
    assert first_byte(result.address) == 9
    call("cuGraphExecDestroy", graph)


def a_failed_capture_leaves_nothing(begin):
    stream = new_stream()
    begin(stream)
    filled(1, stream)
    assert status("cuStreamSynchronize", stream) != 0
    _native.Block("cupy", 0, SIZE, stream)
    assert status("cuStreamEndCapture", stream, ctypes.byref(ctypes.c_uint64())) == INVALIDATED


def an_abandoned_capture_leaves_nothing(begin):
    stream = new_stream()
    begin(stream)
    filled(1, stream)
    call("cuStreamDestroy_v2", stream)


def two_captures_at_once_share_nothing(begin):
    streams = [new_stream(), new_stream()]
    results = []
    for value, stream in enumerate(streams):
        begin(stream)
        results.append(copy_of(filled(value, stream), stream))
    graphs = [end(stream) for stream in streams]
    for graph, stream in zip(graphs, streams, strict=True):
        call("cuGraphLaunch", graph, stream)
        call("cuGraphExecDestroy", graph)
    assert [first_byte(result.address) for result in results] == [0, 1]


def other_work_spares_the_capture(begin):
    stream, other = new_stream(), new_stream()
    begin(stream)
    if begin is unannounced:
        filled(1, stream)
    for _ in range(3):
        filled(2, other)
        _native.Block("numba", 0, SIZE)
        ebbflow.trim()
    call("cuGraphExecDestroy", end(stream))


def any_driver_call_may_fail(begin):
    for skip in itertools.count():
        stream = new_stream()
        status("ebbflow_standin_fail", skip, 999)
        try:
            begin(stream)
            _native.Block("cupy", 0, SIZE, stream)
        except (ebbflow.Error, AssertionError):
            pass
        if status("ebbflow_standin_cancel_failure"):
            return call("cuStreamDestroy_v2", stream)
        call("cuStreamDestroy_v2", stream)
        assert held_after_trim() == 0, skip


CASES = [
    temporaries_last_as_long_as_the_graph,
    streams_that_join_may_be_destroyed_afterwards,
    an_input_freed_during_the_capture_is_kept,
    a_failed_capture_leaves_nothing,
    an_abandoned_capture_leaves_nothing,
    two_captures_at_once_share_nothing,
    other_work_spares_the_capture,
    any_driver_call_may_fail,
]


@pytest.mark.parametrize("begin", ["announced", "unannounced"])
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_capture(launch, case, begin):
    launch(__file__, case, begin)


def test_a_streams_device_is_found_without_another_context(launch):
    launch(__file__, "device_of_stream")


def device_of_stream():
    use_device(1)
    stream = new_stream()
    call("cuCtxSetCurrent", 0)
    assert [_driver.device_of_stream(each) for each in (stream, 2)] == [1, None]
    assert _driver.devices_with_context() == [1] and make("cuCtxGetCurrent") == 0


if __name__ == "__main__":
    case, *begin = (globals()[name] for name in sys.argv[1:])
    if begin:
        use_device(0)
    case(*begin)
    assert not begin or held_after_trim() == 0
