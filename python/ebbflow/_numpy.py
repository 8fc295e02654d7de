"""NumPy arrays over ebbflow's host memory. NumPy is imported on first use."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex

if TYPE_CHECKING:
    import numpy
    from numpy.typing import DTypeLike, NDArray

Shape = SupportsIndex | Iterable[SupportsIndex]


@dataclass(frozen=True)
class Layout:
    """A C-ordered array's shape and type."""

    shape: tuple[int, ...]
    dtype: numpy.dtype[Any]

    @staticmethod
    def checked(shape: Any, dtype: DTypeLike) -> Layout:
        import numpy

        extents = tuple(map(operator.index, shape if numpy.iterable(shape) else [shape]))
        layout = Layout(extents, numpy.dtype(dtype))
        if any(extent < 0 for extent in extents):
            raise ValueError(f"the shape {extents} has a negative extent")
        if layout.dtype.hasobject or layout.dtype.subdtype or not layout.dtype.itemsize:
            raise TypeError(f"{layout.dtype} is not a type of plain, fixed-size values")
        if math.prod(extent or 1 for extent in extents) * layout.dtype.itemsize > sys.maxsize:
            raise ValueError(f"the shape {extents} is too large")
        return layout

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def over(self, address: int, owner: object, read_only: bool = False) -> NDArray[Any]:
        """An array at `address`. It and all its views keep `owner` alive."""
        import numpy

        memory = numpy.asarray(_Memory(address, self.nbytes, owner, read_only)) if self.nbytes else None
        array: NDArray[Any] = numpy.ndarray(self.shape, self.dtype, buffer=memory)
        if read_only:
            freeze(array)
        return array


class _Memory:
    def __init__(self, address: int, size: int, owner: object, read_only: bool) -> None:
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, read_only), "version": 3}
        self._owner = owner


def freeze(array: NDArray[Any]) -> None:
    """Makes an array from `Layout.over` read-only."""
    array.setflags(write=False)
    if array.base is not None:
        # NumPy lets the flag be set again while the base has it.
        array.base.setflags(write=False)
