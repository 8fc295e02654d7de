"""Private pools: those of CUDA graphs, and MemPool."""

import ebbflow
import torch
from harness import GIB, MIB, at_most, equal, filled, headroom, holds, overlap, raises, run_on_ebbflow, settle, span

SIZE = 128 * MIB
# Small blocks that PyTorch keeps for itself can pin a page.
SLACK = 32 * MIB


def capture(source, pool=None):
    """A graph that computes source + 2, its output, and the addresses of its freed temporary."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        temporary = source + 1
        output = temporary + 1
        addresses = span(temporary)
        del temporary
    return graph, output, addresses


def a_graph_keeps_its_addresses_and_then_returns_them():
    source = filled(SIZE, 0)
    held = settle()
    graph, output, addresses = capture(source)
    settle()
    ebbflow.trim()
    outside = [filled(SIZE, 200) for _ in range(8)]
    assert not any(overlap(span(block), addresses) for block in outside)
    for value in range(50):
        source.fill_(value)
        graph.replay()
        holds(output, value + 2)
    while outside:
        holds(outside.pop(), 200)
    del graph, output
    at_most(settle(), held + SLACK)


def graphs_share_a_pool():
    source = filled(SIZE, 1)
    held = settle()
    pool = torch.cuda.graph_pool_handle()
    first, middle, _ = capture(source, pool)
    second, output, addresses = capture(middle, pool)
    # Two outputs and one temporary that both graphs use.
    at_most(settle(), held + 3 * SIZE + 2 * SLACK)
    first.replay()
    second.replay()
    holds(output, 5)
    del first
    settle()
    outside = filled(4 * SIZE, 200)
    assert not overlap(span(outside), addresses)
    middle.fill_(10)
    second.replay()
    holds(output, 12)
    holds(outside, 200)
    del second, middle, output, outside
    at_most(settle(), held + SLACK)


def an_output_outlives_its_graph():
    source = filled(SIZE, 1)
    held = settle()
    graph, output, _ = capture(source)
    graph.replay()
    torch.cuda.synchronize()
    del graph
    settle()
    holds(filled(4 * SIZE, 200), 200)
    holds(output, 3)
    del output
    at_most(settle(), held + SLACK)


def capture_a_fork(source, pool=None):
    """A graph that computes 2 * source + 12 on two streams, and its output."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        main = torch.cuda.current_stream()
        shared = source + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            branch = shared + 1
        shared.record_stream(side)
        del shared
        trunk = source + 10
        main.wait_stream(side)
        return graph, trunk + branch


def a_capture_may_fork_to_another_stream():
    source = filled(SIZE, 1)
    graph, output = capture_a_fork(source)
    graph.replay()
    holds(output, 14)


def running_out_of_memory_in_a_capture_is_recoverable():
    source = filled(MIB, 1)
    held = settle()
    with headroom(GIB):
        graph = torch.cuda.CUDAGraph()
        with raises(torch.OutOfMemoryError), torch.cuda.graph(graph):
            filled(SIZE, 1)
            filled(2 * GIB, 1)
        del graph
        at_most(settle(), held + SLACK)
        graph, output, _ = capture(source)
        graph.replay()
        holds(output, 3)


def a_ruined_capture_leaves_the_pool_usable():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    held = settle()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        filled(SIZE, 1)
        with raises(RuntimeError, "captur"):
            stream.synchronize()
        with raises(RuntimeError, "captur"):
            graph.capture_end()
        del graph
        holds(filled(4 * SIZE, 9), 9)
    # PyTorch never releases a ruined capture's pool, but later blocks must not land in it.
    at_most(settle(), held + SIZE + SLACK)
    source = filled(MIB, 1)
    graph, output, _ = capture(source)
    graph.replay()
    holds(output, 3)


def a_capture_that_is_routed_anew_stays_announced():
    source, device = filled(MIB, 1), torch.cuda.current_device()
    settle()
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.graph(graph, pool=pool):
        first = source + 1
        # What later releases do at the end of a conditional node.
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_beginAllocateCurrentStreamToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
        with raises(ebbflow.Error, "capture"):
            ebbflow.compact(device=device)
        second = first + 1
    graph.replay()
    holds(second, 3)
    ebbflow.compact(device=device)


def a_mem_pool_keeps_its_memory_to_itself():
    held = settle()
    pool = torch.cuda.MemPool()
    equal(pool.use_count(), 1)
    with torch.cuda.use_mem_pool(pool):
        equal(pool.use_count(), 2)
        block = filled(SIZE, 1)
    equal(pool.use_count(), 1)
    addresses = span(block)
    live = [b for segment in pool.snapshot() for b in segment["blocks"] if b["state"] == "active_allocated"]
    equal([b["address"] for b in live], [addresses.start])
    del block
    outside = filled(SIZE, 2)
    assert not overlap(span(outside), addresses)
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        block = filled(SIZE, 3)
    equal(torch.cuda.memory_reserved(), reserved)
    holds(block, 3)
    holds(outside, 2)
    del block, outside, pool
    at_most(settle(), held + SLACK)


def a_mem_pool_lends_its_memory_only_if_asked_to():
    for use_on_oom in (False, True):
        with headroom(GIB):
            pool = torch.cuda.MemPool(use_on_oom=use_on_oom)
            with torch.cuda.use_mem_pool(pool):
                filled(768 * MIB, 1)
            if use_on_oom:
                holds(filled(512 * MIB, 2), 2)
            else:
                with raises(torch.OutOfMemoryError):
                    filled(512 * MIB, 2)
            del pool


def dropping_a_mem_pool_releases_that_pool_only():
    held = settle()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        filled(SIZE, 1)
    private = torch.cuda.memory_reserved() - held
    filled(4 * SIZE, 2)
    reserved = torch.cuda.memory_reserved()
    torch.cuda._sleep(100_000_000)
    del pool
    at_most(SIZE, private)
    equal(torch.cuda.memory_reserved(), reserved - private)


def a_graph_dropped_during_a_capture_lets_go_of_its_pinned_blocks():
    def pinned():
        torch.cuda.synchronize()
        torch._C._host_emptyCache()
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    target, before = filled(SIZE, 0), pinned()
    source = torch.ones(SIZE, dtype=torch.uint8, pin_memory=True)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        target.copy_(source, non_blocking=True)
    del source
    at_most(SIZE, pinned())
    with torch.cuda.graph(second, capture_error_mode="relaxed"):
        target += 1
        del first
    at_most(pinned(), before + SLACK)


if __name__ == "__main__":
    run_on_ebbflow(
        a_graph_keeps_its_addresses_and_then_returns_them,
        graphs_share_a_pool,
        an_output_outlives_its_graph,
        a_capture_may_fork_to_another_stream,
        a_capture_that_is_routed_anew_stays_announced,
        a_mem_pool_keeps_its_memory_to_itself,
        a_mem_pool_lends_its_memory_only_if_asked_to,
        dropping_a_mem_pool_releases_that_pool_only,
        a_graph_dropped_during_a_capture_lets_go_of_its_pinned_blocks,
        running_out_of_memory_in_a_capture_is_recoverable,
        # Last, because PyTorch's random generator does not recover from it.
        a_ruined_capture_leaves_the_pool_usable,
    )
