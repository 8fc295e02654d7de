"""libebbflow and libcnmem as `scripts/install-c` installs them, through ctypes."""

import ctypes
import os
from pathlib import Path

import pytest

installed = pytest.mark.skipif("EBBFLOW_C_PREFIX" not in os.environ, reason="EBBFLOW_C_PREFIX names no installation")
OUT_OF_MEMORY, IN_USE, ASLEEP = 2, 8, 12
FIGURES = ["live_bytes", "peak_live_bytes", "held_bytes", "peak_held_bytes", "limit", "allocations"]


def folder():
    return Path(os.environ["EBBFLOW_C_PREFIX"], "lib")


class Library:
    """Integers pass as 64 bits."""

    def __init__(self, path):
        self.loaded = ctypes.CDLL(str(path))

    def status(self, name, *arguments):
        function = getattr(self.loaded, name)
        return function(*(ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments))

    def call(self, name, *arguments):
        assert (code := self.status(name, *arguments)) == 0, f"{name} gave {code}"

    def make(self, name, *arguments):
        """For a function whose last argument is its result."""
        made = ctypes.c_uint64()
        self.call(name, *arguments, ctypes.byref(made))
        return made.value


class Pool:
    """GPU 0's default pool, or with `settings` a new one."""

    def __init__(self, library, settings=None):
        self.library = library
        arguments = ("ebbflow_default_pool", 0) if settings is None else ("ebbflow_pool_create", b"cuda:0", settings)
        self.handle = library.make(*arguments)

    def status(self, name, *arguments):
        return self.library.status(f"ebbflow_{name}", self.handle, *arguments)

    def call(self, name, *arguments):
        self.library.call(f"ebbflow_{name}", self.handle, *arguments)

    def make(self, name, *arguments):
        return self.library.make(f"ebbflow_{name}", self.handle, *arguments)

    def alloc(self, size, stream=0):
        return self.make("alloc", size, stream)

    def free(self, address, stream=0):
        self.call("free", address, stream)

    def refuses(self, size):
        return self.status("alloc", size, 0, ctypes.byref(ctypes.c_uint64()))

    def stats(self):
        figures = (ctypes.c_uint64 * len(FIGURES))()
        self.call("pool_stats", figures, ctypes.sizeof(figures))
        return dict(zip(FIGURES, figures, strict=True))


class Cnmem(Library):
    def __init__(self):
        super().__init__(folder() / "libcnmem.so")

    def init(self, size):
        """The status of starting GPU 0 with this many bytes."""
        return self.status("cnmemInit", 1, (ctypes.c_uint64 * 5)(0, size), 0)

    def malloc(self, size, stream=0):
        """The status, and the address."""
        address = ctypes.c_uint64()
        return self.status("cnmemMalloc", ctypes.byref(address), size, stream), address.value
