"""An extension that allocates through `ebbflow.h`, beside PyTorch. Each order runs in a fresh process."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

MIB = 1 << 20
OUT_OF_MEMORY = 2
SOURCE = """
#include <ebbflow.h>

/* Sets `out` to `byte` by way of a temporary. */
int fill_through(void *out, size_t bytes, unsigned char byte, ebbflow_stream stream) {
  ebbflow_pool *pool;
  void *temporary;
  int status = ebbflow_default_pool(EBBFLOW_CURRENT_DEVICE, &pool);
  if (!status) status = ebbflow_alloc(pool, bytes, stream, &temporary);
  if (!status) status = ebbflow_fill(pool, temporary, bytes, &byte, 1, stream);
  if (!status && out) status = ebbflow_copy(pool, out, temporary, bytes, stream);
  if (!status) status = ebbflow_free(pool, temporary, stream);
  ebbflow_pool_release(pool);
  return status;
}
"""


@pytest.mark.parametrize("first", ["wheel", "extension"])
def test_one_pool(launch, tmp_path, first):
    import ebbflow

    prefix = os.environ.get("EBBFLOW_C_PREFIX")
    folder = Path(prefix, "lib") if prefix else ebbflow.get_library_dir()
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-xc", "-", "-o", tmp_path / "extension.so"]
    command += [f"-I{ebbflow.get_include()}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lebbflow"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    launch(__file__, first)


def main(first):
    if first == "wheel":
        import ebbflow
    fill_through = ctypes.CDLL("./extension.so").fill_through
    fill_through.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_ubyte, ctypes.c_void_p]
    assert fill_through(None, 48 * MIB, 0, None) == 0
    import ebbflow

    ebbflow.install(limit=64 * MIB)
    import torch

    def tensor(size, byte):
        return torch.full((size,), byte, dtype=torch.uint8, device="cuda")

    large = tensor(48 * MIB, 0)
    assert fill_through(None, 48 * MIB, 0, None) == OUT_OF_MEMORY
    stats = ebbflow.stats()
    assert [stats.libraries[name].peak_live_bytes for name in ("c", "torch")] == [48 * MIB] * 2
    assert stats.peak_held_bytes <= 64 * MIB
    del large

    out, graph = tensor(4 * MIB, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert fill_through(out.data_ptr(), 4 * MIB, 5, torch.cuda.current_stream().cuda_stream) == 0
        doubled = out * 2
    ebbflow.trim()
    bystanders = [tensor(4 * MIB, 7) for _ in range(6)]
    graph.replay()
    assert doubled.cpu().eq(10).all() and all(each.cpu().eq(7).all() for each in bystanders)


if __name__ == "__main__":
    main(sys.argv[1])
