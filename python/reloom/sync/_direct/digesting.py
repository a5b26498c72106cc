"""Digests of strided views, taken on the device that holds them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from reloom import _core
from reloom.distributed import _batches, _kernels
from reloom.distributed._moves import VECTOR, Axis, Move
from reloom.sync._direct.windows import Frame, Run, Window

_LINE_VALUES = 1 << 15
_BAND_VALUES = 1 << 23
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A window of a tensor, the first index of its elements, and the index's step along each run.
Indexed = tuple[Window, int, Sequence[int]]
_Run = Callable[[torch.Tensor], list[int]]


class Digester:
    """Fingerprint version 1's sum over each window, planned once for tensors of one kind."""

    def __init__(self, windows: Sequence[Indexed]) -> None:
        self._windows = windows
        self._plans: dict[object, tuple[list[Move], _Run]] = {}

    def __call__(self, tensor: torch.Tensor) -> list[int]:
        on_host, is_weight = _kernels.on_host(tensor.device), _kernels.is_weight(tensor)
        if not is_weight:
            tensor = tensor.view(_INTEGERS[tensor.element_size()])
            if tensor.element_size() > 2:
                tensor, on_host = tensor.cpu(), True
        if (kind := (tensor.stride(), on_host, is_weight)) not in self._plans:
            self._plans[kind] = self._plan(*kind)
        moves, run = self._plans[kind]
        sides = zip(tensor.shape, tensor.stride(), strict=True)
        flat = tensor.as_strided([1 + sum((size - 1) * step for size, step in sides)], [1])
        sums = [0] * len(self._windows)
        for move, digest in zip(moves, run(flat), strict=True):
            sums[move.target] = (sums[move.target] + digest) % 2**64
        return sums

    def _plan(
        self, strides: Sequence[int], on_host: bool, is_weight: bool
    ) -> tuple[list[Move], _Run]:
        moves = [move for n, each in enumerate(self._windows) for move in _moves(n, strides, *each)]
        if on_host:
            parts = [_core.ShardPart(m.source_start, m.target_start, *m.axes) for m in moves]
            return moves, lambda flat: _kernels.digests(parts, flat)
        if is_weight:
            batch = _batches.Digests([move._replace(target=n) for n, move in enumerate(moves)])
            return moves, lambda flat: batch.run([flat])
        return moves, lambda flat: [_digest_bytes(move, flat) for move in moves]


def digest_whole(tensor: torch.Tensor) -> int:
    if not tensor.numel():
        return 0
    runs = tuple(Run(size, dim, 1) for dim, size in enumerate(tensor.shape))
    whole = Window((0,) * tensor.dim(), runs)
    return Digester([(whole, 0, Frame.dense(tensor.shape).strides)])(tensor)[0]


def seal(tensor: torch.Tensor) -> int:
    """A digest of the bits, whatever they stand for."""
    if tensor.element_size() > 2:  # A GPU's kernel takes no wider ones.
        return digest_whole(tensor.unsqueeze(-1).view(torch.int16))
    return digest_whole(tensor.view(_INTEGERS[tensor.element_size()]))


def _moves(
    number: int, strides: Sequence[int], window: Window, index: int, steps: Sequence[int]
) -> Iterator[Move]:
    start, own = window.flat(strides)
    axes: list[Axis] = []
    for axis in sorted(map(Axis, window.sizes, own, steps), key=lambda each: each.source_step):
        size, step, index_step = axes[-1] if axes else (0, 0, 0)
        follows = axes and axis[1:] == (size * step, size * index_step)
        if follows and (len(axes) > 1 or size * axis.size <= _LINE_VALUES):
            axes[-1] = Axis(size * axis.size, step, index_step)
        elif axis.size > 1:
            axes.append(axis)
    axes += [Axis(1, 1, 1)] * (2 - len(axes))
    columns, rows, *outer = axes
    if columns.size < VECTOR <= rows.size <= _LINE_VALUES:  # Short lines are slow.
        columns, rows = rows, columns
    for at in itertools.product(*(range(axis.size) for axis in outer)):
        first = start + sum(n * axis.source_step for n, axis in zip(at, outer, strict=True))
        offset = sum(n * axis.target_step for n, axis in zip(at, outer, strict=True))
        yield Move(0, number, first, index + offset, rows, columns)


def _digest_bytes(move: Move, flat: torch.Tensor) -> int:
    """Extended with zeros, one or two bytes are a subnormal f32, whose bits a digest keeps."""
    (rows, row_step, index_step), (columns, step, column_index_step) = move.axes
    view = flat.as_strided(
        (rows, columns), (row_step, step), flat.storage_offset() + move.source_start
    )
    total, most = 0, max(_BAND_VALUES // columns, 1)
    for n, band in enumerate(view.split(most)):
        bits = band.to(torch.int32, memory_format=torch.contiguous_format).bitwise_and_(0xFFFF)
        axes = Axis(len(band), columns, index_step), Axis(columns, 1, column_index_step)
        dense = Move(0, 0, 0, move.target_start + n * most * index_step, *axes)
        total += _batches.Digests([dense]).run([bits.view(torch.float32).view(-1)])[0]
    return total
