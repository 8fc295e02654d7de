"""Swaps CuPy's own pool for ebbflow's."""

import contextlib
import os

import cupy
from cupy.cuda import memory

from .. import _driver, _hooks, _native
from . import graphs, peers
from .pinned import PinnedMemoryPool
from .pool import MemoryPool, cap

_pool = MemoryPool()
_pinned_pool = PinnedMemoryPool()


def install() -> None:
    previous = cupy.get_default_memory_pool()
    if previous is not _pool:
        limit = _limit_from_environment()
        limits = _retire(previous)
        if limit is not None:
            _native.set_limit("cupy", limit)
        for device, size in limits.items():
            _native.set_limit("cupy", size or None, device)
    cupy.cuda.set_allocator(_pool.malloc)
    cupy._default_memory_pool = _pool
    if (previous := cupy.get_default_pinned_memory_pool()) is not _pinned_pool:
        previous.free_all_blocks()
    cupy.cuda.set_pinned_memory_allocator(_pinned_pool.malloc)
    cupy._default_pinned_memory_pool = _pinned_pool
    graphs.install()
    peers.install()
    _hooks.warn_when_replaced("CuPy", cupy.cuda, "set_allocator", is_installed)


def is_installed() -> bool:
    # get_allocator would answer with this thread's `using_allocator`, which replaces nothing for good.
    local = memory._get_thread_local_allocator()
    memory._set_thread_local_allocator(None)
    try:
        return bool(memory.get_allocator() == _pool.malloc)
    finally:
        memory._set_thread_local_allocator(local)


def _limit_from_environment() -> int | str | None:
    text = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "").strip()
    try:
        return cap(None, float(text[:-1]) / 100) if text.endswith("%") else cap(int(text or 0), None)
    except ValueError:
        raise ValueError(f"CUPY_GPU_MEMORY_LIMIT: {text!r} is neither a number of bytes nor a percentage") from None


def _retire(pool: "cupy.cuda.MemoryPool") -> dict[int, int]:
    """Empties CuPy's own pool, and returns the limit that it had on each device in use."""
    # Any question to that pool starts CUDA; and if nothing has, it is empty.
    active = _driver.devices_with_context()
    if active is None:
        return {}
    current = cupy.cuda.runtime.getDevice()
    limits = {}
    for device in sorted({current, *active}):
        with contextlib.nullcontext() if device == current else cupy.cuda.Device(device):
            if used := pool.used_bytes():
                raise _native.Error(
                    f"too late to install: CuPy already has {used} bytes of arrays on device {device}. Move "
                    "ebbflow.install() above the first CuPy array; in a notebook, restart the kernel first"
                )
            pool.free_all_blocks()
            limits[device] = pool.get_limit()
    return limits
