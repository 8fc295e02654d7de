"""One array with copies on the host and on GPUs."""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native, _streams
from ._device_view import DeviceView
from ._numpy import Layout, Shape, freeze
from ._scope import Scope

if TYPE_CHECKING:
    import numpy
    from numpy.typing import DTypeLike, NDArray

    _OnHost = AbstractContextManager[NDArray[Any]]
    _OnDevice = AbstractContextManager[DeviceView]


class Synced:
    """An array of zeros with a copy on the host and on each GPU that uses it. Only stale rows are copied.

    `read`, `write` and `overwrite` are guards for a `with` block, over all rows or a slice of the first axis. They
    give a NumPy array, or with `device` a `DeviceView` for work on `stream`: a stream object, or a handle that is
    valid until the block ends, or None for the default stream. Overlapping guards raise Error unless all read.

    Creating one starts CUDA if there is a GPU, which can block. Each copy is allocated on first use.
    """

    def __init__(self, shape: Shape, dtype: DTypeLike = float) -> None:
        self._layout = Layout.checked(shape, dtype)
        self._bytes = _native.Synced(self._layout.nbytes)

    def __repr__(self) -> str:
        return f"Synced({self.shape}, {self.dtype})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> numpy.dtype[Any]:
        return self._layout.dtype

    @property
    def uploaded_bytes(self) -> int:
        """Bytes copied to GPUs so far. Does not block."""
        return self._bytes.moved()[0]

    @property
    def downloaded_bytes(self) -> int:
        """Bytes copied to the host so far. Does not block."""
        return self._bytes.moved()[1]

    @overload
    def read(self, rows: slice | None = None, *, device: None = None) -> _OnHost: ...
    @overload
    def read(self, rows: slice | None = None, *, device: int, stream: object = None) -> _OnDevice: ...
    def read(self, rows: slice | None = None, *, device: int | None = None, stream: object = None) -> Any:
        """Lends rows to read. Blocks for transfers on the host, and on a device only for another device."""
        return self._guard("read", rows, device, stream)

    @overload
    def write(self, rows: slice | None = None, *, device: None = None) -> _OnHost: ...
    @overload
    def write(self, rows: slice | None = None, *, device: int, stream: object = None) -> _OnDevice: ...
    def write(self, rows: slice | None = None, *, device: int | None = None, stream: object = None) -> Any:
        """Lends rows to change, which makes their other copies stale. Blocks as `read` does."""
        return self._guard("write", rows, device, stream)

    @overload
    def overwrite(self, rows: slice | None = None, *, device: None = None) -> _OnHost: ...
    @overload
    def overwrite(self, rows: slice | None = None, *, device: int, stream: object = None) -> _OnDevice: ...
    def overwrite(self, rows: slice | None = None, *, device: int | None = None, stream: object = None) -> Any:
        """Like `write`, but copies nothing in: values left unwritten are zero or earlier ones. Blocks likewise."""
        return self._guard("overwrite", rows, device, stream)

    def prefetch_to_device(self, rows: slice | None = None, *, device: int, stream: object = None) -> None:
        """Queues on `stream` the copies that reading there would need. Blocks only for another device."""
        self._bytes.prefetch(self._locate(rows)[0], False, _ordinal(device), _streams.handle_on(device, stream))

    def prefetch_to_host(self, rows: slice | None = None, *, device: int, stream: object = None) -> None:
        """Queues on `device`'s `stream` the copies that the host would need. Blocks only for another device."""
        self._bytes.prefetch(self._locate(rows)[0], True, _ordinal(device), _streams.handle_on(device, stream))

    def hint_needed_soon(self, device: int = 0) -> None:
        """Starts uploading all rows, and puts the array last in line to be spilled. Blocks only for another device."""
        self._bytes.hint_needed_soon(_ordinal(device))

    def hint_not_needed(self) -> None:
        """Starts writing changes back, and puts the array first in line to be spilled. Blocks likewise."""
        self._bytes.hint_not_needed()

    def current(self, rows: slice | None = None) -> frozenset[int | Literal["host"]]:
        """Where all these rows can be read with no further copy: "host", and device numbers. Does not block."""
        host, devices = self._bytes.current(self._locate(rows)[0])
        return frozenset(["host", *devices] if host else devices)

    def _guard(self, access: str, rows: slice | None, device: int | None, stream: object) -> Scope:
        def start(scope: Scope) -> Any:
            span, layout = self._locate(rows)
            if device is None and stream is not None:
                raise ValueError("a stream needs its device: pass device= too")
            handle = 0 if device is None else _streams.handle_on(_ordinal(device), stream)
            guard = scope._hold(self._bytes.guard(access, span, device, handle), "end")
            if device is not None:
                return DeviceView(guard, layout, device, handle)
            array = layout.over(guard.address, guard, guard.read_only)
            scope._undo.append(partial(freeze, array))
            return array

        return Scope(start)

    def _locate(self, rows: slice | None) -> tuple[tuple[int, int], Layout]:
        """The bytes of `rows`, and their layout."""
        if rows is None:
            return (0, self._layout.nbytes), self._layout
        if not isinstance(rows, slice):
            raise TypeError(f"rows must be a slice, not {type(rows).__name__}")
        if not self.shape:
            raise ValueError("an array with no axes has no rows")
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            raise ValueError(f"rows must be consecutive, not in steps of {step}")
        layout = Layout((max(stop - start, 0), *self.shape[1:]), self.dtype)
        first = start * Layout(self.shape[1:], self.dtype).nbytes
        return (first, first + layout.nbytes), layout


@dataclass(frozen=True)
class Compaction:
    """What `compact` did."""

    moved_blocks: int
    moved_bytes: int
    freed_bytes: int


def compact(budget: int | None = None, *, device: int = 0) -> Compaction:
    """Moves unguarded Synced arrays together, at most `budget` bytes of them, and gives back what that empties.

    Blocks until the work on moved and freed memory is done. Does not start CUDA.
    """
    if budget is not None and operator.index(budget) < 0:
        raise ValueError(f"a budget of {budget} bytes is negative")
    return Compaction(*_native.compact(budget, _ordinal(device)))


def _ordinal(device: int) -> int:
    if operator.index(device) < 0:
        raise ValueError(f"{device} is not a device's number")
    return device
