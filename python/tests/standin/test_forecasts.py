"""The report's forecast for a snapshot, against what the pool holds when the same program runs on the stand-in."""

import random
import re
import sys
from pathlib import Path

import ebbflow
import pytest
from ebbflow import _native
from standin_driver import MIB, call, make, required, use_device
from test_graphs import announced, end

sys.path.append(str(Path(__file__).parent.parent))
from snapshots import Caching

pytestmark = required


class OnPyTorch(Caching):
    pool = 0

    def take(self, mib):
        return self.alloc(mib, "net.py:1:f", pool=self.pool)

    def capture(self, work):
        self.pool = len(self.history) + 1
        work()
        self.pool = 0


class OnEbbflow:
    def __init__(self):
        use_device(0)
        self.stream, self.graphs = make("cuStreamCreate", 1), []

    def take(self, mib):
        block = _native.Block("cupy", 0, int(mib * MIB), self.stream)
        call("cuMemsetD8Async", block.address, 0, 1, self.stream)
        return block

    def free(self, *blocks):
        for block in blocks:
            block.free()

    def capture(self, work):
        announced(self.stream)
        work()
        self.graphs.append(end(self.stream))


def batches_of_any_length(run):
    dice, weights = random.Random(1), [run.take(3) for _ in range(10)]
    for _ in range(8):
        size, saved = dice.uniform(2, 12), []
        for _ in weights:
            saved.append(run.take(size))
            run.free(run.take(3 * size))
        run.free(*reversed(saved))


def graphs_with_pools_of_their_own(run):
    weights = run.take(20)
    for size in range(8, 56, 8):
        run.free(run.take(size))
        run.capture(lambda size=size: [run.free(run.take(size)) for _ in range(3)])
    run.free(weights)


@pytest.mark.parametrize("program", [batches_of_any_length, graphs_with_pools_of_their_own])
def test_the_forecast_is_within_5_percent(launch, tmp_path, program):
    program(recorded := OnPyTorch())
    (tmp_path / "run").write_bytes(recorded.pickled())
    summary = launch("-m", "ebbflow", "report", "run").stdout
    forecast = float(re.search(r"^ebbflow would hold +([\d.]+) MiB$", summary, re.MULTILINE)[1])
    held = int(launch(__file__, program.__name__).stdout) / MIB
    print(f"forecast {forecast} MiB, held {held} MiB")
    assert forecast == pytest.approx(held, rel=0.05)


if __name__ == "__main__":
    globals()[sys.argv[1]](OnEbbflow())
    print(ebbflow.stats().peak_held_bytes)
