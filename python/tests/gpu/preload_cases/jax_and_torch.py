"""Under a limit of 1,280 MiB: JAX and PyTorch take turns at 80% of it. With an argument, JAX holds that many MiB."""

import sys

import ebbflow
import jax
import jax.numpy as jnp

PART_MIB = 128
COUNT = PART_MIB << 18


def hold_in_jax(mebibytes: int) -> None:
    parts = [jnp.full(COUNT, index, jnp.int32) for index in range(mebibytes // PART_MIB)]
    assert [(int(part.min()), int(part.max())) for part in parts] == [(index, index) for index in range(len(parts))]
    jax.block_until_ready(parts)
    assert ebbflow.stats().libraries["driver"].live_bytes >= mebibytes << 20


def main() -> None:
    if len(sys.argv) > 1:
        hold_in_jax(int(sys.argv[1]))
        assert ebbflow.stats().peak_overflow_bytes > 0
        return
    import torch

    for _ in range(3):
        hold_in_jax(1024)
        assert torch.full((1 << 30,), 7, dtype=torch.uint8, device="cuda").min().item() == 7
    assert ebbflow.stats().peak_held_bytes <= 1280 << 20


if __name__ == "__main__":
    main()
