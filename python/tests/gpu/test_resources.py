"""The memory resources for RMM and for cuda.core."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

RMM_PROGRAM = Path(__file__).resolve().parents[3] / "crates/ebbflow-c/tests/gpu/rmm_resource.cu"
MIB = 1 << 20


def folder_of(package):
    spec = importlib.util.find_spec(package) or pytest.skip(f"needs {package}: pip install librmm-cu13")
    return Path(spec.origin).parent


def test_rmm(tmp_path):
    import ebbflow

    rmm, logger = folder_of("librmm"), folder_of("rapids_logger")
    libraries = [rmm / "lib64", logger / "lib64", ebbflow.get_library_dir()]
    # RMM's own copy of CCCL has to come before the toolkit's.
    includes = [f"-I{rmm}/include/rapids", f"-I{ebbflow.get_include()}"]
    includes += [f"-isystem={folder}/include" for folder in (rmm, logger)]
    warnings = ["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror"]
    command = ["nvcc", "-std=c++20", "-arch=native", *warnings, *includes, "-o", tmp_path / "rmm", RMM_PROGRAM]
    command += [*(f"-L{folder}" for folder in libraries), "-lebbflow", "-lrmm", "-lrapids_logger"]
    path = os.pathsep.join([*map(str, libraries), os.environ.get("LD_LIBRARY_PATH", "")])
    environment = os.environ | {"EBBFLOW_CONF": "limit=64MiB", "LD_LIBRARY_PATH": path}
    subprocess.run(command, env=environment, check=True)
    subprocess.run([tmp_path / "rmm"], env=environment, check=True, timeout=60)


def test_cuda_core():
    subprocess.run([sys.executable, __file__], env=os.environ | {"EBBFLOW_CONF": "limit=64MiB"}, check=True, timeout=60)


def main():
    import cuda.core
    import ebbflow.cuda_core
    import numpy

    device = cuda.core.Device(0)
    device.set_current()
    device.memory_resource = resource = ebbflow.cuda_core.MemoryResource(0)
    host = cuda.core.LegacyPinnedMemoryResource().allocate(40 * MIB, stream=device.default_stream)
    for byte, stream in enumerate([device.create_stream(), device.create_stream(), device.default_stream], 1):
        buffer = device.allocate(40 * MIB, stream=stream)
        assert buffer.is_device_accessible and not buffer.is_host_accessible and buffer.device_id == 0
        assert ebbflow.stats().libraries["driver"].live_bytes == 40 * MIB
        with pytest.raises(ebbflow.OutOfMemoryError):
            resource.allocate(40 * MIB, stream=stream)
        buffer.fill(byte, stream=stream)
        buffer.copy_to(host, stream=stream)
        buffer.close()
        stream.sync()
        assert (numpy.from_dlpack(host) == byte).all()
    resource.allocate(0, stream=stream).close()
    assert ebbflow.stats().live_bytes == 0


if __name__ == "__main__":
    main()
