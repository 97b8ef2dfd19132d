"""The `allhands` command."""

import signal
import sys

from . import _core


def main() -> int:
    # Python's own handler would keep Ctrl-C until the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = sys.argv[1:]
    return _core.command([sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]], arguments)


if __name__ == "__main__":
    sys.exit(main())
