#!/usr/bin/env python3
"""Runs the patterns in shapes.py as PyTorch tensors, on ebbflow and on expandable segments, and prints the tables.

Needs an idle GPU with 24 GiB, except for the part `sim`, which needs only the `ebbflow` command.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import shapes
from pytorch_jobs import SPAWN, select_allocator
from replay import TRACES
from tables import print_hardware, print_table

ARMS = ["ebbflow", "expandable"]
LEAST_AT_GIB = 4
# These have more blocks when they are larger. The rest have larger ones.
SCALED = ["cache_small", "cache_large", "tide"]


def least_that_works(works: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """By bisection. Infinite if not even `high` does."""
    top = high
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (low, middle) if works(middle) else (middle, high)
    return high if high < top or works(top) else math.inf


def replay_on_sim(log: str, limit: float | None, settings: str = "") -> dict[str, float] | None:
    """The figures, if it fits."""
    command = ["ebbflow", "replay", log, "--device=sim", "--json", *([f"--limit={int(limit)}"] if limit else [])]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "EBBFLOW_CONF": settings})
    if done.returncode and "out of memory" not in done.stderr:
        sys.exit(done.stderr)
    return None if done.returncode else json.loads(done.stdout)


@contextmanager
def on_sim(steps: list[tuple[int, int]]) -> Iterator[Callable[[float | None], dict[str, float] | None]]:
    """Gives a function that replays `steps` under a limit ÷ live."""
    live, sizes = shapes.peak_live(steps), dict[int, int]()
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as log:
        log.write("Thread,Time,Action,Pointer,Size,Stream\n")
        for block, size in steps:
            sizes[block] = size or sizes[block]
            log.write(f"1,00:00:00.000000,{'allocate' if size else 'free'},{(block + 1) << 12:#x},{sizes[block]},0\n")
        log.flush()
        yield lambda ratio: replay_on_sim(log.name, ratio and live * ratio)


def in_chunks(trace: Path) -> list[str]:
    """A lower limit can fit where a higher one does not, so this goes down in steps until the first failure."""
    free = replay_on_sim(str(trace), None, "mode=chunks") or {}
    live = free["peak_live_bytes"]
    ratios = (percent / 100 for percent in range(150, 100, -1))
    fitting = itertools.takewhile(lambda ratio: replay_on_sim(str(trace), live * ratio, "mode=chunks"), ratios)
    return [trace.name.split(".")[0], f"{free['peak_held_bytes'] / live:.2f}", f"{min(fitting, default=math.inf):.2f}"]


def memory_on_sim(name: str, seed: int) -> list[str]:
    steps = shapes.requests(name, seed)
    with on_sim(steps) as replay:
        free, least = replay(None) or {}, least_that_works(lambda ratio: replay(ratio) is not None, 1, 1.128, 7)
    held, calls = free["peak_held_bytes"] / free["peak_live_bytes"], free["driver_calls"] * 1000 / len(steps)
    return [name, f"{held:.3f}", f"{calls:.0f}", f"{least:.3f}"]


def scale_on_sim(name: str, seed: int) -> list[str]:
    """Nanoseconds a request, at the usual size and at ten times the blocks and requests."""
    rows = []
    for times in (1, 10):
        with on_sim(shapes.requests(name, seed, shapes.SHAPES[name][2] * times, times)) as replay:
            runs = [[replay(ratio) for _ in range(3)] for ratio in (None, 1.10, 1.06)]
        rows.append([min(run["ns_per_call"] if run else math.inf for run in three) for three in runs])
    return [name, *(f"{usual:,.0f}, {large:,.0f}" for usual, large in zip(*rows, strict=True))]


def as_tensors(steps: list[tuple[int, int]], limit: int | None = None) -> float | None:
    """Returns the seconds that it took, or None if it ran out of memory."""
    import torch

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1] if limit else 1.0)
    live, device, start = {}, torch.device("cuda"), time.perf_counter()
    try:
        for block, size in steps:
            if size:
                live[block] = torch.empty(size, dtype=torch.uint8, device=device)
            else:
                del live[block]
    except torch.OutOfMemoryError:
        return None
    return time.perf_counter() - start


def with_room(name: str, seed: int) -> tuple[float, float]:
    """Microseconds a request, growth included, and held ÷ live."""
    import torch

    steps = shapes.requests(name, seed)
    seconds = as_tensors(steps) or math.inf
    return seconds * 1e6 / len(steps), torch.cuda.max_memory_reserved() / shapes.peak_live(steps)


def least_limit(name: str, seed: int) -> float:
    steps = shapes.requests(name, seed, LEAST_AT_GIB, share=1 if name == "growing" else 0.2)
    live = shapes.peak_live(steps)
    return least_that_works(lambda ratio: as_tensors(steps, int(live * ratio)) is not None, 1, 1.32, 5)


def graph_cycle() -> float:
    """The median milliseconds to capture a small network's forward pass, replay it and destroy it."""
    import torch

    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(1024, 4096), torch.nn.Linear(4096, 1024))]
    model, x = torch.nn.Sequential(*layers).cuda().requires_grad_(False), torch.ones(4096, 1024, device="cuda")
    model(x)
    times = []
    for _ in range(40):
        torch.cuda.synchronize()
        start, graph = time.perf_counter(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = model(x)
        graph.replay()
        del graph, y
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def start(allocator: str) -> None:
    select_allocator(allocator)
    import torch

    torch.zeros(1, device="cuda")


def main() -> None:
    parts = ["sim", "time", "graph", "least"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    chosen, seed, names = set(arguments.parts), arguments.seed, list(shapes.SHAPES)
    if not chosen <= set(parts):
        parser.error(f"choose from {', '.join(parts)}")
    if "sim" in chosen:
        header = ["Shape", "Held ÷ live", "Driver calls in 1,000 requests", "Least limit ÷ live"]
        print_table("On sim", header, [memory_on_sim(name, seed) for name in names])
        header = ["Shape", "No limit", "Limit 1.10 × live", "Limit 1.06 × live"]
        print_table(
            "ns a request on sim: the usual size, ten times the blocks",
            header,
            [scale_on_sim(name, seed) for name in SCALED],
        )
        print_table("Chunk mode on sim", ["Trace", "Held ÷ live", "Least limit ÷ live"], map(in_chunks, TRACES))
    if chosen == {"sim"}:
        return
    print_hardware()
    arms = [ProcessPoolExecutor(1, SPAWN, start, (arm,)) for arm in ARMS]
    for ready in [arm.submit(int) for arm in arms]:
        ready.result()
    if "time" in chosen:
        results = {name: [arm.submit(with_room, name, seed).result() for arm in arms] for name in names}
        rows = [[name, *(f"{us:.1f} ({held:.3f})" for us, held in row)] for name, row in results.items()]
        print_table("µs a request (held ÷ live)", ["Shape", *ARMS], rows)
    if "graph" in chosen:
        row = [f"{arm.submit(graph_cycle).result():.2f}" for arm in arms]
        print_table("Capture, replay and destroy a graph (ms)", ARMS, [row])
    if "least" in chosen:
        pending = {name: [arm.submit(least_limit, name, seed) for arm in arms] for name in names}
        rows = [[name, *(f"{least.result():.2f}" for least in row)] for name, row in pending.items()]
        print_table(f"Least limit ÷ live, at {LEAST_AT_GIB} GiB", ["Shape", *ARMS], rows)


if __name__ == "__main__":
    main()
