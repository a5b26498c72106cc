"""What one rank last sent, and the bundles that it makes against that."""

from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from reloom import _core

if TYPE_CHECKING:
    from reloom.distributed._packing import FreshParcel

# A worker relays a bundle only once it has all of it, so a large one would idle the chain.
_BUNDLE_BYTES = 4 << 20

_Place = tuple[int, tuple[int, ...], tuple[int, ...]]


class Snapshot:
    """The parcels of one pass, in host memory. They are those that the pass made, not copies."""

    def __init__(self, before: "Snapshot | None", keep: bool) -> None:
        """Takes `before` apart as it goes, so that the two need the memory of one."""
        self._before = {} if before is None else before._parcels
        self._parcels: dict[_Place, torch.Tensor] = {}
        self._keep = keep
        self.compared = self.changed = 0

    def bundles(self, parcels: Sequence["FreshParcel"], rounded: Container[int]) -> Iterator[Any]:
        """The tensors in `rounded` go whole."""
        batch: list[Any] = []
        size = 0
        for parcel in parcels:
            place = _place_of(parcel)
            before = self._before.pop(place, None)
            batch.append((*place, parcel.data, None if place[0] in rounded else before))
            size += parcel.data.numel()
            if size >= _BUNDLE_BYTES or parcel is parcels[-1]:
                bundle, compared, changed = _core.pack_bundle(batch)
                self.compared += compared
                self.changed += changed
                batch, size = [], 0
                yield bundle

    def note(self, parcels: Sequence["FreshParcel"]) -> None:
        if self._keep:
            self._parcels.update((_place_of(parcel), parcel.data) for parcel in parcels)

    def seal(self) -> None:
        self._before = {}


def _place_of(parcel: "FreshParcel") -> _Place:
    return parcel.plan.tensor, tuple(parcel.plan.origin), tuple(parcel.plan.shape)
