"""Tags, sleep and wake on simulated devices. Each check has its own interpreter, as this file's `__main__`."""

import sys
import threading

import ebbflow
import pytest
from ebbflow import _native

MIB = 1 << 20


def block(size, device=0, stream=0):
    return _native.Block("cupy", device, size, stream)


def held(device=0):
    return {name: tag.held_bytes // MIB for name, tag in ebbflow.tags(device).items()}


def the_innermost_tag_of_the_thread_wins_on_every_device():
    with ebbflow.tag("outer"):
        assert _native.open_devices() == [] and ebbflow.tags() == {}
        with ebbflow.tag("inner", keep=False):
            blocks = [block(2 * MIB), block(4 * MIB, device=1, stream=None)]
            with ebbflow.tag(ebbflow.UNTAGGED):
                blocks.append(block(6 * MIB))
        blocks.append(block(8 * MIB))
        other = threading.Thread(target=lambda: blocks.append(block(10 * MIB)))
        other.start()
        other.join()
    blocks.append(block(12 * MIB))
    assert (held(0), held(1)) == ({"inner": 2, "outer": 8, "untagged": 28}, {"inner": 4, "untagged": 0})


def tags_sleep_and_wake_apart_and_a_failed_wake_can_be_repeated():
    with ebbflow.tag("weights"):
        blocks = [block(4 * MIB)]
    with ebbflow.tag("cache", keep=False):
        blocks += [block(64 * MIB), block(64 * MIB)]
    ebbflow.sleep("cache")
    assert held() == {"cache": 0, "untagged": 0, "weights": 4}
    with ebbflow.tag("cache"), pytest.raises(ebbflow.Error, match=r"asleep; call ebbflow.wake\(\)"):
        block(1)
    ebbflow.sleep()
    ebbflow.sleep()
    assert ebbflow.tags()["weights"] == ebbflow.TagStats(True, True, 0, 4 * MIB, 4 * MIB)
    assert ebbflow.tags()["cache"] == ebbflow.TagStats(False, True, 0, 128 * MIB, 0)
    blocks.pop().free()

    ebbflow.set_limit(32 * MIB)
    with pytest.raises(ebbflow.OutOfMemoryError, match="limit"):
        ebbflow.wake()
    assert ebbflow.stats().held_bytes == 0
    ebbflow.wake("weights", ebbflow.UNTAGGED)
    assert [name for name, tag in ebbflow.tags().items() if tag.asleep] == ["cache"]
    ebbflow.set_limit(None)
    ebbflow.wake()
    assert held() == {"cache": 64, "untagged": 0, "weights": 4}


def one_device_sleeps_alone():
    blocks = [block(2 * MIB, device) for device in (0, 1)]
    ebbflow.sleep(device=1)
    assert [ebbflow.stats(device).held_bytes for device in (0, 1)] == [blocks[0].size, 0]


def a_graph_joins_its_tag_and_its_capture_rules_sleep_out():
    with ebbflow.tag("graphs"):
        arena = _native.Arena(0)
        arena.begin_capture(0)
    with pytest.raises(ebbflow.Error, match="capture"):
        ebbflow.sleep()
    arena.end_capture()
    ebbflow.sleep("graphs")
    with ebbflow.tag("graphs"), pytest.raises(ebbflow.Error, match="asleep"):
        _native.Arena(0).begin_capture(0)


def mistakes_are_named():
    with pytest.raises(ValueError, match="no tag"):
        ebbflow.sleep("weights")
    with pytest.raises(KeyError), ebbflow.tag("weights"):
        raise KeyError
    for name in ("weights", ebbflow.UNTAGGED):
        with pytest.raises(ValueError, match="keep=True"), ebbflow.tag(name, keep=False):
            pass
    with pytest.raises(TypeError):
        ebbflow.sleep(["weights"])
    ebbflow.install(mode="chunks")
    kept = block(MIB)
    assert "weights" not in held()
    with pytest.raises(ebbflow.Error, match="mode is chunks"):
        ebbflow.sleep()
    assert ebbflow.stats().held_bytes >= kept.size


CHECKS = [
    the_innermost_tag_of_the_thread_wins_on_every_device,
    tags_sleep_and_wake_apart_and_a_failed_wake_can_be_repeated,
    one_device_sleeps_alone,
    a_graph_joins_its_tag_and_its_capture_rules_sleep_out,
    mistakes_are_named,
]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_with_no_gpu(launch, check):
    done = launch(__file__, check.__name__)
    assert (done.stdout, done.stderr) == ("passed\n", "")


if __name__ == "__main__":
    _native._simulate(2, 1024 * MIB)
    globals()[sys.argv[1]]()
    print("passed")
