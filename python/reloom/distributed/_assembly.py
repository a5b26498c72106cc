"""Puts whole quantized tensors together from parcels, which their ranks have encoded."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch

from reloom import _core
from reloom._error import Error
from reloom.distributed import _kernels
from reloom.distributed._origins import Prepared, Steps
from reloom.distributed._round import Round, in_background
from reloom.distributed._route import Output, outputs_of
from reloom.distributed._transfer import POSTED_MESSAGES, Filled, broadcast_all
from reloom.distributed._wire import Wait, Wire

# A sender, and what it sends.
_Sent = tuple[int, _core.Parcel]


class Assembly:
    """A plan for one worker that holds everything, cut in buckets that are the same on all ranks.
    A weight's planes share a bucket, and a receiver."""

    def __init__(self, prepared: Prepared, bucket_size: int) -> None:
        self.duties = prepared.whole(bucket_size)
        self._outputs = outputs_of(prepared.delivery)
        self._weights = prepared.delivery.planes()
        self._parcels: dict[int, list[_Sent]] = defaultdict(list)
        self._steps: list[list[list[Output]]] = []
        plan, first_planes = self.duties.plan, {planes[0]: planes for planes in self._weights}
        for step in range(plan.steps):
            for bundle in plan.bundles(step):
                for parcel in bundle.parcels:
                    self._parcels[parcel.tensor].append((bundle.sender, parcel))
            weights = [first_planes[n] for n in plan.tensors(step) if n in first_planes]
            self._steps.append(self._in_buckets(weights, bucket_size))
        self.bucket_count = sum(map(len, self._steps))
        for output in self._outputs:
            if sum(parcel.bytes for _, parcel in self._parcels[output.number]) != output.bytes:
                raise Error(f"the plan does not fill tensor {output.name}")

    @cached_property
    def owners(self) -> list[int]:
        """For each tensor, the least loaded of the ranks that encode some of its weight."""
        owners, loads = [0] * len(self._outputs), defaultdict[int, int](int)
        for planes in self._weights:
            senders = {sender for plane in planes for sender, _ in self._parcels[plane]}
            owner = min(sorted(senders), key=loads.__getitem__, default=0)
            for plane in planes:
                owners[plane] = owner
                loads[owner] += self._outputs[plane].bytes
        return owners

    def buckets(
        self,
        steps: Steps,
        receivers: Sequence[int],
        to_all: bool,
        wire: Wire,
        device: torch.device,
        current: Round,
    ) -> Iterator[Filled]:
        """Yields `bucket_count` lists. With `to_all`, receivers broadcast their tensors."""
        for number, buckets in enumerate(self._steps, 1):
            own = {p.plan.number: p.data for bundle in next(steps) for p in bundle.parcels}
            if number == len(self._steps):
                next(steps, None)  # Its last checks.
            for outputs in buckets:
                places = [(output, receivers[output.number]) for output in outputs]
                filling = _Filling(own, wire, device, current)
                fill = partial(filling.fill, places, self._parcels, to_all)
                current.result(in_background(fill), filling.awaited)
                yield filling.take()

    def _in_buckets(self, weights: list[list[int]], bucket_size: int) -> list[list[Output]]:
        buckets: list[list[Output]] = []
        room = 0
        for planes in weights:
            outputs = [self._outputs[plane] for plane in planes]
            size = sum(output.bytes for output in outputs)
            if size > room or not buckets:
                buckets.append([])
                room = bucket_size
            buckets[-1] += outputs
            room -= size
        return buckets


class _Filling:
    """One bucket. All ranks post their messages in one order, so there is no deadlock."""

    def __init__(
        self, own: dict[int, torch.Tensor], wire: Wire, device: torch.device, current: Round
    ) -> None:
        """It takes the parcels that it uses out of `own`."""
        self._own = own
        self._wire = wire
        self._device = device
        self._round = current
        self._filled: Filled = []
        # With the data, and where it belongs if it cannot arrive there.
        self._posted: deque[tuple[Output, int, Wait, torch.Tensor, torch.Tensor | None]] = deque()

    def awaited(self) -> list[int]:
        return [posted[1] for posted in list(self._posted)[:1]]

    def take(self) -> Filled:
        filled, self._filled = self._filled, []
        if self._device.type == "cuda":
            for _, tensor in filled:
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return filled

    def fill(
        self, places: list[tuple[Output, int]], parcels: dict[int, list[_Sent]], to_all: bool
    ) -> None:
        rank, targets = self._round.rank, {}
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            # Two communicators must not be at work at once, and the caller may have left one so.
            torch.cuda.synchronize(self._device)
        for output, receiver in places:
            if to_all or receiver == rank:
                targets[output.number] = _kernels.allocate(output.count, output.dtype, self._device)
            for sender, parcel in parcels[output.number]:
                if receiver == rank:
                    place = _place_of(parcel, output, targets[output.number])
                    self._take_in(output, parcel, sender, place)
                elif sender == rank:
                    data = self._own.pop(parcel.number).to(self._device)
                    with self._wire.in_contact([receiver], output.name):
                        wait = self._wire.send(data, receiver)
                    self._posted.append((output, receiver, wait, data, None))
                self._complete(POSTED_MESSAGES)
        self._complete(0)
        if to_all:
            broadcast_all(places, targets, self._wire, self._round)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._filled = [
            (o, targets[o.number].view(o.shape)) for o, _ in places if o.number in targets
        ]

    def _take_in(
        self, output: Output, parcel: _core.Parcel, sender: int, place: torch.Tensor
    ) -> None:
        if sender == self._round.rank:
            place.copy_(self._own.pop(parcel.number).view(place.shape))
            self._round.advance()
            return
        direct = place.is_contiguous()
        data = place if direct else _kernels.allocate(parcel.bytes, torch.uint8, self._device)
        with self._wire.in_contact([sender], output.name):
            wait = self._wire.receive(data.view(-1), sender)
        self._posted.append((output, sender, wait, data, None if direct else place))

    def _complete(self, left: int) -> None:
        while len(self._posted) > left:
            output, peer, wait, data, place = self._posted[0]
            with self._wire.in_contact([peer], output.name):
                wait()
            if place is not None:
                place.copy_(data.view(place.shape))
            self._posted.popleft()
            self._round.advance()


def _place_of(parcel: _core.Parcel, output: Output, target: torch.Tensor) -> torch.Tensor:
    """As bytes, since torch cannot copy every dtype of codes."""
    box = [slice(at, at + size) for at, size in zip(parcel.origin, parcel.shape, strict=True)]
    return target.view(torch.uint8).view(*output.shape, output.dtype.itemsize)[tuple(box)]
