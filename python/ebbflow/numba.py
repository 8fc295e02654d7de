"""Numba on the pool. Importing this module does not import Numba."""

import importlib
import sys

from . import _native

__all__ = ["install", "is_installed"]


def install() -> None:
    """Imports `numba.cuda` and puts it on the pool. Repeatable, does not block, and does not start CUDA.

    Raises Error if Numba already has a context. Does nothing under Numba's simulator, which uses no GPU.
    """
    _native.configure()
    if importlib.import_module("numba.cuda").config.ENABLE_CUDASIM:
        return
    importlib.import_module(f"{__package__}._numba").install()


def is_installed() -> bool:
    """Whether Numba allocates from the pool. Does not block."""
    plug = sys.modules.get(f"{__package__}._numba")
    return plug is not None and bool(plug.is_installed())
