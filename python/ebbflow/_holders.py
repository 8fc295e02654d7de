"""Finds what holds a GPU's memory from Python's own objects, so that nothing has to be recorded beforehand."""

import contextlib
import gc
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

# How far to look into lists, dictionaries and a cache's attributes.
_DEEPEST = 6
_MOST_VISITS = 500_000


class Holders:
    """Gives each allocation to the first holder that has it."""

    def __init__(self, device: str) -> None:
        """`device` is a name such as "cuda:0"."""
        self.bytes: Counter[tuple[str, str]] = Counter()
        """By kind and name."""
        self.outside_torch = 0
        self._device = device
        self._torch: Any = sys.modules.get("torch")
        self._counted: set[int] = set()
        self._visits = 0

    def find(self, frames: list[FrameType]) -> None:
        """`frames` are a traceback's, outermost first."""
        objects = gc.get_objects() if self._torch else []
        if self._torch:
            self._add_models(objects)
        for frame in frames:
            place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            for name, value in list(frame.f_locals.items()):
                for array in self._arrays_in(value):
                    kind = "logits" if "logit" in str(name) else self._kind_of(array, frame)
                    self._add(array, kind, f"{name} at {place}")
        for tensor in filter(self._is_tensor, objects):
            self._add(tensor, self._kind_of(tensor, None), "tensors held elsewhere")

    def _add_models(self, objects: list[Any]) -> None:
        def instances(kind: type) -> list[Any]:
            # `isinstance` would run the code of proxies and lazy modules.
            return [each for each in objects if issubclass(type(each), kind)]

        # A module whose constructor failed may have no attributes.
        modules = [module for module in instances(self._torch.nn.Module) if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in module._modules.values()}
        for model in (module for module in modules if id(module) not in children):
            for parameter in model.parameters():
                self._add(parameter, "weights", f"the weights of {type(model).__name__}")
                self._add(
                    parameter.grad if parameter.is_leaf else None,
                    "gradients",
                    f"the gradients of {type(model).__name__}",
                )
            for buffer in model.buffers():
                self._add(buffer, "weights", f"the buffers of {type(model).__name__}")
        for parameter in instances(self._torch.nn.Parameter):
            self._add(parameter, "weights", "other parameters")
            self._add(parameter.grad if parameter.is_leaf else None, "gradients", "the gradients of other parameters")
        for optimizer in instances(self._torch.optim.Optimizer):
            for tensor in self._arrays_in(vars(optimizer).get("state")):
                self._add(tensor, "optimizer", f"the state of {type(optimizer).__name__}")
        for cache in (each for each in objects if type(each).__name__.endswith("Cache")):
            for tensor in self._arrays_in(cache, into_objects=True):
                self._add(tensor, "caches", type(cache).__name__)

    def _is_tensor(self, value: Any) -> bool:
        return bool(self._torch) and issubclass(type(value), self._torch.Tensor)

    def _kind_of(self, array: Any, frame: FrameType | None) -> str:
        in_forward = frame is not None and frame.f_code.co_name == "forward"
        return "activations" if self._is_tensor(array) and (in_forward or array.grad_fn is not None) else "rest"

    def _arrays_in(self, value: Any, depth: int = 0, into_objects: bool = False) -> Iterator[Any]:
        kind = type(value)
        if self._is_tensor(value) or hasattr(kind, "__cuda_array_interface__"):
            yield value
        elif depth < _DEEPEST and not issubclass(kind, str | bytes | int | float):
            is_container = issubclass(kind, list | tuple | dict | set) or kind.__name__ == "deque"
            if is_container or (into_objects and any("Cache" in it.__name__ for it in kind.__mro__)):
                # This runs none of the object's own code.
                for member in itertools.islice(gc.get_referents(value), max(0, _MOST_VISITS - self._visits)):
                    self._visits += 1
                    yield from self._arrays_in(member, depth + 1, into_objects)

    def _add(self, array: Any, kind: str, name: str) -> None:
        # Sparse, fake and wrapper tensors have no storage of their own.
        with contextlib.suppress(Exception):
            if self._is_tensor(array):
                array = getattr(array, "_local_tensor", array)
                storage = array.untyped_storage()
                key, size, is_here = storage.data_ptr(), storage.nbytes(), str(array.device) == self._device
            else:
                array = array if getattr(array, "base", None) is None else array.base
                number = getattr(getattr(array, "device", None), "id", None)
                key, size, is_here = id(array), array.nbytes, number is None or self._device.endswith(f":{number}")
            if is_here and key and key not in self._counted:
                self._counted.add(key)
                self.bytes[kind, name] += size
                self.outside_torch += 0 if self._is_tensor(array) else size
