"""CuPy on the pool. Importing this module does not import CuPy."""

import sys
from contextlib import AbstractContextManager
from typing import Any, Protocol

from . import _native

__all__ = ["Graph", "capture", "install", "is_installed"]


class Graph(Protocol):
    """A captured graph, together with the memory that it was given."""

    def launch(self, stream: Any = None) -> None:
        """Queues the graph on `stream`, or on CuPy's current stream. Does not block."""


def install() -> None:
    """Imports CuPy and puts it on the pool. Repeatable, and does not start CUDA.

    Blocks only to free what CuPy's own pool has cached. Raises Error if arrays from that pool are alive.
    """
    _native.configure()
    # First, because under ebbflow.install() this import is itself what installs.
    import cupy  # noqa: F401

    from ._cupy import plug

    plug.install()


def is_installed() -> bool:
    """Whether CuPy allocates from the pool, outside any `using_allocator` block. Does not block."""
    plug = sys.modules.get(f"{__package__}._cupy.plug")
    return plug is not None and bool(plug.is_installed())


def capture(stream: Any) -> AbstractContextManager[Graph]:
    """Makes a CuPy stream current, and captures the block's work on it as a graph.

    The graph can be launched once the block has ended. Memory allocated in the block is kept for as long as the
    graph is. Does not wait for the GPU.
    """
    if not is_installed():
        raise _native.Error("ebbflow.cupy.capture needs CuPy on the pool: call ebbflow.install() first")
    from ._cupy import graphs

    return graphs.capture(stream)
