"""Compares a saved checkpoint with the live model that it should be. Rank 0 reads it."""

import dataclasses
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from reloom import _core, _options, _tokens
from reloom._error import Error
from reloom._options import StrPath
from reloom._verify import Finding, LogitsReport, logits_report, verify
from reloom._weights import Weights
from reloom.distributed import _probe, _saved
from reloom.distributed._digests import shared_tables
from reloom.distributed._round import Round, in_background
from reloom.torch._carried import Carried

T = TypeVar("T")

# Rounding tips only near ties, a few choices in a hundred. Another rule tips far more.
_MOST_REROUTED = {True: 0.1, False: 0.001}
_MTP = "multi-token prediction"
_MEANINGS = {
    "none": "the checkpoint is this model",
    "arithmetic": "the checkpoint is this model, but for 16-bit rounding",
    "routing": "the checkpoint is this model, but rounding sends some tokens to other experts",
    "config": "the weights are right, but the checkpoint's config is not what the model computes",
    "weights": "the checkpoint's weights are not this model's, or are not finite",
}


@dataclass(frozen=True)
class ReloadReport:
    """True if the checkpoint is the live model."""

    same: bool
    cause: str
    """"weights" or "config" if not. Otherwise what is left: "routing", "arithmetic" or "none"."""
    findings: list[Finding]
    logits: LogitsReport | None
    """The live model against the checkpoint in fp32. None if the model could not be run."""
    logits_routed_alike: LogitsReport | None
    """The same, with the checkpoint taking the live model's experts. If there, it decides."""
    rerouted: float
    """The share of the live routers' choices that the checkpoint's would not make."""
    notes: list[str]
    """What was read, and what could not be compared."""

    def __bool__(self) -> bool:
        return self.same

    def __str__(self) -> str:
        lines = [_MEANINGS[self.cause]]
        shown = sorted(self.findings, key=lambda finding: finding.cause == "rounded")[:8]
        lines += [f"{each.parameter}: {each.cause} ({each.detail})" for each in shown]
        if len(self.findings) > len(shown):
            lines.append(f"and {len(self.findings) - len(shown)} more findings")
        lines.append(
            f"largest KL: {self.logits.max_kl:.3g}" if self.logits else "no logits compared"
        )
        if self.logits_routed_alike:
            lines[-1] += (
                f", and {self.logits_routed_alike.max_kl:.3g} with the live model's routing, "
                f"which departs in {self.rerouted:.2%} of its choices"
            )
        return "\n".join(lines + self.notes)


