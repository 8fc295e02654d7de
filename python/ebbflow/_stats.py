"""What a pool holds, and for whom."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _hooks, _native


@dataclass(frozen=True, kw_only=True)
class LibraryStats:
    """One library's share of a pool."""

    live_bytes: int = 0
    peak_live_bytes: int = 0
    allocations: int = 0


def _unused() -> dict[str, LibraryStats]:
    return dict.fromkeys(("torch", "cupy", "numba"), LibraryStats())


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One device's pool. Peaks and counts cover the life of the process."""

    mode: str | None = None
    """One of "pages", "chunks" and "off"; None until the pool is used."""
    live_bytes: int = 0
    """Bytes in blocks that are in use."""
    peak_live_bytes: int = 0
    held_bytes: int = 0
    """Bytes that the pool has from the driver, in use or not."""
    peak_held_bytes: int = 0
    limit: int | None = None
    """The lowest cap in force; None if there is none, and until the pool is used."""
    allocations: int = 0
    driver_calls: int = 0
    pages_remapped: int = 0
    stream_waits: int = 0
    out_of_memory: int = 0
    """How many requests were refused."""
    overflow_bytes: int = 0
    """The part of the live blocks that is in host memory, under the setting `overflow`."""
    peak_overflow_bytes: int = 0
    overflow_held_bytes: int = 0
    """Host memory that is kept for that, in use or not. It is not part of `held_bytes`."""
    libraries: Mapping[str, LibraryStats] = field(default_factory=_unused)
    """The shares of "torch", "cupy" and "numba", and of "c", "cnmem" and "driver" once they have allocated."""


def stats(device: int = 0) -> Stats:
    """The statistics of a device's pool, all zero if it is unused. Does not wait for the GPU or start CUDA."""
    _hooks.check()
    found = _native.stats(device)
    if found is None:
        return Stats()
    shares = {name: LibraryStats(**share) for name, share in found["libraries"].items()}
    fields: dict[str, Any] = {**found, "libraries": shares}
    return Stats(**fields)
