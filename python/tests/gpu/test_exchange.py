"""Arrays exchanged with each framework on a GPU. Each group runs in a fresh process, as this file's `__main__`."""

import gc
import importlib.util
import sys

import ebbflow
import numpy
import pytest
from numpy.testing import assert_array_equal
from torch_cases import harness

pytestmark = pytest.mark.gpu

MIB = 1 << 20
# About 50 ms, so that work which is not ordered after it overtakes it.
DELAY_CYCLES = 100_000_000
RAMP = numpy.arange(1024 * 256, dtype="f4").reshape(1024, 256)
survivors = []


def ramp():
    data = ebbflow.Synced(RAMP.shape, RAMP.dtype)
    with data.overwrite() as array:
        array[:] = RAMP
    return data


def expect(data, values):
    with data.read() as array:
        assert_array_equal(array, values)


def torch_reads_and_writes_rows():
    import torch

    data, expected = ramp(), RAMP.copy()
    with data.read(device=0) as view:
        assert_array_equal(torch.from_dlpack(view).cpu().numpy(), RAMP)
    with data.write(slice(2, 4), device=0, stream=torch.cuda.current_stream()) as view:
        torch.as_tensor(view, device="cuda").add_(1)
    expected[2:4] += 1
    expect(data, expected)
    assert (data.uploaded_bytes, data.downloaded_bytes) == (MIB, 2048), (data.uploaded_bytes, data.downloaded_bytes)
    with data.write() as array:
        assert torch.from_numpy(array).is_pinned()


def torch_work_on_any_stream_precedes_the_end():
    import torch

    data, expected = ramp(), RAMP.copy()
    default, first, second = torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    for own, consumer in [(first, first), (first, second), (first, default), (default, first), (default, default)]:
        with torch.cuda.stream(own):
            torch.empty(1, device="cuda")  # Once installed, this makes the stream known to the pool.
            torch.cuda._sleep(DELAY_CYCLES)
        with data.write() as array:
            array += 1
        with data.write(device=0, stream=own) as view, torch.cuda.stream(consumer):
            tensor = torch.from_dlpack(view)
            tensor.add_(1)
            torch.cuda._sleep(DELAY_CYCLES)
            tensor.add_(1)
        expected += 3
        expect(data, expected)


def torch_on_the_pool_is_ordered_too():
    ebbflow.torch.install()
    torch_work_on_any_stream_precedes_the_end()


def torch_tensors_keep_the_memory():
    import torch

    gc.collect()
    before = ebbflow.stats().live_bytes
    with ramp().write(device=0) as view:
        kept = torch.from_dlpack(view)
    with pytest.raises(BufferError):
        torch.from_dlpack(view)
    del view
    gc.collect()
    ebbflow.trim()
    assert ebbflow.stats().live_bytes == before + MIB
    assert_array_equal(kept.cpu().numpy(), RAMP)
    del kept
    assert ebbflow.stats().live_bytes == before
    with ramp().write(device=0) as view:
        survivors.append(torch.from_dlpack(view))


def torch_tensors_are_filled_on_the_current_stream():
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [torch.ones(size, device="cuda", dtype=torch.bfloat16) for size in range(300)]
        tensors.append(torch.ones(3, 5, device="cuda", requires_grad=True))
        whole = torch.ones(9, device="cuda", dtype=torch.uint8)
        for bad in (torch.ones(4, 4, device="cuda")[:, 1], torch.ones(1)):
            with pytest.raises(ValueError):
                ebbflow.fill_many([whole, bad])
        ebbflow.fill_many([whole[1:4]], 7)
        torch.cuda._sleep(DELAY_CYCLES)
        tensors[5].fill_(2)
        ebbflow.fill_many(tensors)
        assert not torch.cat(tensors[:-1]).float().cpu().any() and not tensors[-1].detach().cpu().any()
        assert whole.tolist() == [1, 7, 7, 7, 1, 1, 1, 1, 1]
        image = torch.ones(2, 3, 4, 5, device="cuda").contiguous(memory_format=torch.channels_last)
        ebbflow.fill_many([image])
        assert not image.cpu().any()


