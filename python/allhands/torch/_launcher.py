"""Lets torch's default way to meet, "env://", work under `allhands run`, which sets none of its variables."""

import importlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from .. import Group
from ._tensors import Error

_LOOPBACK = "127.0.0.1"


def serve() -> None:
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    theirs = handlers["env"]

    def meet(url: str, timeout: timedelta = dist.constants.default_pg_timeout, **options: Any) -> Any:
        rank, size = os.environ.get("ALLHANDS_RANK"), os.environ.get("ALLHANDS_SIZE")
        if rank and size and "RANK" not in os.environ:
            if "MASTER_ADDR" not in os.environ:
                return _start_store(timeout)
            if "rank=" not in url:
                url += f"{'&' if '?' in url else '?'}rank={rank}&world_size={size}"
        return theirs(url, timeout=timeout, **options)

    handlers["env"] = meet


def host_store(listener: socket.socket, timeout: timedelta) -> TCPStore:
    """Left to itself, a TCPStore listens on every interface. The libuv server of 2.6 takes no listener."""
    (host, port), use_libuv = listener.getsockname(), torch.__version__ >= "2.9"
    return TCPStore(
        host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach(), use_libuv=use_libuv
    )


def _start_store(timeout: timedelta) -> Iterator[tuple[TCPStore, int, int]]:
    seconds = timeout.total_seconds()
    with Group.from_env(timeout=seconds, connect_timeout=seconds) as group:
        is_local, port = group.local_size == group.size, None
        if is_local and group.rank == 0:
            store = host_store(socket.create_server((_LOOPBACK, 0), backlog=1024), timeout)
            port = store.port
        port = group.broadcast_object(port)
        if is_local and group.rank != 0:
            store = TCPStore(_LOOPBACK, port, timeout=timeout)
        group.barrier()
    if not is_local:
        raise Error("on several hosts, set MASTER_ADDR and MASTER_PORT for the store of torch.distributed", "Setting")
    yield store, group.rank, group.size
