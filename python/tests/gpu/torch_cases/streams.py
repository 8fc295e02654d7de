"""Blocks that are freed while another stream still has work queued on them."""

import ctypes

import ebbflow
import torch
from harness import GIB, MIB, at_most, equal, filled, headroom, holds, run_on_ebbflow, settle

# GPU clock cycles, roughly.
MILLISECOND = 2_000_000


def load_kernels():
    """A kernel's first launch waits for the device, which would end a stall early."""
    torch.cuda._sleep(1)
    for size in (MIB, 64 * MIB, 256 * MIB):
        holds(filled(size, 1), 1)
    torch.cuda.synchronize()


def read_later(block, stream, cycles):
    """Queues a stall and then a read of the whole block, and returns the block's least and greatest byte."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(cycles)
        return block.aminmax()


def check_read(bounds, value):
    equal([bound.item() for bound in bounds], [value, value])


def hand_over(count, producer, consumer):
    reads = []
    with torch.cuda.stream(producer):
        for index in range(count):
            block = filled(256 * MIB, index)
            reads.append(read_later(block, consumer, MILLISECOND * (1 if index else 200)))
            block.record_stream(consumer)
            del block
    torch.cuda.synchronize()
    for index, bounds in enumerate(reads):
        check_read(bounds, index)


def record_stream_protects_blocks_under_a_cap():
    load_kernels()
    with headroom(2 * GIB) as limit:
        torch.cuda.reset_peak_memory_stats()
        hand_over(200, torch.cuda.Stream(), torch.cuda.Stream())
        at_most(torch.cuda.max_memory_reserved(), limit)


def a_stalled_stream_keeps_its_block_while_others_work():
    load_kernels()
    producer, consumer, stalled = (torch.cuda.Stream() for _ in range(3))
    with headroom(2 * GIB), torch.cuda.stream(producer):
        block = filled(MIB, 255)
        bounds = read_later(block, stalled, 1000 * MILLISECOND)
        block.record_stream(stalled)
        del block
        others = [filled(MIB, 1) for _ in range(32)]
        hand_over(50, producer, consumer)
        check_read(bounds, 255)
        holds(torch.cat(others), 1)


def memory_moves_between_streams_in_order():
    load_kernels()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with headroom(400 * MIB):
        with torch.cuda.stream(first):
            bounds = read_later(filled(256 * MIB, 1), first, 200 * MILLISECOND)
        with torch.cuda.stream(second):
            block = filled(256 * MIB, 2)
        torch.cuda.synchronize()
        check_read(bounds, 1)
        holds(block, 2)


def empty_cache_spares_memory_in_use():
    load_kernels()
    side = torch.cuda.Stream()
    block = filled(256 * MIB, 5)
    bounds = read_later(block, side, 200 * MILLISECOND)
    block.record_stream(side)
    del block
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    check_read(bounds, 5)


def free_under_an_unmarked_read(owner, reader, value):
    """Right on PyTorch's own allocator for as long as `owner` allocates nothing more."""
    with torch.cuda.stream(owner):
        return read_later(filled(256 * MIB, value), reader, 200 * MILLISECOND)


def an_unmarked_read_survives_another_streams_allocation():
    load_kernels()
    owner, reader, other = (torch.cuda.Stream() for _ in range(3))
    for room in (400 * MIB, 4 * GIB):
        with headroom(room):
            bounds = free_under_an_unmarked_read(owner, reader, 6)
            owner.synchronize()
            with torch.cuda.stream(other):
                block = filled(256 * MIB, 7)
            torch.cuda.synchronize()
            check_read(bounds, 6)
            del block


def an_unmarked_read_survives_empty_cache_and_sleep():
    load_kernels()
    for give_back in (torch.cuda.empty_cache, lambda: (ebbflow.sleep(), ebbflow.wake())):
        bounds = free_under_an_unmarked_read(torch.cuda.Stream(), torch.cuda.Stream(), 8)
        give_back()
        torch.cuda.synchronize()
        check_read(bounds, 8)


