"""Exit and fork: on the stand-in driver under scripts/test-standin, and else on a simulated device."""

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback

import ebbflow
import numpy
import pytest
from ebbflow import _native

MIB = 1 << 20
EXITS = 200
AT_ONCE = 4
kept = []


def fork():
    """Gives 0 in the child, which a signal ends if it hangs."""
    child = os.fork()
    if child == 0:
        signal.alarm(60)
    return child


def expect_success(child):
    assert os.waitpid(child, 0) == (child, 0)


def in_fork(body):
    """The child leaves as a `multiprocessing` worker does, with no shutdown."""
    if child := fork():
        return expect_success(child)
    try:
        body()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@contextlib.contextmanager
def repeating(action):
    """Has another thread call `action` again and again."""
    done, parent = threading.Event(), os.getpid()

    def repeat():
        while not done.is_set():
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        if os.getpid() == parent:
            done.set()
            thread.join()


def block(size):
    return _native.Block("cupy", 0, size, 0)


def mirror(size, byte):
    """Only the device will have the bytes, once its queued work has run."""
    data = ebbflow.Synced(size, "u1")
    with data.overwrite() as array:
        array[:] = 0
    with data.write(device=0) as view:
        ebbflow.fill_many([view], byte)
    return data


def holds(data, byte):
    with data.read() as array:
        return numpy.all(array == byte)


def leave_work_queued(run):
    local, cycle = threading.local(), [mirror(4096, 1), ebbflow.pinned_empty(MIB, "u1")]
    local.block = block(MIB)
    cycle.append(cycle)
    never_ended = mirror(4096, 2).write(device=0)
    kept.extend([local, mirror(4096, 3), never_ended, never_ended.__enter__().__dlpack__(stream=-1)])
    if run % 4 > 1:
        threading.Thread(target=lambda _held: threading.Event().wait(), args=[block(MIB)], daemon=True).start()
    if run % 2:
        sys.exit()


def shutdown_with_everything_alive_is_quiet():
    # A fork spares each run the imports, and the collector a walk over them. The child then shuts down in full.
    gc.freeze()
    for first in range(0, EXITS, AT_ONCE):
        children = []
        for run in range(first, first + AT_ONCE):
            children.append(fork())
            if not children[-1]:
                leave_work_queued(run)
                return False
        for child in children:
            expect_success(child)
    return True


def a_child_forked_before_first_use_works():
    def work():
        assert holds(mirror(MIB, 5), 5) and block(MIB).address and ebbflow.pinned_empty(MIB, "u1").size == MIB

    ebbflow.install(limit="1GiB")
    assert ebbflow.stats().held_bytes == 0 and ebbflow.trim() == 0
    in_fork(work)
    work()
    return True


def a_forked_child_gets_errors_and_leaves_the_parents_memory_alone():
    inherited = [block(64 * MIB), ebbflow.pinned_empty(16 * MIB, "u1"), mirror(MIB, 7)]
    inherited[1][:] = 8

    def keep_the_locks_busy():
        block(4 * MIB), ebbflow.pinned_empty(512, "u1"), ebbflow.set_limit("1GiB"), ebbflow.trim()

    def child():
        assert (inherited[1] == 8).all()
        for use in [lambda: block(512), lambda: ebbflow.pinned_empty(512, "u1"), lambda: holds(inherited[2], 7)]:
            with pytest.raises(ebbflow.Error, match="forked"):
                use()
        inherited.clear()
        gc.collect()
        assert ebbflow.stats().live_bytes == 0 and ebbflow.pinned_stats().live_bytes == 0

    with repeating(keep_the_locks_busy):
        for _ in range(20):
            in_fork(child)
        # This one goes through a full shutdown, with all that it has inherited.
        if not (last := fork()):
            return False
        expect_success(last)
    assert (inherited[1] == 8).all() and holds(inherited[2], 7) and ebbflow.stats().live_bytes == 65 * MIB
    return True


def a_forked_child_drops_pinned_arrays_while_another_thread_counts_them():
    inherited = [_native.PinnedBlock(1) for _ in range(20_000)]
    # Counting the dropped ones keeps their lock held.
    del inherited[1:]

    def child():
        inherited.clear()
        assert ebbflow.pinned_stats() == ebbflow.PinnedStats()

    with repeating(ebbflow.pinned_stats):
        for _ in range(20):
            in_fork(child)
    return True


def a_worker_shares_pinned_arrays_but_not_synced_ones():
    pinned, data = ebbflow.pinned_empty(MIB, "u1"), ebbflow.Synced(MIB, "u1")
    pinned[:] = 1
    with data.write() as array:
        array[:] = 1

    def child():
        with data.write() as array:
            array += 1
        assert holds(data, 2)
        pinned[:] += 1

    in_fork(child)
    assert holds(data, 1) and (pinned == 2).all()
    return True


CHECKS = [
    a_worker_shares_pinned_arrays_but_not_synced_ones,
    shutdown_with_everything_alive_is_quiet,
    a_child_forked_before_first_use_works,
    a_forked_child_gets_errors_and_leaves_the_parents_memory_alone,
    a_forked_child_drops_pinned_arrays_while_another_thread_counts_them,
]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_with_no_gpu(launch, check):
    # Python warns of any fork in a process that has threads.
    quiet = ["-W", "ignore:This process:DeprecationWarning"]
    done = launch(*quiet, __file__, check.__name__, OPENBLAS_NUM_THREADS="1")
    assert (done.stdout, done.stderr) == ("passed\n", "")


if __name__ == "__main__":
    if "EBBFLOW_STANDIN" not in os.environ:
        _native._simulate(1, 1024 * MIB)
    is_parent = globals()[sys.argv[1]]()
    if is_parent:
        print("passed")
