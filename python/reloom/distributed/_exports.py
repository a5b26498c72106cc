"""One export of whole tensors, to a rank, to all, or to the ranks that will write them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from reloom import _core
from reloom._form import Form
from reloom._weights import core_of
from reloom.distributed._kernels import narrowest_of
from reloom.distributed._origins import LiveOrigin, cast_in
from reloom.distributed._plans import encodes
from reloom.distributed._round import Round
from reloom.distributed._route import Route
from reloom.distributed._shards import Held, device_of
from reloom.distributed._transfer import Filled, Transfer

if TYPE_CHECKING:
    from reloom.distributed._live import LiveModel


@dataclass(frozen=True)
class Export:
    """Making one is a collective, in which the values are checked."""

    bucket_count: int
    """Some may be empty."""
    buckets: Callable[[Round], Iterator[Filled]]


def export_to(
    dst: int | None,
    live: "LiveModel",
    current: Round,
    held: Held,
    form: Form,
    bucket_size: int,
    held_in: Sequence[str],
) -> Export:
    if encodes(form):
        return _Encoded(live, form, bucket_size).export(current, held, held_in, dst)
    route = live._plans.route(form, bucket_size, dst)
    replicated = live._plans.exchange(form, bucket_size).replicated()
    live._require_fit(current, replicated, held, narrowest_of({cast_in(form), *held_in}))
    return _moved(live, route, held)


def export_to_files(
    options: _core.SaveOptions,
    live: "LiveModel",
    current: Round,
    held: Held,
    form: Form,
    bucket_size: int,
) -> tuple[_core.SharedSave, Export]:
    if encodes(form):
        encoded = _Encoded(live, form, bucket_size)
        exchange, owners = encoded.origin.exchange, encoded.assembly.owners
        shared = _core.SharedSave(exchange, owners, options, core_of(form.like))
        return shared, encoded.export(current, held, (), None, to_all=False)
    exchange = live._plans.exchange(form, bucket_size)
    owners, route = live._plans.save(form, bucket_size)
    live._require_fit(current, exchange.replicated(), held, form.dtype)
    return _core.SharedSave(exchange, owners, options), _moved(live, route, held)


def _moved(live: "LiveModel", route: Route, held: Held) -> Export:
    def buckets(current: Round) -> Iterator[Filled]:
        return Transfer(route, held, live._team.wire(current, device_of(held)), current).buckets()

    return Export(len(route.buckets), buckets)


class _Encoded:
    def __init__(self, live: "LiveModel", form: Form, bucket_size: int) -> None:
        self._team = live._team
        self.origin = LiveOrigin(live, form)
        self.assembly = live._plans.assembly(self.origin.prepared, bucket_size)

    def export(
        self,
        current: Round,
        held: Held,
        held_in: Sequence[str],
        dst: int | None,
        to_all: bool = True,
    ) -> Export:
        """Without a `dst`, each tensor goes to its owner, and from there `to_all`."""
        origin, assembly, device = self.origin, self.assembly, device_of(held)
        origin.check(current, narrowest_of({*origin.prepared.dtypes, *held_in}))
        receivers = assembly.owners if dst is None else [dst] * len(assembly.owners)

        def buckets(current: Round) -> Iterator[Filled]:
            steps = origin.steps(current, assembly.duties, shares_wire=True)
            wire = self._team.wire(current, device)
            return assembly.buckets(steps, receivers, to_all and dst is None, wire, device, current)

        return Export(assembly.bucket_count, buckets)
