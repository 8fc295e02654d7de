"""`pin_memory` on the pinned pool."""

import gc
import multiprocessing
import os

import torch
from harness import MIB, at_most, equal, holds, run_on_ebbflow

STALL_CYCLES = 400_000_000


def pinned(size, value):
    return torch.full((size,), value, dtype=torch.uint8, pin_memory=True)


def held_after_trim():
    gc.collect()
    torch._C._host_emptyCache()
    return torch.cuda.host_memory_stats()["allocated_bytes.current"]


def sizes_are_not_rounded_to_a_power_of_two():
    size = 129 * MIB + MIB // 2
    tensors = [pinned(size, value) for value in range(4)]
    assert all(tensor.is_pinned() for tensor in tensors)
    at_most(4 * size, held_after_trim())
    at_most(held_after_trim(), int(4 * size * 1.02))
    holds(tensors[3].cuda(non_blocking=True), 3)
    del tensors
    equal(held_after_trim(), 0)


def a_dropped_tensor_is_not_reused_under_its_upload():
    side = torch.cuda.Stream()
    external = torch.cuda.ExternalStream(side.cuda_stream)
    for stream in (torch.cuda.default_stream(), side, external):
        for size in (40_000, 16 * MIB):
            source = pinned(size, 1)
            with torch.cuda.stream(stream):
                target = torch.empty(size - 8, dtype=torch.uint8, device="cuda")
                torch.cuda._sleep(STALL_CYCLES)
                target.copy_(source[8:], non_blocking=True)
                del source
                others = [pinned(size, 2) for _ in range(3)]
                holds(target, 1)
            holds(others[0], 2)


def a_dropped_tensor_is_not_reused_under_its_download():
    source = torch.full((MIB,), 7, dtype=torch.uint8, device="cuda")
    target = pinned(MIB, 0)
    torch.cuda._sleep(STALL_CYCLES)
    target.copy_(source, non_blocking=True)
    del target
    others = [pinned(MIB, 2) for _ in range(3)]
    torch.cuda.synchronize()
    for other in others:
        holds(other, 2)


def a_graph_keeps_the_pinned_memory_that_it_copies():
    source, target = pinned(4 * MIB, 5), torch.zeros(4 * MIB, dtype=torch.uint8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.copy_(source, non_blocking=True)
    del source
    held_after_trim()
    others = [pinned(4 * MIB, 9) for _ in range(3)]
    graph.replay()
    holds(target, 5)
    del graph, others
    equal(held_after_trim(), 0)


def a_forked_child_reads_it_and_the_parent_keeps_its_pages():
    tensor = pinned(4 * MIB, 3)
    view = tensor.numpy()
    ours, theirs = multiprocessing.Pipe()
    child = os.fork()
    if child == 0:
        theirs.send(int(view[-1]))
        theirs.recv()
        os._exit(int(view[-1]))
    theirs.close()
    equal(ours.recv(), 3)
    # The child shares the memory, as it does under PyTorch's allocator.
    view[:] = 4
    ours.send(None)
    equal(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 4)
    holds(tensor.cuda(non_blocking=True), 4)


if __name__ == "__main__":
    run_on_ebbflow(
        sizes_are_not_rounded_to_a_power_of_two,
        a_dropped_tensor_is_not_reused_under_its_upload,
        a_dropped_tensor_is_not_reused_under_its_download,
        a_graph_keeps_the_pinned_memory_that_it_copies,
        a_forked_child_reads_it_and_the_parent_keeps_its_pages,
    )
