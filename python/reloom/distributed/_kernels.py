"""Runs copy plans and digests on flat tensors: in C++ on the CPU, and in batches on a GPU."""

from collections.abc import Collection, Sequence

import torch

from reloom import _core
from reloom.distributed._batches import Copies
from reloom.distributed._moves import move_of

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# The least magnitude that rounds to infinity.
_OVERFLOWS = {"bf16": (2 - 2**-8) * 2.0**127, "f16": (2 - 2**-11) * 2.0**15}

_HUGE_PAGE = 2 << 20


def on_host(device: torch.device) -> bool:
    """Whether the C++ kernels can reach its memory."""
    return bool(device.type == "cpu")


def is_weight(tensor: torch.Tensor) -> bool:
    """Any other dtype is moved and digested as bytes."""
    return tensor.dtype in DTYPES.values()


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = count * dtype.itemsize
    if device.type == "cpu" and size >= _HUGE_PAGE:
        return torch.from_dlpack(_core.allocate(size)).view(dtype)
    return torch.empty(count, dtype=dtype, device=device)


def copy(
    copies: Sequence[_core.Copy], sources: Sequence[torch.Tensor], target: torch.Tensor
) -> None:
    if not on_host(target.device):
        Copies(move_of(each.tensor, 0, each) for each in copies).run(sources, [target])
        return
    buffers = [(source.view(torch.uint8), _dtype_of(source)) for source in sources]
    _core.copy(copies, buffers, target.view(torch.uint8), _dtype_of(target))


def digests(parts: Sequence[_core.ShardPart], tensor: torch.Tensor) -> list[int]:
    """Each part's share of its parameter's fingerprint, for a tensor on the CPU."""
    data = tensor.view(torch.uint8)
    return [part.digest(data, _dtype_of(tensor)) for part in parts]


def magnitudes(tensors: Sequence[torch.Tensor]) -> list[float]:
    """The largest in each tensor, or NaN if it holds one."""
    if not all(on_host(tensor.device) for tensor in tensors):
        return magnitudes_in_torch(tensors)
    return [_core.largest_magnitude(t.view(torch.uint8), _dtype_of(t)) for t in tensors]


def magnitudes_in_torch(tensors: Sequence[torch.Tensor]) -> list[float]:
    ends = [t.aminmax() if t.numel() else t.new_zeros(2).unbind() for t in tensors]
    pairs = torch.stack([end for pair in ends for end in pair]).view(-1, 2)
    return list(pairs.float().abs().amax(1).tolist())


def narrowest_of(dtypes: Collection[str | None]) -> str | None:
    """Of those in which a value can overflow."""
    return next((dtype for dtype in ("f16", "bf16") if dtype in dtypes), None)


def overflows(magnitude: float, dtype: str | None) -> bool:
    return dtype in _OVERFLOWS and magnitude >= _OVERFLOWS[dtype]


def _dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
