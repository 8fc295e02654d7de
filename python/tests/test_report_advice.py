"""What `ebbflow report` concludes from programs whose memory is known."""

import base64
import json
import re
import sys

import pytest
from snapshots import MIB, TORCH, Caching

CALL = f"{TORCH}nn/modules/module.py:1786:_call_impl"
LAYER = (f"{TORCH}nn/modules/linear.py:134:forward", CALL, "net.py:8:forward", CALL, "train.py:20:main")
LOSS = (f"{TORCH}nn/functional.py:3504:cross_entropy", "train.py:21:main")
STEP = (f"{TORCH}optim/adam.py:780:_multi_tensor_adam", f"{TORCH}optim/adam.py:248:step", "train.py:23:main")
LAYERS = 10


@pytest.fixture
def report(launch, tmp_path):
    def report(run, *options):
        (tmp_path / "run").write_bytes(run.pickled() if isinstance(run, Caching) else run)
        return launch("-m", "ebbflow", "report", "run", *options).stdout

    return report


def answer(summary, question):
    lines = summary.splitlines()
    return next(lines[at + 1].strip() for at, line in enumerate(lines) if line.startswith(question))


def split(summary):
    table = summary.split("by kind (inferred):\n")[1].split("\n\n")[0]
    return {kind: float(mib) for mib, kind in re.findall(r"([\d.]+) MiB +\d+% +(.+)", table)}


class Training(Caching):
    """Each layer has 4 MiB of weights and saves 30 MiB. The logits have 50 MiB, and the loss copies them."""

    def __init__(self):
        super().__init__()
        self.weights = [
            self.alloc(4, f"{TORCH}nn/modules/module.py:9:_apply", "train.py:5:main") for _ in range(LAYERS)
        ]
        self.gradients, self.state, self.workspace = [], [], None

    def forward(self):
        self.free(*self.gradients)
        self.gradients, self.saved = [], [self.alloc(1, "train.py:19:main")]
        for _ in range(LAYERS):
            self.free(self.alloc(7, *LAYER))
            self.saved.append(self.alloc(30, *LAYER))
        self.logits = [self.alloc(50, *LAYER), self.alloc(50, *LOSS)]

    def backward(self):
        # It has the size of a weight, and is never freed.
        self.workspace = self.workspace or self.alloc(4)
        self.free(self.alloc(50), *self.logits)
        while len(self.saved) > 1:
            passed_on = self.alloc(30)
            self.gradients.append(self.alloc(4))
            self.free(passed_on, self.saved.pop())
        self.free(self.saved.pop())

    def step(self):
        self.forward()
        self.backward()
        self.state = self.state or [self.alloc(4, *STEP) for _ in range(2 * LAYERS)]
        self.free(*[self.alloc(4, *STEP) for _ in range(LAYERS)])


def trained(steps):
    run = Training()
    for _ in range(steps):
        run.step()
    return run


def test_memory_is_split_by_kind_at_any_point_of_a_step(report):
    run = trained(3)
    run.fail(900, "train.py:30:main")
    assert split(report(run)) == {"weights": 40, "gradients": 40, "optimizer state": 80, "the rest": 4}
    run.forward()
    run.fail(900, *LOSS)
    expected = {"weights": 40, "optimizer state": 80, "activations": 300, "logits": 100, "the rest": 5}
    assert split(report(run)) == expected


def test_remedies_have_figures_and_the_least_limit_has_room_for_the_failed_request(report):
    run = trained(2)
    run.forward()
    run.fail(400, *LOSS)
    held = sum(segment["total_size"] for segment in run.segments) / MIB
    summary = report(run)
    least = float(re.search(r"Least limit +([\d.]+) MiB", summary)[1])
    assert 525 + 400 <= least < 525 + 400 + 8
    change, short = answer(summary, "What to change?"), least - held
    assert f"At least {short:.2f} MiB of overflow" in change and "--overflow" in change
    assert f"At most {int(100 * (800 - short) / 800)}% of the batch" in change
    assert "checkpointing would save at most 300.00 MiB" in change


def test_checkpointing_saves_nothing_if_the_peak_is_elsewhere(report):
    run = trained(2)
    run.free(run.alloc(900, *STEP))
    assert "checkpointing" not in report(run)


@pytest.mark.parametrize("steps", [0, 1, 2, 9])
def test_what_piles_up_within_a_step_is_no_leak(report, steps):
    run = trained(steps)
    run.forward()
    assert "leak" not in report(run)
    run.backward()
    assert "leak" not in report(run)


def test_a_window_over_the_last_steps_is_no_leak(report):
    run, window = Training(), []
    for _ in range(12):
        run.step()
        window.append(run.alloc(8, "train.py:26:main"))
        if len(window) > 5:
            run.free(window.pop(0))
    assert "leak" not in report(run)


def test_a_leak_is_found_although_the_exception_frees_it(report):
    run, kept = Training(), []
    for _ in range(6):
        run.step()
        kept.append(run.alloc(8, "train.py:26:main"))
    run.fail(900, *LAYER)
    run.free(*kept)
    run.alloc(1, "train.py:40:save")
    assert "leak in train.py:26 in main: it grows by 8.00 MiB a repeat, to 48.00 MiB after 6" in report(run)


