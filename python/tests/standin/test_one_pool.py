"""The wheel and the C libraries in one process, loaded in either order, on the stand-in driver."""

import ctypes
import subprocess
import sys
import warnings

import c_library
import pytest
from c_library import ASLEEP, OUT_OF_MEMORY, Cnmem, Library, Pool
from standin_driver import MIB, call, first_byte, make, required, use_device

pytestmark = [required, c_library.installed]
MEMORY = 64 * MIB
CNMEM_CUDA_ERROR, CNMEM_OUT_OF_MEMORY = 1, 4
GLOBAL = 0


def block(size, stream=0):
    from ebbflow import _native

    return _native.Block("cupy", 0, size, stream)


def new_stream():
    return make("cuStreamCreate", 1)


def end_capture(stream):
    """Fails if the capture was ruined."""
    graph = ctypes.c_uint64()
    call("cuStreamEndCapture", stream, ctypes.byref(graph))
    return graph.value


def announce(stream):
    from ebbflow import _native

    arena = _native.Arena(0)
    arena.begin_capture(stream)
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    return arena


def free_memory_serves_the_other(ebbflow, pool):
    pool.free(pool.alloc(48 * MIB))
    block(48 * MIB)
    pool.free(pool.alloc(48 * MIB))
    own = Pool(pool.library, b"")
    own.free(own.alloc(48 * MIB))
    block(48 * MIB)
    assert ebbflow.stats().out_of_memory == 0


def there_is_one_limit(ebbflow, pool):
    ebbflow.set_limit(16 * MIB)
    ours = block(10 * MIB)
    assert pool.refuses(10 * MIB) == OUT_OF_MEMORY
    pool.call("pool_set_limit", 20 * MIB)
    pool.alloc(10 * MIB)
    with pytest.raises(ebbflow.OutOfMemoryError):
        block(MIB)
    assert ebbflow.stats().limit == pool.stats()["limit"] == 2 * ours.size


def there_is_one_set_of_figures(ebbflow, pool):
    ours, theirs = block(3 * MIB), pool.alloc(5 * MIB)
    stats = ebbflow.stats()
    assert stats.live_bytes == pool.stats()["live_bytes"] == 8 * MIB
    assert stats.held_bytes == pool.stats()["held_bytes"]
    assert [stats.libraries[name].live_bytes for name in ("cupy", "c")] == [3 * MIB, 5 * MIB]
    start, size = ctypes.c_uint64(), ctypes.c_uint64()
    pool.call("find_block", ours.address + MIB, ctypes.byref(start), ctypes.byref(size))
    assert (start.value, size.value) == (ours.address, ours.size)
    assert pool.status("free", ours.address, 0) != 0
    pool.free(theirs)
    assert ebbflow.stats().live_bytes == ours.size

    pinned = pool.library.make("ebbflow_default_host_pool", 1)
    pool.library.make("ebbflow_host_alloc", pinned, MIB)
    assert ebbflow.pinned_stats().live_bytes == MIB


def a_free_spares_the_others_capture(ebbflow, pool):
    captured, stream = new_stream(), new_stream()
    address, arena = pool.alloc(4096, stream), announce(captured)
    pool.free(address, new_stream())
    end_capture(captured)
    arena.end_capture()

    ours, arena = block(4096, None), pool.make("arena_create")
    pool.library.call("ebbflow_arena_begin_capture", arena, captured)
    call("cuStreamBeginCapture_v2", captured, GLOBAL)
    del ours
    ebbflow.trim()
    end_capture(captured)


def a_frameworks_capture_keeps_an_extensions_memory(ebbflow, pool):
    # The capture is announced for another stream's allocations only, as PyTorch's is for its own.
    from ebbflow import _native

    stream, arena = new_stream(), _native.Arena(0)
    arena.begin_capture(stream)
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    address = pool.alloc(4 * MIB, stream)
    call("cuMemsetD8Async", address, 5, 4 * MIB, stream)
    pool.free(address, stream)
    graph = make("cuGraphInstantiateWithFlags", end_capture(stream), 0)
    arena.end_capture()
    ebbflow.trim()
    bystander = pool.alloc(4 * MIB, stream)
    call("cuMemsetD8Async", bystander, 7, 4 * MIB, stream)
    call("cuGraphLaunch", graph, stream)
    assert (first_byte(address), first_byte(bystander)) == (5, 7)


