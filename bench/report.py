#!/usr/bin/env python3
"""Times `ebbflow replay` and `ebbflow report` on long logs, and Chromium opening the page. Needs no GPU.

Each log is one trace over and over, with what is still live freed in between. Python's csv module reading the same
file is there for scale.
"""

import argparse
import csv
import gzip
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import print_table

ROOT = Path(__file__).resolve().parent.parent
READ_WITH_CSV = "import csv, sys\nfor row in csv.reader(open(sys.argv[1])): pass"


def write_log(trace: Path, rows: int, log: Path) -> None:
    """Repeats `trace` until it has `rows` rows."""
    with gzip.open(trace, "rt") as file:
        header, *requests = csv.reader(file)
    last = {row[3]: row for row in requests}
    requests += [[*requests[-1][:2], "free", *row[3:]] for row in last.values() if row[2] == "allocate"]
    with log.open("w") as file:
        file.write(",".join(header) + "\n")
        file.writelines(itertools.islice(itertools.cycle([",".join(row) + "\n" for row in requests]), rows))


def measure(*command: str | Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of processor time, and the most MiB resident."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} exited with {process.returncode}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def time_to_open(page: Path) -> str:
    """Seconds from starting Chromium until it has drawn the page and quit."""
    browser = shutil.which("chromium")
    if browser is None:
        return "no Chromium"
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    flags += [f"--user-data-dir={page.parent / 'profile'}", f"--screenshot={page.with_suffix('.png')}"]
    return f"{measure(browser, *flags, page.as_uri())[0]:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[1_000_000, 3_000_000, 10_000_000])
    parser.add_argument("--trace", type=Path, default=ROOT / "traces" / "lora_varlen.csv.gz", help="a gzipped log")
    parser.add_argument("--ebbflow", type=Path, help="a prebuilt command")
    arguments = parser.parse_args()
    ebbflow = arguments.ebbflow or ROOT / "target" / "release" / "ebbflow"
    if not arguments.ebbflow:
        subprocess.run(["cargo", "build", "--release", "-p", "ebbflow-cli"], cwd=ROOT, check=True)

    table = []
    with tempfile.TemporaryDirectory() as folder:
        log, page, blank = (Path(folder) / name for name in ("log.csv", "report.html", "blank.html"))
        blank.write_text("<!doctype html>")
        for rows in arguments.rows:
            write_log(arguments.trace, rows, log)
            _, peer, _ = measure(sys.executable, "-c", READ_WITH_CSV, log)
            _, replay, _ = measure(ebbflow, "replay", log, "--device", "sim")
            _, report, resident = measure(ebbflow, "report", log, "-o", page)
            figures = [f"{peer:.1f}", f"{replay:.1f}", f"{replay / rows * 1e9:.0f}", f"{report:.1f}", f"{resident:.0f}"]
            opening = [time_to_open(blank), time_to_open(page)]
            table.append([f"{rows:,}", *figures, f"{page.stat().st_size / 1000:.0f}", *opening])
    header = ["Rows", "Python's csv (s)", "replay (s)", "ns a row", "report (s)", "its memory (MiB)", "page (kB)"]
    header += ["Chromium, blank page (s)", "Chromium, report (s)"]
    print_table(f"{arguments.trace.name} repeated; processor time, but Chromium by the clock", header, table)


if __name__ == "__main__":
    main()
