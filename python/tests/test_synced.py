"""Synced, pinned arrays and fill_many with no GPU. Simulated devices are for good, so they get an interpreter."""

import ctypes
import gc
import multiprocessing
import sys
import weakref

import ebbflow
import numpy
import pytest
from ebbflow import _native

MIB = 1 << 20


def rows_are_shared_between_guards():
    data = ebbflow.Synced((4, 3), "i2")
    assert data.current() == set() and (data.shape, data.dtype) == ((4, 3), "i2")
    with data.write(slice(-3, -1)) as rows:
        assert rows.shape == (2, 3) and not rows.any()
        rows[:] = [[1], [2]]
    with data.read() as array, data.read(slice(2, None)) as tail:
        assert array[:, 2].tolist() == [0, 1, 2, 0] and tail[0, 0] == 2 and not array.flags.writeable
        with pytest.raises(ebbflow.Error, match="another guard"), data.write(slice(1)):
            pass
    assert data.current() == {"host"}


def a_failing_block_ends_its_guard():
    data = ebbflow.Synced((), "f8")
    with pytest.raises(KeyError), data.overwrite() as array:
        array[()] = 2.5
        raise KeyError
    with data.write() as array:
        assert array == 2.5


def a_kept_host_view_is_read_only_and_alive():
    with ebbflow.Synced(MIB, "u1").write() as kept:
        kept[:] = 7
    with pytest.raises(ValueError):
        kept.flags.writeable = True
    kept = kept[1:]
    gc.collect()
    ebbflow.trim()
    with ebbflow.Synced(MIB, "u1").write() as other:
        other[:] = 9
    assert (kept == 7).all()


def empty_arrays_and_bad_input():
    with ebbflow.Synced((0, 3)).write() as array, ebbflow.Synced(5).read(slice(4, 2)) as none:
        assert (array.shape, none.shape) == ((0, 3), (0,))
    for shape, dtype, kind in [(-1, "f4", ValueError), (1 << 62, "f4", ValueError), (1, object, TypeError)]:
        with pytest.raises(kind):
            ebbflow.Synced(shape, dtype)
    for options, kind in [
        ({"rows": slice(0, 4, 2)}, ValueError),
        ({"rows": 1}, TypeError),
        ({"stream": 0}, ValueError),
    ]:
        with pytest.raises(kind), ebbflow.Synced(4).read(**options):
            pass


def a_forked_worker_has_arrays_of_its_own():
    rows_are_shared_between_guards()
    worker = multiprocessing.get_context("fork").Process(target=rows_are_shared_between_guards)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def only_stale_rows_move():
    data = ebbflow.Synced((10, 25), "f4")
    with data.overwrite() as array:
        array[:] = 1
    data.prefetch_to_device(device=0)
    assert data.current() == {"host", 0}
    with data.write(slice(2, 4), device=0) as view:
        ebbflow.fill_many([view])
    assert (data.current(slice(2, 4)), data.uploaded_bytes) == ({0}, 1000)
    data.prefetch_to_host(device=0)
    assert data.downloaded_bytes == 200
    with data.read(device=1) as view, data.read() as array:
        assert view.__dlpack_device__() == (2, 1) and array[:5, 0].tolist() == [1, 1, 0, 0, 1]
    assert (data.uploaded_bytes, data.downloaded_bytes, data.current()) == (2000, 200, {"host", 0, 1})


