"""MemPools with an allocator of their own, or with no_split, and the libraries that use them."""

import ctypes
import random
import tempfile

import torch
import torch.distributed as dist
from graphs import capture_a_fork
from harness import GIB, MIB, allocation_of, at_most, equal, filled, holds, raises, run_on_ebbflow, settle, span

STALL = 300_000_000
driver = ctypes.CDLL("libcuda.so.1")
# The allocator's live segments, by address.
segments = {}
refusals = []


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def allocate(size, device, stream):
    address = ctypes.c_uint64()
    if (refusals and refusals.pop()) or driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
        return None
    segments[address.value] = size
    return address.value


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def free(address, size, device, stream):
    if driver.cuMemFree_v2(ctypes.c_uint64(address)) == 0:
        del segments[address]


allocator = torch._C._cuda_customAllocator(*(ctypes.cast(f, ctypes.c_void_p).value for f in (allocate, free)))


def new_pool(**options):
    settle()
    equal(segments, {})
    return torch.cuda.MemPool(allocator, **options)


def inside(pool, size, value=1):
    with torch.cuda.use_mem_pool(pool):
        return filled(size, value)


def snapshots_and_counters_show_the_real_segments():
    pool = new_pool()
    held, live = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    blocks = [inside(pool, size) for size in (1000, MIB, 3 * MIB, 5 * MIB, 33 * MIB)]
    equal(sorted(segments.values()), [2 * MIB, 20 * MIB, 34 * MIB])
    equal(torch.cuda.memory_allocated(), live + 42 * MIB + 1024)
    equal(torch.cuda.memory_reserved(), held + 56 * MIB)
    del blocks[-1]
    for shown in (pool.snapshot(), [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == pool.id]):
        equal({s["address"]: s["total_size"] for s in shown}, segments)
        equal(sorted(s["allocated_size"] for s in shown), [0, MIB + 1024, 8 * MIB])
    settle()
    equal(len(segments), 3)
    del blocks, pool
    equal(segments, {})
    equal((torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()), (held, held + 56 * MIB))


def a_tensor_outlives_its_pool():
    pool = new_pool()
    block = inside(pool, 3 * MIB, 7)
    del pool
    settle()
    holds(block, 7)
    del block
    settle()
    equal(segments, {})


def random_blocks_never_overlap_and_merge_again():
    pool, dice, blocks = new_pool(), random.Random(0), []
    for step in range(2000):
        blocks.append((inside(pool, dice.randrange(1, dice.choice([MIB, 12 * MIB])), step % 256), step % 256))
        if len(blocks) > 40:
            holds(*blocks.pop(dice.randrange(len(blocks))))
    del blocks
    equal([len(segment["blocks"]) for segment in pool.snapshot()], [1] * len(segments))
    at_most(sum(segments.values()), 400 * MIB)


def only_its_own_stream_reuses_a_block():
    pool = new_pool()
    address = inside(pool, 16 * MIB).data_ptr()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert inside(pool, 16 * MIB).data_ptr() != address
    equal(inside(pool, 16 * MIB).data_ptr(), address)


def a_recorded_block_waits_for_its_user():
    pool, side = new_pool(), torch.cuda.Stream()
    block, copy = inside(pool, 16 * MIB, 1), filled(16 * MIB, 0)
    address = block.data_ptr()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(STALL)
        copy.copy_(block)
    block.record_stream(side)
    del block
    other = inside(pool, 16 * MIB, 2)
    torch.cuda.synchronize()
    holds(copy, 1)
    holds(other, 2)
    assert address in (other.data_ptr(), inside(pool, 16 * MIB).data_ptr())


def a_graph_is_captured_into_the_pool():
    pool, source = new_pool(), filled(16 * MIB, 1)
    graph, output = capture_a_fork(source, pool.id)
    assert output.data_ptr() in segments
    del pool
    settle()
    graph.replay()
    holds(output, 14)


def the_pool_is_used_in_the_middle_of_a_capture():
    pool, graph, source = new_pool(), torch.cuda.CUDAGraph(), filled(16 * MIB, 1)
    with torch.cuda.graph(graph):
        first = source + 1
        with torch.cuda.use_mem_pool(pool):
            second = first + 1
        output = second + 1
    equal([block.data_ptr() in segments for block in (first, second, output)], [False, True, False])
    graph.replay()
    holds(output, 4)


