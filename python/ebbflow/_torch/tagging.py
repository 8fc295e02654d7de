"""What PyTorch needs so that a tag gets the program's tensors, and not PyTorch's own."""

import contextlib
from typing import Any


def make_workspaces() -> None:
    """Has cuBLAS take the current stream's workspaces now. Every later product uses them, so no tag may own them."""
    import torch

    if not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing():
        return
    # Untagged memory may be asleep or full, and the block may never multiply.
    with contextlib.suppress(RuntimeError):
        square = torch.zeros(8, 8, dtype=torch.float32, device="cuda")
        torch.mm(square, square)
        torch.addmm(square[0], square, square)


def backward_on_this_thread() -> Any:
    """Autograd's own threads are in no tag, so gradients would not be either."""
    import torch

    return torch.autograd.set_multithreading_enabled(False)
