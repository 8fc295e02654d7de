"""Unchanged programs under `ebbflow run --preload`."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

CASES = Path(__file__).resolve().parent / "preload_cases"
BUILT = CASES.parents[3] / "build/gpu"
CUDARC = BUILT / "ebbflow-cudarc-app"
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
    assert "WITHOUT the pool" not in done.stderr, done.stderr
    return done.stdout


def together(runs):
    """What each named run printed last, as JSON."""
    with ThreadPoolExecutor() as threads:
        started = {name: threads.submit(run, *command, **variables) for name, (command, variables) in runs.items()}
    return {name: json.loads(future.result().splitlines()[-1]) for name, future in started.items()}


def build(source, folder, *flags):
    warnings = ["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror"]
    run("nvcc", "-std=c++17", "-O1", "-arch=native", *warnings, *flags, "-o", folder / "program", CASES / source)
    return folder / "program"


def check_runtime_calls(native, program, record):
    """Returns what the program printed."""
    alone = run(program)
    assert run(*native, "--record", record, program) == alone
    # The graph's block is the driver's. The last one comes after a reset.
    assert sum(",allocate," in line and f",{16 * MIB}," in line for line in record.read_text().splitlines()) == 6
    run(*native, "--limit", "256MiB", program, "192")
    run(*native, "--limit", "256MiB", program, "320", status=1)
    run(*native, "--limit", "256MiB", "--overflow", "128MiB", program, "320")
    return alone


@pytest.mark.parametrize("default_stream", ["legacy", "per-thread"])
def test_runtime_calls_a_graph_a_reset_and_overflow(native, tmp_path, default_stream):
    program = build("runtime_calls.cu", tmp_path, "--default-stream", default_stream)
    check_runtime_calls(native, program, tmp_path / "run.csv")


@pytest.mark.parametrize("linking", ["static", "shared"])
def test_cuda_12(native, tmp_path, linking):
    if not (BUILT / "cuda12").exists():
        pytest.skip("run scripts/gpu-build first")
    assert check_runtime_calls(native, BUILT / f"cuda12/runtime_calls-{linking}", tmp_path / "a.csv") == "runtime 12\n"
    run(*native, "--record", tmp_path / "b.csv", BUILT / f"cuda12/runtime_ipc-{linking}")
    assert sum(file.read_text().count(",allocate,") for file in tmp_path.glob("b*.csv")) >= 6


@pytest.mark.parametrize("call", ["cuDevicePrimaryCtxReset_v2", "cuDevicePrimaryCtxRelease_v2"])
def test_the_pool_outlives_the_context(native, call):
    run(*native, "--limit", "256MiB", sys.executable, CASES / "context_ends.py", call)


@pytest.mark.parametrize("settings", ["idle_after=100ms", "max_idle=0"])
def test_an_ended_contexts_memory_goes_back_with_no_new_context(native, settings):
    run(*native, sys.executable, CASES / "idle_context.py", EBBFLOW_CONF=settings)


def test_legacy_ipc_and_its_error_codes(native, tmp_path):
    program = build("runtime_ipc.cpp", tmp_path)
    found = {mode: run(*native, program, EBBFLOW_CONF=f"mode={mode}") for mode in ("pages", "chunks", "off")}
    assert found == dict.fromkeys(found, run(program))


def test_legacy_ipc_of_pytorch_and_cupy():
    run(*WHEEL, sys.executable, CASES / "fronts_ipc.py")


def test_numbas_own_ipc_tests():
    if not importlib.util.find_spec("filecheck") and not (BUILT / "site/filecheck").exists():
        pytest.skip("Numba's tests need filecheck: run scripts/gpu-build first")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BUILT / "site")]))
    assert int(run(*WHEEL, sys.executable, CASES / "numba_ipc.py", PYTHONPATH=path)) >= 5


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
