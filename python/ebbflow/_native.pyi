from typing import Literal, TypedDict, final

__version__: str

_Library = Literal["torch", "cupy", "numba"]

class Error(RuntimeError): ...
class OutOfMemoryError(Error, MemoryError): ...

class _LibraryStats(TypedDict):
    live_bytes: int
    peak_live_bytes: int
    allocations: int

class _Stats(TypedDict):
    mode: str
    live_bytes: int
    peak_live_bytes: int
    held_bytes: int
    peak_held_bytes: int
    limit: int | None
    allocations: int
    driver_calls: int
    pages_remapped: int
    stream_waits: int
    out_of_memory: int
    libraries: dict[str, _LibraryStats]

def main(arguments: list[str]) -> int:
    """Runs the command line, the program's name first, and returns its exit status."""

def configure(mode: str | None = None) -> None:
    """Checks EBBFLOW_CONF and sets the mode of pools yet to open. Does not start CUDA.

    Raises ValueError for a bad setting, and Error if a pool is open in another mode.
    """

def open_devices() -> list[int]:
    """The devices whose pool has been used by this process. Does not start CUDA."""

def stats(device: int) -> _Stats | None:
    """None if the device's pool is not open. Peaks cover the life of the process. Does not start CUDA."""

def trim(device: int | None = None) -> int:
    """Gives the free memory of open pools back, and returns how many bytes. Does not start CUDA."""

def set_limit(source: _Library | Literal["user"], limit: int | str | None, device: int | None = None) -> None:
    """Sets or lifts one source's cap, such as 1024 or "80%", on one device or all. Does not start CUDA.

    A pool's limit is the lowest cap. The user's starts as that in EBBFLOW_CONF.
    """

def memory_info(device: int) -> tuple[int, int]:
    """The bytes that the pool could still serve, and the device's total."""

def torch_table() -> int:
    """The address of the functions that PyTorch's allocator calls."""

def _simulate(devices: int, memory: int) -> None:
    """Puts simulated devices in place of GPUs, for tests. Call it before any pool opens."""

@final
class Block:
    """Device memory, freed when this is collected or by `free`.

    With `stream=None` the memory is idle, and its free waits for all streams. Otherwise `stream` is a handle that
    is valid now, and `owner`, if given, keeps it valid and is held until the free.
    """

    def __new__(
        cls, library: _Library, device: int, size: int, stream: int | None = None, owner: object = None
    ) -> Block: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    def free(self) -> None: ...

@final
class Arena:
    """The memory of one or more graphs. Keep it for as long as they may be launched."""

    def __new__(cls, device: int) -> Arena: ...
    def begin_capture(self, stream: int) -> None:
        """Call before the capture begins. Blocks on `stream`, or on streams that join it, then come from here."""
    def end_capture(self) -> None: ...
