"""Turns one rank's jobs into bundles: their values are gathered on the model's device, and then
encoded and digested on the host."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from reloom import _core
from reloom.distributed import _kernels
from reloom.distributed._round import Round
from reloom.distributed._route import Bucket, Gather, Output, Route, torch_dtype
from reloom.distributed._shards import Held, PlacedShard, device_of
from reloom.distributed._staging import Staging
from reloom.distributed._transfer import Filled

_HOST = torch.device("cpu")
# A machine's cores are shared by several ranks.
_MOST_THREADS = 8


@dataclass(frozen=True)
class FreshParcel:
    plan: _core.Parcel
    data: torch.Tensor
    """A view of its bundle's bytes."""
    digests: dict[int, int] = field(default_factory=dict)
    """For each class of workers that gets it."""


@dataclass(frozen=True)
class FreshBundle:
    plan: _core.Bundle
    data: torch.Tensor
    """Flat bytes in host memory, and the caller's."""
    parcels: list[FreshParcel]


@dataclass
class Batch:
    jobs: list[_core.Job] = field(default_factory=list)
    bundles: list[_core.Bundle] = field(default_factory=list)


class Duties:
    """What one rank does for a plan. The route has a bucket for each batch."""

    def __init__(
        self, plan: _core.DeliveryPlan, shards: Sequence[PlacedShard], rank: int, bucket_size: int
    ) -> None:
        self.plan = plan
        self.route = Route(shards, rank, bucket_size)
        self.route.buckets.clear()
        self.steps = [self._plan_step(step, rank) for step in range(plan.steps)]
        self._peaks = [
            (slot, torch_dtype(dtype), message.count, Gather(message.shard, message.pack))
            for slot, dtype, message in plan.peak_supplies(rank)
        ]

    def peaks(self, current: Round, held: Held) -> list[float]:
        """A collective. The largest magnitudes of the matrices that have one scale."""
        if not self.plan.peak_count:
            return []
        own = []
        for slot, dtype, count, gather in self._peaks:
            values = _kernels.allocate(count, dtype, device_of(held))
            _kernels.copy(gather.copies, [held[gather.shard][n] for n in gather.tensors], values)
            own.append((slot, _kernels.magnitudes([values])[0]))
            current.pulse()
        peaks = [0.0] * self.plan.peak_count
        for theirs in current.gather(own, dst=0):
            for slot, largest in theirs:
                peaks[slot] = max(peaks[slot], largest)
        return list(current.gather(peaks if current.rank == 0 else None)[0])

    def _plan_step(self, step: int, rank: int) -> list[Batch]:
        own: dict[int, Batch] = defaultdict(Batch)
        jobs: dict[int, list[_core.Job]] = defaultdict(list)
        shared = self.plan.shared_jobs(step)
        numbers = {job.number for job in shared}
        for job in shared:
            jobs[job.batch].append(job)
        for job in self.plan.jobs(step, rank):
            own[job.batch].jobs.append(job)
            if job.number not in numbers:
                jobs[job.batch].append(job)
        for bundle in self.plan.bundles(step, rank):
            own[bundle.batch].bundles.append(bundle)
        for batch in sorted(jobs):
            self.route.buckets.append(Bucket())
            for job in jobs[batch]:
                if job.count:
                    self._plan_job(job, rank)
        return [own[batch] for batch in sorted(jobs)]

    def _plan_job(self, job: _core.Job, rank: int) -> None:
        output = Output(job.number, job.name, torch_dtype(job.dtype), [job.count], job.padded)
        if job.rank == rank:
            self.route.buckets[-1].expect(output)
        for sender, message in self.plan.supplies(job.number):
            self.route.add(output, message, sender, job.rank)


class Packing:
    """For one pass over a plan."""

    def __init__(
        self,
        plan: _core.DeliveryPlan,
        packer: _core.Packer,
        device: torch.device,
        current: Round,
        digests: bool,
    ) -> None:
        self._plan = plan
        self._packer = packer
        self._staging = Staging(device)
        self._round = current
        self._digests = digests

    def bundles(self, batch: Batch, filled: Filled) -> Iterator[FreshBundle]:
        """Takes the values out of `filled`, and keeps no bundle."""
        fresh = [_allocated(bundle) for bundle in reversed(batch.bundles)]
        self._pack_all(batch.jobs, filled, {p.plan.number: p for b in fresh for p in b.parcels})
        filled.clear()
        while fresh:
            yield fresh.pop()

    def _pack_all(
        self, jobs: list[_core.Job], filled: Filled, parcels: dict[int, FreshParcel]
    ) -> None:
        values = {output.number: tensor for output, tensor in filled}

        def pack(job: _core.Job, data: torch.Tensor | None) -> None:
            own = [parcels[parcel.number] for parcel in job.parcels]
            self._packer.pack(job.number, data, [parcel.data for parcel in own])
            for parcel in own if self._digests else ():
                parcel.digests.update(self._plan.digests(parcel.plan.number, parcel.data))

        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:

            def pack_each(some: Sequence[_core.Job], data: Sequence[torch.Tensor | None]) -> None:
                for _ in pool.map(pack, some, data):
                    self._round.pulse()

            read = [job for job in jobs if not job.count]
            pack_each(read, [None] * len(read))
            gathered = [job for job in jobs if job.count]
            for group in self._staging.in_groups([values[job.number] for job in gathered]):
                pack_each(gathered[: len(group)], group)
                del gathered[: len(group)]


def _allocated(bundle: _core.Bundle) -> FreshBundle:
    data, parcels, end = _kernels.allocate(bundle.bytes, torch.uint8, _HOST), [], 0
    for parcel in bundle.parcels:
        # The gaps are sent too, and must not show what the memory held before.
        if parcel.offset > end:
            data[end : parcel.offset] = 0
        end = parcel.offset + parcel.bytes
        parcels.append(FreshParcel(parcel, data[parcel.offset : end]))
    data[end:] = 0
    return FreshBundle(bundle, data, parcels)
