"""Strided views in terms of a tensor's own axes, so that they apply to any copy of it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from reloom.distributed._moves import Axis
from reloom.sync._direct.protocols import Box


class Run(NamedTuple):
    """An axis of a view: `size` elements, `step` apart along the tensor's axis `dim`."""

    size: int
    dim: int
    step: int


class Window(NamedTuple):
    start: tuple[int, ...]
    runs: tuple[Run, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(run.size for run in self.runs)

    def bounds(self) -> Box:
        size = [1] * len(self.start)
        for run in self.runs:
            size[run.dim] += (run.size - 1) * run.step
        return Box(self.start, tuple(size))

    def flat(self, strides: Sequence[int]) -> tuple[int, list[int]]:
        """The offset and the steps in a tensor with those strides."""
        offset = sum(at * stride for at, stride in zip(self.start, strides, strict=True))
        return offset, [run.step * strides[run.dim] for run in self.runs]

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        offset, steps = self.flat(tensor.stride())
        return tensor.as_strided(self.sizes, steps, tensor.storage_offset() + offset)

    def within(self, box: Box) -> "Window | None":
        """In a tensor that holds only the box."""
        own = self.bounds()
        start = tuple(at - first for at, first in zip(own.start, box.start, strict=True))
        ends = zip(start, own.size, box.size, strict=True)
        inside = all(at >= 0 and at + size <= room for at, size, room in ends)
        return Window(start, self.runs) if inside else None

    def meets(self, other: "Window") -> bool:
        return boxes_meet(self.bounds(), other.bounds()) and all(
            self._along(dim) & other._along(dim) for dim in range(len(self.start))
        )

    def _along(self, dim: int) -> set[int]:
        runs = [range(0, run.size * run.step, run.step) for run in self.runs if run.dim == dim]
        return {self.start[dim] + sum(steps) for steps in itertools.product(*runs)}


class Frame(NamedTuple):
    """A tensor's shape and strides."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "Frame":
        return cls(tuple(shape), tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))

    def split(self, axes: Iterable[Axis]) -> list[Axis]:
        """Cuts those whose source steps run on from one of the tensor's axes into the next."""
        done: list[Axis] = []
        strides = [stride for stride, _ in reversed(self._outermost_first())]
        for size, step, other in axes:
            inner: list[Axis] = []
            for stride in strides:
                count = stride // step if step and stride % step == 0 else 0
                if 1 < count < size and size % count == 0:
                    inner.insert(0, Axis(count, step, other))
                    size, step, other = size // count, stride, other * count
            if size != 1:
                done += [Axis(size, step, other), *inner]
        return done

    def window(self, offset: int, axes: Iterable[tuple[int, int]]) -> Window | None:
        """For sizes and steps that were split. None if one of them follows no single axis."""
        dims, start, runs = self._outermost_first(), [0] * len(self.shape), []
        for stride, dim in dims:
            start[dim], offset = divmod(offset, stride)
        for size, step in axes:
            stride, dim = next((each for each in dims if each[0] <= step), (0, 0))
            if not stride or step % stride:
                return None
            runs.append(Run(size, dim, step // stride))
        whole = Box((0,) * len(self.shape), self.shape)
        return None if offset else Window(tuple(start), tuple(runs)).within(whole)

    def _outermost_first(self) -> list[tuple[int, int]]:
        dims = [(stride, dim) for dim, stride in enumerate(self.strides) if self.shape[dim] > 1]
        return sorted((each for each in dims if each[0]), reverse=True)


def boxes_meet(first: Box, second: Box) -> bool:
    sides = zip(*first, *second, strict=True)
    return all(at < other + room and other < at + size for at, size, other, room in sides)


def boxes_filled_by(windows: Iterable[Window]) -> tuple[Box, ...] | None:
    """Few disjoint boxes that hold the windows' elements and no others, if there are such."""
    windows = list(windows)
    boxes = {window.bounds() for window in windows}
    for dim in reversed(range(len(windows[0].start))):
        boxes = _joined(boxes, dim)
    if any(boxes_meet(*pair) for pair in itertools.combinations(boxes, 2)):
        return None
    filled = sum(math.prod(each.sizes) for each in windows)
    return tuple(sorted(boxes)) if filled == sum(math.prod(box.size) for box in boxes) else None


def _joined(boxes: Iterable[Box], dim: int) -> set[Box]:
    def put(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[:dim], value, *values[dim + 1 :])

    lines: dict[Box, list[list[int]]] = defaultdict(list)
    for start, size in sorted(boxes):
        spans, end = lines[Box(put(start, 0), put(size, 0))], start[dim] + size[dim]
        if spans and start[dim] <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start[dim], end])
    return {
        Box(put(line.start, first), put(line.size, end - first))
        for line, spans in lines.items()
        for first, end in spans
    }
