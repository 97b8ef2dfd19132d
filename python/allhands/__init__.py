"""Allreduce and other collectives for the processes of a distributed job.

`Group` works on NumPy arrays and other buffers. `allhands.torch` is a backend for torch.distributed.
"""

import atexit as _atexit
import sys as _sys

from . import _core
from ._collectives import Collectives, Op
from ._core import Message, Started
from ._error import Error
from ._group import Envelope, Group, Settings

__all__ = ["Collectives", "Envelope", "Error", "Group", "Message", "Op", "Settings", "Started"]
__version__ = _core.VERSION


@_atexit.register
def _leave() -> None:
    crash = getattr(_sys, "last_value", None)
    _core.leave_all(None if crash is None else f"exited with {type(crash).__name__}")
    _core.flush_warnings()
