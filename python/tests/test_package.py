"""The package with no GPU and no framework. Each case has its own interpreter, because installing is for good."""

import textwrap

import pytest

# The real adapters need the real libraries, so these record the call in their place.
RECORDING = """
import importlib.util, sys, ebbflow
installed = []
ebbflow.cupy.install = lambda: installed.append(sys.modules["cupy"].name)
ebbflow.numba.install = lambda: installed.append(sys.modules["numba.cuda"].name)
"""

SIMULATED = """
import ebbflow
from ebbflow import _native
MIB = 1 << 20
_native._simulate(2, 1024 * MIB)

def refusal(kind, call):
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__}")
"""


@pytest.fixture
def script(launch, tmp_path):
    (tmp_path / "cupy.py").write_text("name = 'cupy'")
    (tmp_path / "numba").mkdir()
    (tmp_path / "numba/__init__.py").write_text("")
    (tmp_path / "numba/cuda.py").write_text("name = 'numba.cuda'")
    return lambda *parts, **options: launch("-c", "\n".join(map(textwrap.dedent, parts)), **options)


def test_nothing_imports_a_framework_or_opens_a_pool(script):
    done = script("""
        import sys, ebbflow
        ebbflow.install(limit="1GiB", mode="chunks")
        ebbflow.install()
        assert not any(adapter.is_installed() for adapter in (ebbflow.torch, ebbflow.cupy, ebbflow.numba))
        assert ebbflow.stats() == ebbflow.Stats() and ebbflow.stats().libraries["cupy"].live_bytes == 0
        assert ebbflow.trim() == 0
        assert not {"torch", "cupy", "numba", "numpy"} & set(sys.modules)
        assert ebbflow._native.open_devices() == []
        assert not hasattr(ebbflow, "jax")
        assert all(hasattr(ebbflow, name) for name in ebbflow.__all__)
    """)
    assert done.stderr == ""


def test_a_library_is_installed_now_or_once_imported(script):
    done = script(
        RECORDING,
        """
        import cupy
        ebbflow.install()
        import numba
        print(installed)
        from numba import cuda
        importlib.reload(cuda)
        print(installed)
        """,
    )
    assert done.stdout.splitlines() == ["['cupy']", "['cupy', 'numba.cuda']"]


def test_a_probe_does_not_use_up_the_hook_and_the_real_loader_stays(script):
    done = script(
        RECORDING,
        """
        from importlib.machinery import SourceFileLoader
        ebbflow.install()
        ebbflow.install()
        assert importlib.util.find_spec("cupy").loader.get_source("cupy") == "name = 'cupy'"
        assert not installed and "cupy" not in sys.modules
        import cupy
        assert type(cupy.__loader__) is type(cupy.__spec__.loader) is SourceFileLoader
        print(installed)
        """,
    )
    assert (done.stdout, done.stderr) == ("['cupy']\n", "")


@pytest.mark.parametrize("place", [0, 1])
def test_another_finder_that_asks_around(script, place):
    done = script(
        RECORDING,
        f"""
        class Asker:
            is_busy = False
            def find_spec(self, name, path, target=None):
                if self.is_busy:
                    return None
                self.is_busy = True
                try:
                    return next(filter(None, (each.find_spec(name, path) for each in sys.meta_path)), None)
                finally:
                    self.is_busy = False
        ebbflow.install()
        sys.meta_path.insert({place}, Asker())
        import cupy
        print(installed, type(cupy.__loader__).__name__)
        """,
    )
    assert done.stdout == "['cupy'] SourceFileLoader\n"


def test_an_import_that_bypasses_the_hook_is_reported(script):
    done = script(
        RECORDING,
        """
        ebbflow.install()
        sys.meta_path.insert(0, importlib.machinery.PathFinder)
        import cupy
        """,
    )
    assert "cupy was imported past ebbflow's import hook" in done.stderr


def test_a_failure_is_heard_even_if_the_import_swallows_it(script):
    done = script(
        RECORDING,
        """
        ebbflow.cupy.install = lambda: int("broken")
        ebbflow.install()
        try:
            import cupy
        except Exception as error:
            print(type(error).__name__)
        """,
    )
    assert done.stdout == "ValueError\n"
    assert "could not put cupy on the pool" in done.stderr and "broken" in done.stderr


