from collections.abc import Callable
from typing import Any, Literal, Self, TypedDict, TypeVar, final

__version__: str

_Library = Literal["torch", "cupy", "numba"]
_Resource = TypeVar("_Resource")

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
    overflow_bytes: int
    peak_overflow_bytes: int
    overflow_held_bytes: int
    libraries: dict[str, _LibraryStats]

def configure(mode: str | None = None) -> None:
    """Checks EBBFLOW_CONF and sets the mode of pools yet to open. Does not start CUDA.

    Raises ValueError for a bad setting, and Error if a pool is open in another mode.
    """

def open_devices() -> list[int]:
    """The devices whose pool has been used by this process. Does not start CUDA."""

def stats(device: int) -> _Stats | None:
    """None if the device's pool is not open. Peaks cover the life of the process. Does not start CUDA."""

def listen() -> None: ...
def last_failure(device: int) -> tuple[str, str, dict[str, int]] | None:
    """The device's name, the message and the figures of the last request that ran out of memory."""

def alloc_as_driver(device: int, size: int, stream: int) -> int:
    """The address of a block in the order of a stream that is not capturing. `size` is not zero."""

def free_as_driver(device: int, address: int, stream: int) -> None:
    """Frees that after the work now on `stream`."""

def trim(device: int | None = None) -> int:
    """Gives the free memory of open pools back, and returns how many bytes. Does not start CUDA."""

def open_to_peer(device: int, peer: int) -> None:
    """Lets `peer`, which must have a context, use the pages of the device's pool, present and future."""

def compact(budget: int | None, device: int) -> tuple[int, int, int]:
    """The blocks and bytes moved, and the bytes freed. Does not start CUDA."""

def findings(device: int, leaks: bool) -> list[tuple[str, int, int, str | None, str]]:
    """Each one's kind, size, offset, tag and message."""

@final
class Recording:
    """Records one device's requests until it is finished or collected."""

    def __new__(cls, path: str, device: int, sites: bool) -> Recording: ...
    def finish(self) -> None: ...

def set_limit(source: _Library | Literal["user"], limit: int | str | None, device: int | None = None) -> None:
    """Sets or lifts one source's cap, such as 1024 or "80%", on one device or all. Does not start CUDA.

    A pool's limit is the lowest cap. The user's starts as that in EBBFLOW_CONF.
    """

def memory_info(device: int) -> tuple[int, int]:
    """The bytes that the pool could still serve, and the device's total."""

def torch_header() -> str:
    """The C++ declarations of what `torch_table` points to."""

def torch_table() -> int:
    """The address of the functions that PyTorch's allocator calls."""

def _simulate(devices: int, memory: int) -> None:
    """Puts simulated devices in place of GPUs, for tests. Call it once, before any pool opens."""

@final
class Block:
    """Device memory, freed when this is collected or by `free`.

    With `stream=None` the memory is idle, and its free waits for all streams. Otherwise `stream` is a handle that
    is valid now. The block then keeps the rule of that library's own allocator. If the stream is capturing,
    the memory lasts as long as the graph. `owner` is not used.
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
class CupyAllocator:
    """The usual path of CuPy's allocations. It leaves the others to the pool's `_malloc_slowly` and `_retry`."""

    def __new__(cls, pool: object, null_stream: int) -> CupyAllocator: ...
    def malloc(self, size: int) -> Any: ...

@final
class Arena:
    """The memory of a graph."""

    def __new__(cls, device: int) -> Arena: ...
    def begin_capture(self, stream: int) -> None:
        """Call before the capture begins, and keep `stream` valid until `follow_capture`."""
    def follow_capture(self) -> None:
        """Call once it has begun. Blocks on its streams then come from here, and last as long as the graph."""
    def end_capture(self) -> None:
        """Takes `begin_capture` back, unless the capture is followed."""

def notice_ended_captures() -> None:
    """Does now what the next allocation or trim would: ends announcements, and frees dead graphs' memory."""

class Scope:
    """A `with` block that enters and exits with no bytecode of its own, so that no signal can cut either short."""

    _start: Callable[[Any], Any] | None
    """Called with the scope, and gives what `as` binds. With None, that is the scope."""
    _undo: list[Callable[[], object]]
    """Called last to first at the end. One that raises is called once more, so each must be repeatable."""

    def __new__(cls, *_arguments: object, **_keywords: object) -> Self: ...
    def _hold(self, resource: _Resource, end: str) -> _Resource:
        """Adds the method named `end` to `_undo`."""

    def _close(self) -> None: ...
    def __enter__(self) -> Any: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class TagScope:
    """Tags the allocations of the thread that made it, until it is closed or collected. Does not start CUDA."""

    def __new__(cls, name: str, keep: bool | None) -> TagScope: ...
    def close(self) -> None: ...

def sleep(names: list[str], device: int | None) -> None:
    """With no names, all memory. It concerns only the pools that are open."""

def wake(names: list[str], device: int | None) -> None: ...
def tags(device: int) -> list[tuple[str, bool, bool, int, int, int]]:
    """Each tag's name, whether it is kept and asleep, and its held, asleep and saved bytes."""

def trim_host() -> int:
    """Gives the free memory of the host's open pools back, and returns how many bytes. May wait for the GPUs."""

def pinned_stats() -> tuple[int, int, int, int]:
    """The pinned pool's live, held and peak held bytes, and its allocations. Does not start CUDA."""

def fill_many(device: int, ranges: list[tuple[int, int]], byte: int, stream: int, others: list[int]) -> None:
    """Queues on `stream` a fill of each (address, size), in order with the `others` too."""

@final
class PinnedBlock:
    """Pinned memory, reused only after the work queued on all streams of the open GPUs when it is collected.

    `tracked` says that the caller keeps it alive during transfers, so it can be reused at once.
    """

    def __new__(cls, size: int, tracked: bool = False) -> PinnedBlock: ...
    @property
    def ptr(self) -> int: ...
    @property
    def size(self) -> int: ...

@final
class Synced:
    """Bytes with copies on the host and on GPUs. A span is a start and an end."""

    def __new__(cls, size: int) -> Synced: ...
    def guard(self, access: str, span: tuple[int, int], device: int | None, stream: int) -> Guard:
        """`stream` must be valid until the guard ends."""
    def prefetch(self, span: tuple[int, int], to_host: bool, device: int, stream: int) -> None: ...
    def hint_needed_soon(self, device: int) -> None: ...
    def hint_not_needed(self) -> None: ...
    def current(self, span: tuple[int, int]) -> tuple[bool, list[int]]: ...
    def moved(self) -> tuple[int, int]:
        """Bytes uploaded and downloaded."""

@final
class Guard:
    """A claim on some bytes until `end`. Their memory stays allocated for as long as this or a capsule lives."""

    @property
    def address(self) -> int: ...
    @property
    def read_only(self) -> bool: ...
    def share(self, consumer: int | None) -> bool:
        """Makes a stream wait for the guard's, and the guard's end wait for it. False if the guard has ended.

        With None nothing waits now, and the end waits for all streams.
        """
    def capsule(self, shape: tuple[int, ...], dtype: tuple[int, int], versioned: bool) -> object:
        """A DLPack capsule. `dtype` is a type code and a number of bits."""
    def end(self) -> None: ...
