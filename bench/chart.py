#!/usr/bin/env python3
"""Draws docs/memory.svg from the first table in docs/benchmarks.md, so that the two cannot disagree."""

import html
import itertools
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = ["#0b7a5a", "#c55a11", "#2f6fc1", "#8a8f98"]
# Longer bars are cut off here, and still show their figure.
LONGEST = 3.0
LEFT, SCALE, BAR, GAP, TOP = 120, 180, 13, 14, 56


def first_table() -> list[list[str]]:
    """The header and the rows."""
    lines = itertools.dropwhile(
        lambda line: not line.startswith("|"), (DOCS / "benchmarks.md").read_text().splitlines()
    )
    header, _, *rows = itertools.takewhile(lambda line: line.startswith("|"), lines)
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (header, *rows)]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def main() -> None:
    (_, *allocators), *rows = first_table()
    group = len(allocators) * BAR + GAP
    width, height = LEFT + LONGEST * SCALE + 70, TOP + len(rows) * group
    parts = [text(8, 18, "Memory held ÷ memory used, at the peak (lower is better)", 'font-weight="bold"')]
    for index, (name, colour) in enumerate(zip(allocators, COLOURS, strict=True)):
        parts += [bar(LEFT + 130 * index, 30, BAR - 2, colour), text(LEFT + 130 * index + 16, 40, name)]
    for row, (workload, *figures) in enumerate(rows):
        parts.append(text(LEFT - 8, TOP + row * group + (group - GAP) / 2 + 3, workload, 'text-anchor="end"'))
        for index, (figure, colour) in enumerate(zip(figures, COLOURS, strict=True)):
            y, length = TOP + row * group + index * BAR, min(float(figure), LONGEST) * SCALE
            label = f"{float(figure):.2f}" if float(figure) <= LONGEST else f"» {float(figure):.1f}"
            parts += [bar(LEFT, y, length, colour), text(LEFT + length + 4, y + BAR - 3, label)]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" font-family="sans-serif"'
    lines = [f'<svg {frame} font-size="12">', '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", ""]
    (DOCS / "memory.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