def words_of(capsule, name):
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return (ctypes.c_uint64 * 10).from_address(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


def exports_describe_the_rows_and_keep_them_alive():
    gc.collect()
    before = ebbflow.stats().live_bytes
    with ebbflow.Synced((6, 5), "f4").read(slice(2, 5), device=0) as view:
        interface = view.__cuda_array_interface__
        legacy, versioned = view.__dlpack__(stream=-1), view.__dlpack__(stream=1, max_version=(1, 3))
        with pytest.raises(BufferError, match="copied"):
            view.__dlpack__(copy=True)
    address, read_only = interface["data"]
    assert (interface["shape"], interface["stream"], read_only, address % 256) == ((3, 5), 1, True, 40)
    old, new = words_of(legacy, b"dltensor"), words_of(versioned, b"dltensor_versioned")
    assert (new[0], new[3]) == (1, 1)
    for tensor in (old[:6], new[4:]):
        assert tensor[:3] == [address, 2, 2 | 2 << 32 | 32 << 40 | 1 << 48]
        assert [list((ctypes.c_int64 * 2).from_address(extents)) for extents in tensor[3:5]] == [[3, 5], [5, 1]]
    for export in (view.__dlpack__, lambda view=view: view.__cuda_array_interface__):
        with pytest.raises(BufferError, match="ended"):
            export()

    # As a consumer would: rename the capsule, and later call the deleter, here with the GIL released.
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(versioned), b"used_dltensor_versioned")
    del view, export, legacy, versioned
    gc.collect()
    assert ebbflow.stats().live_bytes == before + 120
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(new[2])(ctypes.addressof(new))
    assert ebbflow.stats().live_bytes == before


class Foreign:
    def __init__(self, view, **changes):
        self.__cuda_array_interface__ = view.__cuda_array_interface__ | changes
        self.__dlpack_device__ = view.__dlpack_device__


def fill_many_checks_every_array_first():
    data, other = ebbflow.Synced((4, 2), "u2"), ebbflow.Synced(4, "u1")
    with data.write(slice(2), device=0) as head, data.write(slice(2, 4), device=0) as tail:
        ebbflow.fill_many([Foreign(tail, strides=(4, 2))], 2)
        ebbflow.fill_many([Foreign(tail, strides=(2, 4))], 1)
        with other.write(slice(2), device=1) as far, other.read(slice(2, 4), device=0) as fixed:
            for bad, fault in [(far, "several"), (fixed, "read-only"), (Foreign(tail, strides=(8, 2)), "contiguous")]:
                with pytest.raises(ValueError, match=fault):
                    ebbflow.fill_many([head, bad], 9)
        with pytest.raises(TypeError, match="not a device array"):
            ebbflow.fill_many([head, numpy.zeros(1)], 9)
        with pytest.raises(ValueError, match="one byte"):
            ebbflow.fill_many([head], 256)
    with data.read() as array:
        assert array.tolist() == [[0, 0], [0, 0], [257, 257], [257, 257]]


def dropped_pinned_arrays_are_reused_once_the_gpu_is_done():
    gc.collect()
    ebbflow.trim()
    before = ebbflow.pinned_stats()
    array = ebbflow.pinned_empty((32, MIB), "u1")
    array[:, 0] = 3
    assert ebbflow.pinned_stats().live_bytes == before.live_bytes + 32 * MIB and array[:, 0].sum() == 96
    address, gone = array.ctypes.data, weakref.ref(array)
    del array
    assert gone() is None and ebbflow.pinned_stats().live_bytes == before.live_bytes
    assert {ebbflow.pinned_empty(32 * MIB, "u1").ctypes.data for _ in range(40)} == {address}
    assert ebbflow.trim() >= 32 * MIB and ebbflow.pinned_stats().held_bytes == before.held_bytes


ON_THE_HOST = [
    rows_are_shared_between_guards,
    a_failing_block_ends_its_guard,
    a_kept_host_view_is_read_only_and_alive,
    empty_arrays_and_bad_input,
    a_forked_worker_has_arrays_of_its_own,
]
SIMULATED = [
    only_stale_rows_move,
    exports_describe_the_rows_and_keep_them_alive,
    fill_many_checks_every_array_first,
    dropped_pinned_arrays_are_reused_once_the_gpu_is_done,
]


@pytest.mark.parametrize("check", ON_THE_HOST + SIMULATED, ids=lambda check: check.__name__)
def test_with_no_gpu(launch, check):
    done = launch(__file__, check.__name__, CUDA_VISIBLE_DEVICES="", OPENBLAS_NUM_THREADS="1")
    assert (done.stdout, done.stderr) == ("passed\n", "")


if __name__ == "__main__":
    chosen = globals()[sys.argv[1]]
    if chosen in SIMULATED:
        _native._simulate(2, 1024 * MIB)
    chosen()
    print("passed")
