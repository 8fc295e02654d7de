#!/usr/bin/env python3
"""Trains under limits that are too small, with overflow on, and prints each step's time ÷ that with no limit.

Needs an idle GPU and `pip install torch torchvision transformers`.
"""

import gc
import itertools
import os
import statistics
import time

from tables import print_hardware, print_table

NAMES = ["gpt2_train", "resnet_train"]
RATIOS = [1.05, 1.25, 2.0]


def warm_step(name: str) -> float:
    """The median seconds of a new model's third to fifth steps."""
    import workloads

    gc.collect()
    ends = [time.perf_counter() for _ in itertools.islice(workloads.WORKLOADS[name](), 5)]
    return statistics.median(end - start for start, end in itertools.pairwise(ends[1:]))


def main() -> None:
    os.environ["EBBFLOW_CONF"] = "overflow=auto"
    import ebbflow

    ebbflow.torch.install()
    import torch

    print_hardware()
    rows = []
    for name in NAMES:
        ebbflow.set_limit(None)
        # cuDNN's first run tries large workspaces.
        warm_step(name)
        torch.cuda.reset_peak_memory_stats()
        resident, live = warm_step(name), torch.cuda.max_memory_allocated()
        rows.append([name, f"{resident * 1000:.1f}"])
        for ratio in RATIOS:
            ebbflow.set_limit(int(live / ratio))
            rows[-1].append(f"{warm_step(name) / resident:.1f}")
    print_table("Step time by live ÷ limit", ["Workload", "No limit (ms)", *map(str, RATIOS)], rows)


if __name__ == "__main__":
    main()
