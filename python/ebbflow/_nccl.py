"""Keeps NCCL from registering the pool's memory unasked.

Whether a block can be registered depends on where it was placed, which can differ between ranks, and all ranks must
agree. A registration also goes stale when its pages are given back or put to sleep.
"""

import os
import warnings
from pathlib import Path

_GRAPHS = "NCCL_GRAPH_REGISTER"
_EVERY_SEGMENT = ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")


def keep_from_registering() -> None:
    """Changes this process's environment, which NCCL reads at its first use. Repeatable."""
    if not _is_in_a_file(_GRAPHS):
        os.environ.setdefault(_GRAPHS, "0")
    # PyTorch ignores these too when its own allocator maps pages.
    for name in _EVERY_SEGMENT:
        if os.environ.get(name, "0").lower() in ("1", "y", "yes", "t", "true"):
            os.environ[name] = "0"
            warnings.warn(f"ebbflow switches {name} off: use a MemPool with NCCL's allocator instead", stacklevel=3)


def _is_in_a_file(key: str) -> bool:
    """Whether the user has set `key` in one of NCCL's files, which the environment would override."""
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        try:
            lines = Path(path).read_text(errors="replace").splitlines()
        except OSError:
            continue
        if any(line.startswith(f"{key}=") for line in lines):
            return True
    return False
