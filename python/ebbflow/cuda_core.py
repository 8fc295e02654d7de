"""A memory resource for `cuda.core`. Importing this module imports that."""

from typing import Any

import cuda.core

from . import _native, _streams

__all__ = ["MemoryResource"]


class MemoryResource(cuda.core.MemoryResource):  # type: ignore[misc]
    """Serves one device's buffers from the pool, in stream order. They count as the library "driver"."""

    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, device: int = 0) -> None:
        _native.configure()
        self._device = device

    @property
    def device_id(self) -> int:
        """The device that the buffers are on."""
        return self._device

    def allocate(self, size: int, *, stream: Any) -> Any:
        """A buffer for the work queued on `stream` from now on. Blocks only when the alternative is to run out.

        Raises OutOfMemoryError, and Error if the stream is capturing.
        """
        address = _native.alloc_as_driver(self._device, size, _streams.handle(stream)) if size else 0
        try:
            return cuda.core.Buffer.from_handle(address, size, self, stream=stream)
        except BaseException:
            self.deallocate(address, size, stream=stream)
            raise

    def deallocate(self, ptr: Any, size: int, *, stream: Any) -> None:
        """Frees after the work now queued on `stream`. A buffer calls this when it is closed. Does not block."""
        if size:
            _native.free_as_driver(self._device, int(ptr), _streams.handle(stream))
