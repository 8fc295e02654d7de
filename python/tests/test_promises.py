"""The tests that docs/promises.md names exist, and those that need a GPU are marked."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "promises.md"
LINK = re.compile(r"\[`(\w+)`\]\(([^)]+)\)( \(GPU\))?")


def test_each_promise_names_tests_that_exist():
    rows = [line for line in PAGE.read_text().splitlines() if re.match(r"\| (?!Promise \||---)", line)]
    assert rows
    for cell in (cell for row in rows for cell in row.split("|")[2].strip().split("<br>")):
        link = LINK.fullmatch(cell)
        assert link, cell
        name, path, marked = link.groups()
        source = (PAGE.parent / path).read_text()
        found = re.search(rf"^(#\[test\]\n(#.*\n)*fn|def|static void) {name}\(", source, re.MULTILINE)
        assert found, f"{path} has no test {name}"
        assert bool(marked) == ("/gpu/" in path or "needs a GPU" in found[0]), f"{name} is marked wrongly"
