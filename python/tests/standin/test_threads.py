"""What a thread that is stopped inside the driver holds up, and how often a warm call goes there."""

import ctypes
import sys
import threading

import c_library
import ebbflow
import pytest
from c_library import Cnmem, Library, Pool
from ebbflow import _native
from standin_driver import MIB, call, make, required, status, use_device

pytestmark = required
# Only a failing test waits this long.
PATIENCE = 20


def new_stream():
    return make("cuStreamCreate", 1)


def new_pool(settings=b""):
    return Pool(Library(f"{ebbflow.get_library_dir()}/libebbflow.so"), settings)


def ends_meanwhile(stopped_in, first, second, patience=PATIENCE):
    """Runs `second` on another thread while `first` is in this driver function. Returns whether it ended there."""
    ended, done = [], []

    def run():
        use_device(0)
        done.append(second())

    def interlude():
        thread.start()
        thread.join(patience)
        ended.append(not thread.is_alive())

    thread, callback = threading.Thread(target=run), ctypes.CFUNCTYPE(None)(interlude)
    status("ebbflow_standin_interrupt", stopped_in.encode(), callback)
    first()
    thread.join()
    assert done
    return ended == [True]


def unregistering_waits_for_a_call_that_fences_the_stream():
    pool, dying, other = new_pool(), new_stream(), new_stream()
    for stream in (dying, other):
        pool.call("stream_register", stream)
    pool.free(pool.alloc(8 * MIB, dying), dying)

    def destroy():
        pool.call("stream_unregister", dying)
        call("cuStreamDestroy_v2", dying)

    assert not ends_meanwhile("cuStreamIsCapturing", lambda: pool.alloc(8 * MIB, other), destroy, patience=0.3)


def a_hit_does_not_wait_for_a_mark():
    pool = new_pool()
    address = pool.alloc(4096)
    mark = lambda: pool.call("mark_used_on", address, new_stream())  # noqa: E731
    assert ends_meanwhile("cuStreamGetId", mark, lambda: pool.free(pool.alloc(4096)))


def a_pool_that_is_opening_holds_up_no_other():
    def others():
        ebbflow.set_limit("1GiB")
        with ebbflow.tag("tag"):
            _native.Block("cupy", 1, 1, 0)

    assert ends_meanwhile("cuMemCreate", lambda: _native.Block("cupy", 0, 1, 0), others)
    assert ebbflow.stats(0).limit == 1 << 30


def a_free_does_not_wait_for_a_sleep():
    library = new_pool().library
    for settings in (b"", b"max_idle=0", b"debug=true"):
        pool = Pool(library, settings)
        scope = library.make("ebbflow_tag_begin", b"kept", 0)
        pool.alloc(MIB)
        library.status("ebbflow_tag_end", scope)
        blocks = [pool.alloc(4 * MIB) for _ in range(3)]
        pool.free(blocks.pop())
        sleep = lambda: pool.call("pool_sleep", b"kept")  # noqa: B023, E731
        assert ends_meanwhile("cuMemHostRegister_v2", sleep, lambda: [*map(pool.free, blocks)]), settings  # noqa: B023
        pool.call("pool_wake", None)
        library.status("ebbflow_pool_release", pool.handle)


def cnmem_serves_while_it_grows_and_registers():
    cnmem = Cnmem()
    assert cnmem.init(MIB) == 0
    hit = lambda: cnmem.call("cnmemFree", cnmem.malloc(512)[1], 0)  # noqa: E731
    assert ends_meanwhile("cuMemAlloc_v2", lambda: cnmem.malloc(2 * MIB), hit)
    assert ends_meanwhile("cuStreamGetId", lambda: cnmem.call("cnmemRegisterStream", new_stream()), hit)


def driver_calls():
    usage = (ctypes.c_uint64 * 9)()
    status("ebbflow_standin_usage", usage)
    return usage[8]


def a_warm_block_asks_only_what_its_stream_is():
    # Whether it is capturing, and whether its handle has been reused.
    for stream, calls in ((0, 0), (new_stream(), 2), (new_stream(), 2)):
        keep = _native.Block("cupy", 0, 4096, stream)
        _native.Block("cupy", 0, 4096, stream)
        before = driver_calls()
        for _ in range(100):
            _native.Block("cupy", 0, 4096, stream)
        assert driver_calls() - before == 100 * calls
        del keep


def a_reused_handle_is_another_stream():
    handles = set()
    for value in range(5):
        handles.add(stream := new_stream())
        for _ in range(3):
            block = _native.Block("cupy", 0, MIB, stream)
            call("cuMemsetD8Async", block.address, value, MIB, stream)
            del block
        call("cuStreamDestroy_v2", stream)
    assert len(handles) < 5


CASES = [
    unregistering_waits_for_a_call_that_fences_the_stream,
    a_hit_does_not_wait_for_a_mark,
    a_pool_that_is_opening_holds_up_no_other,
    a_free_does_not_wait_for_a_sleep,
    a_warm_block_asks_only_what_its_stream_is,
    a_reused_handle_is_another_stream,
]


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_case(launch, case):
    launch(__file__, case)


@c_library.installed
def test_cnmem(launch):
    launch(__file__, cnmem_serves_while_it_grows_and_registers.__name__)


if __name__ == "__main__":
    use_device(0)
    globals()[sys.argv[1]]()
