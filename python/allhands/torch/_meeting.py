"""How the ranks of a process group find each other."""

import importlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import Group, _core
from ._tensors import Error

_world: _core.Handle | None = None
"""That of the default group, while it is ours."""


def form(options: Any) -> _core.Handle:
    global _world
    ranks, seconds = options.global_ranks_in_group, options.timeout.total_seconds()
    if ranks and _world is not None:
        return _world.subgroup(ranks).within(seconds)
    settings = {"timeout": seconds, "connect_timeout": seconds, "interface": _interface()}
    store = _Store(options.store)
    try:
        handle = _core.form(Error, True, (options.group_rank, options.group_size), store, False, settings)
    finally:
        # Torch expects a store to go with its group: a FileStore then deletes its file.
        store.store = None
    if not ranks:
        _world = handle
    return handle


def forget(handle: _core.Handle) -> None:
    global _world
    if _world is handle:
        _world = None


def _interface() -> str | None:
    ours, gloos = (os.environ.get(name, "").strip() for name in ("ALLHANDS_INTERFACE", "GLOO_SOCKET_IFNAME"))
    return ours or gloos.split(",")[0] or None


class _Store:
    """Torch's store as ours. Its `get` blocks on a key that is missing, so a key is only ever emptied."""

    def __init__(self, store: dist.Store) -> None:
        self.store: Any = store

    def set(self, key: str, value: bytes) -> None:
        if (store := self.store) is not None:
            store.set(key, value)

    def get(self, key: str) -> bytes | None:
        store = self.store
        return store.get(key) or None if store is not None and store.check([key]) else None

    def delete(self, key: str) -> None:
        self.set(key, b"")

    def __str__(self) -> str:
        return "the store of torch.distributed"


def serve_our_launcher() -> None:
    """Lets torch's default way to meet, "env://", work under `allhands run`, which sets no MASTER_ADDR."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    theirs = handlers["env"]

    def meet(url: str, timeout: timedelta = dist.constants.default_pg_timeout, **options: Any) -> Any:
        if "ALLHANDS_RANK" in os.environ and "MASTER_ADDR" not in os.environ:
            return _start_store(timeout)
        return theirs(url, timeout=timeout, **options)

    handlers["env"] = meet


def _start_store(timeout: timedelta) -> Iterator[tuple[dist.Store, int, int]]:
    seconds = timeout.total_seconds()
    with Group.from_env(timeout=seconds, connect_timeout=seconds) as group:
        is_local, address = group.local_size == group.size, None
        if group.rank == 0:
            # Left to itself, a TCPStore listens on every interface.
            listener = socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=1024)
            address = ("127.0.0.1" if is_local else socket.gethostname(), listener.getsockname()[1])
            store = dist.TCPStore(*address, is_master=True, timeout=timeout, master_listen_fd=listener.detach())
        host, port = group.broadcast_object(address)
        if group.rank != 0:
            store = dist.TCPStore(host, port, timeout=timeout)
        group.barrier()
    yield store, group.rank, group.size
