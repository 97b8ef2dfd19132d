"""How the ranks of a process group find each other."""

import os
from typing import Any

from .. import _core
from ._tensors import Error


def form(options: Any, world: _core.Handle | None) -> _core.Handle:
    """`world` is the default group, if there is one and it is ours."""
    ranks, seconds = options.global_ranks_in_group, options.timeout.total_seconds()
    if ranks and world is not None:
        return world.subgroup(ranks).within(seconds)
    # Torch's store serves this group alone. A scheduler's name would only split a world that spans several of its jobs.
    job = os.environ.get("ALLHANDS_JOB", "").strip() or "default"
    settings = {"job": job, "timeout": seconds, "connect_timeout": seconds, "interface": _interface()}
    store = _Store(options.store)
    try:
        return _core.form(Error, True, (options.group_rank, options.group_size), store, False, settings)
    finally:
        # Torch expects a store to go with its group: a FileStore then deletes its file.
        store.store = None


def _interface() -> str | None:
    ours, gloos = (os.environ.get(name, "").strip() for name in ("ALLHANDS_INTERFACE", "GLOO_SOCKET_IFNAME"))
    return ours or gloos or None


class _Store:
    """Torch's store as ours. Its `get` blocks on a key that is missing, so a key is only ever emptied."""

    def __init__(self, store: Any) -> None:
        self.store = store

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