def test_a_loop_that_keeps_its_graphs_leaks(report):
    run = Training()
    for _ in range(5):
        run.forward()
    assert "leak in net.py:8" in report(run)


def test_holding_less_is_not_fitting_more(report):
    cached = Caching()
    for size in range(100, 200, 20):
        cached.free(cached.alloc(size, "a.py:1:f"))
    text = answer(report(cached), "Would ebbflow")
    assert text.startswith("Only on a shared GPU") and "would not fit more" in text

    stuck = Caching()
    for size in range(100, 200, 20):
        stuck.free(stuck.alloc(size, "a.py:1:f"))
        stuck.alloc(2, "a.py:2:f")
    assert answer(report(stuck), "Would ebbflow").startswith("Yes. It would fit up to 51")


def test_cache_from_before_the_history_is_no_saving(report):
    run = Caching()
    run.free(run.alloc(900, "a.py:1:f"))
    run.history.clear()
    run.alloc(10, "a.py:2:f")
    text = answer(report(run), "Would ebbflow")
    assert text.startswith("No.") and "no firm forecast: PyTorch already held 900.00 MiB" in text


def test_several_streams_leave_the_forecast_open(report):
    run = Caching()
    for stream in (1, 2):
        run.free(run.alloc(100, "a.py:1:f", stream=stream))
    assert "no firm forecast: with several streams" in report(run)


def test_a_private_pool_is_kept_until_pytorch_releases_it(report):
    run = Caching()
    for pool in (1, 2, 3):
        run.free(run.alloc(100, "a.py:1:f", pool=pool))
    assert re.search(r"No. It would hold about as much or more: 30\d.00 MiB", report(run))

    run = Caching()
    for pool in (1, 2, 3):
        run.free(segment := run.alloc(100, "a.py:1:f", pool=pool))
        run.release(segment)
        for entry in run.history[-4:]:
            entry["pool_id"] = (pool, 0)
    assert re.search(r"10\d.00 MiB against PyTorch's 100.00 MiB", report(run))


WALKER = ("??:0:torch::unwind::unwind()", "??:0:c10::cuda::CUDACachingAllocator::malloc(unsigned long)")
GENERATED = f"/scratch/k2/ck2{'x' * 49}.py:700:call"


@pytest.mark.parametrize(
    ("calls", "name"),
    [
        ((*WALKER, "??:0:torch::autograd::generated::MmBackward0::apply(int)"), "the backward pass, in MmBackward0"),
        ((*WALKER, "??:0:at::_ops::mm::call(at::Tensor)", "??:0:server::answer(int)", "??:0:clone"), "server::answer"),
        ((*WALKER, "??:0:at::_ops::empty::call(int)", "??:0:at::_ops::mm::call(int)", "??:0:clone"), "mm"),
        ((GENERATED, f"{TORCH}_inductor/utils.py:2:run", "net.py:8:forward"), "net.py:8 via compiled code"),
        ((GENERATED, f"{TORCH}_inductor/utils.py:2:run"), "compiled code"),
        (("/src/torch/nn/functional.py:5:relu", "/src/mytorch/nn/net.py:8:f"), "net.py:8 via relu (functional.py:5)"),
    ],
)
def test_the_holder_is_a_place_that_the_user_knows(report, calls, name):
    run = Caching()
    run.alloc(8, *calls)
    assert f"100% of it from {name}." in answer(report(run), "What holds")


def test_old_snapshots_keep_their_stacks(report):
    run = Caching()
    block = run.alloc(8, "old.py:3:load")["blocks"][0]
    block["history"] = [{"real_size": 7 * MIB, "frames": block.pop("frames")}]
    run.history.clear()
    assert "7.00 MiB was live, 100% of it from old.py:3 in load" in report(run)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pytorchs_page_reads_as_its_pickle(report, encoding):
    run = trained(1)
    files = json.dumps([{"name": "snapshot.pickle", "base64": base64.b64encode(run.pickled() + bytes(2)).decode()}])
    page = f'\r\n<!DOCTYPE html>\r\n<script type="module">\r\nconst local_files = {files}\r\n</script>'
    assert report(page.encode(encoding)) == report(run)


def test_a_recording_of_a_program_that_dies_shows_its_leak(launch):
    program = """
from ebbflow import _native
_native._simulate(1, 256 << 20)
def main():
    results = []
    try:
        while True:
            _native.Block("cupy", 0, 6 << 20)
            results.append(_native.Block("cupy", 0, 20 << 20))
    finally:
        results.clear()
main()
"""
    launch("-m", "ebbflow", "run", "--record", "run.csv", "--sites", sys.executable, "-c", program, status=1)
    assert (
        "leak in <string>:9 in main: it grows by 20.00 MiB a repeat"
        in launch("-m", "ebbflow", "report", "run.csv").stdout
    )
