"""One GPU memory pool for PyTorch, CuPy and Numba."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from . import _imports, _native
from ._device_view import DeviceView
from ._files import get_include, get_library_dir
from ._fill import fill_many
from ._native import Error, OutOfMemoryError, __version__
from ._parameters import tag_parameters
from ._pinned import PinnedStats, pinned_empty, pinned_stats
from ._sleep import UNTAGGED, TagStats, sleep, tag, tags, wake
from ._stats import LibraryStats, Stats, stats
from ._synced import Compaction, Synced, compact
from ._watching import Finding, Recording, check, leaks, listen, record

if TYPE_CHECKING:
    from . import cupy as cupy
    from . import numba as numba
    from . import torch as torch

__all__ = [
    "UNTAGGED",
    "Compaction",
    "DeviceView",
    "Error",
    "Finding",
    "LibraryStats",
    "OutOfMemoryError",
    "PinnedStats",
    "Recording",
    "Stats",
    "Synced",
    "TagStats",
    "__version__",
    "check",
    "compact",
    "fill_many",
    "get_include",
    "get_library_dir",
    "install",
    "leaks",
    "listen",
    "pinned_empty",
    "pinned_stats",
    "record",
    "set_limit",
    "sleep",
    "stats",
    "tag",
    "tag_parameters",
    "tags",
    "trim",
    "wake",
]

# Each adapter, and the module that it plugs into.
_ADAPTERS = {"torch": "torch", "cupy": "cupy", "numba": "numba.cuda"}


def install(*, limit: int | str | None = None, mode: Literal["pages", "chunks", "off"] | None = None) -> None:
    """Puts PyTorch, CuPy and Numba on the pool: now if imported, else as soon as they are.

    `limit` is as for `set_limit`. `None` leaves a setting as it is. Repeatable, imports no framework and does not
    start CUDA. Blocks only while PyTorch's allocator is compiled, on first use.

    Raises ValueError for a bad setting, and Error if a library already has memory of its own.
    """
    _native.configure(mode)
    if limit is not None:
        set_limit(limit)
    _imports.when_imported({module: _installer(adapter) for adapter, module in _ADAPTERS.items()})


def trim(device: int | None = None) -> int:
    """Gives the free memory of one device, or of all and of the pinned pool, back, and returns how many bytes.

    May block until work on that memory has finished. Does not start CUDA.
    """
    return _native.trim(device) + (_native.trim_host() if device is None else 0)


def set_limit(limit: int | str | None, device: int | None = None) -> None:
    """Caps what the pool holds on one device, or on each: bytes, or text such as "16GiB" or "80%".

    `None` lifts the cap. A lower cap set through PyTorch or CuPy still applies. May block while free memory over
    the cap is given back. Does not start CUDA.
    """
    _native.set_limit("user", limit, device)


def _installer(adapter: str) -> _imports.Action:
    return lambda: importlib.import_module(f"{__name__}.{adapter}").install()


if not TYPE_CHECKING:  # A checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> ModuleType:
        if name in _ADAPTERS:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
