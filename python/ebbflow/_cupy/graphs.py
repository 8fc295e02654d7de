"""Tells the pool of each capture that CuPy begins, before it does: a fence on all streams would ruin it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from cupy import cuda
from cupy.cuda import runtime
from cupy_backends.cuda.api import runtime as backend

from .. import _driver, _hooks, _native


def install() -> None:
    # Compiled code calls the runtime directly, so the streams' methods need hooks of their own.
    _hooks.wrap(cuda.stream._BaseStream, "begin_capture", _begin)
    _hooks.wrap(cuda.stream._BaseStream, "end_capture", _end)
    for module in (runtime, backend):
        _hooks.wrap(module, "streamBeginCapture", _begin)
        _hooks.wrap(module, "streamEndCapture", _end)


def _begin(begin: Callable[..., None], /, stream: Any, *args: Any, **kwargs: Any) -> None:
    handle = stream.ptr if isinstance(stream, cuda.stream._BaseStream) else int(stream)
    if handle in (0, runtime.streamLegacy) or runtime.streamIsCapturing(handle):
        return begin(stream, *args, **kwargs)  # CuPy says what is wrong.
    device = _driver.device_of_stream(handle)
    arena = _native.Arena(runtime.getDevice() if device is None else device)
    try:
        arena.begin_capture(handle)
        begin(stream, *args, **kwargs)
        try:
            arena.follow_capture()
        except _native.Error:
            with contextlib.suppress(RuntimeError):
                runtime.graphDestroy(runtime.streamEndCapture(handle))
            raise
    finally:
        arena.end_capture()


def _end(end: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return end(*args, **kwargs)
    finally:
        _native.notice_ended_captures()


class Graph:
    def __init__(self) -> None:
        self._graph: Any = None

    def launch(self, stream: Any = None) -> None:
        if self._graph is None:
            raise _native.Error("the graph cannot be launched: its capture has not ended, or has failed")
        self._graph.launch(stream)


@contextlib.contextmanager
def capture(stream: Any) -> Iterator[Graph]:
    if not isinstance(stream, cuda.Stream | cuda.ExternalStream):
        raise TypeError(f"expected a CuPy stream, not {type(stream).__name__}")
    if stream.ptr in (0, runtime.streamLegacy):
        raise ValueError("the default stream cannot be captured; pass a cupy.cuda.Stream(non_blocking=True)")
    with stream:
        graph = Graph()
        stream.begin_capture()
        try:
            yield graph
        except BaseException:
            # Ending a ruined capture fails too, and that would hide the cause.
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            raise
        graph._graph = stream.end_capture()
