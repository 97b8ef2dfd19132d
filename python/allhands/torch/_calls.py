"""The calls of torch.distributed, under the names and with the arguments that torch gives them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial, reduce
from math import prod
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from ._tensors import (
    Error,
    NeedsCopy,
    Tensors,
    describe,
    describe_all,
    describe_bytes,
    overwrite,
    packed,
    scalars_in_element,
    unpack,
)
from ._work import ENDED, MessageWork, Several, Work

Counts = tuple[Sequence[int] | None, Sequence[int] | None] | None

_NAMES = {"SUM": "sum", "AVG": "mean", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_OPS = {hash(getattr(dist.ReduceOp, theirs)): ours for theirs, ours in _NAMES.items()}
_NO_TIME = timedelta(0)


class Calls:
    """What a process group and a backend have in common.

    A call that torch marks as blocking runs at once, on its caller's thread. A call that takes copies
    or arithmetic of torch's is a task, which makes blocking calls when its turn comes.
    """

    def _adopt(self, handle: _core.Handle) -> None:
        self._handle = handle
        self._rank, self._size, self._sequence = handle.rank, handle.size, 0

    def _terms(self, opts: Any) -> tuple[_core.Handle, bool]:
        """The handle to call through, and whether to start the call or to finish it."""
        self._sequence += 1
        timeout = getattr(opts, "timeout", _NO_TIME)
        handle = self._handle.within(timeout.total_seconds()) if timeout > _NO_TIME else self._handle
        return handle, getattr(opts, "asyncOp", True)

    def _work(self, started: _core.Started | Several | None, outputs: list[Tensor]) -> Work:
        return Work(started, outputs)

    def _task(self, opts: Any, task: Callable[[_core.Handle], object], outputs: list[Tensor]) -> Work:
        handle, starts = self._terms(opts)
        started = handle.start_task(partial(task, handle))
        if not starts:
            started.wait()
        return self._work(started, outputs)

    def _call(
        self,
        opts: Any,
        call: int,
        input: Tensors,
        output: Tensors,
        op: str | None = None,
        root: int = 0,
        counts: Counts = None,
    ) -> Work:
        outputs: list[Any] = output if type(output) is list else [] if output is None else [output]
        try:
            source, target = describe_all(input, op), describe_all(output, op)
        except NeedsCopy:
            task = partial(_run, call=call, input=input, output=output, op=op, root=root, counts=counts)
            return self._task(opts, task, outputs)
        handle, starts = self._terms(opts)
        return self._work(handle.run(starts, call, source, target, op, root, counts), outputs)

    def _each(self, opts: Any, call: int, inputs: Sequence[Tensors], outputs: Sequence[Any], op: str | None) -> Work:
        if len(inputs) != len(outputs):
            raise Error(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
        pairs = list(zip(inputs, outputs))
        results = [tensor for output in outputs for tensor in _listed(output)]
        try:
            memory = [(describe_all(input, op), describe_all(output, op)) for input, output in pairs]
        except NeedsCopy:
            return self._task(opts, partial(_run_each, call=call, pairs=pairs, op=op), results)
        handle, starts = self._terms(opts)
        calls = [started for pair in memory if (started := handle.run(starts, call, *pair, op))]
        return self._work(Several(calls) if calls else None, results)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None, timeout: timedelta | None = None) -> Work:
        tensors, name = _listed(tensors), _op(opts if op is None else op)
        if timeout is not None:
            opts = _Within(timeout)
        if len(tensors) == 1 and not (tensor := tensors[0]).is_sparse:
            # What `dist.all_reduce` asks for. Its time is often all overhead, so it has a way of its own.
            if not getattr(opts, "asyncOp", True) and opts.timeout <= _NO_TIME:
                try:
                    self._handle.allreduce(describe(tensor, name), name)
                except NeedsCopy:
                    pass
                else:
                    self._sequence += 1
                    return ENDED
            return self._call(opts, _core.ALLREDUCE, None, tensor, name)
        tensors = tensors.copy()
        return self._task(opts, partial(_allreduce_together, tensors=tensors, op=name), tensors)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        if len({tensor.dtype for tensor in tensors}) > 1:
            return self._each(opts, _core.ALLREDUCE, [None] * len(tensors), tensors, _op(opts))
        return self._call(opts, _core.ALLREDUCE_MANY, None, list(tensors), _op(opts))

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0, timeout: timedelta | None = None) -> Work:
        tensors, root = _listed(tensors).copy(), _root(opts, root)
        if timeout is not None:
            opts = _Within(timeout)
        if len(tensors) == 1:
            return self._call(opts, _core.BROADCAST, None, tensors[0], None, root)
        chosen = tensors[getattr(opts, "rootTensor", 0)]

        def spread(handle: _core.Handle) -> None:
            _run(handle, _core.BROADCAST, None, chosen, None, root)
            for tensor in tensors:
                unpack(chosen, tensor)

        return self._task(opts, spread, tensors)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int = 0) -> Work:
        name = _op(op if opts is None or isinstance(opts, int) else opts)
        return self._call(opts, _core.REDUCE, None, _only(tensors), name, _root(opts, root))

    def allgather(self, output_tensors: list[Any], input_tensors: Any, opts: Any = None) -> Work:
        lists, inputs = _nested(output_tensors), _listed(input_tensors)
        if len(lists) == len(inputs) == 1:
            return self._call(opts, _core.ALLGATHERV, inputs[0], lists[0])
        # Each list takes all of rank 0's tensors, then all of rank 1's, and so on.
        step = len(inputs)
        outputs = [whole[index::step] for whole in lists for index in range(step)]
        return self._each(opts, _core.ALLGATHERV, inputs * len(lists), outputs, None)

    def allgather_coalesced(self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None) -> Work:
        if any(len(outputs) != len(input_list) for outputs in output_lists):
            raise Error(f"each rank's list of outputs must have {len(input_list)} tensors, as the input has")
        return self._each(opts, _core.ALLGATHERV, input_list, [list(it) for it in zip(*output_lists)], None)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._call(opts, _core.ALLGATHER, input, output)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._each(opts, _core.ALLGATHER, inputs, outputs, None)

    def gather(self, output_tensors: list[Any], input_tensors: Any, opts: Any = None, root: int = 0) -> Work:
        root = _root(opts, root)
        outputs = _only(_nested(output_tensors)) if root == self._rank else None
        return self._call(opts, _core.GATHER, _only(input_tensors), outputs, None, root)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root = _root(opts, 0)
        return self._call(opts, _core.GATHER, input, output if root == self._rank else None, None, root)

    def scatter(self, output_tensors: Any, input_tensors: list[Any], opts: Any = None, root: int = 0) -> Work:
        root = _root(opts, root)
        inputs = _only(_nested(input_tensors)) if root == self._rank else None
        return self._call(opts, _core.SCATTER, inputs, _only(output_tensors), None, root)

    def reduce_scatter(self, output_tensors: Any, input_tensors: list[Any], opts: Any = None, op: Any = None) -> Work:
        lists, outputs, name = _nested(input_tensors), _listed(output_tensors), _op(opts if op is None else op)
        if len(lists) == len(outputs) == 1:
            return self._call(opts, _core.REDUCE_SCATTERV, lists[0], outputs[0], name)
        return self._each(opts, _core.REDUCE_SCATTERV, lists, outputs, name)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._call(opts, _core.REDUCE_SCATTER, input, output, _op(opts))

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._each(opts, _core.REDUCE_SCATTER, inputs, outputs, _op(opts))

    def alltoall(self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: Any = None) -> Work:
        return self._call(opts, _core.ALLTOALLV, list(input_tensors), list(output_tensors))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        # One rank may give sizes where another gives none, so this is always the uneven call.
        counts = self._counts(input, input_split_sizes), self._counts(output, output_split_sizes)
        return self._call(opts, _core.ALLTOALLV, input, output, None, 0, counts)

    def _counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        length = tensor.shape[0] if tensor.dim() else 1
        if not rows and length % self._size:
            raise Error(f"all_to_all_single: {length} rows do not divide among {self._size} ranks")
        if any(count < 0 for count in rows):
            raise Error(f"all_to_all_single: the split sizes {rows} must not be negative")
        row = prod(tensor.shape[1:]) * scalars_in_element(tensor.dtype)
        return [count * row for count in rows or [length // self._size] * self._size]

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        timeout = opts if isinstance(opts, timedelta) else timeout
        return self._call(opts if timeout is None else _Within(timeout), _core.BARRIER, None, None)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that do not come. Programs look for Gloo's phrases, so those follow."""
        timeout = getattr(timeout, "timeout", timeout)
        handle, began = self._terms(None)[0], monotonic()
        if timeout is not None and timeout >= _NO_TIME:
            handle = handle.within(timeout.total_seconds())
        try:
            handle.run(False, _core.BARRIER, None, None)
        except Error as error:
            phrases = []
            if culprits := ", ".join(map(str, error.culprits)):
                phrases.append(f"Rank{'s' * (len(error.culprits) > 1)} {culprits} failed to pass monitoredBarrier")
            if self._rank != 0:
                phrases.append(
                    f"Rank {self._rank} successfully reached monitoredBarrier, "
                    "but received errors while waiting for send/recv from rank 0"
                )
            elif timeout is not None and _NO_TIME <= timeout <= timedelta(seconds=monotonic() - began):
                phrases.append("Rank 0 timed out in monitoredBarrier")
            text = f"{error}\nIn Gloo's words: {'; '.join(phrases)}" if phrases else str(error)
            raise Error(text, error.kind, error.culprits) from None

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        return MessageWork(self._handle.start_send(describe_bytes(packed(_only(tensors))), dstRank, tag), tensors)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int = 0) -> Work:
        tensor = _only(tensors)
        room = packed(tensor)
        message = self._handle.start_recv(describe_bytes(room), srcRank, tag)
        return MessageWork(message, tensors, partial(unpack, room, tensor))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource

    def set_timeout(self, timeout: timedelta) -> None:
        self._handle = self._handle.within(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _wait_for_pending_works(self) -> None:
        self._handle.start_task(lambda: None).wait()

    def abort(self) -> None:
        self._handle.abort("the process group was aborted")
        self.shutdown()

    def shutdown(self) -> None:
        # Torch shuts groups down in a loop, most often while an error is already on its way up.
        with suppress(Error):
            self._handle.close()


class _Within:
    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout


def _op(opts: Any) -> str:
    """Takes options, a `ReduceOp` or one of its constants."""
    if opts is None:
        return "sum"
    op = getattr(opts, "reduceOp", opts)
    try:
        # Both kinds hash to their number, in a third of the time that it takes to ask for it.
        return _OPS[hash(op)]
    except KeyError:
        raise Error(f"allhands has no reduction {getattr(op, 'op', op)}") from None


def _root(opts: Any, root: int) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", root)


def _listed(tensors: Any) -> list[Tensor]:
    """Torch converts no arguments for a class in Python, so a tensor may come in place of a list."""
    return tensors if type(tensors) is list else [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _nested(lists: Sequence[Any]) -> list[list[Tensor]]:
    return [list(lists)] if lists and isinstance(lists[0], Tensor) else [list(inner) for inner in lists]


def _only(items: Any) -> Any:
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise Error(f"this call takes a list of one, but got {len(items)}")
    return items[0]


def _run(
    handle: _core.Handle,
    call: int,
    input: Tensors,
    output: Tensors,
    op: str | None = None,
    root: int = 0,
    counts: Counts = None,
) -> None:
    """A blocking call on tensors of any strides."""
    room = packed(output)
    handle.run(False, call, describe_all(packed(input), op), describe_all(room, op), op, root, counts)
    unpack(room, output)


def _run_each(handle: _core.Handle, call: int, pairs: list[tuple[Tensors, Tensors]], op: str | None) -> None:
    for input, output in pairs:
        _run(handle, call, input, output, op)


def _allreduce_together(handle: _core.Handle, tensors: list[Tensor], op: str) -> None:
    """As in Gloo, each of a rank's tensors counts as one more rank's, and each gets the result."""
    if not tensors:
        raise Error("all_reduce needs a tensor")
    folds: dict[str, Any] = {"sum": torch.add, "mean": torch.add, "product": torch.mul, "min": torch.minimum}
    folds |= {"max": torch.maximum, "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor}
    if tensors[0].is_sparse and op not in ("sum", "mean"):
        raise Error(f"sparse tensors take sum and mean, but not {op}")
    total = reduce(folds[op], [tensor.detach() for tensor in tensors])
    if total.is_sparse:
        total = _sum_sparse(handle, total.coalesce())
    else:
        _run(handle, _core.ALLREDUCE, None, total, op)
    if op == "mean":
        total = total / (len(tensors) * (handle.size if total.is_sparse else 1))
    for tensor in tensors:
        overwrite(tensor, total)


def _sum_sparse(handle: _core.Handle, tensor: Tensor) -> Tensor:
    indices, values = tensor.indices(), tensor.values()
    headers = torch.tensor([[len(values), tensor.sparse_dim(), *tensor.shape]] * handle.size)
    _run(handle, _core.ALLGATHER, None, headers)
    if (headers[:, 1:] != headers[0, 1:]).any():
        raise Error(f"the ranks' sparse tensors differ in shape: {headers[:, 2:].tolist()}", "Mismatch")
    lengths = headers[:, 0].tolist()
    all_indices = indices.new_empty(sum(lengths), tensor.sparse_dim())
    all_values = values.new_empty(sum(lengths), *values.shape[1:])
    _run(handle, _core.ALLGATHERV, indices.t(), list(torch.split(all_indices, lengths)))
    _run(handle, _core.ALLGATHERV, values, list(torch.split(all_values, lengths)))
    return torch.sparse_coo_tensor(all_indices.t(), all_values, tensor.shape, check_invariants=True).coalesce()
