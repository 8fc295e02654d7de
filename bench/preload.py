#!/usr/bin/env python3
"""Times a Thrust loop and a JAX training job, as they are and under `ebbflow run --preload`.

Needs an idle GPU, nvcc and `pip install 'jax[cuda13]'`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import print_hardware, print_table

PROGRAMS = Path(__file__).resolve().parent / "preloaded"
PRELOAD = [sys.executable, "-m", "ebbflow", "run", "--quiet", "--preload"]
GROWING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# Name: what goes before the command, and its variables.
JAX = {
    "default": ([], GROWING),
    "cuda_async": ([], GROWING | {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}),
    "preload": (PRELOAD, {}),
}


def thrust(scratch: Path) -> None:
    program = str(scratch / "thrust_loop")
    # GCC warns falsely of CUB's scan.
    flags = ["-O1", "-arch=native", "-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror,-Wno-maybe-uninitialized"]
    subprocess.run(["nvcc", "-std=c++17", *flags, "-o", program, PROGRAMS / "thrust_loop.cu"], check=True)
    runs = {"as it is": [program], "preload": [*PRELOAD, program]}
    rows = [[name, *subprocess.check_output(command, text=True).split()] for name, command in runs.items()]
    print_table("Thrust", ["", "Result", "Best of five rounds (ms)"], rows)


def jax(scratch: Path) -> None:
    # Tuning would choose different kernels in each run, and take memory of its own.
    environment = os.environ | {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    job = [sys.executable, str(PROGRAMS / "jax_training.py"), str(scratch / "lock")]
    started = {
        name: subprocess.Popen([*before, *job], env=environment | variables, stdout=subprocess.PIPE)
        for name, (before, variables) in JAX.items()
    }
    rows = []
    for name, process in started.items():
        found = json.loads(process.communicate()[0])
        rows.append([name, f"{found['held'][name] >> 20:,}", f"{found['step_ms']:.1f}", repr(found["loss"])])
    print_table("JAX", ["Allocator", "Peak held (MiB)", "Step (ms)", "Last loss"], rows)


def main() -> None:
    print_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        thrust(Path(scratch))
        jax(Path(scratch))


if __name__ == "__main__":
    main()
