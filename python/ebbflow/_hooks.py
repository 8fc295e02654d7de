"""Hooks a library's functions, and warns when another library replaces one of ebbflow's allocator hooks."""

import atexit
import functools
import warnings
from collections.abc import Callable
from typing import Any

_checks: dict[str, Callable[[], bool]] = {}
_warned: set[str] = set()


def wrap(holder: object, name: str, around: Callable[..., Any]) -> None:
    """Has `around` called in place of `holder.name`, with that function first. Repeatable, and does not block."""
    original = getattr(holder, name)
    if getattr(original, "_ebbflow_wrapped", False):
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapped.__dict__["_ebbflow_wrapped"] = True
    setattr(holder, name, wrapped)


def warn_when_replaced(library: str, holder: object, setter: str, is_installed: Callable[[], bool]) -> None:
    """Gives one RuntimeWarning once `is_installed` turns false. Repeatable, and does not block.

    It looks after each call of `holder.setter`, and in `check` for replacements that bypass the setter.
    """
    _checks[library] = is_installed
    _warned.discard(library)

    def watched(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _check(library, stacklevel=4)
        return result

    wrap(holder, setter, watched)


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
