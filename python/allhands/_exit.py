"""Leaves every group when the interpreter exits."""

import atexit
import sys
import threading

from . import _core


class _Farewell:
    """`atexit` lets go of this after its last handler, so that any of those can still use a group."""

    def __del__(self) -> None:
        crash = getattr(sys, "last_value", None)
        _core.leave_all(None if crash is None else f"exited with {type(crash).__name__}")
        _core.flush_warnings()
        # A child of `multiprocessing` drops its parent's handlers when it starts, and goes on.
        if not threading.main_thread().is_alive():
            _core.close_reentry()


def arrange() -> None:
    atexit.register(id, _Farewell())
