"""Tensors with no values, which note where each of their elements came from."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from reloom._core import Trace
from reloom._error import Error


class Traced(torch.Tensor):  # type: ignore[misc]
    """It can be cut, turned and joined. Anything that would compute a value is an error."""

    origin: Trace

    @staticmethod
    def __new__(cls: Any, origin: Trace) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, origin.shape, device="cpu")
        tensor.origin = origin
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _RESHAPES:
            blank = torch.empty(args[0].shape, device="meta")
            return Traced(args[0].origin.reshaped(op(blank, *args[1:], **kwargs).shape))
        if name == "new_zeros" and 0 in args[1]:
            return Traced(args[0].origin.narrowed(0, 0, 0).reshaped(args[1]))
        if name in _MOVES:
            first = [_origin(t) for t in args[0]] if name in ("cat", "stack") else _origin(args[0])
            result = _MOVES[name](first, *args[1:], **kwargs)
            return list(map(Traced, result)) if isinstance(result, list) else Traced(result)
        if (result := op.decompose(*args, **kwargs)) is NotImplemented:
            raise Error(f"it calls torch's {name}, which does more than move values")
        return result


def _origin(tensor: Any) -> Trace:
    if not isinstance(tensor, Traced):
        raise Error("it adds values that no tensor holds")
    return tensor.origin


def _axis(trace: Trace, dim: int) -> int:
    return range(len(trace.shape))[dim]


def _permute(trace: Trace, dims: Sequence[int]) -> Trace:
    return trace.permuted([_axis(trace, dim) for dim in dims])


def _transpose(trace: Trace, dim0: int = 0, dim1: int = -1) -> Trace:
    order = list(range(len(trace.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return trace.permuted(order)


def _cat(traces: Sequence[Trace], dim: int = 0) -> Trace:
    return Trace.concatenated(traces, _axis(traces[0], dim))


def _stack(traces: Sequence[Trace], dim: int = 0) -> Trace:
    axis = range(len(traces[0].shape) + 1)[dim]
    return _cat([t.reshaped([*t.shape[:axis], 1, *t.shape[axis:]]) for t in traces], axis)


def _take(trace: Trace, dim: int, positions: Sequence[int]) -> Trace:
    axis, valid = _axis(trace, dim), range(trace.shape[dim])
    return _cat([trace.narrowed(axis, valid[position], 1) for position in positions], axis)


def _slice(trace: Trace, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Trace:
    positions = range(trace.shape[dim])[start:end:step]
    if step == 1 or not positions:
        return trace.narrowed(_axis(trace, dim), positions.start, len(positions))
    return _take(trace, dim, positions)


def _select(trace: Trace, dim: int, index: int) -> Trace:
    shape = trace.shape
    del shape[dim]
    return _take(trace, dim, [index]).reshaped(shape)


def _index(trace: Trace, indices: Sequence[Any]) -> Trace:
    *whole, last = indices
    if any(each is not None for each in whole) or last.ndim != 1 or last.dtype != torch.int64:
        raise Error("it picks values by more than a list of positions on one axis")
    return _take(trace, len(whole), last.tolist())


def _split(trace: Trace, sizes: int | Sequence[int], dim: int = 0) -> list[Trace]:
    if isinstance(sizes, int):
        ends = [*range(0, trace.shape[dim], sizes), trace.shape[dim]]
    else:
        ends = [0, *itertools.accumulate(sizes)]
        if ends[-1] != trace.shape[dim]:
            raise Error(f"the shape {trace.shape} cannot be split into {sizes}")
    return [_slice(trace, dim, start, end) for start, end in itertools.pairwise(ends)]


def _unbind(trace: Trace, dim: int = 0) -> list[Trace]:
    return [_select(trace, dim, index) for index in range(trace.shape[dim])]


# By the names of torch's operators. Others are made of these, or refused.
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "detach", "alias"}
_MOVES: dict[str, Callable[..., Trace | list[Trace]]] = {
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "cat": _cat,
    "stack": _stack,
    "slice": _slice,
    "select": _select,
    "index": _index,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _unbind,
}