def tags_are_the_same_ones(ebbflow, pool):
    with ebbflow.tag("weights"):
        theirs = pool.alloc(4 * MIB)
    scope = pool.library.make("ebbflow_tag_begin", b"weights", 0)
    ours = block(2 * MIB)
    pool.library.status("ebbflow_tag_end", scope)
    call("cuMemsetD8Async", theirs, 3, 4 * MIB, 0)
    assert ebbflow.tags()["weights"].held_bytes == 4 * MIB + ours.size
    ebbflow.sleep()
    assert pool.refuses(1) == ASLEEP
    pool.call("pool_wake", None)
    assert first_byte(theirs) == 3 and not ebbflow.tags()["weights"].asleep


def cnmem_shares_the_limit_and_the_figures(ebbflow, cnmem):
    ebbflow.set_limit(24 * MIB)
    assert ebbflow.stats().libraries["cnmem"].live_bytes == 8 * MIB
    with pytest.raises(ebbflow.OutOfMemoryError):
        block(18 * MIB)
    ours = block(16 * MIB)
    assert cnmem.malloc(10 * MIB)[0] == CNMEM_OUT_OF_MEMORY
    assert ebbflow.stats().held_bytes == ebbflow.stats().limit == 8 * MIB + ours.size
    del ours
    assert cnmem.malloc(10 * MIB)[0] == 0
    cnmem.call("cnmemFinalize")
    block(24 * MIB)


def cnmem_gets_the_pools_free_memory(ebbflow, cnmem):
    block(48 * MIB)
    assert cnmem.malloc(48 * MIB)[0] == 0


def cnmem_spares_a_capture(ebbflow, cnmem):
    captured, stream = new_stream(), new_stream()
    cnmem.call("cnmemRegisterStream", stream)
    arena = announce(captured)
    status, address = cnmem.malloc(10 * MIB, stream)
    assert status == 0
    # After this, the root's next allocation has to wait for the whole device.
    cnmem.call("cnmemFree", address, 0)
    assert cnmem.malloc(MIB)[0] == CNMEM_CUDA_ERROR
    end_capture(captured)
    arena.end_capture()
    assert cnmem.malloc(MIB)[0] == 0


CASES = [
    free_memory_serves_the_other,
    there_is_one_limit,
    there_is_one_set_of_figures,
    a_free_spares_the_others_capture,
    a_frameworks_capture_keeps_an_extensions_memory,
    tags_are_the_same_ones,
    cnmem_shares_the_limit_and_the_figures,
    cnmem_gets_the_pools_free_memory,
    cnmem_spares_a_capture,
]


@pytest.mark.parametrize("first", ["wheel", "library"])
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_both(launch, case, first):
    launch(__file__, case, first, EBBFLOW_STANDIN_MEMORY=str(MEMORY))


EXTENSION = """
#include <ebbflow.h>
int allocate(size_t bytes) {
  ebbflow_pool *pool;
  void *block;
  return ebbflow_default_pool(0, &pool) || ebbflow_alloc(pool, bytes, NULL, &block);
}
"""
LOAD = "import ctypes; assert ctypes.CDLL('./extension.so').allocate(ctypes.c_size_t(1000)) == 0"


def compile_library(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", path, "-xc", "-", "-xnone", *flags]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("linked", "first", "seen"),
    [
        *((linked, first, 1000) for linked in ("wheel", "installed") for first in ("wheel", "extension")),
        ("static", "wheel", 1000),
        ("static", "extension", 0),
    ],
)
def test_an_extension(launch, tmp_path, linked, first, seen):
    import ebbflow

    folder = ebbflow.get_library_dir() if linked == "wheel" else c_library.folder()
    flags = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-l:libebbflow.a" if linked == "static" else "-lebbflow"]
    compile_library(tmp_path / "extension.so", EXTENSION, f"-I{ebbflow.get_include()}", *flags)
    steps = ["import ebbflow", LOAD] if first == "wheel" else [LOAD, "import ebbflow"]
    assert int(launch("-c", "\n".join([*steps, "print(ebbflow.stats().live_bytes)"])).stdout) == seen


def test_another_version_gives_a_warning(launch, tmp_path):
    compile_library(tmp_path / "other.so", "int ebbflow_version;", "-Wl,-soname,libebbflow.so.0")
    program = "import ctypes; ctypes.CDLL('./other.so'); import ebbflow; print(ebbflow.Synced(4, 'u1').shape)"
    assert "another version of libebbflow" in launch("-c", program).stderr


def main(case, first):
    warnings.simplefilter("error")
    use_device(0)
    if first == "wheel":
        import ebbflow
    if case.startswith("cnmem"):
        other = Cnmem()
        assert other.init(8 * MIB) == 0
    else:
        other = Pool(Library(c_library.folder() / "libebbflow.so"))
        other.free(other.alloc(1))
    import ebbflow

    globals()[case](ebbflow, other)


if __name__ == "__main__":
    main(*sys.argv[1:])
