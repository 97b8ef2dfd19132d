"""The `allhands` command."""

import signal
import sys

from . import _core


def main() -> int:
    # Python's own handler would keep Ctrl-C until the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core.command([sys.executable, "-m", "allhands"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
