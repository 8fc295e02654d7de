#!/usr/bin/env python3
"""Runs real PyTorch workloads on ebbflow and on PyTorch's three allocators, and prints the tables for the docs.

Needs an idle GPU and `pip install torch torchvision transformers peft timm torch_geometric`.
Each process's result is appended to a file, so the parts can be run separately and reported together.
"""

import argparse
import itertools
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytorch_jobs import ALLOCATORS, LIBRARIES, OUT_OF_MEMORY, Job, Worker
from pytorch_report import LIMIT_RATIO, Results, print_report
from tables import print_hardware

PARTS = ["memory", "time", "limit"]
TIMED = ["gpt2_train", "llama_generate", "gnn_sampled", "bert_streams"]
LIMITED = ["lora_varlen", "gnn_sampled"]
# GiB set aside for a job, context included: on the default allocator, and on the others. An allocator that runs
# short flushes its cache and looks better than it is. bert_streams and resnet_train are left out, and run alone,
# because timing decides what the first holds and which algorithms the second picks.
ROOM = {
    "gpt2_train": (18, 18),
    "lora_varlen": (24, 13),
    "llama_generate": (10, 10),
    "vit_multiscale": (22, 17),
    "gnn_sampled": (42, 18),
}


def free_gibibytes() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) >> 10


class Runner:
    """Runs jobs, as many at once as fit in the card, and records their results."""

    def __init__(self, allocators: list[str], results: Results) -> None:
        self.start = time.monotonic()
        self.results = results
        self.capacity = self.free = free_gibibytes()
        self.changed = threading.Condition()
        self.allocators = allocators
        self.ready: defaultdict[tuple[str, str], list[Worker]] = defaultdict(list)

    def start_workers(self, jobs: list[Job]) -> None:
        """Has a process ready for each job. No import then runs beside a timed job."""
        for (allocator, workload), count in Counter((job.allocator, job.workload) for job in jobs).items():
            workers = self.ready[allocator, workload]
            workers += [Worker(allocator, workload) for _ in range(count - len(workers))]
        for worker in itertools.chain(*self.ready.values()):
            worker.wait()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start:5.0f} s] {text}", file=sys.stderr, flush=True)

    def room(self, job: Job) -> int:
        if job.timed or job.workload not in ROOM:
            return self.capacity
        return min(self.capacity, ROOM[job.workload][job.allocator != "default"])

    def run_one(self, job: Job) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.free >= self.room(job))
            self.free -= self.room(job)
            worker = self.ready[job.allocator, job.workload].pop()
        try:
            result = worker.run(job)
        finally:
            with self.changed:
                self.free += self.room(job)
                self.changed.notify_all()
        notes = [f"held {r.held >> 20:,} MiB, live {r.live >> 20:,} MiB" for r in result.repeats[:1]]
        if job.timed and result.repeats:
            notes.append("warm seconds " + " ".join(f"{sum(r.seconds[1:]):.3f}" for r in result.repeats))
        notes += filter(None, [result.error])
        with self.changed:
            self.results.add(result)
            self.say(f"{job.workload} on {job.allocator}{' under the limit' if job.limit else ''}: {'; '.join(notes)}")

    def run(self, jobs: list[Job]) -> None:
        self.start_workers(jobs)
        together = sorted((job for job in jobs if self.room(job) < self.capacity), key=self.room, reverse=True)
        with ThreadPoolExecutor(len(together) or 1) as threads:
            list(threads.map(self.run_one, together))
        for job in jobs:
            if job not in together:
                self.run_one(job)


def measure_memory(runner: Runner, workloads: list[str], done: list[Job]) -> None:
    """Runs what the timed jobs, whose first repeat serves as well, did not."""
    covered = {(job.workload, job.allocator) for job in done}
    jobs = [Job(w, a) for w in workloads for a in runner.allocators if (w, a) not in covered]
    # The default's run-to-run spread needs more runs, and a second process, since cuDNN tunes once in each.
    runner.run(jobs + [Job(job.workload, "default", repeats=2) for job in jobs if job.allocator == "default"])


def measure_limit(runner: Runner, workload: str, repeats: int) -> None:
    results = runner.results
    if not results.first_run(workload, "default") and "default" in runner.allocators:
        runner.run([Job(workload, "default")])
    default = results.first_run(workload, "default")
    if not default:
        runner.say(f"{workload}: skipped the limit, which needs a run on the default allocator in the results")
        return
    limit = int(LIMIT_RATIO * default.live)
    for allocator in runner.allocators:
        runner.run([Job(workload, allocator, repeats, timed=True, limit=limit)])
        result = results.all[-1]
        # There is no slowdown to measure if it failed, or held more than it was allowed.
        if not result.error and result.repeats[-1].held <= limit and not results.timed(workload, allocator, repeats):
            runner.run([Job(workload, allocator, repeats, timed=True)])


def names(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return text.split(",")

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in (("--workloads", LIBRARIES), ("--allocators", ALLOCATORS), ("--parts", PARTS)):
        parser.add_argument(flag, type=names(choices), default=list(choices), help=f"of {','.join(choices)}")
    parser.add_argument("--time-all", action="store_true", help="time every allocator, not just ebbflow and default")
    parser.add_argument("--repeats", type=int, default=5, help="runs in a timed process (default: 5)")
    parser.add_argument("--limit-repeats", type=int, default=3, help="runs under the limit (default: 3)")
    default = Path(__file__).resolve().parent.parent / "build" / "pytorch.jsonl"
    parser.add_argument("--results", type=Path, default=default, help="appended to (default: build/pytorch.jsonl)")
    parser.add_argument("--report", action="store_true", help="only print the tables from the results")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.limit_repeats) < 1:
        parser.error("repeats must be at least 1")
    if arguments.report and not arguments.results.exists():
        parser.error(f"{arguments.results} does not exist")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    results = Results(arguments.results)
    earlier = len(results.all)
    if not arguments.report:
        print_hardware()
        runner = Runner(arguments.allocators, results)
        timed = []
        if "time" in arguments.parts:
            allocators = [a for a in arguments.allocators if arguments.time_all or a in ("ebbflow", "default")]
            timed = [
                Job(w, a, arguments.repeats, timed=True) for w in arguments.workloads if w in TIMED for a in allocators
            ]
            runner.run(timed)
        if "memory" in arguments.parts:
            measure_memory(runner, arguments.workloads, timed)
        limited = [w for w in arguments.workloads if "limit" in arguments.parts and w in LIMITED]
        # One with the limit and one without.
        runner.start_workers([Job(w, a) for w in limited for a in arguments.allocators] * 2)
        for workload in limited:
            measure_limit(runner, workload, arguments.limit_repeats)
    print_report(results, arguments.repeats)
    if any(r.error and not (r.job.limit and r.error == OUT_OF_MEMORY) for r in results.all[earlier:]):
        sys.exit("some jobs failed")


if __name__ == "__main__":
    main()
