"""Recording, debug mode, compaction and spilling, on simulated devices."""

import csv
import json
import signal
import sys
import textwrap

import pytest

SIMULATED = """
import ebbflow
from ebbflow import _native
MIB = 1 << 20
_native._simulate(2, 1024 * MIB)

def array(size, device=0):
    return _native.Block("cupy", device, size, 0)
"""


@pytest.fixture
def program(tmp_path):
    def program(code):
        (tmp_path / "program.py").write_text(SIMULATED + textwrap.dedent(code))
        return tmp_path / "program.py"

    return program


@pytest.fixture
def peak(launch):
    def peak(path):
        return json.loads(launch("-m", "ebbflow", "replay", "--device", "sim", "--json", path).stdout)[
            "peak_live_bytes"
        ]

    return peak


def rows(path):
    with path.open(newline="") as file:
        reader = csv.DictReader(file)
        assert reader.fieldnames == ["Thread", "Time", "Action", "Pointer", "Size", "Stream"]
        return [(row["Action"], int(row["Size"])) for row in reader]


def test_a_recording_keeps_tags_and_call_sites_beside_a_plain_log(launch, program, tmp_path):
    launch(
        program("""
        def make_the_cache():
            with ebbflow.tag("kv, cache"):
                return array(5 * MIB)

        before = array(1)
        with ebbflow.record("run.csv", sites=True):
            kept = make_the_cache()
            array(7)
            try:
                array(2048 * MIB)
            except ebbflow.OutOfMemoryError:
                pass
        array(9)
    """)
    )
    log = tmp_path / "run.csv"
    assert rows(log) == [("allocate", 5 << 20), ("allocate", 7), ("free", 7), ("allocate failure", 2 << 30)]
    summary = launch("-m", "ebbflow", "report", log).stdout
    assert "kv, cache" in summary
    assert "make_the_cache" in (tmp_path / "run.csv.notes").read_text()


def test_a_recording_that_is_never_stopped_is_whole(launch, program, peak):
    launch(program("ebbflow.record('run.csv'); kept = [array(100), array(23)]"))
    assert peak("run.csv") == 123


def test_a_file_that_cannot_be_written_is_an_error(launch, program):
    assert "cannot record to" in launch(program("ebbflow.record('no/such.csv')"), status=1).stderr


def test_run_gives_each_process_and_device_a_file(launch, program, peak, tmp_path):
    script = program("import os; os.chdir('/'); kept = [array(100), array(200, 1)]")
    (tmp_path / "a,b.csv").write_text("from last time")
    twice = f"{sys.executable} {script} && {sys.executable} {script}"
    launch("-m", "ebbflow", "run", "--record", "a,b.csv", "--sites", "--", "sh", "-c", twice)
    assert [peak(f"a,b{number}.csv") for number in ("", ".2", ".3", ".4")] == [100, 200, 100, 200]
    assert "program.py" in (tmp_path / "a,b.csv.notes").read_text()


def test_run_refuses_a_file_that_cannot_be_written(launch):
    done = launch("-m", "ebbflow", "run", "--record", "no/such.csv", "--", "true", status=2)
    assert "no/such.csv" in done.stderr


def test_a_killed_program_leaves_a_usable_file(launch, program, peak):
    script = program("""
        import os, time
        kept = [array(1000) for _ in range(5000)]
        while len(open("run.csv").readlines()) <= len(kept):
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """)
    launch(script, status=-signal.SIGKILL, EBBFLOW_CONF="record=run.csv")
    assert peak("run.csv") == 5_000_000


def test_a_forked_child_adds_nothing_to_a_recording(launch, program, tmp_path):
    script = program("""
        import os, sys
        kept = array(100)
        if os.fork() == 0:
            sys.exit(0)
        assert os.wait()[1] == 0
    """)
    done = launch("-W", "ignore", script, EBBFLOW_CONF="record=run.csv,debug=true")
    assert rows(tmp_path / "run.csv") == [("allocate", 100), ("free", 100)] and done.stderr == ""


def test_debug_mode_names_the_tag_and_the_line(launch, program):
    script = program("""
        import ctypes

        def careless():
            with ebbflow.tag("weights"):
                block = array(1000)
            _native.fill_many(0, [(block.address, 1001)], 0, 0, [])
            return block

        kept = careless()
        [finding] = ebbflow.check()
        assert (finding.kind, finding.size, finding.offset, finding.tag) == ("overrun", 1000, 1000, "weights")
        assert [leak.tag for leak in ebbflow.leaks()] == ["weights"]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    """)
    overrun, total, leak = launch(script, EBBFLOW_CONF="debug=true").stderr.splitlines()
    assert "past the end" in overrun and "leaked on sim" in total
    assert all('"weights"' in line and "program.py:" in line and "careless" in line for line in (overrun, leak))


def test_checking_needs_debug_mode(launch, program):
    assert "debug=true" in launch(program("ebbflow.check()"), status=1).stderr


def test_synced_arrays_are_spilled_and_compacted(launch, program):
    launch(
        program("""
        ebbflow.set_limit(8 * MIB)
        arrays = [ebbflow.Synced(MIB // 2, "u1") for _ in range(32)]
        for value, data in enumerate(arrays):
            with data.overwrite(device=0) as view:
                ebbflow.fill_many([view], value)
            del view
            data.hint_not_needed()
        for data in arrays[:16]:
            data.hint_needed_soon(0)
        del arrays[16:], arrays[::2]
        done = ebbflow.compact()
        assert done.moved_bytes > 0 and ebbflow.stats().held_bytes == 4 * MIB, done
        for value, data in zip(range(1, 16, 2), arrays):
            with data.write(device=0):
                pass
            with data.read() as values:
                assert (values == value).all()
    """)
    )
