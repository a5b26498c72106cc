"""Splits an index into what must be read, and what is left to apply."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

# Positions along one axis, in order.
Picks = Sequence[int]


def narrow(shape: Sequence[int], key: Any) -> tuple[list[Picks], tuple[Any, ...]]:
    """`tensor[key]` equals the picks of each axis, indexed by the second result."""
    items = [_plain(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(_axes_of(item) for item in items)
    if used > len(shape):
        raise IndexError(f"too many indices for a tensor of {len(shape)} dimensions")
    picks: list[Picks] = []
    rest: list[Any] = []
    for item in items:
        left = shape[len(picks) :]
        if isinstance(item, slice):
            if item.step is not None and item.step < 1:
                raise ValueError("step must be greater than zero")
            picks.append(range(left[0])[item])
            rest.append(slice(None))
        elif type(item) is int:
            picks.append([_position(item, left[0])])
            rest.append(0)
        elif isinstance(item, torch.Tensor) and _axes_of(item) == 1:
            if item.dtype == torch.bool:
                if len(item) != left[0]:
                    raise IndexError(f"a mask of {len(item)} cannot index a size of {left[0]}")
                item = item.nonzero()[:, 0]
            values, inverse = item.unique(return_inverse=True)
            picks.append([_position(value, left[0]) for value in values.tolist()])
            rest.append(inverse)
        else:
            spanned = len(shape) - used if item is Ellipsis else _axes_of(item)
            picks += [range(size) for size in left[:spanned]]
            rest.append(item)
    return picks + [range(size) for size in shape[len(picks) :]], tuple(rest)


def _plain(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice | int):
        return item
    tensor = torch.as_tensor(item).cpu()
    if tensor.dtype in (torch.bool, torch.uint8):
        return tensor.bool()
    if tensor.is_floating_point() and tensor.numel():
        raise IndexError("indices must be integers or booleans")
    return operator.index(tensor) if tensor.ndim == 0 else tensor.long()


def _axes_of(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return int(item.ndim) if isinstance(item, torch.Tensor) and item.dtype == torch.bool else 1


def _position(index: int, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for a size of {size}")
    return index % size
