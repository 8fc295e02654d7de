"""PyTorch's allocator settings: a fraction of 0.02, and the superseded keys given as the argument."""

import sys
import warnings

import ebbflow
import torch
from harness import MIB, at_most, equal, filled, holds, is_on_ebbflow, raises, run


def superseded_keys_are_noted_once():
    keys = [setting.split(":")[0] for setting in sys.argv[1].split(",")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            ebbflow.torch.install()
            holds(filled(MIB, 1), 1)
    notes = [str(warning.message) for warning in caught if any(key in str(warning.message) for key in keys)]
    equal(len(notes), 1)
    assert all(key in notes[0] for key in keys), notes


def the_fraction_is_a_cap():
    cap = int(0.02 * torch.cuda.mem_get_info()[1])
    holds(filled(cap // 2, 1), 1)
    with raises(torch.OutOfMemoryError):
        filled(cap + 64 * MIB, 1)
    at_most(ebbflow.stats().peak_held_bytes, cap)
    assert abs(torch.cuda.get_per_process_memory_fraction() - 0.02) < 1e-6


def counters_and_graphs_use_the_pool():
    before = torch.accelerator.memory_allocated()
    source = filled(8 * MIB, 1)
    equal(torch.accelerator.memory_allocated(), before + 8 * MIB)
    equal(torch.cuda.memory_allocated(), before + 8 * MIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source + 1
    for value in (2, 3):
        source.fill_(value)
        graph.replay()
        holds(output, value + 1)


if __name__ == "__main__":
    run(superseded_keys_are_noted_once, is_on_ebbflow, the_fraction_is_a_cap, counters_and_graphs_use_the_pool)
