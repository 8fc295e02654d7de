"""Unchanged programs under `ebbflow run --preload`."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

CASES = Path(__file__).resolve().parent / "preload_cases"
CUDARC = CASES.parents[3] / "build/gpu/ebbflow-cudarc-app"
WHEEL = [sys.executable, "-m", "ebbflow", "run", "--preload"]
MIB = 1 << 20
CUBLAS = """
import cupy, ebbflow, numpy
cupy.cuda.set_allocator(None)
a, b = numpy.random.default_rng(0).integers(-4, 5, (2, 1024, 1024)).astype("f")
assert (cupy.asarray(a).dot(cupy.asarray(b)).get() == a @ b).all()
print(ebbflow.stats().libraries["driver"].allocations)
"""


@pytest.fixture
def native():
    """The command that needs no Python, and installs no front in one."""
    from ebbflow import _files

    prefix = os.environ.get("EBBFLOW_C_PREFIX")
    return [Path(prefix, "bin/ebbflow") if prefix else _files.COMMAND, "run", "--preload"]


def run(*command, status=0, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("EBBFLOW_CONF", "XLA_"))}
    variables["NCCL_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    assert "allocating WITHOUT" not in done.stderr and "running WITHOUT" not in done.stderr, done.stderr
    return done.stdout


def together(runs):
    """What each named run printed last, as JSON."""
    with ThreadPoolExecutor() as threads:
        started = {name: threads.submit(run, *command, **variables) for name, (command, variables) in runs.items()}
    return {name: json.loads(future.result().splitlines()[-1]) for name, future in started.items()}


def build(name, folder, *flags):
    warnings = ["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror"]
    run("nvcc", "-std=c++17", "-O1", "-arch=native", *warnings, *flags, "-o", folder / name, CASES / f"{name}.cu")
    return folder / name


@pytest.mark.parametrize("default_stream", ["legacy", "per-thread"])
def test_runtime_calls_a_graph_and_overflow(native, tmp_path, default_stream):
    program, record = build("runtime_calls", tmp_path, "--default-stream", default_stream), tmp_path / "run.csv"
    run(program)
    run(*native, "--record", record, program)
    # The graph's block is the driver's, and so is the one after the reset.
    assert sum(",allocate," in line and f",{16 * MIB}," in line for line in record.read_text().splitlines()) == 5
    run(*native, "--limit", "256MiB", program, "320", status=1)
    run(*native, "--limit", "256MiB", "--overflow", "128MiB", program, "320")


def test_cublas(native):
    allocations = int(run(*native, sys.executable, "-c", CUBLAS))
    print(f"cuBLAS: an exact product, with {allocations} allocations served")
    assert allocations >= 3


def test_pytorch_with_its_front_and_with_its_own_allocator(native):
    job = [sys.executable, CASES / "torch_training.py"]
    found = together({"alone": (job, {}), "front": ([*WHEEL, *job], {}), "own": ([*native, *job], {})})
    print(*(f"PyTorch, {name}: {figures}" for name, figures in found.items()), sep="\n")
    for name in ("front", "own"):
        assert found[name]["results"] == pytest.approx(found["alone"]["results"], rel=1e-3)
    assert found["front"]["allocations"]["torch"] > 0
    assert found["own"]["allocations"]["torch"] == 0 < found["own"]["allocations"]["driver"]


def test_jax_and_pytorch_take_turns():
    run(*WHEEL, "--limit", "1280MiB", sys.executable, CASES / "jax_and_torch.py")


def test_jax_overflows():
    run(*WHEEL, "--limit", "1GiB", "--overflow", "1GiB", sys.executable, CASES / "jax_and_torch.py", "1280")


def test_cudarc(native, tmp_path):
    if not CUDARC.exists():
        pytest.skip("run scripts/gpu-build first")
    run(*native, "--record", tmp_path / "run.csv", CUDARC)
    assert (tmp_path / "run.csv").read_text().count(",allocate,") == 6
