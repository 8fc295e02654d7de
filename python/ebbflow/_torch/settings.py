"""What becomes of the settings meant for PyTorch's own allocator."""

import os
import re
import warnings

from .. import _native

_CAP = "per_process_memory_fraction"
_noted: set[str] = set()


def apply(text: str, origin: str) -> None:
    """Honours the cap in `text`, and notes once each key that no longer does anything. Does not start CUDA."""
    superseded = []
    # A list such as roundup_power2_divisions:[256:1,512:2] has commas of its own.
    for pair in re.sub(r"\[.*?\]", "", text).split(","):
        key, _, value = (part.strip() for part in pair.partition(":"))
        if key == _CAP:
            _set_cap(value, origin)
        elif key:
            superseded.append(key)
    _note(superseded, f"ebbflow replaces PyTorch's allocator, so these keys of {origin} have no effect: {{}}")


def apply_environment() -> None:
    """Does the same for the environment."""
    # PyTorch too reads only the first that is set.
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if name in os.environ:
            apply(os.environ[name], name)
            break


def _set_cap(value: str, origin: str) -> None:
    try:
        fraction = float(value)
        _native.set_limit("torch", None if fraction == 1 else f"{fraction * 100:.10f}%")
    except ValueError:
        raise ValueError(f"{origin}: {_CAP} must be a number from 0 to 1, not {value!r}") from None


def _note(keys: list[str], message: str) -> None:
    if new := [key for key in dict.fromkeys(keys) if key not in _noted]:
        _noted.update(new)
        warnings.warn(message.format(", ".join(new)), stacklevel=4)
