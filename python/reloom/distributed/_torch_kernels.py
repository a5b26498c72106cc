"""Copies and digests in torch's own operations, which run on any device."""

from collections.abc import Sequence

import torch

from reloom.distributed._moves import Move

# A digest needs several int64 temporaries for each value.
_DIGEST_VALUES = 1 << 20


def copy(
    moves: Sequence[Move], sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
) -> None:
    for move in moves:
        target, (shape, _, steps) = targets[move.target], zip(*move.axes, strict=True)
        view = target.as_strided(shape, steps, target.storage_offset() + move.target_start)
        view.copy_(source_values(move, sources[move.source]))


def digest(moves: Sequence[Move], sources: Sequence[torch.Tensor], sums: torch.Tensor) -> None:
    for move in moves:
        rows, columns = (
            torch.arange(a.size, device=sums.device) * a.target_step for a in move.axes
        )
        starts, values = (
            rows[:, None] + move.target_start,
            source_values(move, sources[move.source]),
        )
        band = max(1, _DIGEST_VALUES // len(columns))
        for first, part in zip(starts.split(band), values.split(band), strict=True):
            sums[move.target] += _hashes(first + columns, part).sum()


def source_values(move: Move, source: torch.Tensor) -> torch.Tensor:
    shape, steps, _ = zip(*move.axes, strict=True)
    view = source.as_strided(shape, steps, source.storage_offset() + move.source_start)
    return view.float() + move.shift if move.shift else view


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
