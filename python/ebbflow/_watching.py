"""Watching a pool: through `ebbflow top`, a recording, or debug mode."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from . import _native


def listen() -> None:
    """Lets `ebbflow top`, `trim` and `limit` reach this process and its forks, as `ebbflow run` does.

    A thread answers the same user's commands from when a pool opens, unless EBBFLOW_CONF has listen=false.
    Repeatable. Does not block or start CUDA.
    """
    _native.listen()


class Recording(_native.Scope):
    """A recording under way. It ends with `stop`, with a `with` block, or when the process exits."""

    _start = None

    def __init__(self, path: str | os.PathLike[str], device: int, sites: bool) -> None:
        self._undo = []
        self._hold(_native.Recording(os.fspath(path), device, sites), "finish")
        self._undo.append(partial(_running.discard, self))
        _running.add(self)

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...

    def stop(self) -> None:
        """Ends it, and raises Error if any of it could not be written. Repeatable. Blocks on the files."""
        self._close()


# A program that drops the result of `record` still means to record.
_running: set[Recording] = set()


def record(path: str | os.PathLike[str], *, device: int = 0, sites: bool = False) -> Recording:
    """Writes one device's requests from now on to `path` as an RMM log, and their tags to `path.notes`.

    With `sites`, each request's Python stack is kept too. Starts CUDA, which can block.
    """
    # The traceback of an interruption would keep it alive, so there has to be a way to reach it from the start.
    recording = Recording.__new__(Recording)
    try:
        Recording.__init__(recording, path, device, sites)
        return recording
    except BaseException:
        recording._close()
        raise


@dataclass(frozen=True)
class Finding:
    """A fault that debug mode has found."""

    kind: str
    """One of "overrun", "underrun", "write after free" and "leak"."""
    size: int
    """The block's length in bytes."""
    offset: int
    """The first byte that was changed, counting from the block's start."""
    tag: str | None
    message: str
    """All of that in words, with the calls that allocated the block."""

    def __str__(self) -> str:
        return self.message


def check(device: int = 0) -> list[Finding]:
    """Under EBBFLOW_CONF=debug=true, checks every block, and returns all that has been found since the last call.

    Blocks until the device's queued work is done. Raises Error without debug mode.
    """
    return [Finding(*fields) for fields in _native.findings(device, False)]


def leaks(device: int = 0) -> list[Finding]:
    """Under EBBFLOW_CONF=debug=true, the blocks that are live now.

    Starts CUDA, but does not wait for the GPU. Raises Error without debug mode.
    """
    return [Finding(*fields) for fields in _native.findings(device, True)]
