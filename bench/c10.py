#!/usr/bin/env python3
"""Times allocations and frees on the path that a tensor takes, under ebbflow and under PyTorch's own allocator.

Needs GPU 0, g++ and ebbflow with its `torch` extra. Each allocator has a process of its own.
"""

import argparse
import csv
import ctypes
import gzip
import json
import os
import statistics
import subprocess
import sys
from array import array
from pathlib import Path

from replay import BUILD, TRACES, build_peer, print_trace_table
from tables import print_hardware

# Name: PYTORCH_ALLOC_CONF.
ALLOCATORS = {"ebbflow": "", "PyTorch": "", "PyTorch expandable": "expandable_segments:True"}
BATCH, PASSES, FIRST_WARM_PASS = 256, 8, 3


def read(trace: Path) -> tuple["array[int]", int]:
    """The slot, stream and bytes of each event as `peers/c10.cpp` wants them, and the number of streams."""
    events, vacant = array("Q"), list[int]()
    live: dict[str, int] = {}
    streams: dict[str, int] = {}
    with gzip.open(trace, "rt") if trace.suffix == ".gz" else trace.open() as lines:
        for row in csv.DictReader(lines):
            if row["Action"] == "allocate" and int(row["Size"]) > 0:
                slot = live[row["Pointer"]] = vacant.pop() if vacant else len(live)
                events.extend((slot, streams.setdefault(row["Stream"], len(streams)), int(row["Size"])))
            elif row["Action"] == "free" and row["Pointer"] in live:
                vacant.append(live.pop(row["Pointer"]))
                events.extend((vacant[-1], 0, 0))
    return events, len(streams)


def time_trace(trace: Path) -> dict[str, float]:
    """Replays a trace on the allocator in place."""
    import torch

    events, stream_count = read(trace)
    count = len(events) // 3
    streams = (ctypes.c_int64 * stream_count)(*(torch.cuda.Stream().stream_id for _ in range(stream_count)))
    times = (ctypes.c_double * -(-count // BATCH))()
    replay = ctypes.CDLL(str(BUILD / "c10.so")).replay
    replay.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    passes = []
    for _ in range(PASSES):
        replay(events.buffer_info()[0], count, streams, BATCH, times)
        torch.cuda.synchronize()
        passes.append(list(times))
    torch.cuda.empty_cache()
    warm = passes[FIRST_WARM_PASS:]
    return {
        "warm_median_ns": statistics.median(time for each in warm for time in each[: count // BATCH]) / BATCH,
        "warm_mean_ns": statistics.mean(map(sum, warm)) / count,
    }


def work(allocator: str, traces: list[Path]) -> None:
    import ebbflow
    import torch

    if allocator == "ebbflow":
        ebbflow.torch.install()
    if (torch.cuda.get_allocator_backend() == "ebbflow") != (allocator == "ebbflow"):
        sys.exit("run this with plain python, so that each process has the allocator that it is named after")
    torch.cuda.synchronize()
    print(json.dumps([time_trace(trace) for trace in traces]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, default=TRACES, help="RMM logs (default: those in traces/)")
    parser.add_argument("--worker", choices=ALLOCATORS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker, arguments.traces)
    BUILD.mkdir(parents=True, exist_ok=True)
    build_peer("c10", BUILD)
    print_hardware()
    results: dict[Path, dict[str, dict[str, float]]] = {trace: {} for trace in arguments.traces}
    for allocator, settings in ALLOCATORS.items():
        environment = {**os.environ, "PYTORCH_ALLOC_CONF": settings, "PYTORCH_CUDA_ALLOC_CONF": settings}
        output = subprocess.check_output([sys.executable, __file__, "--worker", allocator, *results], env=environment)
        for row, figures in zip(results.values(), json.loads(output), strict=True):
            row[allocator] = figures
    for key in ("warm_median_ns", "warm_mean_ns"):
        print_trace_table(key, list(ALLOCATORS), results)


if __name__ == "__main__":
    main()
