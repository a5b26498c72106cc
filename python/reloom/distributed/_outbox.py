"""What one rank sends straight to an engine's workers."""

import contextlib
import json
from collections.abc import Sequence
from functools import lru_cache

from reloom import _core, _options
from reloom._form import Form
from reloom._weights import Weights
from reloom.distributed._kernels import DTYPES, narrowest_of
from reloom.distributed._live import LiveModel
from reloom.distributed._origins import LiveOrigin, Steps, StoredOrigin
from reloom.distributed._packing import Duties
from reloom.distributed._round import Round


class Outbox:
    """For one update. A live model keeps the plans, and a checkpoint is a team of one rank."""

    def __init__(
        self,
        source: LiveModel | Weights,
        form: Form,
        bucket_size: _options.Size = "512MiB",
        held_in: Sequence[str] = (),
        timeout: float = 600.0,
    ) -> None:
        """`held_in` has the dtypes to which the workers will cast. `timeout` is for a checkpoint,
        since a live model has its own."""
        self._origin = (
            StoredOrigin(source, form, timeout)
            if isinstance(source, Weights)
            else LiveOrigin(source._resident, source._plans.prepared(form), form)
        )
        self.tensors = self._origin.prepared.tensors
        """The name, dtype and shape of each served tensor."""
        self._bucket_size = _options.size(bucket_size)
        self._dtypes = {*self._origin.prepared.dtypes, *held_in}
        self._checked_for: set[str | None] = set()
        self._duties: dict[_core.DeliveryPlan, Duties] = {}

    def together(self) -> contextlib.AbstractContextManager[Round]:
        """If any rank fails inside, all raise the same error."""
        return self._origin.together()

    def plan(self, shares: Sequence[str], workers: Sequence[int]) -> _core.DeliveryPlan:
        """From each class's share, and each worker's class. Not a collective."""
        duties = self._origin.prepared.duties(tuple(shares), tuple(workers), self._bucket_size)
        self._dtypes.update(*map(_dtypes_in, shares))
        self._duties[duties.plan] = duties
        return duties.plan

    def check(self) -> None:
        """A collective. Raises unless all values are finite, in the workers' dtypes too, and equal
        their other copies."""
        with self.together() as current:
            narrowest = narrowest_of(self._dtypes)
            self._origin.check(current, narrowest)
            self._checked_for.add(narrowest)

    def steps(self, plan: _core.DeliveryPlan) -> Steps:
        """A collective, to be run to its end inside `together`. For each step, yields an iterator
        of this rank's bundles, which are made a batch at a time. After the last it raises if the
        model has changed since `check`."""
        with self.together() as current:
            if narrowest_of(self._dtypes) not in self._checked_for:
                self.check()
            yield from self._origin.steps(current, self._duties[plan])


@lru_cache(64)
def _dtypes_in(share: str) -> frozenset[str]:
    held = {part["dtype"] for part in json.loads(share).values()}
    return frozenset(name for name in DTYPES if {name, _core.torch_name(name)} & held)
