"""The backend "allhands" for torch.distributed, which importing this registers.

import allhands.torch
torch.distributed.init_process_group("allhands")
"""

import signal
import sys
from typing import Any

import torch
import torch.distributed as dist

from .. import _core
from . import _launcher, _meeting
from ._groups import HAS_BACKENDS, BackedProcessGroup, Backend, BareProcessGroup, handle_of
from ._tensors import Error

__all__ = ["Error", "replace_gloo"]


def replace_gloo() -> None:
    """Makes every later group that asks for "gloo" use allhands. It needs PyTorch 2.14."""
    if not HAS_BACKENDS:
        raise Error(f'PyTorch {torch.__version__} lets nothing replace Gloo; ask for "allhands" by name', "Setting")
    gloo = dist.ProcessGroup.BackendType.GLOO
    dist.Backend.register_backend("gloo", _create, extended_api=True, devices=["cpu"], _backend_type=gloo)


def _register() -> None:
    dist.Backend.register_backend("allhands", _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _: object) -> Any:
    # Torch says nowhere else whether other devices have other backends, which it would silently drop
    # if it were given a whole process group.
    config = sys._getframe(1).f_locals.get("backend_config")
    names: set[str] = set(config.get_device_backend_map().values()) if config else {"allhands"}
    if len(names) > 1 and not HAS_BACKENDS:
        raise Error(
            f"PyTorch {torch.__version__} cannot combine allhands with another backend in one group; "
            'use PyTorch 2.14, or new_group(backend="allhands") for CPU tensors',
            "Setting",
        )
    handle = _meeting.form(options, handle_of(dist.group.WORLD))
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _core.count_ctrl_c()
    if len(names) > 1:
        return Backend(handle, options)
    return BackedProcessGroup(handle, options, *names) if HAS_BACKENDS else BareProcessGroup(handle, *names)


_register()
_launcher.serve()
