"""Memory snapshots and the profiler."""

import contextlib
import pickle
import tempfile
from pathlib import Path

import torch
from harness import GIB, MIB, at_most, equal, filled, headroom, raises, run_on_ebbflow, settle
from torch.cuda import _memory_viz


@contextlib.contextmanager
def history(**options):
    settle()
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True, **options)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def dumped_snapshot():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pickle")
        torch.cuda.memory._dump_snapshot(str(path))
        return pickle.loads(path.read_bytes())


def functions(entry):
    return [frame["name"] for frame in entry["frames"]]


def a_snapshot_has_live_blocks_with_stacks():
    with history():
        kept = filled(3 * MIB + 1, 1)
        filled(64 * MIB, 1)
        segments = dumped_snapshot()["segments"]
    live = [b for segment in segments for b in segment["blocks"] if b["state"] == "active_allocated"]
    (block,) = (b for b in live if b["address"] == kept.data_ptr())
    equal(block["requested_size"], 3 * MIB + 1)
    assert "a_snapshot_has_live_blocks_with_stacks" in functions(block), block
    equal(sum(b["size"] for b in live), torch.cuda.memory_allocated())
    equal(sum(segment["total_size"] for segment in segments), torch.cuda.memory_reserved())


def the_trace_follows_a_block_and_a_failure():
    with headroom(GIB), history():
        address = filled(5 * MIB + 1, 1).data_ptr()
        with raises(torch.OutOfMemoryError):
            filled(2 * GIB, 1)
        trace = dumped_snapshot()["device_traces"][0]
    life = [entry for entry in trace if entry.get("addr") == address and entry["size"] == 5 * MIB + 1]
    equal([entry["action"] for entry in life], ["alloc", "free_requested", "free_completed"])
    assert "filled" in functions(life[0]), life[0]
    equal([entry["size"] for entry in trace if entry["action"] == "oom"], [2 * GIB])


def the_trace_keeps_the_newest_entries():
    with history(max_entries=12):
        for size in range(1, 101):
            filled(size, 1)
        trace = dumped_snapshot()["device_traces"][0]
    at_most(len(trace), 12)
    equal([entry["size"] for entry in trace if entry["action"] == "alloc"][-2:], [99, 100])


def the_viewers_accept_a_snapshot():
    with history():
        blocks = [filled(size, 1) for size in (100, MIB, 40 * MIB, 90 * MIB)]
        with torch.cuda.stream(torch.cuda.Stream()):
            blocks.append(filled(30 * MIB, 1))
        del blocks[2]
        snapshot = dumped_snapshot()
    assert "Active Memory Timeline" in _memory_viz.trace_plot(snapshot)
    assert "Allocator State History" in _memory_viz.segment_plot(snapshot)
    assert f"total_reserved: {_memory_viz.Bytes(torch.cuda.memory_reserved())}" in _memory_viz.segsum(snapshot)
    assert f"{_memory_viz.Bytes(90 * MIB)}]" in _memory_viz.trace(snapshot)


def an_observer_can_take_a_snapshot_at_the_failure():
    snapshots = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: snapshots.append(torch.cuda.memory._snapshot()))
    kept = filled(MIB, 1)
    with headroom(GIB), raises(torch.OutOfMemoryError):
        filled(2 * GIB, 1)
    (snapshot,) = snapshots
    assert kept.data_ptr() in [b["address"] for segment in snapshot["segments"] for b in segment["blocks"]]


def the_profiler_sees_memory_events():
    # Memory events come from the allocator, so they need no tracing of kernels.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        filled(24 * MIB, 1)
    events = profile.profiler.kineto_results.events()
    on_gpu = [e for e in events if e.name() == "[memory]" and e.device_type() == torch.autograd.DeviceType.CUDA]
    equal(sorted(event.nbytes() for event in on_gpu), [-24 * MIB, 24 * MIB])
    equal(max(row.device_memory_usage for row in profile.key_averages()), 24 * MIB)


if __name__ == "__main__":
    run_on_ebbflow(
        a_snapshot_has_live_blocks_with_stacks,
        the_trace_follows_a_block_and_a_failure,
        the_trace_keeps_the_newest_entries,
        the_viewers_accept_a_snapshot,
        the_profiler_sees_memory_events,
        an_observer_can_take_a_snapshot_at_the_failure,
    )
