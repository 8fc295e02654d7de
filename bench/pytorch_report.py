"""The file of PyTorch results, and the tables made from it."""

import itertools
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from pytorch_jobs import ALLOCATORS, LIBRARIES, OUT_OF_MEMORY, Job, Repeat, Result
from tables import print_table

LIMIT_RATIO = 1.04
MISSING = "not run"


class Results:
    """One JSON line per process. Where a job was run again, the newest counts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self.all = [
            Result(Job(**r["job"]), [Repeat(**x) for x in r["repeats"]], r["error"], r["machine"]) for r in rows
        ]

    def add(self, result: Result) -> None:
        self.all.append(result)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")

    def of(self, workload: str, allocator: str) -> list[Result]:
        return [r for r in reversed(self.all) if (r.job.workload, r.job.allocator) == (workload, allocator)]

    def unlimited(self, workload: str, allocator: str) -> list[Result]:
        return [r for r in self.of(workload, allocator) if not r.job.limit and r.repeats]

    def first_run(self, workload: str, allocator: str) -> Repeat | None:
        return next((r.repeats[0] for r in self.unlimited(workload, allocator)), None)

    def timed(self, workload: str, allocator: str, repeats: int) -> Result | None:
        found = self.unlimited(workload, allocator)
        return next((r for r in found if r.job.timed and not r.error and len(r.repeats) >= repeats), None)

    def limited(self, workload: str, allocator: str) -> Result | None:
        return next((r for r in self.of(workload, allocator) if r.job.limit), None)


def step_ms(repeats: Sequence[Repeat]) -> list[float]:
    """Each repeat's mean step, leaving out the first step, which builds the model."""
    return [1000 * statistics.mean(repeat.seconds[1:]) for repeat in repeats]


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    """The largest relative difference at any step."""
    gaps = [abs(a - b) / max(abs(a), abs(b)) for a, b in zip(first, second, strict=True) if a != b]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps, default=0.0)


def print_grid(title: str, cell: Callable[[str, str], str]) -> None:
    """A row per workload and a column per allocator, leaving out rows with nothing in them."""
    rows = [[workload, *(cell(workload, allocator) for allocator in ALLOCATORS)] for workload in LIBRARIES]
    if rows := [row for row in rows if set(row[1:]) != {MISSING}]:
        print_table(title, ["Workload", *ALLOCATORS], rows)


def print_memory(results: Results) -> None:
    def ratio(workload: str, allocator: str) -> str:
        run, default = results.first_run(workload, allocator), results.first_run(workload, "default")
        live = run.live if run and allocator != "cudaMallocAsync" else default and default.live
        return f"{run.held / live:.3f}" if run and live else MISSING

    def mebibytes(workload: str, allocator: str) -> str:
        run = results.first_run(workload, allocator)
        return f"{run.held >> 20:,}" + (f" ({run.live >> 20:,})" if run.live else "") if run else MISSING

    print_grid("Held ÷ live at the peak of the first run in a fresh process", ratio)
    print("\nLive is the peak of requested bytes. cudaMallocAsync reports none, so it is given the default's.")
    print_grid("Peak held (and live) MiB in that run", mebibytes)


def print_time(results: Results, count: int) -> None:
    def time(workload: str, allocator: str) -> str:
        result, default = results.timed(workload, allocator, count), results.timed(workload, "default", count)
        if not result:
            return MISSING
        steps = step_ms(result.repeats[:count])
        text = f"{statistics.median(steps):.2f} ({min(steps):.2f} to {max(steps):.2f})"
        if default and allocator != "default":
            text += f", {statistics.median(steps) / statistics.median(step_ms(default.repeats[:count])):.3f} ×"
        return text

    def ratio(workload: str, allocator: str) -> str:
        result = results.timed(workload, allocator, count)
        source = results.timed(workload, "default", count) if allocator == "cudaMallocAsync" else result
        live = source and source.repeats[count - 1].live
        return f"{result.repeats[count - 1].held / live:.3f}" if result and live else MISSING

    print_grid(f"Warm step in ms: median (range) of {count} repeats in a process, and ÷ the default's", time)
    print_grid(f"Held ÷ live at the peak of all {count} repeats", ratio)
    timed = filter(None, (results.timed(workload, "ebbflow", count) for workload in LIBRARIES))
    if rows := [[r.job.workload, *(f"{x.pages_remapped:,}" for x in r.repeats[:count])] for r in timed]:
        print_table("Pages that ebbflow remapped in each repeat", ["Workload", *map(str, range(1, count + 1))], rows)


def print_agreement(results: Results) -> None:
    rows = []
    for workload in LIBRARIES:
        ours, theirs = (
            [repeat.values for result in results.unlimited(workload, allocator) for repeat in result.repeats]
            for allocator in ("ebbflow", "default")
        )
        if not ours or len(theirs) < 2:
            continue
        spread = max(distance(*pair) for pair in itertools.combinations(theirs, 2))
        gaps = [distance(*pair) for pair in itertools.product(ours, theirs)]
        if max(gaps) == 0:
            verdict = "identical bits"
        elif spread > 0 and statistics.median(gaps) <= spread < math.inf:
            verdict = "within the spread" if max(gaps) <= spread else "median within the spread"
        else:
            verdict = "DIFFERENT"
        figures = (f"{figure:.1e}" if figure else "0" for figure in (spread, statistics.median(gaps), max(gaps)))
        rows.append([workload, f"{len(ours)}, {len(theirs)}", *figures, verdict])
    if rows:
        header = ["Workload", "Runs (ebbflow, default)", "Default to default, worst", "ebbflow to default, median"]
        print_table("Largest relative difference at any step between two runs", [*header, "worst", "Verdict"], rows)


def print_limit(results: Results) -> None:
    def outcome(workload: str, allocator: str) -> str:
        result = results.limited(workload, allocator)
        if not result or not result.job.limit:
            return MISSING
        if result.error:
            return f"{OUT_OF_MEMORY if result.error == OUT_OF_MEMORY else 'failed'} in run {len(result.repeats) + 1}"
        step = statistics.median(step_ms(result.repeats))
        text = f"{step:.2f}"
        if free := results.timed(workload, allocator, result.job.repeats):
            text += f", {step / statistics.median(step_ms(free.repeats[: result.job.repeats])):.3f} ×"
        if (held := result.repeats[-1].held) > result.job.limit:
            text += f" (held {held / result.job.limit:.2f} × the limit)"
        return text

    print_grid(f"Under a limit of {LIMIT_RATIO} × the default's live: median step in ms, and ÷ that with none", outcome)


def print_report(results: Results, repeats: int) -> None:
    print("Measured on:", "; ".join(sorted({result.machine for result in results.all if result.machine})))
    print_memory(results)
    print_time(results, repeats)
    print_agreement(results)
    print_limit(results)
    for result in results.all:
        if result.error and not (result.job.limit and result.error == OUT_OF_MEMORY):
            print(f"\nFailed: {result.job}: {result.error}")
