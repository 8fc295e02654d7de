"""What stands in for `cupy.cuda.PinnedMemoryPool`."""

from typing import Any

from cupy import cuda

from .. import _native

_CUDA_OUT_OF_MEMORY = 2


class PinnedMemoryPool(cuda.PinnedMemoryPool):  # type: ignore[misc]
    """CuPy's view of the pinned pool, which it shares with the other libraries."""

    def malloc(self, size: int) -> Any:
        """Allocates pinned memory. Blocks if more has to be pinned."""
        if size == 0:
            return cuda.PinnedMemoryPointer(cuda.PinnedMemory(0), 0)
        try:
            # CuPy holds its staging buffers until their copies are done.
            block = _native.PinnedBlock(size, tracked=True)
        except _native.OutOfMemoryError as cause:
            # On this error CuPy copies without staging.
            raise cuda.runtime.CUDARuntimeError(_CUDA_OUT_OF_MEMORY) from cause
        return cuda.PinnedMemoryPointer(block, 0)

    def free_all_blocks(self) -> None:
        """Unpins all free memory. May wait for the GPU."""
        # CuPy lets go of finished staging buffers only when it allocates.
        cuda.alloc_pinned_memory(0)
        _native.trim_host()

    def n_free_blocks(self) -> int:
        """1 if the pool holds memory that is not in use, else 0: it keeps no list of blocks. Does not block."""
        live, held, _, _ = _native.pinned_stats()
        return int(held > live)
