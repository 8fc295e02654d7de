"""Compiles the allocator against an installed PyTorch, whose C++ interface changes with every release.

`python -m ebbflow._torch.build FOLDER` builds it into a folder, without importing PyTorch.
"""

import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .._native import Error, torch_header

SOURCES = Path(__file__).parent
PREBUILT = SOURCES / "prebuilt"
OLDEST = (2, 8)
# Each header that the build needs, and how to get it.
HEADERS = {
    "cuda_runtime_api.h": "pip install nvidia-cuda-runtime{suffix}",
    "crt/host_config.h": "pip install 'ebbflow[torch]'",
}


@dataclass(frozen=True)
class Torch:
    """An installed PyTorch."""

    folder: Path
    version: str
    cuda: str

    @classmethod
    def at(cls, folder: Path) -> "Torch":
        facts = runpy.run_path(str(folder / "version.py"))
        return cls(folder, facts["__version__"], facts["cuda"] or "")

    def release(self) -> tuple[int, int]:
        """The major and minor version."""
        numbers = re.match(r"(\d+)\.(\d+)", self.version)
        if numbers is None or (release := (int(numbers[1]), int(numbers[2]))) < OLDEST:
            raise Error(f"ebbflow needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, and this is {self.version}.")
        return release

    def cuda_major(self) -> str:
        return self.cuda.split(".")[0]

    def library_name(self) -> str:
        """Differs whenever the build would."""
        digest = hashlib.sha256(torch_header().encode())
        for path in [*sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]), self.folder / "version.py"]:
            digest.update(path.read_bytes())
        version = re.sub(r"[^\w.+]", "_", self.version)
        return f"torch-{version}-{platform.machine()}-{digest.hexdigest()[:16]}.so"

    def cuda_includes(self) -> list[Path]:
        """The folders with CUDA's headers: from wheels if they are there, else from a toolkit."""
        major = self.cuda_major()
        wheels = [Path(site) / "nvidia" for site in (str(self.folder.parent), *sys.path)]
        roots = [wheel / name for wheel in wheels for name in (f"cu{major}", "cuda_runtime", "cuda_nvcc")]
        roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
        roots += [Path("/usr/local/cuda"), Path("/usr")]
        found: list[Path] = []
        for header, fix in HEADERS.items():
            # The `torch` extra brings CUDA 13's crt/, whose few macros serve the other releases too.
            extra = [wheel / "cu13" for wheel in wheels] if header.startswith("crt/") else []
            folders = (root / "include" for root in [*roots, *extra])
            folder = next((folder for folder in folders if (folder / header).is_file()), None)
            if folder is None:
                fix = fix.format(suffix="-cu12" if major == "12" else "")
                raise Error(f"ebbflow needs CUDA's header {header} to build its allocator for PyTorch: {fix}")
            found.append(folder)
        return [folder for folder in found if folder != Path("/usr/include")]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise Error(
        "ebbflow needs a C++ compiler once, to build its allocator for this PyTorch: install one (apt install g++) "
        "or point CXX at one, or use a wheel that was prebuilt for this version of PyTorch"
    )


def _compile(torch: Torch, target: Path, strict: bool) -> None:
    major, minor = torch.release()
    command = [*_compiler(), "-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s"]
    includes = torch.cuda_includes()
    command += [f"-DEBBFLOW_TORCH={major * 100 + minor}"]
    command += [f"-isystem{folder}" for folder in (torch.folder / "include", *includes)]
    # PyTorch's libraries are loaded before this one, so it needs no path to them.
    libraries = [f"-L{torch.folder / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda", "-ldl"]
    if strict:
        # A symbol that PyTorch does not export would otherwise be missed until the library is loaded.
        command += ["-Wall", "-Wextra", "-Werror", "-Wl,-z,defs"]
        libraries += [f"-L{folder.parent / name}" for folder in includes for name in ("lib", "lib64")]
        libraries += [f"-l:libcudart.so.{torch.cuda_major()}"]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        Path(scratch, "from_rust.inc").write_text(torch_header())
        command += [f"-iquote{scratch}", str(SOURCES / "allocator.cpp"), "-o", f"{scratch}/out.so", *libraries]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            raise Error(
                f"ebbflow's allocator did not compile against PyTorch {torch.version}. It needs a C++20 "
                f"compiler (GCC 10 or later).\n{result.stderr[-4000:]}"
            )
        os.replace(f"{scratch}/out.so", target)


def cache_folder() -> Path:
    """Where builds are kept."""
    if folder := os.environ.get("EBBFLOW_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ebbflow"


def library_for(torch: Torch) -> Path:
    """The prebuilt or cached library, built now if need be. Blocks while this or another process compiles."""
    torch.release()
    name = torch.library_name()
    target = cache_folder() / name
    for ready in (PREBUILT / name, target):
        if ready.is_file():
            return ready
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The lock only saves work. The file appears by a rename, so it is whole even where locks do not hold.
        with open(target.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.is_file():
                _compile(torch, target, strict=False)
    except OSError as error:
        raise Error(f"ebbflow cannot build in {target.parent} ({error}): point EBBFLOW_CACHE at a folder") from error
    return target


def main() -> None:
    spec = importlib.util.find_spec("torch")
    if len(sys.argv) != 2 or spec is None or spec.origin is None:
        sys.exit("usage: python -m ebbflow._torch.build FOLDER, with PyTorch on the path")
    torch, folder = Torch.at(Path(spec.origin).parent), Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    _compile(torch, folder / torch.library_name(), strict=True)
    print(folder / torch.library_name())


if __name__ == "__main__":
    main()
