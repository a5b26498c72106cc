"""The order of an update, for any kind of engine and by any route."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from reloom import _options
from reloom._core import Offer, torch_name
from reloom._error import Error
from reloom._weights import Weights
from reloom.distributed._outbox import Outbox
from reloom.sync._admitting import Terms
from reloom.sync._broadcasting import Broadcasting
from reloom.sync._checking import Checking
from reloom.sync._fleet import log
from reloom.sync._http import Server
from reloom.sync._report import UpdateReport
from reloom.sync._served import Served
from reloom.sync._sources import Source, kept_together, source_of

Self = TypeVar("Self", bound="Engine")

# Where a save would refuse a merge, an update logs the figure.
_NOTABLE_SURVIVAL = 0.9


class Engine(Checking, Broadcasting, ABC):
    """One or more servers of the same model. A subclass supplies the requests."""

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, source: Any, version: str | int | None = None) -> UpdateReport:
        """Sends an open checkpoint, or a LiveModel, for which every rank must call this.

        Engines resume only when all of them hold every tensor. After an error, call it again.
        """
        model = source_of(source)
        served: list[Served] = []
        with model.together():
            terms = None
            if model.sends:
                served, terms = self._admit(model.offer())
            terms = Terms(**model.share(terms and vars(terms)))
        with _nothing_sent(), model.together():
            survived = model.survival(self._form(terms), terms.held_in)
        by_route = self._update_directly if terms.direct else self._update_by_broadcast
        report = by_route(model, served, terms, version)
        if survived is not None and survived < _NOTABLE_SURVIVAL:
            log.warning(
                "%.0f%% of the adapter's update survives in the engines' weights", 100 * survived
            )
        return replace(report, survived=survived)

    def update_from_disk(
        self, path: _options.StrPath, version: str | int | None = None
    ) -> UpdateReport:
        """Has the engines load a Hugging Face folder that they and this process see at one path."""
        folder = Path(os.path.abspath(path))
        weights = Weights(_options.open_core(folder))
        model = source_of(weights)
        served, terms = self._admit(Offer.of_folder(weights._core, folder))
        with _nothing_sent():
            outbox = self._outbox(model, terms)
            self._find()
            if terms.direct:
                self._meet_workers(model, outbox, served)
        # Engines will name this folder as their model, perhaps after it has been deleted.
        self._read_config(str(folder))
        self._direct.forget()
        with self._paused_on_failure(model.sends, self._disband):
            late = self._stop(model.pulse)
            self._each("loading", lambda server: self._load(server, str(folder)))
            self._each("finishing the load", self._settle)
            grades = list(self._direct.check(outbox).values()) if terms.direct else [{}]
            self._publish(version, model.pulse)
        return UpdateReport(
            self._paused_by_user(),
            route="disk",
            whole=self._all_because("it read the folder"),
            proved=min(grades, key=lambda each: [each.get(g, 0) for g in ("held", "repacked")]),
            cut_short=late,
        )

    def close(self) -> None:
        """Ends the update group and frees the snapshot. It resumes nothing, and the client can
        still be used."""
        self._disband()
        self._direct.close()

    def _update_directly(
        self, model: Source, served: list[Served], terms: Terms, version: str | int | None
    ) -> UpdateReport:
        with _nothing_sent():
            outbox = self._outbox(model, terms)
            with model.together():
                if model.sends:
                    self._find()
                paused = model.share(self._paused_by_user())
            self._meet_workers(model, outbox, served)
        with self._paused_on_failure(model.sends, self._disband):
            with model.together():
                late = self._stop(model.pulse) if model.sends else []
                if model.sends:
                    model.pulse()
                    self._each("starting the update", self._clear_if_marked)
                late = model.share(late)
            sent = self._direct.deliver(outbox)
            with model.together():
                if model.sends:
                    for drift in sent.drifted:
                        log.warning("%s", drift)
                    self._publish(version, model.pulse)
        return UpdateReport(
            paused,
            route="direct",
            bytes_sent=sent.bytes_sent,
            changed=sent.changed,
            whole=sent.whole,
            proved=sent.grades,
            drifted=sent.drifted,
            cut_short=late,
        )

    def _update_by_broadcast(
        self, model: Source, served: list[Served], terms: Terms, version: str | int | None
    ) -> UpdateReport:
        with _nothing_sent():
            form = self._form(terms)
            buckets = model.checked_buckets(form, self._bucket_size, terms.held_in)
            with model.together():
                if model.sends:
                    if terms.quant != "none":
                        headers = Outbox(model.source, form).tensors
                        self._require_carried(served, {torch_name(each) for _, each, _ in headers})
                    self._find()
                    if all(one.joins_while_serving for one in served):
                        self._connect(served, model.pulse)
                paused = model.share(self._paused_by_user())
        self._direct.forget()
        late, size = [], 0
        with self._paused_on_failure(model.sends, self._disband):
            with model.together():
                if model.sends:
                    late = self._stop(model.pulse)
                    self._connect(served, model.pulse)
                    model.pulse()
                    self._each("starting the update", self._begin)
            with model.together(), closing(buckets):
                for bucket in kept_together(buckets, self._joined(model.offer())):
                    self._send(bucket, self._receive)
                    size += sum(tensor.nbytes for _, tensor in bucket)
                    del bucket  # Or it would stay in memory while the next is filled.
            late, size = model.share([late, size])
            # Only now is it known that no rank failed.
            with model.together():
                if model.sends:
                    self._each("ending the update", self._end)
                    model.pulse()
                    self._each("finishing the load", self._settle)
                    self._publish(version, model.pulse)
        whole = self._all_because("the stock route sends nothing else")
        return UpdateReport(paused, route="stock", bytes_sent=size, whole=whole, cut_short=late)

    def _all_because(self, reason: str) -> dict[str, str]:
        return {server.url: reason for server in self._servers}

    def _clear_if_marked(self, server: Server) -> None:
        if self._found[server].unfinished:
            self._clear(server)

    def _clear(self, server: Server) -> None:
        """Ends whatever a failed update by its own protocol has left open. It is paused."""

    def _settle(self, server: Server) -> None:
        """Finishes a load by its own protocol, and raises any late error of that."""

    @abstractmethod
    def _load(self, server: Server, folder: str) -> None: ...


@contextmanager
def _nothing_sent() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"nothing was sent: {error}") from None
