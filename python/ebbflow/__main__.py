"""The `ebbflow` command."""

import signal
import sys

from . import _native, _run


def main() -> int:
    """Runs the command line and returns its exit status. Blocks until the command is done."""
    # Python's handler only sets a flag, which native code never looks at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.argv[1:2] == ["run"]:
        return _run.main(sys.argv[2:])
    return _native.main(["ebbflow", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
