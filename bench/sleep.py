#!/usr/bin/env python3
"""Times a PyTorch model's sleep and wake beside plain pinned copies on GPU 0, and prints the table for the docs."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ebbflow
import torch
from tables import print_hardware, print_table

MIB = 1 << 20
GIB = 1 << 30
WIDTH = 4096


def timed(action: Callable[[], object]) -> float:
    """The seconds until `action` and the GPU are both done."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def pinned_bandwidths() -> tuple[float, float]:
    """Bytes a second, up and down: the best of several 2 GiB copies between memory that is ready."""
    host = torch.zeros(2 * GIB, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    up = min(timed(lambda: device.copy_(host, non_blocking=True)) for _ in range(8))
    down = min(timed(lambda: host.copy_(device, non_blocking=True)) for _ in range(8))
    return host.nbytes / up, host.nbytes / down


def build(size: int) -> Any:
    """A transformer in bfloat16 whose weights take at least `size` bytes."""
    model = torch.nn.Sequential()
    while weight_bytes(model) < size:
        options = {"batch_first": True, "norm_first": True, "device": "cuda", "dtype": torch.bfloat16}
        model.append(torch.nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, **options))
    return model.eval().requires_grad_(False)


def weight_bytes(model: Any) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def wait_for_unpinning() -> None:
    """Lets the last wake's background work end, so that it does not slow the next sleep."""

    def names() -> list[str]:
        return [task.read_text().strip() for task in Path("/proc/self/task").glob("*/comm")]

    while True:
        try:
            if "ebbflow-free" not in names():
                return
        except OSError:  # A thread ended meanwhile.
            pass
        time.sleep(0.01)


def main() -> None:
    """Captures a graph, and then sleeps, wakes and replays it several times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=16, help="the size of the weights")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ebbflow.torch.install()
    up, down = pinned_bandwidths()
    ebbflow.trim()

    with ebbflow.tag("weights"):
        model = build(int(options.gib * GIB))
    source, graph = torch.randn(1, 128, WIDTH, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    model(source)
    with torch.cuda.graph(graph):
        output = model(source)
    graph.replay()
    expected, replay, size = output.cpu(), timed(graph.replay), weight_bytes(model)
    if not expected.isfinite().all():
        raise SystemExit("the model's output is not finite")

    sleeps, wakes, replays, unpins, held, freed = [], [], [], [], [], []
    for _ in range(options.rounds):
        output.zero_()
        free = torch.cuda.mem_get_info()[0]
        sleeps.append(timed(ebbflow.sleep))
        held.append(ebbflow.stats().held_bytes)
        freed.append(torch.cuda.mem_get_info()[0] - free)
        wakes.append(timed(ebbflow.wake))
        replays.append(timed(graph.replay))
        unpins.append(timed(wait_for_unpinning))
        if not torch.equal(output.cpu(), expected):
            raise SystemExit("the graph's output has changed")

    def row(name: str, seconds: list[float], peer: float | None) -> list[str]:
        median = statistics.median(seconds)
        times = f"{median * 1e3:,.0f} ms ({min(seconds) * 1e3:,.0f} to {max(seconds) * 1e3:,.0f})"
        rates = (
            [f"{size / median / 1e9:.1f} GB/s", f"{peer / 1e9:.1f} GB/s", f"{size / median / peer:.0%}"] if peer else []
        )
        return [name, times, *(rates or [""] * 3)]

    print_hardware()
    rows = [row("wake", wakes, up), row("sleep", sleeps, down), row("first replay", replays, None)]
    rows.append(row("unpinning, in the background after that", unpins, None))
    header = ["", "Median (range)", "Weights ÷ time", "Pinned copy", "Share"]
    print_table(f"Sleep and wake of {size / GIB:.1f} GiB of weights", header, rows)
    print(
        f"\nAsleep, the pool held {max(held) / MIB:.0f} MiB, and the driver had {min(freed) / GIB:.2f} GiB more free."
    )
    print(f"A replay before took {replay * 1e3:.0f} ms. The output was identical after each of {options.rounds} wakes.")


if __name__ == "__main__":
    main()
