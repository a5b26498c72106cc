"""One export of whole tensors, to a rank, to all, or to the ranks that will write them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from reloom import _core
from reloom._form import Form
from reloom._weights import core_of
from reloom.distributed._assembly import Assembly
from reloom.distributed._kernels import narrowest_of
from reloom.distributed._origins import LiveOrigin, cast_in
from reloom.distributed._plans import Plans, encodes
from reloom.distributed._resident import Resident
from reloom.distributed._round import Round
from reloom.distributed._route import Route
from reloom.distributed._shards import Held, device_of
from reloom.distributed._transfer import Filled, Transfer


@dataclass(frozen=True)
class Export:
    bucket_count: int
    """Some may be empty."""
    buckets: Callable[[Round], Iterator[Filled]]


@dataclass(frozen=True)
class Exporter:
    """Each public method is a collective, which checks the values and moves none yet."""

    resident: Resident
    plans: Plans
    current: Round
    held: Held
    form: Form
    bucket_size: int

    def to_ranks(self, dst: int | None, held_in: Sequence[str]) -> Export:
        if not encodes(self.form):
            return self._moved(self.plans.route(self.form, self.bucket_size, dst), held_in)
        owners = self._assembly().owners
        receivers = owners if dst is None else [dst] * len(owners)
        return self._encoded(receivers, held_in, to_all=dst is None)

    def to_files(self, options: _core.SaveOptions) -> tuple[_core.SharedSave, Export]:
        if encodes(self.form):
            exchange, owners = self.plans.prepared(self.form).exchange, self._assembly().owners
            assert exchange is not None
            export = self._encoded(owners, (), to_all=False)
        else:
            exchange = self.plans.exchange(self.form, self.bucket_size)
            owners, route = self.plans.save(self.form, self.bucket_size)
            export = self._moved(route, ())
        return _core.SharedSave(exchange, owners, options, core_of(self.form.like)), export

    def _assembly(self) -> Assembly:
        return self.plans.assembly(self.plans.prepared(self.form), self.bucket_size)

    def _moved(self, route: Route, held_in: Sequence[str]) -> Export:
        replicated = self.plans.exchange(self.form, self.bucket_size).replicated()
        narrowest = narrowest_of({cast_in(self.form), *held_in})
        self.resident.require_fit(self.current, replicated, self.held, narrowest)

        def buckets(current: Round) -> Iterator[Filled]:
            wire = self.resident.team.wire(current, device_of(self.held))
            return Transfer(route, self.held, wire, current).buckets()

        return Export(len(route.buckets), buckets)

    def _encoded(self, receivers: Sequence[int], held_in: Sequence[str], to_all: bool) -> Export:
        origin = LiveOrigin(self.resident, self.plans.prepared(self.form), self.form)
        assembly, device = self._assembly(), device_of(self.held)
        origin.check(self.current, narrowest_of({*origin.prepared.dtypes, *held_in}))

        def buckets(current: Round) -> Iterator[Filled]:
            steps = origin.steps(current, assembly.duties, shares_wire=True)
            wire = self.resident.team.wire(current, device)
            return assembly.buckets(steps, receivers, to_all, wire, device, current)

        return Export(assembly.bucket_count, buckets)
