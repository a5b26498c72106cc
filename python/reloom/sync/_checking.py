"""Whether engines hold some weights: by digests where they can be had, and by their answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from reloom import _tokens
from reloom._error import Error
from reloom._weights import Weights
from reloom.sync import _check, _served
from reloom.sync._admitting import Terms
from reloom.sync._fleet import log
from reloom.sync._http import Server
from reloom.sync._pausing import Pausing
from reloom.sync._proving import Proving
from reloom.sync._report import CheckReport
from reloom.sync._served import Served
from reloom.sync._sources import Source, is_source, source_of

Answers = list[list[float | None]]
# No change of weights that moves exact log-probabilities this far leaves every rounded one alone.
_MOVED = 1e-3


@dataclass(frozen=True)
class _Earlier:
    """The last check that passed without digests."""

    updates: int
    ids: torch.Tensor
    expected: torch.Tensor
    exact: bool
    answers: list[Answers]


class Checking(Proving, Pausing, ABC):
    def __init__(self, urls: str | Sequence[str], **options: Any) -> None:
        super().__init__(urls, **options)
        self._earlier: _Earlier | None = None

    def probe(self) -> torch.Tensor:
        """The token ids, [B, T], that `check` uses by default: seeded, and past the window."""
        return _check.probe_tokens(self._config())

    def check(
        self, reference: Any, *, input_ids: Any = None, tolerance: float | None = None
    ) -> list[CheckReport]:
        """Raises if an engine is found not to hold the reference's weights. Only a report that is
        `verified` says that it does hold them.

        An open checkpoint, or a LiveModel on every rank, is compared by digests if the workers can
        give them. All but a LiveModel are compared by log-probabilities, within `tolerance` on
        average: also a tensor of logits [B, T, V] or of the log-probabilities of each next token
        [B, T - 1], or a function from the ids to such a tensor.
        """
        if is_source(reference) and not isinstance(reference, Weights):
            if input_ids is not None or tolerance is not None:
                raise Error("a LiveModel is compared by digests, with no input_ids or tolerance")
            return self._check_live(source_of(reference))
        self._require_all_serving()
        served = self._each("asking the engine", self._describe)
        ids = self._ids(input_ids)
        proved, why = self._try_digests(reference, served)
        config = self._configs(served[0])[0]
        vocabulary = _served.text_config(config)["vocab_size"]
        expected = _check.expected_log_probs(reference, ids, vocabulary)
        answers = self._each("checking", lambda server: self._log_probs(server, ids.tolist()))
        reports = [
            replace(_check.compare(server.url, values, expected), proved=proved.get(server.url, {}))
            for server, values in zip(self._servers, answers, strict=True)
        ]
        quantized = _served.is_quantized(config) or any(one.quantization for one in served)
        exact = isinstance(reference, Weights) and not quantized
        if tolerance is None:
            wide = exact and self._dtype in (None, "f32") and self._dtypes(served) == ["f32"]
            tolerance = _check.FP32_TOLERANCE if wide else _check.TOLERANCE
            if quantized and all(report.verified for report in reports):
                tolerance = _check.QUANTIZED_TOLERANCE
        _check.require_close(reports, tolerance)
        if not proved:
            self._look_for_staleness(_Earlier(self._updates, ids, expected, exact, answers), why)
        return reports

    def _require_all_serving(self) -> None:
        """On the rank that talks to the engines: no other knows of an update from disk."""
        if self._left_paused:
            raise Error("the last update failed and left the engines paused; send it again first")
        self._each("checking", self._require_serving)

    def _ids(self, given: Any) -> torch.Tensor:
        config = self._config()
        tokens, shape = _tokens.flatten(_check.probe_tokens(config) if given is None else given)
        if shape[-1] < 2 or not all(0 <= token < config["vocab_size"] for token in tokens):
            raise Error(f"input_ids needs two tokens or more, all below {config['vocab_size']}")
        return torch.tensor(tokens).view(-1, shape[-1])

    def _check_live(self, model: Source) -> list[CheckReport]:
        served: list[Served] = []
        with model.together():
            terms = None
            if model.sends:
                self._require_all_serving()
                served, terms = self._admit(model.offer(), to_update=False)
                if not terms.direct:
                    raise Error(
                        f"a LiveModel is compared by digests, which need {self._direct_needs}; "
                        "pass its logits instead"
                    )
            terms = Terms(**model.share(terms and vars(terms)))
        proved = self._compare_digests(model, served, terms)
        return [CheckReport(server.url, proved=proved[server.url]) for server in self._servers]

    def _try_digests(
        self, reference: Any, served: list[Served]
    ) -> tuple[dict[str, dict[str, int]], str]:
        """Each engine's grades, or else why there are none."""
        if not self._takes_direct_route(dict(zip(self._servers, served, strict=True))):
            return {}, f"digests need the direct route, and so {self._direct_needs}"
        if not isinstance(reference, Weights):
            return {}, "digests need a Weights or a LiveModel as the reference"
        model = source_of(reference)
        try:
            served, terms = self._admit(model.offer(), to_update=False)
        except Error as error:
            return {}, f"Reloom cannot make the engine's tensors ({error})"
        return self._compare_digests(model, served, terms), ""

    def _compare_digests(
        self, model: Source, served: list[Served], terms: Terms
    ) -> dict[str, dict[str, int]]:
        outbox = self._outbox(model, terms)
        self._meet_workers(model, outbox, served)
        return self._direct.check(outbox)

    def _look_for_staleness(self, now: _Earlier, why: str) -> None:
        before = self._earlier
        if before is None:
            log.warning("check finds the engines close, and cannot tell that from stale: %s", why)
        elif before.updates < now.updates and torch.equal(before.ids, now.ids):
            moved = (now.expected - before.expected).abs().mean().item()
            pairs = zip(self._servers, before.answers, now.answers, strict=True)
            still = ", ".join(server.url for server, old, new in pairs if old == new)
            if still and moved > _MOVED:
                message = (
                    f"{still} answered bit for bit as before the last update, though the "
                    f"reference's log-probabilities have moved by {moved:.3g} on average"
                )
                # A trainer's own figures may be noisy, and an encoding may round a step away.
                if before.exact and now.exact:
                    raise Error(f"the engine does not hold these weights: {message}")
                log.warning("the engine may be stale: %s", message)
        self._earlier = now

    @abstractmethod
    def _log_probs(self, server: Server, sequences: list[list[int]]) -> Answers:
        """For each sequence, the log-probability of each token but the first."""
