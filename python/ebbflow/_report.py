"""The two lines that a process under `ebbflow run` prints at exit."""

import atexit
import contextlib
import os
import sys

from . import _native

_QUIET = "_EBBFLOW_RUN_QUIET"
# The id of the first Python process under the command.
_TOP = "_EBBFLOW_RUN_TOP"

_reported_by: int | None = None


def request(*, quiet: bool) -> None:
    """Tells the processes that this one starts, or becomes, whether to report."""
    os.environ.pop(_TOP, None)
    os.environ.pop(_QUIET, None)
    if quiet:
        os.environ[_QUIET] = "1"


def arrange() -> None:
    """Makes this process and its forks report at exit, if that was requested."""
    if _QUIET in os.environ:
        return
    os.environ.setdefault(_TOP, str(os.getpid()))
    atexit.register(_report)
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    # multiprocessing's forked workers skip atexit, and forget the finalizers made before they start.
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_report, lambda report: util.Finalize(None, report, exitpriority=-100))


def _report() -> None:
    global _reported_by
    process = os.getpid()
    if _reported_by == process:
        return
    _reported_by = process
    pools = {device: stats for device in _native.open_devices() if (stats := _native.stats(device))}
    if pools:
        live = ", ".join(f"{_size(stats['peak_live_bytes'])} on cuda:{device}" for device, stats in pools.items())
        held = ", ".join(f"{_size(stats['peak_held_bytes'])} on cuda:{device}" for device, stats in pools.items())
        who = f"process {process}"
    elif os.environ.get(_TOP) == str(process):
        live = held = _size(0)
        who = f"process {process} did not use the pool"
    else:
        return
    # One write, so that ranks do not interleave. The program may have closed stderr.
    with contextlib.suppress(OSError):
        os.write(2, f"ebbflow: peak live {live} ({who})\nebbflow: peak held {held} ({who})\n".encode())


def _size(count: int) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} B"
