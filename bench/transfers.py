#!/usr/bin/env python3
"""Times pinning, forking, fills and copies beside the raw driver on GPU 0, and prints the table for the docs."""

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from tables import print_hardware, print_table

ROOT = Path(__file__).resolve().parent.parent


def cells(row: dict[str, Any]) -> list[str]:
    """One row of the table. It has either two times, or a ratio of its own."""
    if "ratio" in row:
        return [row["name"], f"{row['ratio']:.3f}", "", "", ""]
    ours, theirs = row["seconds"], row["peer_seconds"]
    return [row["name"], f"{ours * 1e3:,.3f} ms", row["peer"], f"{theirs * 1e3:,.3f} ms", f"{theirs / ours:.2f}"]


def main() -> None:
    """Builds the harness unless one is given, and runs it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--harness", type=Path, help="an ebbflow-transfers that is built already")
    parser.add_argument("--pressure", action="store_true", help="time compaction and spilling instead")
    arguments = parser.parse_args()
    harness = arguments.harness
    if not harness:
        subprocess.run(["cargo", "build", "--release", "-p", "ebbflow-bench"], cwd=ROOT, check=True)
        harness = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "ebbflow-transfers"
    title = "Compaction and spilling" if arguments.pressure else "Pinning, fills and copies"
    command = [harness.resolve(), *(["compaction", "sweep", "opencl"] if arguments.pressure else [])]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print_hardware()
    rows = [cells(json.loads(line)) for line in output.splitlines()]
    print_table(title, ["", "ebbflow", "Peer", "Peer's time", "Speed-up"], rows)


if __name__ == "__main__":
    main()