def a_checkpoint_brings_blocks_back():
    pool, device = new_pool(), torch.cuda.current_device()
    blocks = [inside(pool, 3 * MIB) for _ in range(3)]
    del blocks[0]
    before, state = pool.snapshot(), torch._C._cuda_getCheckpointState(device, pool.id)
    addresses = [block.data_ptr() for block in blocks]
    del blocks
    torch._C._cuda_setCheckpointPoolState(device, state, [], [])
    equal(pool.snapshot(), before)
    for address in addresses:
        torch._C._cuda_cudaCachingAllocator_raw_delete(address)


def a_refusal_is_tried_again_with_the_cache_empty():
    pool = new_pool()
    held = torch.cuda.memory_reserved()
    filled(GIB, 1)
    refusals.append(True)
    holds(inside(pool, 16 * MIB, 2), 2)
    at_most(torch.cuda.memory_reserved(), held + 64 * MIB)
    refusals.extend([True, True])
    with raises(torch.OutOfMemoryError, "Tried to allocate 32.00 MiB"):
        inside(pool, 32 * MIB)
    holds(inside(pool, 32 * MIB, 3), 3)


def the_fraction_covers_the_segments_and_they_can_be_lent():
    pool = new_pool(use_on_oom=True)
    fraction = (torch.cuda.memory_reserved() + 257 * MIB) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        filled(200 * MIB, 1)
        block = inside(pool, 200 * MIB)
        equal(torch.cuda.get_per_process_memory_fraction(), fraction)
        with raises(torch.OutOfMemoryError):
            filled(100 * MIB, 1)
        with raises(torch.OutOfMemoryError):
            inside(pool, 100 * MIB)
        address = block.data_ptr()
        del block
        equal(filled(100 * MIB, 1).data_ptr(), address)
        del pool
        holds(filled(200 * MIB, 2), 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def no_split_gives_each_tensor_an_allocation():
    for source in (None, allocator):
        pool = torch.cuda.MemPool(source, no_split=True)
        blocks = [inside(pool, size) for size in (1000, 1000, 3 * MIB, 3 * MIB)]
        equal([allocation_of(block).start for block in blocks], [span(block).start for block in blocks])
        equal([len(segment["blocks"]) for segment in pool.snapshot()], [1] * 4)
        del blocks


def one_rank():
    if not dist.is_initialized():
        store, device = f"file://{tempfile.mkdtemp()}/store", torch.device("cuda", 0)
        dist.init_process_group("nccl", init_method=store, rank=0, world_size=1, device_id=device)
    return dist.group.WORLD


def nccl_registers_old_and_new_segments():
    backend = one_rank()._get_backend(torch.device("cuda"))
    # NCCL's own allocator is offered only on GPUs with multicast.
    pool = torch.cuda.MemPool(allocator)
    old = inside(pool, 16 * MIB, 1)
    backend.register_mem_pool(pool)
    new = inside(pool, 32 * MIB, 2)
    for block, value in ((old, 1), (new, 2)):
        dist.all_reduce(block)
        holds(block, value)
    # This raises for a segment that was not registered.
    backend.deregister_mem_pool(pool)


def symmetric_memory_is_found_by_its_address():
    import torch.distributed._symmetric_memory as symmetric

    for value in (1, 2):
        tensor = symmetric.empty(1024, device="cuda").fill_(value)
        handle = symmetric.rendezvous(tensor, one_rank())
        holds(handle.get_buffer(0, (1024,), tensor.dtype), value)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_on_ebbflow(
        snapshots_and_counters_show_the_real_segments,
        a_tensor_outlives_its_pool,
        random_blocks_never_overlap_and_merge_again,
        only_its_own_stream_reuses_a_block,
        a_recorded_block_waits_for_its_user,
        a_graph_is_captured_into_the_pool,
        the_pool_is_used_in_the_middle_of_a_capture,
        a_checkpoint_brings_blocks_back,
        a_refusal_is_tried_again_with_the_cache_empty,
        the_fraction_covers_the_segments_and_they_can_be_lent,
        no_split_gives_each_tensor_an_allocation,
        nccl_registers_old_and_new_segments,
        symmetric_memory_is_found_by_its_address,
    )
