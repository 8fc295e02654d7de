"""Calls the thread's `cupy.cuda.MemoryHook`s as CuPy's own pool does."""

from collections.abc import Callable
from typing import Any

from cupy import cuda
from cupy.cuda import memory_hook

from .. import _native

_UNIT = 512


def _rounded(size: int) -> int:
    return -(-size // _UNIT) * _UNIT


def _tell(event: str, **facts: int) -> None:
    for hook in list(memory_hook.get_memory_hooks().values()):
        getattr(hook, event)(**facts)


def _held(device: int) -> int:
    stats = _native.stats(device)
    return stats["held_bytes"] if stats else 0


class _Memory(cuda.UnownedMemory):  # type: ignore[misc]
    def __del__(self) -> None:
        if memory_hook is None:  # The interpreter is shutting down.
            return
        facts = {"device_id": self.device_id, "mem_size": _rounded(self.size), "mem_ptr": self.ptr, "pmem_id": id(self)}
        _tell("free_preprocess", **facts)
        self._owner.free()
        _tell("free_postprocess", **facts)


def observed(allocate: Callable[[int, int], _native.Block], device: int, size: int) -> Any:
    """The memory from `allocate`, with the hooks told of that and of its free. Blocks as `allocate` does."""
    request = {"device_id": device, "size": size, "mem_size": _rounded(size)}
    _tell("malloc_preprocess", **request)
    before, address, identity = _held(device), 0, 0
    try:
        block = allocate(device, size)
        memory = _Memory(block.address, size, block, device)
        address, identity = block.address, id(memory)
        # Whether the pool has to grow is known only afterwards.
        if (growth := _held(device) - before) > 0:
            _tell("alloc_preprocess", device_id=device, mem_size=growth)
            _tell("alloc_postprocess", device_id=device, mem_size=growth, mem_ptr=address)
        return memory
    finally:
        _tell("malloc_postprocess", **request, mem_ptr=address, pmem_id=identity)
