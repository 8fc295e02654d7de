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
from pathlib import Path

from tables import print_table

ROOT = Path(__file__).resolve().parent.parent
READ_WITH_CSV = "import csv, sys\nfor row in csv.reader(open(sys.argv[1])): pass"
# A frame's time runs from the request for its page until that is laid out, so the browser's start is left out.
STOPWATCH = """<!doctype html><body><iframe src="report.html" width=1280 height=800 onload="
  contentDocument.body.offsetHeight; document.title = contentWindow.performance.now()"></iframe>"""


def write_log(trace: Path, rows: int, log: Path) -> None:
    """Repeats `trace` until it has `rows` rows."""
    with gzip.open(trace, "rt") as file:
        header, *requests = csv.reader(file)
    last = {row[3]: row for row in requests}
    requests += [[*requests[-1][:2], "free", *row[3:]] for row in last.values() if row[2] == "allocate"]
    with log.open("w") as file:
        file.write(",".join(header) + "\n")
        file.writelines(itertools.islice(itertools.cycle([",".join(row) + "\n" for row in requests]), rows))


def measure(*command: str | Path) -> tuple[float, float]:
    """Seconds of processor time, and the most MiB resident."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} exited with {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def time_to_open(page: Path) -> str:
    """Seconds that Chromium takes to load `page` and lay it out."""
    browser = shutil.which("chromium")
    if browser is None:
        return "no Chromium"
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    flags += [f"--user-data-dir={page.parent / 'profile'}", "--allow-file-access-from-files", "--dump-dom"]
    stopwatch = page.with_name("stopwatch.html")
    stopwatch.write_text(STOPWATCH)
    dom = subprocess.run([browser, *flags, stopwatch.as_uri()], capture_output=True, text=True, check=True).stdout
    return f"{float(dom.split('<title>')[1].split('<')[0]) / 1000:.2f}"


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
        log, page = Path(folder) / "log.csv", Path(folder) / "report.html"
        for rows in arguments.rows:
            write_log(arguments.trace, rows, log)
            peer, _ = measure(sys.executable, "-c", READ_WITH_CSV, log)
            replay, _ = measure(ebbflow, "replay", log, "--device", "sim")
            report, resident = measure(ebbflow, "report", log, "-o", page)
            figures = [f"{peer:.1f}", f"{replay:.1f}", f"{replay / rows * 1e9:.0f}", f"{report:.1f}", f"{resident:.0f}"]
            table.append([f"{rows:,}", *figures, f"{page.stat().st_size / 1000:.0f}", time_to_open(page)])
    header = ["Rows", "Python's csv (s)", "replay (s)", "ns a row", "report (s)", "its memory (MiB)", "page (kB)"]
    header.append("opens in (s)")
    print_table(f"{arguments.trace.name} repeated; processor time, but opening by the clock", header, table)


if __name__ == "__main__":
    main()