def an_unmarked_read_survives_cupy_on_the_same_stream():
    import cupy

    ebbflow.cupy.install()
    load_kernels()
    cupy.full(256 * MIB, 1, cupy.uint8)
    settle()
    bounds = free_under_an_unmarked_read(torch.cuda.default_stream(), torch.cuda.Stream(), 9)
    array = cupy.full(256 * MIB, 10, cupy.uint8)
    torch.cuda.synchronize()
    check_read(bounds, 9)
    equal(int(array[-1]), 10)


def no_stream_waits_for_a_stalled_one_while_there_is_room():
    load_kernels()
    settle()
    stalled = torch.cuda.Stream()
    with torch.cuda.stream(stalled):
        torch.cuda._sleep(3000 * MILLISECOND)
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            holds(filled(256 * MIB, 1), 1)
    equal(stalled.query(), False)
    settle()


def a_green_contexts_work_survives_empty_cache():
    from torch.cuda.green_contexts import GreenContext

    # PyTorch aborts if one is destroyed while its streams are known.
    context = GreenContext.create(16, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
    context.set_context()
    try:
        load_kernels()
        source, block = torch.full((64 * MIB,), 3, dtype=torch.uint8, pin_memory=True), filled(64 * MIB, 0)
        torch.cuda._sleep(200 * MILLISECOND)
        bounds = block.copy_(source, non_blocking=True).aminmax()
        del source, block
        other = torch.full((64 * MIB,), 4, dtype=torch.uint8, pin_memory=True)
        torch.cuda.empty_cache()
        check_read(bounds, 3)
        holds(other, 4)
    finally:
        context.pop_context()


def record_stream_accepts_empty_and_foreign_tensors():
    side = torch.cuda.Stream()
    block = filled(MIB, 4)
    for tensor in (filled(0, 0), torch.from_dlpack(block), block[1000:]):
        tensor.record_stream(side)
    block.record_stream(torch.cuda.current_stream())
    holds(block, 4)


def create_stream():
    handle, non_blocking = ctypes.c_void_p(), 1
    equal(ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking), 0)
    return torch.cuda.ExternalStream(handle.value)


def destroy(stream):
    equal(ctypes.CDLL("libcuda.so.1").cuStreamDestroy_v2(ctypes.c_void_p(stream.cuda_stream)), 0)


def external_streams_are_ordered():
    load_kernels()
    producer, consumer = create_stream(), create_stream()
    with headroom(GIB):
        hand_over(20, producer, consumer)
    settle()
    destroy(producer)
    destroy(consumer)


def a_tensor_outlives_its_external_stream():
    load_kernels()
    held = settle()
    with headroom(400 * MIB):
        # The driver hands a destroyed stream's handle out again, so later rounds see a new stream under an old name.
        for value in range(1, 5):
            stream = create_stream()
            with torch.cuda.stream(stream):
                block = filled(256 * MIB, value)
                bounds = read_later(block, stream, 100 * MILLISECOND)
            destroy(stream)
            del block
            successor = filled(256 * MIB, 99)
            torch.cuda.synchronize()
            check_read(bounds, value)
            holds(successor, 99)
            del successor, bounds
    at_most(settle(), held + 32 * MIB)


if __name__ == "__main__":
    run_on_ebbflow(
        record_stream_protects_blocks_under_a_cap,
        a_stalled_stream_keeps_its_block_while_others_work,
        memory_moves_between_streams_in_order,
        empty_cache_spares_memory_in_use,
        an_unmarked_read_survives_another_streams_allocation,
        an_unmarked_read_survives_empty_cache_and_sleep,
        an_unmarked_read_survives_cupy_on_the_same_stream,
        no_stream_waits_for_a_stalled_one_while_there_is_room,
        record_stream_accepts_empty_and_foreign_tensors,
        external_streams_are_ordered,
        a_tensor_outlives_its_external_stream,
        a_green_contexts_work_survives_empty_cache,
    )
