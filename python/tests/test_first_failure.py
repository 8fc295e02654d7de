"""What a program under `ebbflow run` prints when it dies for lack of memory, on a simulated device."""

import os
import shlex
import sys

import pytest

PROGRAM = """
import sys
import ebbflow
from ebbflow import _native

_native._simulate(1, 256 << 20)

class Array:
    __cuda_array_interface__ = {}

    def __init__(self, mib):
        self.nbytes, self.block = mib << 20, _native.Block("cupy", 0, mib << 20)

def grow():
    scratch = Array(20)
    Array(100)

table = Array(40)
history = {"steps": [Array(30) for _ in range(4)], "again": table}
"""


@pytest.fixture
def run(launch, tmp_path):
    lister = tmp_path / "bin/nvidia-smi"
    lister.parent.mkdir()
    lister.write_text('#!/bin/sh\nprintf "$PPID, 200, python\\n77, 3072, other\\033[2J job\\n78, [N/A], third\\n"')
    lister.chmod(0o755)

    def run(ending, *options, status=1, arguments=()):
        (tmp_path / "job.py").write_text(PROGRAM + ending)
        command = ("-m", "ebbflow", "run", *options, "--", sys.executable, "job.py", *arguments)
        return launch(*command, status=status, PATH=f"{lister.parent}{os.pathsep}{os.environ['PATH']}").stderr

    return run


def test_it_names_the_holders_the_neighbours_and_a_command_that_works(run, launch):
    text = run("grow()", "--limit", "200MiB", arguments=["a b;"])
    lines = [" ".join(line.split()) for line in text.split("ran out of memory")[1].splitlines()]
    assert lines[0] == "on sim: it asked for 100.00 MiB with 180.00 MiB live, and had room for 200.00 MiB."
    holders = lines[lines.index("The largest holders:") + 1 :][:3]
    assert [line.split(" at job.py:")[0] for line in holders] == [
        "120.00 MiB 67% history",
        "40.00 MiB 22% table",
        "20.00 MiB 11% scratch",
    ]
    others = [line for line in lines if " process " in line and "peak" not in line]
    assert others == ["3.00 GiB process 77 other\\u{1b}[2J job", "unknown process 78 third"]
    assert "would have to be at least 280.00 MiB" in text and "At least 80.00 MiB of overflow" in text
    command = shlex.split(next(line for line in lines if line.startswith("ebbflow run")))
    assert command[2:] == ["--limit", "200MiB", "--overflow", "auto", "--", sys.executable, "job.py", "a b;"]
    launch("-m", *command)


@pytest.mark.parametrize(
    "ending",
    [
        "try: grow()\nexcept MemoryError as error: raise RuntimeError('step 3') from error",
        "sys.excepthook = lambda *_: None\ngrow()",
    ],
)
def test_it_is_printed_however_the_error_ends_the_program(run, ending):
    assert run(ending).count("ran out of memory on sim") == 1


def test_quiet_means_quiet(run):
    assert "ran out of memory" not in run("grow()", "--quiet")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_explains_its_own_death(launch, tmp_path, method):
    (tmp_path / "job.py").write_text(f"""
import multiprocessing, sys
from ebbflow import _native
def work():
    _native._simulate(1, 64 << 20)
    try:
        _native.Block("cupy", 0, 100 << 20)
    except MemoryError:
        sys.exit(1)  # as torch.multiprocessing does
if __name__ == "__main__":
    multiprocessing.get_context("{method}").Process(target=work).start()
""")
    text = launch("-m", "ebbflow", "run", sys.executable, "job.py", PATH="").stderr
    assert text.count("ran out of memory on sim") == 1 and "nvidia-smi did not list" in text


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("try: grow()\nexcept MemoryError: pass", 0),
        ("try: grow()\nexcept MemoryError: pass\n1 / 0", 1),
        ("def test():\n try: grow()\n except MemoryError as error: sys.last_value = error\ntest()", 0),
    ],
)
def test_a_program_that_catches_the_error_stays_quiet(run, ending, status):
    assert "ran out of memory" not in run(ending, status=status)
