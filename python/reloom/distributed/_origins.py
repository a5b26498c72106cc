"""Where an outbox's values come from: a rank of a live model, or an open checkpoint."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import torch
import torch.distributed as dist

from reloom import _core, _options
from reloom._error import Error
from reloom._form import Form
from reloom._weights import Weights
from reloom.distributed import _kernels
from reloom.distributed._packing import Duties, FreshBundle, Packing
from reloom.distributed._resident import Resident
from reloom.distributed._round import Round
from reloom.distributed._route import torch_dtype
from reloom.distributed._shards import PlacedShard, device_of, glimpse, require_unstepped
from reloom.distributed._transfer import Filled, Transfer

Steps = Iterator[Iterator[FreshBundle]]

_CHECKED_BYTES = 64 << 20
KEPT_PLANS = 2


class Prepared:
    """A delivery, and one rank's duties in its latest plans. A checkpoint has no `exchange`."""

    def __init__(
        self,
        delivery: _core.Delivery,
        form: Form,
        exchange: _core.Exchange | None = None,
        shards: Sequence[PlacedShard] = (),
        rank: int = 0,
    ) -> None:
        self.delivery = delivery
        self.exchange = exchange
        self.tensors = delivery.tensors()
        self.dtypes = {dtype for _, dtype, _ in self.tensors} if form.like else {cast_in(form)}
        """To which values are cast."""
        self.duties = lru_cache(KEPT_PLANS)(partial(_duties, delivery, shards, rank))

    def whole(self, bucket_size: int) -> Duties:
        """For a single worker that holds everything."""
        return self.duties((), (), bucket_size)


def _duties(
    delivery: _core.Delivery,
    shards: Sequence[PlacedShard],
    rank: int,
    shares: tuple[str, ...],
    workers: tuple[int, ...],
    bucket_size: int,
) -> Duties:
    holders = [shard.holders for shard in shards] or [[0]]
    plan = _core.DeliveryPlan(delivery, holders, list(shares), list(workers), bucket_size)
    return Duties(plan, shards, rank, bucket_size)


class LiveOrigin:
    def __init__(self, resident: Resident, prepared: Prepared, form: Form) -> None:
        self._resident = resident
        self._call = describe(form)
        self.prepared = prepared
        self._checked = b""

    def together(self) -> contextlib.AbstractContextManager[Round]:
        return self._resident.team.together()

    def check(self, current: Round, narrowest: str | None) -> None:
        assert self.prepared.exchange is not None
        held = self._resident.agree(current, "check", *self._call, narrowest)
        self._resident.require_fit(current, self.prepared.exchange.replicated(), held, narrowest)
        self._checked = glimpse(held)

    def steps(self, current: Round, duties: Duties, *, shares_wire: bool = False) -> Steps:
        """If the caller `shares_wire`, nothing is in flight while it has control, and it gets no
        digests."""
        held = self._resident.agree(current, "send", *self._call, duties.plan.steps)
        require_unstepped(held, self._checked)
        packer = _core.Packer(duties.plan, duties.peaks(current, held))
        wire = self._resident.team.wire(current, device_of(held))
        buckets = Transfer(duties.route, held, wire, current).buckets(ahead=not shares_wire)
        packing = Packing(duties.plan, packer, device_of(held), current, not shares_wire)
        yield from _steps(duties, packing, buckets)
        packer.finish()
        require_unstepped(held, self._checked)
        current.barrier()


class StoredOrigin:
    def __init__(self, weights: Weights, form: Form, timeout: float) -> None:
        self._weights = weights
        self._layout = form.layout
        self._round = Round(dist.HashStore(), 0, 1, timeout)
        self.prepared = self._prepared(form)

    def together(self) -> contextlib.AbstractContextManager[Round]:
        return contextlib.nullcontext(self._round)

    def check(self, current: Round, narrowest: str | None) -> None:
        """Decodes everything, so that a scale that is not finite shows too."""
        decoded = self._prepared(Form(self._layout, "f32", "none"))
        unbounded = set(decoded.delivery.unbounded())
        steps = _stored_steps(current, decoded.whole(_CHECKED_BYTES), digests=False)
        for bundle in itertools.chain.from_iterable(steps):
            for parcel in bundle.parcels:
                name, dtype, _ = decoded.tensors[parcel.plan.tensor]
                values = parcel.data.view(torch_dtype(dtype))
                if not _kernels.is_weight(values):
                    continue
                if parcel.plan.tensor in unbounded:
                    values = values.nan_to_num(math.nan, 0.0, 0.0)
                _require_room(name, _kernels.magnitudes([values])[0], narrowest)

    def steps(self, current: Round, duties: Duties) -> Steps:
        return _stored_steps(current, duties, digests=True)

    def _prepared(self, form: Form) -> Prepared:
        core, resources = self._weights._current(), _options.resources(None, None)
        return Prepared(_core.Delivery.of_checkpoint(core, form.target(), resources), form)


def cast_in(form: Form) -> str | None:
    return form.dtype and form.dtype.removeprefix("mixed-")


def describe(form: Form) -> tuple[object, ...]:
    """The same on ranks that were given the same arguments."""
    like = form.like and form.like.describe()["path"]
    return tuple((vars(form) | {"like": like}).values())


def _stored_steps(current: Round, duties: Duties, digests: bool) -> Steps:
    packer = _core.Packer(duties.plan, [])
    packing = Packing(duties.plan, packer, torch.device("cpu"), current, digests)
    yield from _steps(duties, packing, ([] for _ in duties.route.buckets))
    packer.finish()


def _steps(duties: Duties, packing: Packing, buckets: Iterator[Filled]) -> Steps:
    for batches in duties.steps:
        step = itertools.chain.from_iterable(packing.bundles(b, next(buckets)) for b in batches)
        yield step
        # Other ranks may need this one's values for the step's later batches.
        for _ in step:
            pass


def _require_room(name: str, largest: float, dtype: str | None) -> None:
    if not math.isfinite(largest):
        raise Error(f"{name} holds NaN or infinity; reloom verify says where")
    if _kernels.overflows(largest, dtype):
        raise Error(
            f"{name} holds a value of magnitude {largest:g}, which is "
            f"infinite in the engine's {dtype}; launch it with a wider --dtype"
        )
