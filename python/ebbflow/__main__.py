"""The `ebbflow` command."""

import os
import signal
import sys

from . import _files, _run


def main() -> int:
    """Becomes the command, or returns an exit status if it cannot."""
    # Ctrl-C then ends the process with no traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.argv[1:2] == ["run"]:
        return _run.main(sys.argv[2:])
    try:
        os.execv(_files.COMMAND, ["ebbflow", *sys.argv[1:]])
    except OSError as error:
        print(f"ebbflow: cannot run {_files.COMMAND}: {error.strerror}", file=sys.stderr)
        return 126


if __name__ == "__main__":
    sys.exit(main())
