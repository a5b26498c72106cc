"""A worker's share of the served tensors: read back, reloaded by its engine, and proved."""

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

import torch

from reloom._error import Error
from reloom.distributed._kernels import is_weight
from reloom.sync._direct import tracing
from reloom.sync._direct.host import Host, Watch
from reloom.sync._direct.partial import assembled
from reloom.sync._direct.placement import Placement, elements_of
from reloom.sync._direct.proof import Proof
from reloom.sync._direct.protocols import Header, Part


class TracedHolding:
    """The `Holding` of any engine whose loader can be traced. Making one changes nothing."""

    def __init__(self, host: Host, headers: Sequence[Header]) -> None:
        with tracing.attributes_restored(host.model), host.traceable() as parameters:
            trace = tracing.trace(headers, parameters, host.load_weights)
        self._host, self._placement = host, Placement(host, headers, trace)
        self.parts: Sequence[Part] = self._placement.parts
        self.beside_gaps: Container[int] = self._placement.beside_gaps()
        self._proof = Proof(host, self._placement)
        self._kept: dict[int, torch.Tensor] = {}
        self._unread: dict[str, tuple[torch.Tensor, set[int]]] = {}
        self._arriving = {
            headers[n].name: n for n, p in enumerate(self.parts) if p.grade == "arrived"
        }
        # The loader may act on a tensor without keeping any of it, as in clearing a bias.
        held = [tensor for tensor, part in enumerate(self.parts) if part.boxes]
        self._companions: dict[int, list[int]] = defaultdict(list)
        for tensor in sorted(set().union(*trace.writers.values()) - set(held)) if held else ():
            self._companions[held[max(bisect.bisect(held, tensor) - 1, 0)]].append(tensor)

    def digests(self) -> list[int | None]:
        with torch.no_grad():
            return self._proof.digests()

    def forget(self) -> None:
        """For when the engine is loaded unobserved."""
        self._kept = {}
        self._proof.forget()

    def begin_observing(self) -> Watch:
        """For a reload that the engine feeds itself, through `observed`, as from disk."""
        self._kept = {}
        self._proof.open()
        return self._proof.watch

    def observed(self, tensors: tracing.Tensors) -> tracing.Tensors:
        for name, values in tensors:
            if (tensor := self._arriving.get(name)) is not None:
                _, dtype, shape = self._placement.headers[tensor]
                if values.shape == shape:
                    self._keep(tensor, values.to("cpu", dtype))
            yield name, values

    def end_observing(self) -> None:
        self._proof.close()

    def begin(self) -> None:
        self._unread = {}
        self._proof.open()
        self._host.begin_reload(self._proof.watch)

    def read(self, tensor: int) -> list[torch.Tensor]:
        if tensor in self._kept:
            return [self._kept.pop(tensor)]
        (name, dtype, _), (boxes, _, grade) = self._placement.headers[tensor], self.parts[tensor]
        if grade == "arrived":
            raise Error(f"there is no copy of {name} to apply changes to")
        values = [torch.empty(box.size, dtype=dtype, device="cpu") for box in boxes]
        places = self._placement.places[tensor]
        for place in {elements_of(place): place for place in places}.values():
            held = place.target.view(self._parameter(place.parameter))
            for box, into in zip(boxes, values, strict=True):
                if window := place.source.within(box):
                    window.view(into).copy_(held if is_weight(held) else held.view(dtype))
        for parameter in {place.parameter for place in places} & self._unread.keys():
            self._unread[parameter][1].discard(tensor)
            if not self._unread[parameter][1]:
                del self._unread[parameter]
        return values

    def load(self, tensors: Iterable[tuple[int, list[torch.Tensor]]]) -> None:
        # Not lazily: a loader may catch an error of the link's, or stop early.
        fed = [each for tensor, values in tensors for each in self._feed(tensor, values)]
        self._unread = {}
        with torch.no_grad():
            self._host.load_weights(iter(fed))

    def end(self) -> None:
        with torch.no_grad():
            self._host.end_reload()
        self._proof.close()

    def abandon(self) -> None:
        self._unread = {}
        self._host.abandon_reload()

    def _parameter(self, name: str) -> torch.Tensor:
        """Unpacking takes time, so the values are kept until all of their tensors are read."""
        if name not in self._unread:
            tensors = {place.tensor for place in self._placement.in_parameter[name]}
            self._unread[name] = self._proof.values(name), tensors
        return self._unread[name][0]

    def _keep(self, tensor: int, values: torch.Tensor) -> None:
        """No parameter can give such a tensor back, and the loader may overwrite it."""
        self._proof.note_arrival(tensor, values)
        self._kept[tensor] = values.clone()

    def _feed(self, tensor: int, values: list[torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        header = self._placement.headers[tensor]
        if header.name in self._arriving:
            self._keep(tensor, values[0])
        yield header.name, assembled(header, self.parts[tensor].boxes, values)
        for other in map(self._placement.headers.__getitem__, self._companions.get(tensor, ())):
            yield other.name, assembled(other, (), ())
