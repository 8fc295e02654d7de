"""`with` blocks that Ctrl-C cannot leave open."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

from . import _native


class Scope(_native.Scope, ContextDecorator):
    """Enters by calling `start`, which hands what it opens to `_hold` or adds steps to `_undo`.

    Those are undone when `start` fails, when the block ends, or when this is collected. It also decorates functions.
    """

    def __init__(self, start: Callable[[Scope], Any]) -> None:
        self._start = start
        self._undo = []

    def _recreate_cm(self) -> Scope:
        assert self._start
        return Scope(self._start)

    __del__ = _native.Scope._close
