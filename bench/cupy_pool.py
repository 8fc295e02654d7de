#!/usr/bin/env python3
"""Times warm allocations through CuPy's allocator on GPU 0, on ebbflow and on CuPy's own pool, and prints the table."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy
import ebbflow
from tables import print_hardware, print_table

CALLS = 20_000
LIVE = 1000


def one_block() -> None:
    alloc = cupy.cuda.alloc
    for _ in range(CALLS):
        alloc(4096)


def one_array() -> None:
    empty = cupy.empty
    for _ in range(CALLS):
        empty(1024, "f")


def mixed_blocks() -> Callable[[], None]:
    """Replaces random ones of many live blocks, with sizes from 512 bytes to 4 MiB."""
    dice = random.Random(0)
    steps = [(dice.randrange(LIVE), int(2 ** dice.uniform(9, 22))) for _ in range(CALLS)]

    def run() -> None:
        alloc, live = cupy.cuda.alloc, [None] * LIVE
        for place, size in steps:
            live[place] = alloc(size)

    return run


def nanoseconds(job: Callable[[], None], allocator: Any) -> float:
    """For one allocation and its free."""
    with cupy.cuda.using_allocator(allocator):
        start = time.perf_counter_ns()
        job()
        return (time.perf_counter_ns() - start) / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="how often each is timed, in turn")
    rounds = parser.parse_args().rounds
    ebbflow.cupy.install()
    allocators = [cupy.cuda.get_allocator(), cupy.cuda.MemoryPool().malloc]
    jobs = {"`alloc`, 4 KiB": one_block, "`alloc`, mixed sizes": mixed_blocks(), "`cupy.empty`": one_array}
    rows = []
    for place, stream in (("null", cupy.cuda.Stream.null), ("created", cupy.cuda.Stream(non_blocking=True))):
        for name, job in jobs.items():
            with stream:
                times = [[nanoseconds(job, allocator) for allocator in allocators] for _ in range(3 + rounds)][3:]
            ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
            rows.append([name, place, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"])
    print_table("An allocation and its free (ns)", ["Call", "Stream", "ebbflow", "CuPy's pool", "Ratio"], rows)
    print(f"\nCuPy {cupy.__version__}")
    print_hardware()


if __name__ == "__main__":
    main()
