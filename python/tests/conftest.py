"""Skips the tests marked `gpu` where there is none, and starts fresh interpreters."""

import os
import subprocess
import sys

import pytest


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if not marked:
        return
    # Another process asks, so that this one never starts CUDA.
    listing = subprocess.run([sys.executable, "-m", "ebbflow", "devices"], capture_output=True, text=True)
    if listing.returncode != 0:
        raise pytest.UsageError(f"`ebbflow devices` failed:\n{listing.stderr}")
    if not any(line.lower().startswith("cuda:") and line[5:6].isdigit() for line in listing.stdout.splitlines()):
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="`ebbflow devices` shows no CUDA device"))


@pytest.fixture
def launch(tmp_path):
    """Runs Python with these arguments, in a scratch folder whose modules it can import."""

    def launch(*arguments, status=0, **variables):
        inherited = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        environment = {name: value for name, value in os.environ.items() if name != "EBBFLOW_CONF"}
        environment |= {"PYTHONPATH": os.pathsep.join([str(tmp_path), *inherited]), **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return launch
