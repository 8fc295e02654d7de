"""Runs an action right after a module is imported, without importing it."""

import atexit
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], None]

_waiting: dict[str, Action] = {}


def when_imported(actions: Mapping[str, Action]) -> None:
    """Runs each module's action now if it is imported, else at the end of its import."""
    present = [name for name in actions if _is_imported(name)]
    _waiting.update(actions)
    for name in present:
        del _waiting[name]
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)

    # One library's failure does not keep the others off the pool.
    failures: list[Exception] = []
    for name in present:
        try:
            actions[name]()
        except Exception as error:
            failures.append(error)
    if failures:
        for other in failures[1:]:
            failures[0].add_note(f"Also: {other}")
        raise failures[0]


def _is_imported(name: str) -> bool:
    # A bare folder of the same name imports too, as a package with no file.
    return getattr(sys.modules.get(name), "__file__", None) is not None


class _Finder:
    """Finds nothing itself: it asks the other finders, and wraps the loader that they name."""

    def __init__(self) -> None:
        self._asking: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Other finders ask around too, as numba-cuda's does, and so come back here.
        question = (threading.get_ident(), name)
        if name not in _waiting or question in self._asking:
            return None
        self._asking.add(question)
        try:
            answers = (each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, answers), None)
        finally:
            self._asking.discard(question)
        if spec is not None and spec.origin is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(name, spec.loader)
            spec.loader = loader
        return spec


class _Loader:
    """Stands in for a loader until the module runs. A probe that never imports changes nothing."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name = name
        self._loader = loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), attribute)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if spec is not None and spec.loader is self:
            spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        action = _waiting.get(self._name)
        if action is None:
            return
        try:
            action()
        except Exception as error:
            # Said aloud as well, because programs swallow the errors of optional imports.
            print(f"ebbflow: could not put {self._name} on the pool: {error}", file=sys.stderr)
            raise
        _waiting.pop(self._name, None)


_finder = _Finder()


@atexit.register
def _warn_of_missed_imports() -> None:
    for name in filter(_is_imported, _waiting):
        warnings.warn(
            f"{name} was imported past ebbflow's import hook, so it may not have used the pool. "
            f"Call ebbflow.install() after importing {name}.",
            RuntimeWarning,
            stacklevel=1,
        )
