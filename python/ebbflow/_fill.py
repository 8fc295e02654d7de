"""Filling many arrays of any library at once."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import _driver, _native, _streams
from ._device_view import DeviceView

_DLPACK_GPU_TYPES = (2, 13)


class _Target(NamedTuple):
    address: int
    size: int
    device: int
    stream: int | None
    """Where its library is working on it."""


def fill_many(arrays: Iterable[object], value: int = 0, stream: object = None) -> None:
    """Queues setting every byte of these device arrays to `value`, with one launch for about 250 of them.

    They may be PyTorch's, CuPy's, or anything with `__cuda_array_interface__`. The fill runs on `stream`, by default
    the current one of the first array's library, and is in order with the current streams of all of them. Raises
    before writing anything unless all are writable, without gaps and on one device. Blocks only on first use.
    """
    if not 0 <= operator.index(value) <= 255:
        raise ValueError(f"the value is one byte, from 0 to 255, not {value}")
    if hasattr(arrays, "shape"):
        raise TypeError("expected several arrays; put a single one in a list")
    arrays = list(arrays)  # A generator's arrays must live until the fill is queued.
    targets = []
    torch_streams: dict[int, int] = {}
    for index, array in enumerate(arrays):
        try:
            target = _describe(array, torch_streams)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is array {index}. Nothing was filled.")
            raise
        if target.size:
            targets.append(target)
    devices = {target.device for target in targets}
    if len(devices) > 1:
        raise ValueError(f"the arrays are on several devices: {sorted(devices)}")
    if targets:
        device = devices.pop()
        streams = list(dict.fromkeys(target.stream for target in targets if target.stream is not None))
        handle = streams[0] if stream is None and streams else _streams.handle_on(device, stream)
        _native.fill_many(device, [(target.address, target.size) for target in targets], value, handle, streams)


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"cannot fill an array that {fault}")


def _has_no_gaps(shape: Iterable[int], strides: Iterable[int], step: int) -> bool:
    """Whether some order of the axes is contiguous, as in a channels-last tensor. `step` is one value's stride."""
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent != 1 and stride != step:
            return False
        step *= extent
    return True


def _describe(array: Any, torch_streams: dict[int, int]) -> _Target:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        # Its array interface refuses tensors that require gradients, and names no stream.
        _require(array.is_cuda, "is not on a GPU")
        _require(array.layout == torch.strided, "is not contiguous")
        _require(array.is_contiguous() or _has_no_gaps(array.shape, array.stride(), 1), "is not contiguous")
        address, size, device = array.data_ptr(), array.numel() * array.element_size(), array.get_device()
        _require(address or not size, "has no memory of its own")
        if device not in torch_streams:
            torch_streams[device] = torch.cuda.current_stream(device).cuda_stream
        return _Target(address, size, device, torch_streams[device])
    if cupy and isinstance(array, cupy.ndarray):
        _require(not array.size or _has_no_gaps(array.shape, array.strides, array.itemsize), "is not contiguous")
        device = array.data.device_id
        return _Target(array.data.ptr, array.nbytes, device, cupy.cuda.get_current_stream(device).ptr)
    if isinstance(array, DeviceView):
        # The fill joins the guard's stream, so the guard need not end as if for an unknown one.
        array._share(array._stream)
        return _from_interface(array, array._interface())
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(f"{type(array).__name__} is not a device array")
    return _from_interface(array, interface)


def _from_interface(array: Any, interface: dict[str, Any]) -> _Target:
    import numpy

    (address, read_only), shape = interface["data"], interface["shape"]
    _require(not read_only, "is read-only")
    _require(interface.get("mask") is None, "has a mask")
    step = numpy.dtype(interface["typestr"]).itemsize
    size = int(math.prod(shape)) * step
    if not size:
        return _Target(0, 0, 0, None)
    if interface.get("strides") is not None:
        _require(_has_no_gaps(shape, interface["strides"], step), "is not contiguous")
    if hasattr(array, "__dlpack_device__"):
        kind, device = array.__dlpack_device__()
        _require(kind in _DLPACK_GPU_TYPES, "is not on a GPU")
    else:
        device = _driver.device_of(address)
        _require(device is not None, "is not on a GPU")
    return _Target(address, size, device, interface.get("stream"))
