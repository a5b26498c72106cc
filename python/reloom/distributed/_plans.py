"""A live model's plans for exporting, each made when it is first needed. None is a collective."""

from functools import lru_cache, partial

from reloom import _core
from reloom._error import Error
from reloom._form import Form
from reloom.distributed._assembly import Assembly
from reloom.distributed._origins import KEPT_PLANS, Prepared
from reloom.distributed._route import (
    LARGEST_MESSAGE,
    Route,
    choose_owners,
    message_bytes,
    route_to,
    route_to_all,
)
from reloom.distributed._shards import Shards

_LAYOUTS = ("hf", "transformers", "sglang", "vllm")


class Plans:
    def __init__(
        self, model: _core.Model, shards: Shards, mtp_tables: bool, rank: int, ranks: int
    ) -> None:
        self._model = model
        self._shards = shards
        self._mtp_tables = mtp_tables
        self._rank, self._ranks = rank, ranks
        self._exchanges: dict[tuple[Form, int], _core.Exchange] = {}
        self._routes: dict[tuple[Form, int, int | None], Route] = {}
        self._saves: dict[tuple[Form, int], tuple[list[int], Route]] = {}
        # Few are kept, since a release that is given by its path is a new key at each call.
        self.prepared = lru_cache(KEPT_PLANS)(partial(_prepare, model, shards, mtp_tables, rank))
        self.assembly = lru_cache(KEPT_PLANS)(Assembly)

    def exchange(self, form: Form, bucket_size: int) -> _core.Exchange:
        """For a form in which nothing is encoded."""
        key = (form, message_bytes(bucket_size))
        if key not in self._exchanges:
            self._exchanges[key] = _core.Exchange(
                self._model, self._shards.labelled(), _target(form), key[1], self._mtp_tables
            )
        return self._exchanges[key]

    def route(self, form: Form, bucket_size: int, dst: int | None) -> Route:
        key = (form, bucket_size, dst)
        if key not in self._routes:
            exchange = self.exchange(form, bucket_size)
            given = (exchange, self._shards.all, self._rank, bucket_size)
            self._routes[key] = (
                route_to_all(self._ranks, *given)
                if dst is None
                else route_to([dst] * len(exchange.tensors()), *given)
            )
        return self._routes[key]

    def save(self, form: Form, bucket_size: int) -> tuple[list[int], Route]:
        """The rank that writes each tensor, and the route there."""
        key = (form, bucket_size)
        if key not in self._saves:
            exchange, shards = self.exchange(form, bucket_size), self._shards.all
            owners = choose_owners(exchange, shards, self._ranks)
            self._saves[key] = owners, route_to(owners, exchange, shards, self._rank, bucket_size)
        return self._saves[key]


def encodes(form: Form) -> bool:
    """Whether the codecs have a part in it. A live model has no encoding of its own to keep."""
    return form.like is not None or form.quant not in (None, "", "none", "keep")


def _prepare(
    model: _core.Model, shards: Shards, mtp_tables: bool, rank: int, form: Form
) -> Prepared:
    exchange = _core.Exchange(model, shards.labelled(), _target(form), LARGEST_MESSAGE, mtp_tables)
    return Prepared(_core.Delivery(exchange), form, exchange, shards.all, rank)


def _target(form: Form) -> _core.Target:
    if form.layout not in _LAYOUTS:
        raise Error(f"a live model has no layout {form.layout!r}; choose {', '.join(_LAYOUTS)}")
    return form.target()
