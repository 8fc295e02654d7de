#!/usr/bin/env python3
"""Replays traces against ebbflow and its peers on GPU 0, all called natively, and prints the tables for the docs.

Needs g++ and `pip install torch librmm-cu13 nvidia-cuda-crt`. Each figure comes from a fresh process.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tables import print_hardware, print_table

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "peers"
TRACES = sorted(path for path in (ROOT / "traces").glob("*.csv.gz") if "small" not in path.name)

# Name: the peer's source, and PYTORCH_ALLOC_CONF.
PEERS = {
    "ebbflow from C": ("c", ""),
    "ebbflow's CNMeM": ("cnmem", ""),
    "PyTorch": ("torch", ""),
    "PyTorch expandable": ("torch", "expandable_segments:True"),
    "Driver pool": ("driver", ""),
    "RMM pool": ("rmm", ""),
}
# The sources that call our own C libraries, and how they link.
OURS = {"c": "-lebbflow", "cnmem": "-lcnmem"}
ALLOCATORS = ["ebbflow", *PEERS]
# Key: the title, and the format of a figure.
TRACE_FIGURES = {
    "held_ratio": ("Held ÷ live at the peak of the first pass", ".3f"),
    "warm_median_ns": ("Warm call, median over batches of 256 (ns)", ",.1f"),
    "warm_mean_ns": ("Warm call, mean with driver calls included (ns)", ",.0f"),
    "second_pass_ns": ("Second pass, mean call (ns)", ",.0f"),
    "first_pass_ms": ("First pass (ms)", ",.0f"),
}
OTHER_FIGURES = {
    "among_100_ns": "call among 100 blocks and holes (ns)",
    "among_100000_ns": "call among 100,000 blocks and holes (ns)",
    "million_calls_per_s": "8 threads, million calls a second",
    "p99_batch_ns": "8 threads, call in the 99th percentile batch (ns)",
}

Figures = dict[str, float]


def package_folders(name: str) -> list[Path]:
    """Where a package is installed, without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"{name} is missing: pip install torch librmm-cu13 nvidia-cuda-crt")
    return [Path(folder) for folder in spec.submodule_search_locations]


def build_peer(name: str, prefix: Path) -> None:
    """Compiles one peer against the installed wheels, or against the C libraries in `prefix`."""
    cuda = [folder / "cu13" for folder in package_folders("nvidia")]
    includes = [folder / "include" for folder in [*cuda, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]]
    folders, libraries = [folder / "lib" for folder in cuda], ["-l:libcudart.so.13"]
    if name in ("torch", "c10"):
        torch = package_folders("torch")[0]
        includes.append(torch / "include")
        folders.append(torch / "lib")
        libraries += ["-lc10", "-lc10_cuda"]
    elif name == "rmm":
        rmm, logger = package_folders("librmm")[0], package_folders("rapids_logger")[0]
        includes = [rmm / "include", rmm / "include" / "rapids", logger / "include", *includes]
        folders += [rmm / "lib64", logger / "lib64"]
        libraries += ["-lrmm", "-Wl,--no-as-needed", "-lrapids_logger"]
    elif name in OURS:
        includes.append(prefix / "include")
        folders.append(prefix / "lib")
        libraries.append(OURS[name])
    command = ["g++", "-std=c++20", "-O3", "-DNDEBUG", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    command += [str(ROOT / "bench" / "peers" / f"{name}.cpp"), "-o", str(BUILD / f"{name}.so")]
    command += [f"-isystem{folder}" for folder in includes]
    command += [flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    subprocess.run(command + libraries, check=True)


def measure(harness: Path, allocator: str, job: str, repeats: int) -> Figures:
    """The median of each figure over `repeats` processes."""
    source, settings = PEERS.get(allocator, (None, ""))
    command = [str(harness), "cuda", str(BUILD / f"{source}.so") if source else allocator, job]
    environment = {**os.environ, "PYTORCH_ALLOC_CONF": settings, "PYTORCH_CUDA_ALLOC_CONF": settings}
    runs = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(repeats)]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def print_trace_table(key: str, allocators: list[str], results: dict[Path, dict[str, Figures]]) -> None:
    """One row a trace, then the geometric mean and each peer's as a multiple of the first allocator's."""
    title, style = TRACE_FIGURES[key]
    rows = [
        [path.name.split(".")[0], *(format(row[a][key], style) for a in allocators)] for path, row in results.items()
    ]
    means = [statistics.geometric_mean(row[a][key] for row in results.values()) for a in allocators]
    rows.append(["geometric mean", *(format(mean, style) for mean in means)])
    rows.append([f"÷ {allocators[0]}", *(f"{mean / means[0]:.2f}" for mean in means)])
    print_table(title, ["Trace", *allocators], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, default=TRACES, help="RMM logs (default: those in traces/)")
    parser.add_argument("--allocator", action="append", choices=ALLOCATORS, help="may be repeated (default: all)")
    parser.add_argument("--harness", type=Path, help="a prebuilt ebbflow-bench, for a machine without Rust")
    parser.add_argument("--prefix", type=Path, help="what scripts/install-c made, for a machine without Rust")
    parser.add_argument("--repeats", type=int, default=3, help="processes for each figure (default: 3)")
    arguments = parser.parse_args()
    allocators = arguments.allocator or ALLOCATORS
    sources = {PEERS[allocator][0] for allocator in allocators if allocator in PEERS}
    harness = arguments.harness or ROOT / "target" / "release" / "ebbflow-bench"
    prefix = (arguments.prefix or BUILD / "prefix").resolve()
    if not arguments.harness:
        subprocess.run(["cargo", "build", "--release", "-p", "ebbflow-bench"], cwd=ROOT, check=True)
    if not arguments.prefix and sources & OURS.keys():
        subprocess.run([ROOT / "scripts" / "install-c", prefix], stdout=sys.stderr, check=True)
    BUILD.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as compilers:
        list(compilers.map(lambda source: build_peer(source, prefix), sources))

    print_hardware()
    results = {
        path: {
            allocator: measure(harness, allocator, str(path.resolve()), arguments.repeats) for allocator in allocators
        }
        for path in arguments.traces
    }
    for key in TRACE_FIGURES:
        print_trace_table(key, allocators, results)
    others = {allocator: measure(harness, allocator, "threads", arguments.repeats) for allocator in allocators}
    # This compares ebbflow with itself, so one peer is enough for scale.
    for allocator in others.keys() & {"ebbflow", "ebbflow from C", "PyTorch"}:
        others[allocator].update(measure(harness, allocator, "holes", arguments.repeats))
    rows = [
        [title, *(f"{f[key]:,.1f}" if key in f else "not run" for f in others.values())]
        for key, title in OTHER_FIGURES.items()
    ]
    print_table("Many blocks and many threads", ["", *allocators], rows)


if __name__ == "__main__":
    main()
