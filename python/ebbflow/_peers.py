"""Opens the pools' pages to the other GPUs that the program uses.

Enabling peer access opens a context's plain allocations, and no pages. Libraries do it where no hook can see, and a
copy between GPUs natively needs none. So pages are opened ahead of time, though never to a GPU that has no context.
"""

import warnings
from collections.abc import Callable
from typing import Any

from . import _driver, _native

_devices_used: set[int] = set()
_pairs_done: set[tuple[int, int]] = set()


def note_allocation(device: int) -> None:
    """Call after each allocation. The first on a device may block."""
    if device not in _devices_used:
        open_pools()
        _devices_used.add(device)


def open_pools() -> None:
    """Opens each open pool to each GPU with a context that can reach it. May block the first time for a pair."""
    users = _driver.devices_with_context() or []
    for owner in _native.open_devices():
        for user in users:
            if user != owner and (owner, user) not in _pairs_done:
                _open(owner, user)


def _open(owner: int, user: int) -> None:
    try:
        if _driver.can_reach(user, owner):
            _native.open_to_peer(owner, user)
    except _native.Error as error:
        # No error, since the program may never use this pair. The next occasion tries again.
        warnings.warn(f"ebbflow could not open GPU {owner}'s arrays to GPU {user}: {error}", RuntimeWarning, 2)
    else:
        _pairs_done.add((owner, user))


def after_enabling(enable: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a library's call that enables peer access, which fails if that was done before."""
    try:
        return enable(*args, **kwargs)
    finally:
        open_pools()
