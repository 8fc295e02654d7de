"""Markdown tables for the docs."""

import subprocess
from collections.abc import Iterable, Sequence


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a title, and a table whose columns after the first are right-aligned."""
    print(f"\n### {title}\n")
    for cells in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")


def print_hardware() -> None:
    """Prints the first GPU's name and its driver's version."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    print("GPU and driver:", subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip())
