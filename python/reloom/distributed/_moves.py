"""Strided copies as plain numbers, in the forms that a GPU runs fastest."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from reloom import _core

# In values. Eight of the narrowest make a GPU's widest load.
VECTOR = 8


class Axis(NamedTuple):
    size: int
    source_step: int
    target_step: int


class Form(enum.IntEnum):
    ANY = 0
    # In these two, both sides are read and written in whole, aligned vectors.
    STRAIGHT = 1
    TRANSPOSED = 2


class Move(NamedTuple):
    """From one of several flat tensors to another. A digest's target is a sum, and its target
    offsets are the values' indices in their parameter."""

    source: int
    target: int
    source_start: int
    target_start: int
    rows: Axis
    columns: Axis
    weave: int | None = None
    """If set, the source's step takes an even column to the next even one, and each odd column is
    this far from the even one before it."""
    shift: float = 0.0
    """Added to each value, in f32."""

    def source_end(self) -> int:
        """Of a move that is not woven."""
        return self.source_start + sum((a.size - 1) * a.source_step for a in self.axes) + 1

    def target_end(self) -> int:
        return self.target_start + sum((a.size - 1) * a.target_step for a in self.axes) + 1

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    def form(self) -> Form:
        rows, columns = self.axes
        shared = (self.source_start, self.target_start, columns.size, rows.target_step)
        if columns.target_step != 1 or not _are_vectors(*shared):
            return Form.ANY
        if self.weave is None and columns.source_step == 1 and _are_vectors(rows.source_step):
            return Form.STRAIGHT
        if rows.source_step == 1 and _are_vectors(rows.size, columns.source_step, self.weave or 0):
            return Form.TRANSPOSED
        return Form.ANY


def move_of(source: int, target: int, plan: _core.Copy | _core.ShardPart) -> Move:
    stride = plan.stride
    rows, columns = map(Axis, stride.shape, stride.source_strides, stride.target_strides)
    return Move(source, target, stride.source, stride.target, rows, columns, shift=plan.shift)


def for_reading(move: Move) -> Move:
    """Columns become the axis along which the source's values lie closest."""
    columns, rows = sorted(move.axes, key=lambda axis: (axis.size == 1, axis.source_step))
    return move._replace(rows=rows, columns=columns)


def for_writing(moves: Iterable[Move]) -> list[Move]:
    """Columns become the axis along which the target's values lie closest. Two moves that fill
    alternate columns, as GPT-OSS's gates and ups do, become one that fills them all."""
    done: list[Move] = []
    halves: dict[tuple[object, ...], Move] = {}
    for move in sorted(moves, key=lambda move: move.target_start):
        columns, rows = sorted(move.axes, key=lambda axis: (axis.size == 1, axis.target_step))
        move = move._replace(rows=rows, columns=columns)
        alike = (move.source, move.target, rows, columns, move.shift)
        if columns.target_step != 2:
            done.append(move)
        elif even := halves.pop((alike, move.target_start - 1), None):
            done.append(_woven(even, move.source_start - even.source_start))
        else:
            halves[alike, move.target_start] = move
    return [*done, *halves.values()]


def _woven(even: Move, gap: int) -> Move:
    size, step, _ = even.columns
    if step == 2 * gap:
        return even._replace(columns=Axis(2 * size, gap, 1))
    return even._replace(columns=Axis(2 * size, step, 1), weave=gap)


def _are_vectors(*counts: int) -> bool:
    return all(count % VECTOR == 0 for count in counts)
