"""Ctrl-C at any moment leaves no `with` block open, even while its traceback is alive."""

import dis
import itertools
import sys

import ebbflow
import pytest
from ebbflow import _native

MIB = 1 << 20
CALLS = {code for name, code in dis.opmap.items() if name.startswith("CALL")}


def interrupt_everywhere(block, check):
    """Runs `block` again and again, interrupted one step later each time, and calls `check` in the handler.

    Python looks for signals as a function starts and after a call.
    """

    def trace(frame, event, _argument):
        if frame.f_code is block.__code__:
            return None
        frame.f_trace_opcodes = True
        is_after_call = event == "opcode" and last.get(frame) in CALLS
        if event == "opcode":
            last[frame] = frame.f_code.co_code[frame.f_lasti]
        if (event == "call" or is_after_call) and next(steps) == due:
            raise KeyboardInterrupt
        return trace

    for due in itertools.count():
        steps, last = itertools.count(), {}
        try:
            sys.settrace(trace)
            block()
            sys.settrace(None)
        except KeyboardInterrupt:
            check()
        else:
            assert next(steps) == due > 1, "an interruption was swallowed"
            return check()


def guards():
    data, lent = ebbflow.Synced(8, "u1"), []

    def on_host():
        with data.write() as array:
            lent.append(array)

    def on_device():
        with data.write(device=0):
            pass

    def check():
        assert not any(array.flags.writeable for array in lent)
        with data.write():
            pass

    interrupt_everywhere(on_host, check)
    interrupt_everywhere(on_device, check)


def tags():
    def block():
        with ebbflow.tag("weights"):
            pass

    @ebbflow.tag("cache")
    def allocate(depth):
        return allocate(depth - 1) if depth else _native.Block("cupy", 0, 4 * MIB, 0)

    def check():
        _block = _native.Block("cupy", 0, 4 * MIB, 0)
        assert "weights" not in ebbflow.tags()

    interrupt_everywhere(block, check)
    _block = allocate(2)
    assert ebbflow.tags()["cache"].held_bytes == 4 * MIB


def recordings():
    def block():
        with ebbflow.record("run.csv"):
            pass

    # A recording that is still running has the file locked.
    interrupt_everywhere(block, check=lambda: ebbflow.record("run.csv").stop())


@pytest.mark.parametrize("check", [guards, tags, recordings], ids=lambda check: check.__name__)
def test_nothing_stays_open(launch, check):
    done = launch(__file__, check.__name__)
    assert (done.stdout, done.stderr) == ("passed\n", "")


if __name__ == "__main__":
    _native._simulate(1, 1024 * MIB)
    globals()[sys.argv[1]]()
    print("passed")