def test_one_failure_does_not_keep_the_others_off(script):
    done = script(
        RECORDING,
        """
        import cupy, numba.cuda
        ebbflow.cupy.install = lambda: int("broken")
        try:
            ebbflow.install()
        except ValueError:
            print(installed)
        """,
    )
    assert done.stdout == "['numba.cuda']\n"


@pytest.mark.parametrize(
    ("replace", "order"),
    [
        ("library.set('theirs'); library.set('others'); mark(); ebbflow.stats()", ["warning", "mark"]),
        ("library.hook = 'theirs'; ebbflow.stats(); mark()", ["warning", "mark"]),
        ("library.hook = 'theirs'; mark()", ["mark", "warning"]),
        ("library.set('ours'); mark()", ["mark"]),
    ],
)
def test_a_replaced_hook_warns_once(script, replace, order):
    done = script(
        """
        import sys, types, ebbflow
        library = types.SimpleNamespace(hook="ours", set=lambda hook: setattr(library, "hook", hook))
        for _ in range(2):
            ebbflow._hooks.warn_when_replaced("Fake", library, "set", lambda: library.hook == "ours")
        mark = lambda: print("mark", file=sys.stderr)
        """,
        replace,
        PYTHONWARNINGS="always",
    )
    lines = [line for line in done.stderr.splitlines() if line == "mark" or "RuntimeWarning: ebbflow" in line]
    assert [line if line == "mark" else "warning" for line in lines] == order


def test_stats_are_split_by_library_and_device(script):
    done = script(
        SIMULATED,
        """
        a, b = _native.Block("cupy", 0, 8 * MIB), _native.Block("numba", 0, 4 * MIB)
        del a
        stats = ebbflow.stats()
        assert (stats.live_bytes, stats.peak_live_bytes, stats.allocations) == (4 * MIB, 12 * MIB, 2), stats
        assert ebbflow.stats(1) == ebbflow.Stats()
        refusal(AttributeError, lambda: setattr(stats, "live_bytes", 0))
        del b
        assert ebbflow.trim() >= 12 * MIB and ebbflow.stats().held_bytes == 0
        for name, share in stats.libraries.items():
            print(name, share.live_bytes // MIB, share.peak_live_bytes // MIB)
        """,
    )
    assert done.stdout.splitlines() == ["torch 0 0", "cupy 0 8", "numba 4 4"]


def test_pytorchs_statistics_open_no_pool(script):
    # Sleep and pinned arrays fence every open GPU, which would leave a context on each one that was only asked about.
    script(
        SIMULATED,
        """
        import ctypes
        table, figures = (ctypes.c_size_t * 8).from_address(_native.torch_table()), (ctypes.c_uint64 * 4)()
        get_figures = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)(table[5])
        reset_peaks = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint32)(table[7])
        block = _native.Block("torch", 0, 8 * MIB)
        assert (get_figures(1, figures), reset_peaks(1), any(figures)) == (0, 0, False)
        assert get_figures(0, figures) == 0 and 1024 * MIB in figures
        assert _native.open_devices() == [0]
        """,
    )


def test_limit_and_mode_survive_a_plain_install(script):
    done = script(
        SIMULATED,
        """
        ebbflow.install(limit="64MiB", mode="chunks")
        ebbflow.install()
        refusal(ebbflow.OutOfMemoryError, lambda: _native.Block("cupy", 0, 128 * MIB))
        print(ebbflow.stats().mode, ebbflow.stats().limit // MIB)
        ebbflow.set_limit("50%", device=0)
        _native.Block("cupy", 0, 128 * MIB)
        refusal(ebbflow.OutOfMemoryError, lambda: _native.Block("cupy", 1, 128 * MIB))
        print(ebbflow.stats().limit // MIB)
        ebbflow.set_limit(None)
        print(ebbflow.stats().limit)
        refusal(ebbflow.Error, lambda: ebbflow.install(mode="pages"))
        """,
    )
    assert done.stdout.splitlines() == ["chunks 64", "512", "None"]


def test_bad_input_is_named(script):
    done = script(
        SIMULATED,
        """
        print(refusal(ValueError, lambda: ebbflow.install(limit="plenty")))
        print(refusal(ValueError, lambda: ebbflow.install(mode="fast")))
        print(refusal(ebbflow.Error, lambda: ebbflow.cupy.capture(None)))
        """,
    )
    limit, mode, capture = done.stdout.splitlines()
    assert "plenty" in limit and "fast" in mode and "ebbflow.install()" in capture
