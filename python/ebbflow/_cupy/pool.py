"""What stands in for `cupy.cuda.MemoryPool`."""

import contextlib
import gc
import os
import warnings
from collections.abc import Callable
from typing import Any

from cupy import cuda
from cupy.cuda import memory_hook, runtime

from .. import _native, _peers
from . import memory_hooks

# With this set, CuPy sends the null stream's work to the per-thread stream.
_NULL_STREAM: int = runtime.streamPerThread if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM") or 0) else 0


class MemoryPool(cuda.MemoryPool):  # type: ignore[misc]
    """CuPy's view of the current device's pool, which it shares with the other libraries."""

    def __init__(self) -> None:
        super().__init__()
        self.malloc: Callable[[int], Any] = self._malloc_slowly
        # Another release of CuPy may have another C interface.
        with contextlib.suppress(AttributeError, ImportError, KeyError, TypeError, ValueError):
            self.malloc = _native.CupyAllocator(self, _NULL_STREAM).malloc

    def _malloc_slowly(self, size: int) -> Any:
        if size == 0:
            return cuda.MemoryPointer(cuda.Memory(0), 0)
        device = runtime.getDevice()
        if memory_hook._has_memory_hooks() and memory_hook.get_memory_hooks():
            return cuda.MemoryPointer(memory_hooks.observed(self._block, device, size), 0)
        block = self._block(device, size)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)

    def _block(self, device: int, size: int) -> _native.Block:
        try:
            block = _allocate(device, size)
        except _native.OutOfMemoryError:
            block = None
        if block is None:
            block = self._retry(device, size)
        _peers.note_allocation(device)
        return block

    def _retry(self, device: int, size: int) -> _native.Block:
        # Arrays in reference cycles hold memory until the collector runs.
        gc.collect()
        try:
            return _allocate(device, size)
        except _native.OutOfMemoryError as cause:
            raise self._out_of_memory(device, size, cause) from None

    def _out_of_memory(self, device: int, size: int, cause: Exception) -> Exception:
        stats = _native.stats(device)
        error: Exception = cuda.memory.OutOfMemoryError(size, stats["held_bytes"] if stats else 0, self.get_limit())
        error.args = (f"{error} ebbflow: {cause}",)
        return error

    def free_all_blocks(self, stream: Any = None) -> None:
        """Gives all free memory back: it belongs to no one stream. May block until work on it has finished."""
        _native.trim(runtime.getDevice())

    def free_all_free(self) -> None:
        """CuPy's old name for `free_all_blocks`. May block."""
        warnings.warn("free_all_free is deprecated; use free_all_blocks", DeprecationWarning, 2)
        self.free_all_blocks()

    def n_free_blocks(self) -> int:
        """1 if the pool holds memory that is not in use, else 0: it keeps no list of blocks. Does not block."""
        return int(self.free_bytes() > 0)

    def used_bytes(self) -> int:
        """The bytes in CuPy's live blocks. Does not block."""
        stats = _native.stats(runtime.getDevice())
        return stats["libraries"]["cupy"]["live_bytes"] if stats else 0

    def free_bytes(self) -> int:
        """The bytes that the pool holds and no library uses. Does not block."""
        stats = _native.stats(runtime.getDevice())
        return max(stats["held_bytes"] - stats["live_bytes"], 0) if stats else 0

    def total_bytes(self) -> int:
        """Used and free bytes together. Does not block."""
        return self.used_bytes() + self.free_bytes()

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Caps the whole pool; zero or nothing lifts CuPy's cap. May block while memory is given back."""
        _native.set_limit("cupy", cap(size, fraction), runtime.getDevice())

    def get_limit(self) -> int:
        """The lowest cap in force, whoever set it, or 0. Blocks only to open the pool."""
        device = runtime.getDevice()
        if _native.stats(device) is None:
            _native.memory_info(device)  # Opens the pool, which turns a percentage into bytes.
        stats = _native.stats(device)
        return (stats["limit"] or 0) if stats else 0


def cap(size: int | None, fraction: float | None) -> int | str | None:
    """A limit in CuPy's terms, in the pool's."""
    if size is not None and fraction is not None:
        raise ValueError("give a size or a fraction, not both")
    if fraction is not None:
        if not 0 <= fraction <= 1:
            raise ValueError(f"the memory limit's fraction must be from 0 to 1, not {fraction}")
        return f"{fraction * 100:.12f}%" if fraction else None
    if size is not None and size < 0:
        raise ValueError(f"the memory limit cannot be negative: {size}")
    return int(size) if size else None


def _allocate(device: int, size: int) -> _native.Block:
    return _native.Block("cupy", device, size, cuda.get_current_stream(device).ptr or _NULL_STREAM)
