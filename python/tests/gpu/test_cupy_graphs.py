"""Captures in which CuPy allocates, on a GPU. Each group runs in a fresh process, as this file's `__main__`."""

import ctypes
import gc
import importlib.util
import sys
import threading
import time
import warnings

import ebbflow
import pytest
from torch_cases import harness

pytestmark = pytest.mark.gpu

MIB = 1 << 20


def formula(x):
    return (x + x) * x + x


def warm():
    """An array of ones, with the kernels compiled."""
    x = cupy.ones(MIB, "i4")
    assert formula(x).get()[0] == 3 and (x + x).get()[0] == 2
    cupy.cuda.Device().synchronize()
    return x


def nothing_stays_held():
    # The driver tells of a graph's end from a thread of its own.
    for _ in range(500):
        gc.collect()
        cupy.cuda.Device().synchronize()
        ebbflow.trim()
        if ebbflow.stats().held_bytes == 0:
            return
        time.sleep(0.01)
    raise AssertionError(ebbflow.stats())


def replays_beside_bystanders(launch, x, y):
    ebbflow.trim()
    bystanders = [cupy.full(MIB, 7, "i4") for _ in range(8)]
    x.fill(3)
    cupy.cuda.Device().synchronize()
    launch()
    cupy.cuda.Device().synchronize()
    assert (y.get() == 21).all() and all((each.get() == 7).all() for each in bystanders)


def a_plain_capture_in_each_mode():
    x, stream = warm(), cupy.cuda.Stream(non_blocking=True)
    for mode in range(3):
        with stream:
            stream.begin_capture(mode)
            y = formula(x)
            graph = stream.end_capture()
        replays_beside_bystanders(graph.launch, x, y)


def blocking_and_per_thread_streams():
    x = warm()
    for stream in (cupy.cuda.Stream(), cupy.cuda.Stream.ptds):
        with stream:
            stream.begin_capture()
            y = formula(x)
            graph = stream.end_capture()
        replays_beside_bystanders(graph.launch, x, y)


def an_external_stream_that_is_then_destroyed():
    x, handle = warm(), runtime.streamCreate()
    with cupy.cuda.ExternalStream(handle) as stream:
        stream.begin_capture()
        y = formula(x)
        graph = stream.end_capture()
    runtime.streamDestroy(handle)
    replays_beside_bystanders(graph.launch, x, y)


def a_stream_that_joins():
    x, origin, branch = warm(), cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    origin.begin_capture()
    branch.wait_event(origin.record())
    with branch:
        y = formula(x)
    origin.wait_event(branch.record())
    replays_beside_bystanders(origin.end_capture().launch, x, y)


def through(begin):
    x, stream = warm(), cupy.cuda.Stream(non_blocking=True)
    with stream:
        begin(stream.ptr)
        y = formula(x)
    graph = ctypes.c_void_p()
    assert driver.cuStreamEndCapture(ctypes.c_void_p(stream.ptr), ctypes.byref(graph)) == 0
    executable = runtime.graphInstantiate(graph.value)
    runtime.graphDestroy(graph.value)
    replays_beside_bystanders(lambda: runtime.graphLaunch(executable, 0), x, y)
    runtime.graphExecDestroy(executable)


def a_capture_through_the_runtime():
    through(runtime.streamBeginCapture)


def a_capture_that_another_library_begins():
    through(lambda handle: driver.cuStreamBeginCapture_v2(ctypes.c_void_p(handle), 0))


def an_input_freed_during_the_capture():
    x = warm()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = x + x
        stream.begin_capture()
        x = formula(x)
        graph = stream.end_capture()
        bystanders = [cupy.full(MIB, 7, "i4") for _ in range(8)]
        ebbflow.trim()
        graph.launch()
        assert (x.get() == 10).all() and all((each.get() == 7).all() for each in bystanders)


def another_thread_spares_a_capture_that_allocates_nothing():
    x, stream, other = warm(), cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

    def churn():
        with other:
            for size in (64, 128, 256):
                cupy.empty(size * MIB, "u1")
                ebbflow.trim()

    with stream:
        stream.begin_capture()
        x.fill(5)
        thread = threading.Thread(target=churn)
        thread.start()
        thread.join()
        stream.end_capture().launch()
        assert (x.get() == 5).all()


def a_failed_capture():
    x = warm()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        formula(x)
        for call in (stream.begin_capture, stream.synchronize, stream.end_capture):
            with pytest.raises(runtime.CUDARuntimeError):
                call()
        assert formula(x).get()[0] == 3


def a_warm_allocation_elsewhere_spares_another_librarys_capture():
    captured, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    handle, graph = ctypes.c_void_p(captured.ptr), ctypes.c_void_p()
    with other:
        keep = cupy.cuda.alloc(512)
        cupy.cuda.alloc(512)
        assert driver.cuStreamBeginCapture_v2(handle, 0) == 0
        assert cupy.cuda.alloc(512).ptr != keep.ptr
        assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
    assert driver.cuGraphDestroy(graph) == 0


def an_abandoned_capture():
    x = warm()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        formula(x)


def a_capture_by_pytorch():
    import torch

    x, graph = warm(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        y = formula(x)
        doubled = torch.as_tensor(y, device="cuda") * 2
    replays_beside_bystanders(graph.replay, x, y)
    assert doubled.eq(42).all()


def a_capture_by_cupy_of_pytorchs_stream():
    import torch

    x, theirs = warm(), torch.cuda.Stream()
    with torch.cuda.stream(theirs):
        torch.empty(MIB, device="cuda")
    with cupy.cuda.ExternalStream(theirs.cuda_stream) as stream:
        stream.begin_capture()
        y = formula(x)
        graph = stream.end_capture()
    replays_beside_bystanders(graph.launch, x, y)


GROUPS = {
    "cupy": [
        a_plain_capture_in_each_mode,
        blocking_and_per_thread_streams,
        an_external_stream_that_is_then_destroyed,
        a_stream_that_joins,
        a_capture_through_the_runtime,
        a_capture_that_another_library_begins,
        an_input_freed_during_the_capture,
        another_thread_spares_a_capture_that_allocates_nothing,
        a_warm_allocation_elsewhere_spares_another_librarys_capture,
        a_failed_capture,
        an_abandoned_capture,
    ],
    "torch": [a_capture_by_pytorch, a_capture_by_cupy_of_pytorchs_stream],
}


@pytest.mark.parametrize("group", GROUPS)
def test_group(launch, group):
    if missing := [name for name in {"cupy", group} if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    done = launch(__file__, group)
    assert done.stdout.endswith("all checks passed\n"), done.stdout


if __name__ == "__main__":
    ebbflow.install()
    import cupy
    from cupy.cuda import runtime

    warnings.filterwarnings("ignore", "ExternalStream is deprecated")
    driver = ctypes.CDLL("libcuda.so.1")
    harness.run(*(step for check in GROUPS[sys.argv[1]] for step in (check, nothing_stays_held)))