def pinned_arrays_outlast_their_transfers():
    import torch

    target = torch.zeros(128 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    array = ebbflow.pinned_empty(128 * MIB, "u1")
    array[:] = 1
    assert torch.from_numpy(array).is_pinned() and ebbflow.pinned_stats().live_bytes >= 128 * MIB
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10 * DELAY_CYCLES)
        target.copy_(torch.from_numpy(array), non_blocking=True)
    del array
    for _ in range(4):
        ebbflow.pinned_empty(128 * MIB, "u1")[:] = 2
    torch.cuda.synchronize()
    assert target.max().item() == target.min().item() == 1
    ebbflow.trim()
    assert ebbflow.pinned_stats().held_bytes < 128 * MIB, ebbflow.pinned_stats()


def cupy_pins_through_the_pool():
    ebbflow.install()
    import cupy
    import cupyx

    before = ebbflow.pinned_stats()
    array = cupyx.empty_pinned(RAMP.shape, RAMP.dtype)
    assert ebbflow.pinned_stats().live_bytes == before.live_bytes + MIB
    assert cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type == 1  # Host memory.
    cupy.asarray(RAMP).get(out=array)
    assert_array_equal(array, RAMP)
    del array
    cupy.cuda.Device().synchronize()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert ebbflow.pinned_stats().held_bytes == 0, ebbflow.pinned_stats()
    assert cupy.get_default_pinned_memory_pool().n_free_blocks() == 0


def cupy_reads_and_writes_by_both_protocols():
    import cupy

    data, expected, stream = ramp(), RAMP.copy(), cupy.cuda.Stream(non_blocking=True)
    for convert in (cupy.from_dlpack, cupy.asarray):
        for own in (stream, None, cupy.cuda.Stream.ptds):
            with data.write(slice(1, None), device=0, stream=own) as view, stream:
                rows = convert(view)
                rows += 1
            expected[1:] += 1
            expect(data, expected)
        with data.read(device=0) as view:
            assert_array_equal(convert(view).get(), expected)
    survivors.append(rows)


class OnlyTheInterface:
    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def cupy_arrays_are_filled():
    import cupy

    first, second = (cupy.asarray(numpy.ones((4, 6), "u1")) for _ in range(2))
    with pytest.raises(ValueError, match="contiguous"):
        ebbflow.fill_many([first, second[:, ::2]])
    ebbflow.fill_many([first[1:].T, OnlyTheInterface(second)], 5, stream=cupy.cuda.Stream(non_blocking=True))
    assert first.get()[:, 0].tolist() == [1, 5, 5, 5] and (second.get() == 5).all()


def jax_reads():
    import jax.dlpack

    data = ramp()
    with data.read(device=0) as view:
        doubled = (jax.dlpack.from_dlpack(view) * 2).block_until_ready()
    with data.overwrite(device=0) as view:
        ebbflow.fill_many([view])
    assert_array_equal(numpy.asarray(doubled), RAMP * 2)
    expect(data, 0)
    with ramp().read(slice(4, 8), device=0) as view:
        survivors.append(jax.dlpack.from_dlpack(view))
    assert_array_equal(numpy.asarray(survivors[-1]), RAMP[4:8])


def jax_arrays_are_not_filled():
    import jax

    with pytest.raises(ValueError, match="read-only"):
        ebbflow.fill_many([jax.device_put(RAMP)])


GROUPS = {
    "torch": [
        torch_reads_and_writes_rows,
        torch_work_on_any_stream_precedes_the_end,
        torch_tensors_keep_the_memory,
        torch_tensors_are_filled_on_the_current_stream,
        pinned_arrays_outlast_their_transfers,
    ],
    "torch installed": [torch_on_the_pool_is_ordered_too],
    "cupy": [cupy_pins_through_the_pool, cupy_reads_and_writes_by_both_protocols, cupy_arrays_are_filled],
    "jax": [jax_reads, jax_arrays_are_not_filled],
}


@pytest.mark.parametrize("group", GROUPS)
def test_exchange(launch, group):
    library = group.split()[0]
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    done = launch(__file__, group, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert done.stdout.endswith("all checks passed\n"), done.stdout


if __name__ == "__main__":
    harness.run(*GROUPS[sys.argv[1]])
