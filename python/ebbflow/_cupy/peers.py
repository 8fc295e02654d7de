"""Sees CuPy enable peer access."""

import warnings
from typing import Any

from cupy._core import _kernel
from cupy.cuda import runtime
from cupy_backends.cuda.api import runtime as backend

from .. import _hooks, _peers


class _KernelWarnings:
    """A kernel that is given another GPU's array enables access in compiled code, and warns before it is launched.

    If it allocates nothing, as with `array += 1`, that warning is the only sign of it.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        _peers.open_pools()
        warnings.warn(message, category, stacklevel + 1, **options)


def install() -> None:
    _kernel.warnings = _KernelWarnings()
    for module in (runtime, backend):
        _hooks.wrap(module, "deviceEnablePeerAccess", _peers.after_enabling)
