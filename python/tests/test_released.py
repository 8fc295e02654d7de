"""A program written for 227ea92, and a recording that it made. Both must keep working, so never update them."""

import json
import sys
from pathlib import Path

RECORDING = Path(__file__).resolve().parents[2] / "traces/samples/notes_1.csv"
PROGRAM = """
import ebbflow, numpy
ebbflow.install(limit="8GiB")
data = ebbflow.Synced((1000, 64), "float32")
with data.overwrite() as array:
    array[:] = 1
with data.write(slice(0, 10)) as array:
    array *= 2
with data.read() as array:
    assert array.sum() == 1010 * 64 and data.current() == {"host"} and data.downloaded_bytes == 0
assert issubclass(ebbflow.OutOfMemoryError, ebbflow.Error)
assert ebbflow.stats().live_bytes == ebbflow.stats().libraries["torch"].live_bytes == 0
assert ebbflow.trim() >= 0
"""


def test_the_program(launch):
    launch("-m", "ebbflow", "run", "--limit", "16GiB", "--quiet", "--", sys.executable, "-c", PROGRAM)


def test_the_recording_replays_with_the_same_fields(launch):
    found = json.loads(launch("-m", "ebbflow", "replay", RECORDING, "--device", "sim", "--json", "--verify").stdout)
    assert (found["allocations"], found["peak_live_bytes"], found["verified"]) == (8, 56 << 20, True)
    assert {"trace", "device", "mode", "passes", "peak_held_bytes", "driver_calls", "pages_remapped"} <= found.keys()
    assert found["ns_per_call"] > 0


def test_the_recordings_tags_sites_and_failure_reach_the_report(launch, tmp_path):
    done = launch("-m", "ebbflow", "report", RECORDING, "-o", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "embeddings" in page and "train.py" in page and "load_table" in page
    assert "100.00 MiB" in done.stdout
