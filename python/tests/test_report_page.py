"""`ebbflow report` on snapshots that Python pickled, and its page in a real browser."""

import gzip
import html
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[2] / "traces" / "samples" / "torch_snapshot.pickle.gz"
MIB = 1 << 20
MARKUP = "</summary><img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
# Name: the page, the window's width, and the colour scheme.
VIEWS = {
    "wide": ("sample.html", 1280, "light"),
    "dark": ("sample.html", 1280, "dark"),
    "narrow": ("sample.html", 360, "light"),
    "markup": ("markup.html", 360, "light"),
}
HEIGHT = 800
# Runs in a page that has each view in a frame.
MEASURE = """
onload = () => {
  const views = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const view = frame.contentWindow, page = view.document;
    const box = selector => page.querySelector(selector).getBoundingClientRect();
    const shade = colour => colour.match(/\\d+/g).slice(0, 3).reduce((sum, part) => sum + +part, 0) / 765;
    const stack = page.querySelector("td details"), closed = stack.offsetHeight;
    stack.querySelector("summary").click();
    views[frame.name] = {
      title: page.title,
      sentence: page.querySelector("h1").textContent,
      headings: [...page.querySelectorAll("h2")].map(heading => heading.textContent),
      sentenceEnd: box("h1").bottom,
      chartEnd: box(".chart").bottom,
      curves: ["live", "recorded", "held"].map(name => box(`.chart path.${name}`).height),
      kinds: new Set([...page.querySelectorAll(".chart .kind")].map(it => view.getComputedStyle(it).fill)).size,
      holes: page.querySelectorAll(".segments rect").length,
      opens: stack.offsetHeight > closed,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      ink: shade(view.getComputedStyle(page.body).color),
      paper: shade(view.getComputedStyle(page.body).backgroundColor),
      active: page.querySelectorAll("script, img, link, iframe, [src], [href]").length,
      fetched: view.performance.getEntriesByType("resource").length,
    };
  }
  document.body.textContent = JSON.stringify(views);
};
"""


def fragmented(function="forward"):
    """A snapshot in which 150 MiB is asked for while 200 MiB is free, in two holes."""
    frames = [{"filename": "model.py", "line": 3, "name": function}]
    start = 0x7F00_0000_0000
    history = [
        {"action": "segment_alloc", "addr": start, "size": 300 * MIB, "stream": 0},
        {"action": "alloc", "addr": start + 100 * MIB, "size": 100 * MIB, "stream": 0, "frames": frames},
        {"action": "oom", "device_free": MIB, "size": 150 * MIB, "stream": 0, "frames": frames},
    ]
    extras = {"unknown": [None, True, -1, 0.5, 1 << 70, (1, 2, 3, 4), "é" * 300]}
    return {"segments": [], "device_traces": [history], **extras}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_gives_the_same_answer(launch, tmp_path, protocol):
    (tmp_path / "small").write_bytes(pickle.dumps(fragmented(), protocol))
    first_line = launch("-m", "ebbflow", "report", "small").stdout.splitlines()[0]
    assert "model.py:3" in first_line and "was fragmented" in first_line and "would have served it" in first_line

    (tmp_path / "real").write_bytes(pickle.dumps(pickle.loads(gzip.decompress(SAMPLE.read_bytes())), protocol))
    replay = launch("-m", "ebbflow", "replay", "real", "--device", "sim", "--json")
    assert json.loads(replay.stdout)["peak_live_bytes"] == 688_334_160


def test_a_memory_fraction_leaves_the_answer_open_until_its_size_is_given(launch, tmp_path):
    snapshot = fragmented()
    snapshot["device_traces"][0][-1] |= {"device_free": 9000 * MIB, "size": 250 * MIB}
    (tmp_path / "capped").write_bytes(pickle.dumps(snapshot))
    answers = {(): "only if", ("--memory", "400MiB"): "would have served", ("--memory", "320MiB"): "would not"}
    for options, answer in answers.items():
        assert answer in launch("-m", "ebbflow", "report", "capped", *options).stdout.splitlines()[0]


def test_a_pickle_is_never_run(launch, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trap").write_bytes(pickle.dumps({"segments": [MakesAFolder()]}))
    assert "would run code" in launch("-m", "ebbflow", "report", "trap", status=2).stderr
    assert not (tmp_path / "ran").exists()


def measure_in_browser(browser, folder):
    frames = "".join(
        f'<iframe name="{name}" src="{page}" width="{width}" height="{HEIGHT}" style="color-scheme:{scheme}"></iframe>'
        for name, (page, width, scheme) in VIEWS.items()
    )
    (folder / "views.html").write_text(f"<!doctype html><script>{MEASURE}</script><body>{frames}")
    command = [browser, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    command += ["--disable-background-networking", "--disable-component-update", "--allow-file-access-from-files"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={folder / 'profile'}", "--dump-dom", (folder / "views.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    return json.loads(html.unescape(dom.split("<body>")[1].split("</body>")[0]))


def test_the_page_in_a_browser(launch, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not on PATH")
    (tmp_path / "markup").write_bytes(pickle.dumps(fragmented(MARKUP)))
    summary = launch("-m", "ebbflow", "report", SAMPLE, "-o", "sample.html").stdout
    launch("-m", "ebbflow", "report", "markup", "-o", "markup.html")
    views = measure_in_browser(browser, tmp_path)

    assert views.keys() == VIEWS.keys()
    for name, view in views.items():
        assert view["sentenceEnd"] < HEIGHT and view["overflow"] == 0, name
        assert view["active"] == view["fetched"] == 0 and view["title"].endswith("ebbflow report"), name
        assert min(view["curves"]) > 20 and view["holes"] > 0 and view["opens"], name
        assert abs(view["ink"] - view["paper"]) > 0.7 and (view["paper"] < 0.5) == (name == "dark"), name
    wide = views["wide"]
    assert wide["kinds"] == views["dark"]["kinds"] == 4
    assert wide["sentence"] == summary.splitlines()[0] and wide["chartEnd"] < HEIGHT
    sections = {
        "Memory over time",
        "Out of memory",
        "Live at the peak",
        "Holes at the peak",
        "Likely leaks",
        "Least limit",
    }
    assert sections <= set(wide["headings"])
    assert MARKUP in views["markup"]["sentence"]
