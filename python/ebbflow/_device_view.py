"""What a device guard lends."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import _native, _streams
from ._numpy import Layout

if TYPE_CHECKING:
    import numpy

_DLPACK_CUDA = 2
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_BFLOAT = 4


class DeviceView:
    """Values of a `Synced` on a GPU, for any library that takes DLPack or the CUDA array interface.

    Exporting raises BufferError once the guard has ended. It blocks only if the guard is on the per-thread stream.
    """

    def __init__(self, guard: _native.Guard, layout: Layout, device: int, stream: int) -> None:
        self._guard = guard
        self._layout = layout
        self._device = device
        self._stream = stream

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> numpy.dtype[Any]:
        return self._layout.dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a view cannot be copied or moved as it is exported; copy the imported array")
        dtype = self._dlpack_type()
        self._share(None if stream == -1 else _streams.handle(stream))
        return self._guard.capsule(self.shape, dtype, max_version is not None and max_version[0] >= 1)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._share(None)
        return self._interface()

    def _interface(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self._guard.address, self._guard.read_only),
            "strides": None,
            "stream": self._stream or _streams.LEGACY,
            "version": 3,
        }

    def _share(self, consumer: int | None) -> None:
        if not self._guard.share(consumer):
            raise BufferError("this view's guard has ended; take a new one")

    def _dlpack_type(self) -> tuple[int, int]:
        dtype = self.dtype
        code = _DLPACK_BFLOAT if dtype.name == "bfloat16" else _DLPACK_CODES.get(dtype.kind)
        # Long doubles and other packages' floats have the kind of IEEE ones, but not the format.
        is_odd = dtype.kind in "fc" and dtype.char not in "efdFD" and code != _DLPACK_BFLOAT
        if code is None or is_odd or not dtype.isnative:
            raise BufferError(f"DLPack has no type for {dtype}")
        return code, 8 * dtype.itemsize
