"""Installs ebbflow as Python starts. `ebbflow run` puts this folder first on PYTHONPATH.

Any Python under the command runs this file, so it keeps to syntax that old versions read.
"""

import importlib
import os
import sys


def _run_shadowed() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _install() -> None:
    try:
        import ebbflow
        from ebbflow import _report

        ebbflow.install()
        ebbflow.listen()
        _report.arrange()
    except Exception as error:
        fix = " Install ebbflow for that interpreter." if isinstance(error, ImportError) else ""
        sys.stderr.write(f"ebbflow: warning: {sys.executable} is running WITHOUT the pool: {error}.{fix}\n")


# The other one goes first, because it may be what makes ebbflow importable.
try:
    _run_shadowed()
finally:
    _install()
