"""Where the package keeps what is not Python."""

from pathlib import Path

_PACKAGE = Path(__file__).absolute().parent
COMMAND = _PACKAGE / "bin/ebbflow"


def get_include() -> str:
    """The folder with `ebbflow.h` and `ebbflow.hpp`, for an extension that allocates from the same pool."""
    return str(_PACKAGE / "include")


def get_library_dir() -> str:
    """The folder with `libebbflow.so`, for such an extension to link with."""
    return str(_PACKAGE / "lib")
