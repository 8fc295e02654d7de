"""Runs named checks in one process, going on after a failure. Imports no PyTorch until a check needs it."""

import contextlib
import ctypes
import faulthandler
import gc
import sys
import time
import traceback

MIB = 1 << 20
GIB = 1 << 30


def run(*checks, recover=lambda: None):
    """Runs the checks in order, with `recover` after each that fails, and exits with status 1 if any did."""
    faulthandler.enable()
    failures = 0
    for check in checks:
        print(f"running {check.__name__}", flush=True)
        start = time.monotonic()
        try:
            check()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # pytest's own failures are not Exceptions.
            failures += 1
            print(f"FAILED {check.__name__}\n{traceback.format_exc()}", flush=True)
            recover()
        else:
            print(f"passed {check.__name__} in {time.monotonic() - start:.1f} s", flush=True)
    if failures:
        sys.exit(1)
    print("all checks passed", flush=True)


def run_on_ebbflow(*checks):
    import ebbflow

    ebbflow.torch.install()
    run(is_on_ebbflow, *checks)


def is_on_ebbflow():
    import ebbflow
    import torch

    block = filled(MIB, 1)
    equal(torch.cuda.get_allocator_backend(), "ebbflow")
    at_most(block.nbytes, ebbflow.stats().libraries["torch"].live_bytes)


def equal(actual, expected):
    assert actual == expected, f"{actual!r} != {expected!r}"


def at_most(actual, bound):
    assert actual <= bound, f"{actual:,} > {bound:,}"


@contextlib.contextmanager
def raises(kind, *words):
    """Requires an error of this kind whose text has all the words, in any case."""
    try:
        yield
    except kind as error:
        assert all(word.lower() in str(error).lower() for word in words), f"expected {words} in: {error}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def filled(size, value):
    import torch

    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def holds(tensor, value):
    """Checks every element without a temporary as large as the tensor."""
    equal([bound.item() for bound in tensor.aminmax()], [value, value])


def span(tensor):
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def allocation_of(tensor):
    """The addresses of the driver's allocation that the tensor starts in."""
    start, size, address = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_uint64(tensor.data_ptr())
    equal(ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2(ctypes.byref(start), ctypes.byref(size), address), 0)
    return range(start.value, start.value + size.value)


def overlap(first, second):
    return first.start < second.stop and second.start < first.stop


def settle():
    """Drops garbage and cached memory, and returns the bytes still held."""
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@contextlib.contextmanager
def headroom(size):
    """Limits the pool to what it holds now plus `size`, and gives that limit."""
    import ebbflow

    limit = settle() + size
    ebbflow.set_limit(limit)
    try:
        yield limit
    finally:
        ebbflow.set_limit(None)
