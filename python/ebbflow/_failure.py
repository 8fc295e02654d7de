"""Gathers the facts about a process that is dying for lack of GPU memory. The `ebbflow` command puts them in words."""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from typing import Any

from . import _driver, _files, _native
from ._holders import Holders

_PATIENCE_SECONDS = 5


def explain(error: BaseException, command: dict[str, str]) -> None:
    """Prints why `error` came, if it or one of its causes is a pool's last refusal. Blocks on two commands."""
    chain = _with_causes(error)
    for device in _native.open_devices():
        name, text, figures = _native.last_failure(device) or ("", "", {})
        if failed := next((each for each in chain if text and text in str(each)), None):
            facts = {"device": name, "pid": os.getpid(), "command": command, "processes": _processes(device)}
            facts |= figures | _holdings(device, name, chain[: chain.index(failed) + 1])
            arguments = [os.fspath(_files.COMMAND), "explain-failure"]
            subprocess.run(arguments, input=json.dumps(facts).encode(), timeout=_PATIENCE_SECONDS, check=False)
            return


def _with_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    for each in chain:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for cause in (each.__cause__, each.__context__, *members):
            if cause is not None and not any(cause is known for known in chain):
                chain.append(cause)
    return chain


def _text(value: str) -> str:
    """A file's name may have bytes that are no characters."""
    return value.encode(errors="replace").decode()


def _holdings(device: int, name: str, chain: list[BaseException]) -> dict[str, Any]:
    frames = [frame for each in chain for frame, _ in traceback.walk_tb(each.__traceback__)]
    holders = Holders(name)
    # What has been found by then is still worth showing.
    with contextlib.suppress(Exception):
        holders.find(frames)
    stats = _native.stats(device)
    libraries = stats["libraries"] if stats else {}
    outside_torch = sum(share["live_bytes"] for library, share in libraries.items() if library != "torch")
    holders.bytes["rest", "other memory outside PyTorch"] = max(0, outside_torch - holders.outside_torch)
    innermost_first = [frame for frame, _ in traceback.walk_tb(chain[-1].__traceback__)][::-1]
    return {
        "holders": [[kind, _text(holder), size] for (kind, holder), size in holders.bytes.items()],
        "stack": [[_text(frame.f_code.co_filename), _text(frame.f_code.co_name)] for frame in innermost_first],
    }


def _processes(device: int) -> list[list[str]] | None:
    """The id, MiB and name of each process on the card, if nvidia-smi says."""
    query = ["--query-compute-apps=pid,used_memory,process_name", "--format=csv,noheader,nounits"]
    try:
        arguments = ["nvidia-smi", *query, f"--id={_driver.uuid_of(device) or device}"]
        listing = subprocess.run(arguments, capture_output=True, timeout=_PATIENCE_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return [line.split(", ", 2) for line in listing.decode(errors="replace").splitlines()]


def fatal_error() -> BaseException | None:
    """The exception that is ending this process, if one is."""
    # A worker of multiprocessing reports while its exception is on the way out.
    if (passing := sys.exception()) is not None:
        return passing
    error: BaseException | None = getattr(sys, "last_value", None)
    # Prompts and test runners set that too, for errors that they have caught.
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None
