"""From tensors to the memory that a call works on."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, _error


class Error(_error.Error, dist.DistBackendError):
    """An `allhands.Error` that torch's users can catch as they would Gloo's."""

    __module__ = "allhands.torch"


Memory = tuple[int, int, int, Tensor]
"""An address, a number of bytes, an element type, and what keeps them alive."""
Tensors = Tensor | list[Tensor] | None

INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32}
"""The types whose mean is truncated. Torch cannot divide a uint64."""

_SCALARS = {getattr(torch, name): code for code, name in enumerate(_core.SCALARS)}
_BYTES = _SCALARS[torch.uint8]
_HALVES = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}
_PLAIN, _STRIDED = (Tensor, torch.nn.Parameter), torch.strided


class NeedsCopy(Exception):
    """The core cannot work on a tensor as it is: its elements are scattered, say, or they are integers to average."""


class OnDevice(Error):
    """A tensor is not on the CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(
            f"allhands moves only CPU tensors, but this one is on {device}; "
            'give that device a backend of its own, as in "cpu:allhands,cuda:nccl"'
        )
        self.device = device


def check_device(tensors: list[Tensor]) -> list[Tensor]:
    """Gives a copy of the list, which the caller is free to change during a call."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise OnDevice(tensor.device)
    return tensors.copy()


def flattened(tensors: Any) -> list[Tensor]:
    """Takes None, a tensor, or lists of those."""
    if isinstance(tensors, list | tuple):
        return [tensor for item in tensors for tensor in flattened(item)]
    return [] if tensors is None else [tensors]


def describe(tensor: Tensor, op: str | None) -> Memory:
    if type(tensor) not in _PLAIN:
        tensor = _unwrap(tensor)
    if not tensor.is_cpu:
        raise OnDevice(tensor.device)
    if tensor.layout is not _STRIDED:
        raise Error(f"only all_reduce takes a sparse tensor, and only in COO layout; this one is {tensor.layout}")
    scalar = _SCALARS.get(tensor.dtype)
    if scalar is None:
        scalar = _unusual_scalar(tensor, op)
    if not tensor.is_contiguous() or tensor.is_neg() or op == "mean" and tensor.dtype in INTEGERS:
        raise NeedsCopy
    return tensor.data_ptr(), tensor.nbytes, scalar, tensor


def describe_all(tensors: Tensors, op: str | None) -> Memory | list[Memory] | None:
    if type(tensors) is list:
        return [describe(tensor, op) for tensor in tensors]
    return None if tensors is None else describe(tensors, op)  # type: ignore[arg-type]


def describe_bytes(tensor: Tensor) -> Memory:
    """For messages, in which Gloo lets the two ends differ in type."""
    address, length, _, owner = describe(tensor, None)
    return address, length, _BYTES, owner


def _unwrap(tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise Error(f"expected a tensor, but got a {type(tensor).__name__}")
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        return _unwrap(tensor.trigger_wait())
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Error(f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor inside it")
    return tensor


def _unusual_scalar(tensor: Tensor, op: str | None) -> int:
    if tensor.is_complex() and op in (None, "sum", "mean"):
        if tensor.is_conj():
            raise NeedsCopy
        return _SCALARS[_HALVES[tensor.dtype]]
    if op is not None:
        raise Error(f"{op} makes no sense for {tensor.dtype}")
    return _BYTES


def scalars_in_element(dtype: torch.dtype) -> int:
    """Counts are in what `describe` takes an element for."""
    return 1 if dtype in _SCALARS else 2 if dtype in _HALVES else dtype.itemsize


def packed(tensors: Any) -> Any:
    """Each tensor, or a copy of it if that is what `describe` needs."""
    if isinstance(tensors, list):
        return [packed(tensor) for tensor in tensors]
    if tensors is None or tensors.layout is not _STRIDED:
        return tensors
    if tensors.is_conj() or tensors.is_neg():
        return tensors.detach().resolve_conj().resolve_neg().contiguous()
    return tensors if tensors.is_contiguous() else tensors.data.contiguous()


def unpack(copies: Any, tensors: Any) -> None:
    """Writes back the copies that `packed` made."""
    if isinstance(tensors, list):
        for copy, tensor in zip(copies, tensors):
            unpack(copy, tensor)
    elif copies is not tensors:
        overwrite(tensors, copies)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    if tensor.layout is _STRIDED and not tensor.is_inference() and 0 not in tensor.stride():
        tensor.data.copy_(values)
        return
    # The caller's modes belong to its thread, and this may be another.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_sparse:
            tensor.copy_(values)
            return
        # An expanded tensor shows one element many times, and torch will not write to that.
        once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
        tensor.data[once].copy_(values[once])
