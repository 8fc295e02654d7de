"""What a process under `ebbflow run` prints at exit: its peaks, and why it ran out of memory if it did."""

import atexit
import contextlib
import importlib
import os
import shlex
import sys

from . import _native

_QUIET = "_EBBFLOW_RUN_QUIET"
# The id of the first Python process under the command.
_TOP = "_EBBFLOW_RUN_TOP"
# The parts of the command line, quoted for a shell.
_COMMAND = {"options": "_EBBFLOW_RUN_OPTIONS", "program": "_EBBFLOW_RUN_PROGRAM"}
_LONGEST_COMMAND = 2000

_reported_by: int | None = None


def request(options: list[str], program: list[str], *, quiet: bool) -> None:
    """Tells the processes that this one starts, or becomes, what to report."""
    for part, words in (("options", [word for word in options if word != "--"]), ("program", program)):
        quoted = shlex.join(words).encode(errors="replace").decode()
        os.environ[_COMMAND[part]] = quoted if len(quoted) <= _LONGEST_COMMAND else part.upper()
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
    if sys.orig_argv[-1:] == ["--multiprocessing-fork"]:
        # A spawned worker has forgotten its exception by the time of atexit.
        importlib.import_module("multiprocessing.util").Finalize(None, _report, exitpriority=-100)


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
    # The program is dying with an error of its own already.
    with contextlib.suppress(Exception):
        _explain_failure()
    _print_peaks(process)


def _explain_failure() -> None:
    if any(_native.last_failure(device) for device in _native.open_devices()):
        from . import _failure

        if error := _failure.fatal_error():
            _failure.explain(error, {part: os.environ.get(name, "") for part, name in _COMMAND.items()})


def _print_peaks(process: int) -> None:
    pools = {device: stats for device in _native.open_devices() if (stats := _native.stats(device))}
    advice = ""
    if pools:
        live = ", ".join(f"{_size(stats['peak_live_bytes'])} on cuda:{device}" for device, stats in pools.items())
        held = ", ".join(f"{_size(stats['peak_held_bytes'])} on cuda:{device}" for device, stats in pools.items())
        who = f"process {process}"
    elif os.environ.get(_TOP) == str(process):
        live = held = _size(0)
        who = f"process {process} did not use the pool"
        if "libebbflow_preload" not in os.environ.get("LD_PRELOAD", ""):
            advice = "; if it uses a GPU, try ebbflow run --preload"
    else:
        return
    # One write, so that ranks do not interleave. The program may have closed stderr.
    with contextlib.suppress(OSError):
        os.write(2, f"ebbflow: peak live {live} ({who})\nebbflow: peak held {held} ({who}{advice})\n".encode())


def _size(count: int) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} B"
