"""Installing and exiting. This process never starts CUDA, so each check gets a fresh fork of it."""

import ctypes
import functools
import inspect
import os
import pickle
import sys
import threading
import warnings

import ebbflow
import torch
from harness import GIB, MIB, allocation_of, equal, filled, holds, is_on_ebbflow, raises, run, span
from torch.multiprocessing import reductions

CUDA_ERROR_NOT_INITIALIZED = 3
alive_at_exit = []


def forked(check):
    """Runs a check in a child that then exits as any program does, through the interpreter's shutdown."""

    @functools.wraps(check)
    def in_child():
        child = os.fork()
        if child == 0:
            try:
                check()
            except Exception:
                sys.excepthook(*sys.exc_info())
                sys.exit(1)
            sys.exit(0)
        equal(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0)

    return in_child


@forked
def installing_does_not_start_cuda():
    ebbflow.torch.install()
    ebbflow.torch.install()
    ebbflow.trim()
    assert not torch.cuda.is_initialized()
    equal(ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())), CUDA_ERROR_NOT_INITIALIZED)
    forked(is_on_ebbflow)()


@forked
def installing_too_late_is_an_error():
    block = filled(MIB, 1)
    with raises(ebbflow.Error, "restart"):
        ebbflow.torch.install()
    equal(torch.cuda.get_allocator_backend(), "native")
    holds(block + 1, 2)


@forked
def replacing_the_allocator_gives_a_warning():
    ebbflow.torch.install()
    never_called = ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p).value
    other = torch.cuda.memory._CUDAAllocator(torch._C._cuda_customAllocator(never_called, never_called))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.memory.change_current_allocator(other)
        torch.cuda.init()
    assert any(w.category is RuntimeWarning and "ebbflow" in str(w.message) for w in caught), caught


@forked
def chunk_mode_works():
    ebbflow.install(limit=GIB, mode="chunks")
    is_on_ebbflow()
    equal(ebbflow.stats().limit, GIB)
    holds(filled(64 * MIB, 1), 1)


@forked
def the_environment_can_switch_caching_off():
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    ebbflow.torch.install()
    block = filled(64 * MIB, 1)
    holds(block, 1)
    equal((allocation_of(block), torch.cuda.memory_reserved()), (span(block), 0))


@forked
def a_receiver_sees_the_usual_signature_before_and_after_installing():
    usual = inspect.signature(reductions.rebuild_cuda_tensor)
    unpickled = pickle.loads(b"cebbflow.torch\n_rebuild_cuda_tensor\n.")
    equal(inspect.signature(unpickled), usual)
    ebbflow.torch.install()
    assert reductions.rebuild_cuda_tensor is unpickled is pickle.loads(pickle.dumps(unpickled))
    equal(unpickled.__name__, "rebuild_cuda_tensor")


@forked
def installing_keeps_nccl_from_registering_captured_buffers():
    os.environ.pop("NCCL_GRAPH_REGISTER", None)
    ebbflow.torch.install()
    equal(os.environ["NCCL_GRAPH_REGISTER"], "0")


@forked
def exit_is_clean_with_everything_still_alive():
    ebbflow.torch.install()
    block, side, graph, pool = filled(64 * MIB, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    with torch.cuda.graph(graph):
        output = block + 1
    graph.replay()
    holds(output, 2)
    with torch.cuda.use_mem_pool(pool):
        alive_at_exit.append(filled(MIB, 1))
    torch.cuda.memory._record_memory_history(stacks="python")
    thread = threading.Thread(target=lambda: alive_at_exit.append(filled(MIB, 1)))
    thread.start()
    thread.join()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
    block.record_stream(side)
    alive_at_exit.extend([block, graph, output, pool, alive_at_exit])


if __name__ == "__main__":
    run(
        installing_does_not_start_cuda,
        installing_too_late_is_an_error,
        replacing_the_allocator_gives_a_warning,
        chunk_mode_works,
        the_environment_can_switch_caching_off,
        a_receiver_sees_the_usual_signature_before_and_after_installing,
        installing_keeps_nccl_from_registering_captured_buffers,
        exit_is_clean_with_everything_still_alive,
    )
