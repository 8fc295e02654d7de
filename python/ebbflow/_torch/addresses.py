"""Keeps a tensor from being offloaded once Python has been given its address, however long before memory is short."""

import ctypes
import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any


def watch(torch: ModuleType, library: ctypes.CDLL) -> None:
    """Wraps each function that gives an address out. `__cuda_array_interface__` and `__dlpack__` call these."""
    # Letting go of the GIL would cost more than the call.
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    keep_tensor, keep_storage, keep_on_device = (
        signature((f"ebbflow_keep_{what}", library)) for what in ("tensor", "storage", "on_device")
    )
    identity_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("ebbflow_identity_of", library))

    def keeping(kind: Any, keep: Callable[[int], None], original: Callable[..., Any]) -> Callable[..., Any]:
        # `torch.compile` asks a method for its class.
        @functools.wraps(original, (*functools.WRAPPER_ASSIGNMENTS, "__objclass__"))
        def give_address(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(owner, kind):
                # A subclass would be asked about the attribute, and may allow only what it knows.
                with torch._C.DisableTorchFunction():
                    keep(owner._cdata)
            return original(owner, *args, **kwargs)

        return give_address

    # A slice of a storage is another storage on the same memory. Resizing one frees its block unseen.
    methods = (
        (torch.Tensor, keep_tensor, ("data_ptr", "const_data_ptr")),
        (torch.UntypedStorage, keep_storage, ("data_ptr", "__getitem__", "resize_")),
        (torch.UntypedStorage, keep_on_device, ("_share_cuda_",)),
    )
    for kind, keep, names in methods:
        for name in filter(functools.partial(hasattr, kind), names):
            setattr(kind, name, keeping(kind, keep, getattr(kind, name)))
    for name in filter(functools.partial(hasattr, torch._C), ("_to_dlpack", "_to_dlpack_versioned")):
        original = getattr(torch._C, name)
        _rebind(original, keeping(torch.Tensor, keep_tensor, original))

    give_storage_address = torch.UntypedStorage.data_ptr

    @functools.wraps(give_storage_address)
    def data_ptr(storage: Any) -> Any:
        # `torch.save` and `torch.load` only compare addresses, and would otherwise leave a whole model stuck.
        if storage.is_cuda and _is_serializing(sys._getframe(1)):
            return identity_of(storage._cdata)
        return give_storage_address(storage)

    torch.UntypedStorage.data_ptr = data_ptr


def _rebind(old: object, new: object) -> None:
    """Replaces a function in every module, since any may have imported it by name."""
    for module in list(sys.modules.values()):
        # A lazy module would load itself if it were asked.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        names.update({name: new for name, value in list(names.items()) if value is old})


def _is_serializing(frame: FrameType) -> bool:
    while frame.f_globals.get("__name__") == "torch.storage" and frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.serialization"
