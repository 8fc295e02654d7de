"""Handing GPU memory back while arrays keep their addresses."""

import sys
from dataclasses import dataclass
from functools import partial

from . import _native
from ._scope import Scope
from ._torch import tagging

UNTAGGED = "untagged"
"""The tag of all memory that was given none. Its contents are kept."""


@dataclass(frozen=True)
class TagStats:
    """One tag on one device."""

    keep: bool
    asleep: bool
    held_bytes: int
    """Bytes that it has from the driver."""
    asleep_bytes: int
    """Bytes that waking it takes, or fewer if arrays have been dropped."""
    saved_bytes: int
    """Bytes that wait in pinned host memory."""


def tag(name: str, *, keep: bool | None = None) -> Scope:
    """Puts the device memory that this thread allocates in the block under `name`, for `sleep` and `wake`.

    With `keep=False` its contents are lost in sleep, and wake as zeros. The first use of a name settles that, by
    default as True, and a later one that disagrees raises ValueError. The innermost tag wins.

    Starts CUDA, and may block the first time, only if PyTorch is on the pool.
    """

    def start(scope: Scope) -> None:
        adapter = sys.modules.get(f"{__package__}.torch")
        if adapter and adapter.is_installed():
            untagged = scope._hold(_native.TagScope(UNTAGGED, None), "close")
            tagging.make_workspaces()
            untagged.close()
            autograd = sys.modules["torch"].autograd
            scope._undo.append(partial(autograd.set_multithreading_enabled, autograd.is_multithreading_enabled()))
            tagging.backward_on_this_thread().__enter__()
        scope._hold(_native.TagScope(name, keep), "close")

    return Scope(start)


def sleep(*names: str, device: int | None = None) -> None:
    """Gives the memory of these tags, or with none all memory, back to the driver, on one device or on each.

    Until `wake`, its arrays may be dropped but must not be used, and allocating there raises an error. Blocks until
    the device's work is done and kept contents are on the host. A device that fails stays as it was.
    """
    _native.sleep(list(names), device)


def wake(*names: str, device: int | None = None) -> None:
    """Brings these tags, or with none all memory, back at the same addresses, on one device or on each.

    Blocks until the arrays are ready for any stream. A device that fails, as with OutOfMemoryError, stays as it
    was, and the call can be repeated.
    """
    _native.wake(list(names), device)


def tags(device: int = 0) -> dict[str, TagStats]:
    """The tags of a device's pool by name, or none if it is unused. Does not wait for the GPU or start CUDA."""
    return {row[0]: TagStats(*row[1:]) for row in _native.tags(device)}