class Check:
    """Its methods are collectives. What they find is on rank 0 until `report`."""

    def __init__(
        self, model: _core.Model, carried: Carried | None, checkpoint: StrPath, current: Round
    ) -> None:
        self._model, self._carried, self._path, self._round = model, carried, checkpoint, current
        self._findings: list[Finding] = []
        self._logits: LogitsReport | None = None
        self._alike: LogitsReport | None = None
        self._rerouted = 0.0
        self._rounded = False
        self._notes: list[str] = []
        self._runnable = True
        # The checkpoint, and then any copy of it that Automodel consolidated.
        self._copies: list[Weights] = []
        self._count = self._lead(self._open)

    def compare_weights(
        self,
        non_finite: dict[str, str],
        fingerprint: Callable[[Any], dict[str, Any]],
        save: Callable[[Path], object],
        scratch: StrPath | None,
    ) -> None:
        # Fingerprints would call a NaN on both sides equal.
        for name, fault in non_finite.items():
            self._add(0, [Finding(name, "non_finite", f"the live model holds {fault}")])

        def live_digests(dtype: Any) -> dict[str, str]:
            digests: dict[str, str] = fingerprint(dtype)["parameters"]
            return shared_tables(self._model, digests) | digests

        live, unexplained = live_digests(None), []
        for copy in range(self._count):
            saved, dtype = self._lead(partial(self._fingerprint, copy))
            differing = [name for name in live | saved if live.get(name) != saved.get(name)]
            if differing and dtype != "f32":
                rounded = live_digests(torch.bfloat16 if dtype == "bf16" else torch.float16)
                if all(rounded.get(name, "") == saved.get(name) for name in differing):
                    self._add(copy, [Finding(name, "rounded", f"to {dtype}") for name in differing])
                    continue
            unexplained += [copy] if differing else []
        if non_finite or not unexplained:
            return
        # Naming a cause takes both sides' values, and a file holds them in no rank's memory.
        beside = Path(self._path).absolute().parent if os.path.exists(self._path) else "."
        place = beside if scratch is None else scratch
        folder = self._lead(lambda: os.path.abspath(tempfile.mkdtemp(prefix=".reloom-", dir=place)))
        try:
            save(Path(folder, "live"))
            for copy in unexplained:
                self._lead(partial(self._diagnose, copy, Path(folder, "live")))
        finally:
            if self._round.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def compare_logits(
        self, modules: list[Any], forward: Any, input_ids: Any, device: Any, max_kl: float | None
    ) -> None:
        if max_kl is not None and not 0 <= max_kl < math.inf:
            raise Error(f"max_kl must be a number from 0 up, not {max_kl}")
        if self._model.is_carried:
            self._notes.append("the model has no family, so it was not run")
            return
        self._add(0, _probe.rotary_findings(modules))
        if forward is None and len(modules) != 1:
            return
        flat, shape = _tokens.flatten(
            _core.default_tokens(self._model) if input_ids is None else input_ids
        )
        if input_ids is None:
            flat = _without_placeholders(flat, json.loads(self._model.config()))
        ids = torch.tensor(flat, device=device).view(-1, shape[-1])
        seen = _probe.trace(self._model, modules, forward or modules[0], ids)
        self._lead(lambda: self._measure(seen, len(ids), flat, max_kl))

    def report(self) -> ReloadReport:
        found = self._lead(lambda: dataclasses.asdict(self._conclude()))
        found["findings"] = [Finding(**finding) for finding in found["findings"]]
        for key in ("logits", "logits_routed_alike"):
            found[key] = found[key] and LogitsReport(**found[key])
        return ReloadReport(**found)

    def _lead(self, work: Callable[[], T]) -> T:
        """Gives all ranks the JSON result of rank 0, which may take longer than their timeout."""
        result = None
        if self._round.rank == 0:
            future = in_background(work)
            while not futures.wait([future], 0.05).done:
                self._round.pulse()
            result = future.result()
        shared: T = self._round.gather(result)[0]
        return shared

    def _add(self, copy: int, findings: list[Finding]) -> None:
        if copy == 0:
            self._rounded |= any(finding.cause == "rounded" for finding in findings)
        where = ", in consolidated/" if copy else ""
        self._findings += [Finding(f.parameter, f.cause, f.detail + where) for f in findings]

    def _open(self) -> int:
        paths = [self._path]
        for copy, path in enumerate(paths):
            saved = _saved.open_saved(path, self._model, self._carried)
            self._notes += saved.notes
            self._runnable &= saved.runnable or copy > 0
            self._add(copy, saved.findings)
            if saved.weights is None:
                break
            self._copies.append(saved.weights)
            paths += [saved.consolidated] if saved.consolidated else []
        return len(self._copies)

    def _fingerprint(self, copy: int) -> tuple[dict[str, str], str]:
        try:
            digests = self._copies[copy].fingerprint()["parameters"]
        except Error:
            digests = {}  # A tensor is missing or turned, which the diagnosis names.
        # MTP layers that the live model lacks cannot be judged.
        beyond = digests.keys() & set(self._model.further_mtp(self._copies[copy]._core))
        if beyond and copy == 0:
            self._notes.append(f"the live model lacks the checkpoint's {_MTP}, so it was left out")
        for name in beyond:
            del digests[name]
        dtype = _core.main_dtype(self._copies[copy]._core)
        return shared_tables(self._model, digests) | digests, dtype

    def _diagnose(self, copy: int, live: Path) -> None:
        findings = []
        for finding in verify(self._copies[copy], live).findings:
            # Rounding to so coarse a grid can undo all of the training.
            if finding.cause == "rounded" and not re.match("to b?f16;", finding.detail):
                findings.append(dataclasses.replace(finding, cause="quantized"))
            elif finding.parameter == _MTP:
                if self._model.mtp_layers:
                    findings.append(Finding(_MTP, "missing", "only the live model has it"))
            elif finding.cause not in ("config", "experts_alike"):
                findings.append(finding)
        self._add(copy, findings)

    def _measure(
        self, seen: _probe.Trace, sequences: int, ids: list[int], max_kl: float | None
    ) -> None:
        if seen.logits is None:
            raise Error("forward gave no logits on rank 0")
        saved = self._copies[0]
        if not self._runnable or any(
            f.cause == "missing" or f.parameter == "vocab_size" for f in self._findings
        ):
            return
        self._rounded |= seen.rounded
        logits = seen.logits[..., : self._model.vocabulary].contiguous()  # Less any padding.

        def compare(experts: dict[int, list[int]] | None) -> tuple[LogitsReport | None, float]:
            resources = _options.resources(None, None)
            core, share = _core.compare_live(
                saved._core, sequences, ids, logits, self._rounded, experts, resources
            )
            report = logits_report(core)
            if report is not None and max_kl is not None:
                report = dataclasses.replace(report, max_kl_allowed=max_kl)
            return report, share

        self._logits, _ = compare(None)
        facts = saved.describe()
        choices = [len(ids) * facts["experts_per_token"]] * facts["moe_layers"]
        same_config = all(finding.cause != "config" for finding in self._findings)
        if choices and same_config and [len(each) for each in seen.experts.values()] == choices:
            self._alike, self._rerouted = compare(seen.experts)

    def _conclude(self) -> ReloadReport:
        findings, deciding = list(self._findings), self._alike or self._logits
        causes = {finding.cause for finding in findings}
        if causes <= {"rounded"} and (fault := self._unexplained(deciding)):
            findings.append(fault)
            causes.add(fault.cause)
        if causes - {"rounded", "config"}:
            cause = "weights"
        elif "config" in causes:
            cause = "config"
        elif self._rerouted:
            cause = "routing"
        else:
            cause = "arithmetic" if causes or self._rounded else "none"
        same = cause not in ("weights", "config")
        return ReloadReport(
            same, cause, findings, self._logits, self._alike, self._rerouted, self._notes
        )

    def _unexplained(self, logits: LogitsReport | None) -> Finding | None:
        if logits is not None and not math.isfinite(logits.max_kl):
            return Finding("logits", "non_finite", "they hold NaN or infinity")
        if logits is not None and not logits.max_kl <= logits.max_kl_allowed:
            detail = (
                f"with the same weights, the KL is {logits.max_kl:.3g}, above "
                f"{logits.max_kl_allowed:.3g}; the live model computes something that its config "
                "does not state, such as another RoPE, window or activation"
            )
            return Finding("logits", "config", detail)
        if self._rerouted > _MOST_REROUTED[self._rounded]:
            detail = f"{self._rerouted:.1%} of the live routers' choices are not the config's"
            return Finding("router", "config", detail)
        return None


def _without_placeholders(ids: list[int], config: dict[str, Any]) -> list[int]:
    """A multimodal model puts other values in place of the tokens that stand for an image."""
    named = re.compile(r"(image|video|audio|placeholder)_token_(id|index)$")
    taken = {value for key, value in config.items() if named.search(key)}
    plain = min(set(range(len(taken) + 1)) - taken)
    return [plain if token in taken else token for token in ids]
