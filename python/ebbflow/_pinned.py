"""Pinned NumPy arrays, and the pinned pool's figures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import _native
from ._numpy import Layout, Shape

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


@dataclass(frozen=True, kw_only=True)
class PinnedStats:
    """The pool of pinned host memory, which all libraries and devices share."""

    live_bytes: int = 0
    held_bytes: int = 0
    peak_held_bytes: int = 0
    allocations: int = 0


def pinned_stats() -> PinnedStats:
    """The pinned pool's figures, all zero if it is unused. Does not wait for the GPU or start CUDA."""
    live, held, peak_held, allocations = _native.pinned_stats()
    return PinnedStats(live_bytes=live, held_bytes=held, peak_held_bytes=peak_held, allocations=allocations)


def pinned_empty(shape: Shape, dtype: DTypeLike = float) -> NDArray[Any]:
    """An uninitialised NumPy array in pinned memory. It may be dropped while a transfer is using it.

    Starts CUDA, and raises Error if there is no GPU. Blocks to pin memory, and for the GPU only if the host
    would otherwise run out.
    """
    layout = Layout.checked(shape, dtype)
    block = _native.PinnedBlock(layout.nbytes)
    return layout.over(block.ptr, block)
