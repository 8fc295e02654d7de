"""Putting a module's parameters, and nothing else of it, under a tag."""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._sleep import tag


def tag_parameters(module: Any, name: str) -> None:
    """Moves a PyTorch module's parameters on the GPU into the tag `name`, whose contents sleep discards.

    After a wake they are zeros until `load_state_dict` fills them. Buffers and all other tensors stay where they are
    and keep their contents, so make the module outside any tag that discards. Parameters keep their values and ties
    but get new addresses, so call this before capturing a graph. Blocks until the GPU has copied them.

    Raises ValueError if no parameter is on a GPU, TypeError for a tensor subclass, and Error if PyTorch is not on the
    pool; nothing has then changed. After running out of memory it can be repeated.
    """
    import torch

    from . import torch as adapter

    parameters = {key: value for key, value in module.named_parameters() if value.is_cuda}
    if not parameters:
        raise ValueError("the module has no parameter on a GPU; move it there first")
    if not adapter.is_installed():
        raise _native.Error("PyTorch is not on the pool; call ebbflow.install() first, or use `ebbflow run`")
    for key, value in parameters.items():
        if type(value.data) is not torch.Tensor or value.layout != torch.strided:
            raise TypeError(f"the parameter {key!r} is not a plain, dense tensor, and cannot be moved")
    with tag(name, keep=False):
        for tensors in sharing_storage(parameters.values(), module.buffers()):
            device = tensors[0].device
            # Any stream may be writing the old memory, or may use the new.
            torch.cuda.synchronize(device)
            copy = tensors[0].untyped_storage().clone()
            torch.cuda.synchronize(device)
            move_to(copy, tensors)


def sharing_storage(parameters: Iterable[Any], buffers: Iterable[Any]) -> list[list[Any]]:
    """For each storage of the parameters, those and the buffers that are views of it."""
    import torch

    groups: dict[int, list[Any]] = {}
    for parameter in parameters:
        groups.setdefault(parameter.untyped_storage().data_ptr(), []).append(parameter)
    for buffer in buffers:
        if type(buffer) is torch.Tensor and buffer.layout == torch.strided:
            groups.get(buffer.untyped_storage().data_ptr(), []).append(buffer)
    # Empty tensors have no memory.
    return [tensors for address, tensors in groups.items() if address]


def move_to(storage: Any, tensors: Iterable[Any]) -> None:
    """Makes each tensor the same view of `storage`. It stays the object that optimizers and hooks know."""
    for tensor in tensors:
        tensor.data = tensor.data.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
