"""What the direct route needs of an engine's worker."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch


class Header(NamedTuple):
    """A served tensor: one tensor as the engine's loader takes it. Others name it by its index."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Box(NamedTuple):
    """Part of a served tensor, with an entry for each of that tensor's axes."""

    start: tuple[int, ...]
    size: tuple[int, ...]


class Part(NamedTuple):
    """What a worker holds of one served tensor."""

    boxes: tuple[Box, ...]
    """Disjoint and not empty. There are none if the worker holds nothing of the tensor."""
    dtype: torch.dtype
    """That to which the engine rounds the values, or else the served one."""
    grade: str
    """What an equal digest proves: "held", "repacked" or "arrived"."""


class Holding(Protocol):
    """One worker's share of the served tensors. Values come and go as one contiguous CPU tensor
    for each box of a part, in the box's shape and the served dtype."""

    parts: Sequence[Part]
    """One for each served tensor."""
    beside_gaps: Container[int]
    """The tensors that go into a parameter which the loader fills only in part."""

    def digests(self) -> Sequence[int | None]:
        """For each served tensor, the digest of its part as the engine holds it now, or 0 for no
        boxes. What is damaged gives a wrong number, and what cannot be known gives None."""

    def begin(self) -> None:
        """Opens a reload. An earlier one may have failed at any point."""

    def read(self, tensor: int) -> list[torch.Tensor]:
        """Inside a reload, before the tensor is loaded: its values as they were. The caller
        changes them and passes them to `load`."""

    def load(self, tensors: Iterable[tuple[int, list[torch.Tensor]]]) -> None:
        """Feeds the engine one step's tensors, which are its to keep. In a reload, each tensor of
        which the worker holds anything comes once, in order, whether it changed or not."""

    def end(self) -> None:
        """Closes the reload, and renews whatever the engine derives or packs."""

    def abandon(self) -> None:
        """Instead of `end`, after a failure: leaves the engine fit for another reload."""
