"""Memory that goes back on another thread, while the program captures or has work in flight."""

import os
import subprocess
import sys
import time

import ebbflow
import pytest
from ebbflow import _files, _native
from standin_driver import MIB, call, first_byte, required, use_device
from test_graphs import announced, end, filled, new_stream

pytestmark = required


def by_order():
    subprocess.run([_files.COMMAND, "trim", str(os.getpid())], capture_output=True, check=False)


def by_waiting():
    time.sleep(0.05)


def survives(prompt):
    use_device(0)
    stream = new_stream()
    _native.Block("cupy", 0, 64 * MIB, stream).free()
    announced(stream)
    result = filled(5, stream)
    prompt()
    graph = end(stream)
    call("cuGraphLaunch", graph, stream)
    while ebbflow.stats().held_bytes >= 64 * MIB:
        prompt()
    assert first_byte(result.address) == 5


@pytest.mark.parametrize(("prompt", "settings"), [(by_order, "listen=true"), (by_waiting, "idle_after=5ms")])
def test_the_cache_goes_back_and_a_capture_survives(launch, prompt, settings):
    launch(__file__, prompt.__name__, EBBFLOW_CONF=settings)


if __name__ == "__main__":
    survives(globals()[sys.argv[1]])
