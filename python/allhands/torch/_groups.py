"""The two classes that torch can take from a backend's creator."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import _core
from ._calls import Calls
from ._work import HeldWork, Several, Work

HAS_BACKENDS = torch.__version__ >= "2.14.0.dev"
"""Whether a `Backend` can be written in Python, and Gloo's name be taken."""
_CPU = torch.device("cpu")

_backends: set["Backend"] = set()
"""Torch holds only the C++ half of each."""


class Backend(Calls, c10d.Backend):
    """The CPU's share of a group that has other backends too."""

    # Torch crashes unless each of these is overridden.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_splitting = supports_time_estimate = supports_window = False

    def __init__(self, handle: _core.Handle, options: Any) -> None:
        c10d.Backend.__init__(self, handle.rank, handle.size)
        self._adopt(handle)
        self._options = c10d.Backend.Options("allhands", options.timeout)
        _backends.add(self)

    @property
    def options(self) -> Any:
        return self._options

    def getBackendName(self) -> str:
        return "allhands"

    def shutdown(self) -> None:
        super().shutdown()
        _backends.discard(self)


class ProcessGroup(Calls, dist.ProcessGroup):  # type: ignore[misc]
    """A group that is all ours. Calls from Python reach it without passing through C++."""

    def __init__(self, handle: _core.Handle, name: str) -> None:
        dist.ProcessGroup.__init__(self, handle.rank, handle.size)  # type: ignore[call-arg]
        self._adopt(handle)
        self._name = name

    def getBackendName(self) -> str:
        return self._name


class BackedProcessGroup(ProcessGroup):
    """With a `Backend` under it, for what torch asks of that and not of the group."""

    def __init__(self, handle: _core.Handle, options: Any, name: str) -> None:
        super().__init__(handle, name)
        self._backend, kind = Backend(handle, options), dist.Backend.backend_type_map[name]
        self._register_backend(_CPU, kind, self._backend)
        self._set_default_backend(kind)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self._backend.set_timeout(timeout)

    def shutdown(self) -> None:
        self._backend.shutdown()


class BareProcessGroup(ProcessGroup):
    """Before PyTorch 2.14 the group stands in for its own backend."""

    supports_coalescing = supports_splitting = False
    group_name: Any = ""
    group_desc: Any = ""

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_backend_name(self) -> str:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self.group_name = name

    def _set_group_desc(self, desc: str) -> None:
        self.group_desc = desc

    def getGroupName(self) -> Any:
        return self.group_name

    def _work(self, started: _core.Started | Several | None, outputs: list[Tensor]) -> Work:
        return HeldWork(started, outputs)


def handle_of(group: Any) -> _core.Handle | None:
    """What serves the CPU tensors of `group`, if that is ours."""
    if group is not None and not isinstance(group, Calls) and _CPU in group._device_types:
        group = group._get_backend(_CPU)
    return group._handle if isinstance(group, Calls) else None
