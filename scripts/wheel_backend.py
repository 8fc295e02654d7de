"""Builds the wheel: maturin's backend, with the C library, its headers and the command put in the package first.

`python scripts/wheel_backend.py [--debug] COMMAND...` runs a command with them there.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import maturin

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "python/ebbflow"
RELEASE = ["--release", "-p", "ebbflow-c", "-p", "ebbflow-cli", "-p", "ebbflow-preload"]
# The same packages and targets as scripts/test, so that nothing is built twice.
DEBUG = ["--workspace", "--exclude", "ebbflow-py", "--lib", "--bins", "--tests"]

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
build_sdist = maturin.build_sdist
get_requires_for_build_editable = maturin.get_requires_for_build_editable
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel


def _unstage() -> None:
    for folder in ("bin", "include", "lib"):
        shutil.rmtree(PACKAGE / folder, ignore_errors=True)


def _stage(build: list[str]) -> None:
    command = ["cargo", "build", *build, "--locked", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    built = {Path(file).name: file for message in messages for file in message.get("filenames", [])}
    major = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"].split(".")[0]
    _unstage()
    # A wheel cannot hold links. The linker looks for the first name, and the loader for the second.
    libraries = dict.fromkeys(("lib/libebbflow.so", f"lib/libebbflow.so.{major}"), "libebbflow_c.so")
    libraries["lib/libebbflow_preload.so"] = "libebbflow_preload.so"
    for target, source in {**libraries, "bin/ebbflow": "ebbflow"}.items():
        (PACKAGE / target).parent.mkdir(exist_ok=True)
        subprocess.run(["strip", built[source], "-o", PACKAGE / target], check=True)
    shutil.copytree(ROOT / "include", PACKAGE / "include", ignore=shutil.ignore_patterns("cnmem.h"))


@contextlib.contextmanager
def _staged(build: list[str]) -> Iterator[None]:
    try:
        _stage(build)
        yield
    finally:
        _unstage()


def build_wheel(*args: Any, **kwargs: Any) -> str:
    with _staged(RELEASE):
        return maturin.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    _stage(RELEASE)
    return maturin.build_editable(*args, **kwargs)


if __name__ == "__main__":
    is_debug = sys.argv[1] == "--debug"
    with _staged(DEBUG if is_debug else RELEASE):
        sys.exit(subprocess.run(sys.argv[1 + is_debug :]).returncode)
