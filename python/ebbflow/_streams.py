"""Stream handles from whatever names a stream."""

import operator
from typing import Any

LEGACY = 1
"""The default stream, in protocols that forbid 0."""


def handle(stream: Any) -> int:
    """The driver's handle for None (the default stream), a handle, or a library's stream object."""
    if stream is None:
        return 0
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1] or 0)
    if isinstance(stream, bool) or not hasattr(stream, "__index__"):
        raise TypeError(f"expected a stream or its handle, not {type(stream).__name__}")
    if (found := operator.index(stream)) < 0:
        raise ValueError(f"{found} is not a stream's handle")
    return found


def handle_on(device: int, stream: Any) -> int:
    """Like `handle`, but refuses a PyTorch or CuPy stream of another device."""
    owner = getattr(stream, "device_index", getattr(stream, "device_id", None))
    if isinstance(owner, int) and owner >= 0 and owner != device:
        raise ValueError(f"the stream belongs to device {owner}, not {device}")
    return handle(stream)
