"""Statistics, limits and running out of memory."""

import re

import ebbflow
import torch
from harness import (
    GIB,
    MIB,
    allocation_of,
    at_most,
    equal,
    filled,
    headroom,
    holds,
    raises,
    run_on_ebbflow,
    settle,
    span,
)


def check_counters(api):
    held = settle()
    api.reset_peak_memory_stats()
    before = api.memory_allocated()
    block = filled(GIB, 1)
    equal(api.memory_allocated(), before + GIB)
    at_most(before + GIB, api.memory_reserved())
    equal(api.memory_reserved(), ebbflow.stats().held_bytes)
    del block
    equal(api.memory_allocated(), before)
    equal(api.max_memory_allocated(), before + GIB)
    at_most(GIB, api.memory_reserved())
    torch.cuda.synchronize()
    api.empty_cache()
    at_most(api.memory_reserved(), held)
    at_most(GIB, api.max_memory_reserved())
    api.reset_peak_memory_stats()
    equal(api.max_memory_allocated(), before)
    equal(api.max_memory_reserved(), api.memory_reserved())
    at_most(GIB, ebbflow.stats().peak_live_bytes)
    api.reset_accumulated_memory_stats()
    equal(api.memory_stats()["allocated_bytes.all.allocated"], 0)


def cuda_counters():
    check_counters(torch.cuda)


def accelerator_counters():
    check_counters(torch.accelerator)
    equal(torch.accelerator.get_memory_info()[1], torch.cuda.mem_get_info()[1])


def stats_count_requested_and_rounded_bytes():
    settle()
    before = torch.cuda.memory_stats()

    def change(key):
        return torch.cuda.memory_stats()[key] - before[key]

    blocks = [filled(1000, 1), filled(8 * MIB, 1), filled(0, 1)]
    equal(change("requested_bytes.all.current"), 8 * MIB + 1000)
    equal(change("allocated_bytes.all.current"), 8 * MIB + 1024)
    equal(change("allocated_bytes.small_pool.current"), 1024)
    equal(change("allocated_bytes.large_pool.current"), 8 * MIB)
    equal(change("active_bytes.all.current"), 8 * MIB + 1024)
    equal(change("allocation.all.current"), 2)
    equal([block.data_ptr() % 512 for block in blocks], [0, 0, 0])
    del blocks
    equal(change("allocation.all.freed"), 2)
    equal(change("requested_bytes.all.current"), 0)


def summary_shows_live_memory():
    settle()
    block = filled(300 * MIB, 1)
    row = next(line for line in torch.cuda.memory_summary().splitlines() if "Allocated memory" in line)
    assert row.split("|")[2].strip() in ("307200 KiB", "300 MiB"), row
    holds(block, 1)


def twice_the_card_is_a_recoverable_error():
    kept = filled(64 * MIB, 7)
    live, failures = torch.cuda.memory_allocated(), torch.cuda.memory_stats()["num_ooms"]
    text = "no error"
    try:
        filled(2 * torch.cuda.mem_get_info()[1], 0)
    except torch.OutOfMemoryError as error:
        text = str(error)
    opening = r"CUDA out of memory\. Tried to allocate \d+\.\d\d GiB\. GPU 0 has a total capacity of \S+ GiB of which"
    assert re.match(opening, text) and "full" not in text, text
    equal(torch.cuda.memory_allocated(), live)
    equal(torch.cuda.memory_stats()["num_ooms"], failures + 1)
    holds(filled(GIB, 3), 3)
    holds(kept, 7)


def scattered_free_memory_serves_one_large_block():
    with headroom(GIB) as limit:
        blocks = []
        with raises(torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 64.00 MiB."):
            for index in range(20):
                blocks.append(filled(64 * MIB, index))
        at_most(15, len(blocks))
        del blocks[1::2]
        holds(filled(320 * MIB, 99), 99)
        for index, block in enumerate(blocks):
            holds(block, 2 * index)
        at_most(torch.cuda.memory_reserved(), limit)


def memory_fraction_is_a_cap():
    settle()
    fraction = GIB / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        assert abs(torch.cuda.get_per_process_memory_fraction() - fraction) < 1e-6
        holds(filled(GIB // 2, 1), 1)
        with raises(torch.OutOfMemoryError):
            filled(2 * GIB, 1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    holds(filled(2 * GIB, 2), 2)


def raw_blocks_are_counted():
    settle()
    before = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(4 * MIB)
    equal(torch.cuda.memory_allocated(), before + 4 * MIB)
    torch.cuda.caching_allocator_delete(address)
    equal(torch.cuda.memory_allocated(), before)


def cudnn_benchmark_tunes_with_and_without_room():
    torch.backends.cudnn.allow_tf32 = False
    # Each size is a shape that has not been tuned yet.
    for size, room in ((48, 4 * GIB), (56, 256 * MIB)):
        layer, images = torch.nn.Conv2d(16, 32, 3, padding=1), torch.randn(8, 16, size, size)
        expected = layer(images)
        (expected_gradient,) = torch.autograd.grad(expected.square().mean(), layer.weight)
        torch.backends.cudnn.benchmark = True
        with headroom(room):
            actual = layer.cuda()(images.cuda())
            (gradient,) = torch.autograd.grad(actual.square().mean(), layer.weight)
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(gradient.cpu(), expected_gradient, atol=1e-3, rtol=1e-3)


def with_caching_off_each_block_is_the_drivers():
    cached = filled(MIB, 1)
    held, live = settle(), torch.cuda.memory_allocated()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        block, address = filled(64 * MIB, 2), torch.cuda.caching_allocator_alloc(MIB)
        equal((torch.cuda.memory_reserved(), torch.cuda.memory_allocated()), (held, live))
        equal(allocation_of(block), span(block))
        with raises(torch.OutOfMemoryError, "Tried to allocate 1024.00 GiB"):
            filled(1024 * GIB, 0)
        del cached
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    torch.cuda.caching_allocator_delete(address)
    holds(block, 2)
    equal(torch.cuda.memory_allocated(), live - MIB)


if __name__ == "__main__":
    run_on_ebbflow(
        cuda_counters,
        accelerator_counters,
        stats_count_requested_and_rounded_bytes,
        summary_shows_live_memory,
        twice_the_card_is_a_recoverable_error,
        scattered_free_memory_serves_one_large_block,
        memory_fraction_is_a_cap,
        raw_blocks_are_counted,
        cudnn_benchmark_tunes_with_and_without_room,
        with_caching_off_each_block_is_the_drivers,
    )
