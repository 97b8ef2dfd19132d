"""The handle that torch gets for a call."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import Message, Started
from ._tensors import Error


class Several:
    """Started calls of one group, which end in their order, as one."""

    def __init__(self, calls: list[Started]) -> None:
        self._calls, self.is_done, self._call_back = calls, calls[-1].is_done, calls[-1]._call_back

    def wait(self, timeout: float | None) -> bool:
        return self._calls[-1].wait(timeout) and all(call.wait() for call in self._calls)


class Work(dist.Work):
    """`started` is None if the call has ended already."""

    _future: "torch.futures.Future[list[Tensor]] | None" = None

    def __init__(self, started: Started | Several | Message | None, outputs: list[Tensor]) -> None:
        dist.Work.__init__(self)
        self._started, self._outputs = started, outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        # Torch writes "no timeout" as zero.
        if self._started is not None and not self._started.wait(timeout.total_seconds() if timeout else None):
            raise Error(f"the call has not ended within {timeout}, and goes on", "Timeout")
        return True

    def is_completed(self) -> bool:
        return self._started is None or self._started.is_done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def synchronize(self) -> None:
        """Only devices with streams need this."""

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if self._future is None:
            ended: torch.futures.Future[None] = torch.futures.Future()
            # C++ takes what `set_exception` leaves for a value, and crashes. Raising in `then` is safe.
            self._future = ended.then(lambda _: self.result())
            self._at_end(lambda: ended.set_result(None))
        return self._future

    def _at_end(self, callback: Callable[[], None]) -> None:
        if isinstance(self._started, Started | Several):
            self._started._call_back(callback)
        else:
            callback()


class _Ended(Work):
    """Stands for any call made with `asyncOp` off, for which NCCL gives no handle at all."""

    def result(self) -> list[Tensor]:
        raise Error("a call made with asyncOp=False has no result or future; its tensor has been updated")

    get_future = result


ENDED = _Ended(None, [])


class HeldWork(Work):
    """An older PyTorch may keep only the C++ half of a handle, whose `wait` then never returns.

    Nothing tells when C++ lets go, so each is held until its end has been seen, and a little longer.
    """

    _unseen: ClassVar[dict[int, "HeldWork"]] = {}
    _seen: ClassVar[deque["HeldWork"]] = deque(maxlen=4)
    _MOST_UNSEEN = 4096

    def __init__(self, started: Started | Several | None, outputs: list[Tensor]) -> None:
        super().__init__(started, outputs)
        self._unseen[id(self)] = self
        if len(self._unseen) > self._MOST_UNSEEN:
            for work in list(self._unseen.values())[: self._MOST_UNSEEN // 2]:
                work.is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return super().wait(timeout)
        finally:
            self.is_completed()

    def is_completed(self) -> bool:
        is_done = super().is_completed()
        if is_done and self._unseen.pop(id(self), None) is not None:
            self._seen.append(self)
        return is_done


class MessageWork(Work):
    """`finish` must run once after a receive, before anyone is told of its end."""

    _started: Message

    def __init__(self, message: Message, outputs: list[Tensor], finish: Callable[[], None] | None = None) -> None:
        super().__init__(message, outputs)
        self._finish, self._finishing = finish, threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        super().wait(timeout)
        with self._finishing:
            if self._finish is not None:
                self._finish()
                self._finish = None
        return True

    def is_completed(self) -> bool:
        is_done = self._started.is_done()
        if is_done:
            with suppress(Error):
                self.wait()
        return is_done

    def source_rank(self) -> int:
        self.wait()
        if self._started.source is None:
            raise Error("only a receive has a source")
        return self._started.source

    _source_rank = source_rank

    def _at_end(self, callback: Callable[[], None]) -> None:
        def watch() -> None:
            with suppress(Error):
                self.wait()
            callback()

        threading.Thread(target=watch, daemon=True).start()
