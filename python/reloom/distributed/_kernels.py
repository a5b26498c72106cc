"""Runs copy plans and digests on flat tensors: in C++ on the CPU, and in torch on a GPU."""

from collections.abc import Sequence

import torch

from reloom import _core

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The least magnitude that rounds to infinity.
_OVERFLOWS = {"bf16": (2 - 2**-8) * 2.0**127, "f16": (2 - 2**-11) * 2.0**15}

_HUGE_PAGE = 2 << 20
# A digest in torch needs several int64 temporaries for each value.
_DIGEST_VALUES = 1 << 20


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = count * dtype.itemsize
    if device.type == "cpu" and size >= _HUGE_PAGE:
        return torch.from_dlpack(_core.allocate(size)).view(dtype)
    return torch.empty(count, dtype=dtype, device=device)


def copy(
    copies: Sequence[_core.Copy], sources: Sequence[torch.Tensor], target: torch.Tensor
) -> None:
    if not target.is_cpu:
        copy_in_torch(copies, sources, target)
        return
    buffers = [(source.view(torch.uint8), _NAMES[source.dtype]) for source in sources]
    _core.copy(copies, buffers, target.view(torch.uint8), _NAMES[target.dtype])


def digests(parts: Sequence[_core.ShardPart], tensor: torch.Tensor) -> list[int]:
    """Each part's share of its parameter's fingerprint."""
    if not tensor.is_cpu:
        return digests_in_torch(parts, tensor)
    data = tensor.view(torch.uint8)
    return [part.digest(data, _NAMES[tensor.dtype]) for part in parts]


def magnitudes(tensors: Sequence[torch.Tensor]) -> list[float]:
    """The largest in each tensor, or NaN if it holds one."""
    if not all(tensor.is_cpu for tensor in tensors):
        return magnitudes_in_torch(tensors)
    return [_core.largest_magnitude(t.view(torch.uint8), _NAMES[t.dtype]) for t in tensors]


def magnitudes_in_torch(tensors: Sequence[torch.Tensor]) -> list[float]:
    ends = [t.aminmax() if t.numel() else t.new_zeros(2).unbind() for t in tensors]
    pairs = torch.stack([end for pair in ends for end in pair]).view(-1, 2)
    return list(pairs.float().abs().amax(1).tolist())


def overflows(magnitude: float, dtype: str | None) -> bool:
    return dtype in _OVERFLOWS and magnitude >= _OVERFLOWS[dtype]


def copy_in_torch(
    copies: Sequence[_core.Copy], sources: Sequence[torch.Tensor], target: torch.Tensor
) -> None:
    for each in copies:
        stride = each.stride
        start = target.storage_offset() + stride.target
        view = target.as_strided(stride.shape, stride.target_strides, start)
        view.copy_(source_view(stride, sources[each.tensor]))


def digests_in_torch(parts: Sequence[_core.ShardPart], tensor: torch.Tensor) -> list[int]:
    sums = torch.zeros(len(parts), dtype=torch.int64, device=tensor.device)
    for number, part in enumerate(parts):
        stride = part.stride
        values = source_view(stride, tensor)
        (lines, length), (line_step, step) = stride.shape, stride.target_strides
        starts = torch.arange(lines, device=tensor.device)[:, None] * line_step + stride.target
        along = torch.arange(length, device=tensor.device) * step
        band = max(1, _DIGEST_VALUES // length)
        for first, rows in zip(starts.split(band), values.split(band), strict=True):
            sums[number] += _hashes(first + along, rows).sum()
    return [total % 2**64 for total in sums.tolist()]


def source_view(stride: _core.Stride, source: torch.Tensor) -> torch.Tensor:
    start = source.storage_offset() + stride.source
    return source.as_strided(stride.shape, stride.source_strides, start)


def _hashes(index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """See docs/fingerprint.md. int64 wraps like uint64, but its shift keeps the sign."""

    def fold(x: torch.Tensor, shift: int) -> torch.Tensor:
        return x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))

    bits = values.float().view(torch.int32).long() & 0xFFFFFFFF
    bits = bits.masked_fill(bits == 0x80000000, 0).masked_fill(values.isnan(), 0x7FC00000)
    x = fold((index + 1) * (0x9E3779B97F4A7C15 - 2**64), 32) * (0xD6E8FEB86659FD93 - 2**64)
    x = fold(x ^ bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = fold(x, 27) * (0x94D049BB133111EB - 2**64)
    return fold(x, 31)
