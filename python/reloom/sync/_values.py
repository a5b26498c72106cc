"""Refuses a checkpoint's values that an engine would hold as NaN or infinity."""

import math
from collections.abc import Iterable, Sequence

import torch

from reloom._core import Offer
from reloom._error import Error
from reloom.distributed._kernels import magnitudes, overflows

# Above this, an MXFP4 scale is NaN, or takes its block's largest code past bf16's range.
_LARGEST_SCALE = 252


def require_finite(
    tensors: Iterable[tuple[str, torch.Tensor]], held_in: Sequence[str], offer: Offer
) -> None:
    """`held_in` has the dtypes to which the engines cast what they receive."""
    scales = {name for _, (name, _) in offer.packed_tensors().values()}
    unbounded = set(offer.unbounded_tensors())
    for name, tensor in tensors:
        if name in unbounded:
            tensor = tensor.nan_to_num(math.nan, 0.0, 0.0)
        if tensor.is_floating_point():
            _require_room(name, magnitudes([tensor.view(-1)])[0], held_in)
        elif name in scales and tensor.max() > _LARGEST_SCALE:
            raise Error(f"{name} holds a scale that decodes to NaN or infinity")
        del tensor  # Or it would stay in memory while the next is read.


def _require_room(name: str, largest: float, held_in: Sequence[str]) -> None:
    if not math.isfinite(largest):
        raise Error(f"{name} holds NaN or infinity; reloom verify says where")
    for dtype in held_in:
        if overflows(largest, dtype):
            raise Error(
                f"{name} holds a value of magnitude {largest:g}, which is "
                f"infinite in the engine's {dtype}; launch it with a wider --dtype"
            )
