"""Graph capture that the pool is told about."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cupy

from .. import _native


class Graph:
    def __init__(self, arena: _native.Arena) -> None:
        self._graph: Any = None
        self._arena = arena

    def launch(self, stream: Any = None) -> None:
        if self._graph is None:
            raise _native.Error("the graph cannot be launched: its capture has not ended, or has failed")
        self._graph.launch(stream)


@contextlib.contextmanager
def capture(stream: Any) -> Iterator[Graph]:
    if not isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        raise TypeError(f"expected a CuPy stream, not {type(stream).__name__}")
    if stream.ptr in (0, cupy.cuda.runtime.streamLegacy):
        raise ValueError("the default stream cannot be captured; pass a cupy.cuda.Stream(non_blocking=True)")
    with stream, contextlib.ExitStack() as cleanup:
        arena = _native.Arena(cupy.cuda.runtime.getDevice())
        arena.begin_capture(stream.ptr)
        cleanup.callback(arena.end_capture)
        graph = Graph(arena)
        stream.begin_capture()
        try:
            yield graph
        except BaseException:
            # Ending a ruined capture fails too, and that would hide the cause.
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            raise
        graph._graph = stream.end_capture()
