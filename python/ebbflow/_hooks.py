"""Warns when another library replaces one of ebbflow's allocator hooks."""

import atexit
import functools
import warnings
from collections.abc import Callable
from typing import Any

_checks: dict[str, Callable[[], bool]] = {}
_warned: set[str] = set()


def warn_when_replaced(library: str, holder: object, setter: str, is_installed: Callable[[], bool]) -> None:
    """Gives one RuntimeWarning once `is_installed` turns false. Repeatable, and does not block.

    It looks after each call of `holder.setter`, and in `check` for replacements that bypass the setter.
    """
    _checks[library] = is_installed
    _warned.discard(library)
    original = getattr(holder, setter)
    if getattr(original, "_ebbflow_watched", False):
        return

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _check(library, stacklevel=3)
        return result

    watched.__dict__["_ebbflow_watched"] = True
    setattr(holder, setter, watched)


@atexit.register
def check() -> None:
    """Warns of each replaced hook that has not been reported yet. Does not block."""
    for library in list(_checks):
        _check(library, stacklevel=4)


def _check(library: str, stacklevel: int) -> None:
    if library in _warned or _checks[library]():
        return
    _warned.add(library)
    warnings.warn(
        f"ebbflow's allocator for {library} has been replaced, so {library}'s new allocations are outside the pool, "
        "its limit and its statistics. Remove the call that sets the other allocator, or do not install ebbflow.",
        RuntimeWarning,
        stacklevel=stacklevel,
    )
