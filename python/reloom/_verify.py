"""Checking, comparing and repairing checkpoints."""

import os
from dataclasses import dataclass

from reloom import _adapters, _core, _opening, _options
from reloom._error import Error
from reloom._options import Patches, Size, Source, StrPath
from reloom._weights import SaveReport, Weights, save_report


@dataclass(frozen=True)
class Finding:
    """One difference or fault."""

    parameter: str
    """Such as "layers.3.experts.down", or a setting's name where the cause is "config"."""
    cause: str
    detail: str


@dataclass(frozen=True)
class LogitsReport:
    """How far apart two sets of logits are. KL is in nats, and infinite where they hold NaN."""

    max_kl: float
    mean_kl: float
    max_abs: float
    top1_agreement: float
    """The share of tokens, from 0 to 1."""
    tokens: int
    max_kl_allowed: float
    first_difference: str | None
    """Where two checkpoints' hidden states first part: "embedding", "layers.3" or "head"."""


@dataclass(frozen=True)
class Verdict:
    """True if the check passed."""

    same: bool
    findings: list[Finding]
    logits: LogitsReport | None = None
    """None unless logits were compared."""

    def __bool__(self) -> bool:
        return self.same


@dataclass(frozen=True)
class RepairReport:
    """What `repair` wrote, and the faults that it undid."""

    saved: SaveReport
    repaired: list[Finding]


def verify(
    a: Weights | Source,
    b: Weights | Source | None = None,
    *,
    logits: bool = False,
    against: StrPath | None = None,
    max_kl: float | None = None,
    patch: Patches | None = None,
    patch_b: Patches | None = None,
    config: StrPath | None = None,
    prefer: str | None = None,
    carry: bool = False,
    threads: int | None = None,
    max_memory: Size | None = None,
) -> Verdict:
    """Compares two models' settings and values in any layouts, and names what differs.

    With `logits` it also runs both. Without `b` it checks that `a` is sound and, given `against`,
    that it gives the `logits` which that safetensors file records for its `input_ids`.
    Of two paths, `config` serves one that is a Megatron checkpoint or does not open without it.
    `patch` applies to the path `a`, and `patch_b` to `b`.
    Two adapters are compared by the update that they make to their base, which is `config`.
    """
    resources = _options.resources(threads, max_memory)
    patch, patch_b = _options.patches(patch), _options.patches(patch_b)
    if b is None and patch_b:
        raise Error("patch_b is for a second checkpoint; give patch")
    try:
        first = open_side(a, config, prefer, carry, patch, to_compare=b is not None)
        second = None if b is None else open_side(b, config, prefer, carry, patch_b)
    except Error:
        paths = [path for path in map(_adapters.path_of, (a, b)) if path is not None]
        if len(paths) < 2 or patch or patch_b:
            raise
        if logits or against is not None or max_kl is not None:
            raise Error(
                "two adapters are compared by their updates; for logits, merge one with lora="
            ) from None
    else:
        verdict = _core.verify(
            first, second, _core.VerifyOptions(logits, against, max_kl), resources
        )
        return _verdict(verdict)
    ours, theirs = (_adapters.open_core(path, config, carry=carry) for path in paths)
    return _verdict(ours.verify(theirs, resources))


def _verdict(verdict: _core.Verdict) -> Verdict:
    return Verdict(verdict.same, _findings(verdict.findings), logits_report(verdict.logits))


def repair(
    broken: Weights | Source,
    dst: StrPath,
    like: Weights | Source,
    *,
    to: str | None = None,
    patch: Patches | None = None,
    config: StrPath | None = None,
    prefer: str | None = None,
    carry: bool = False,
    dtype: str | None = None,
    quant: str | None = None,
    quant_only: _options.Patterns | None = None,
    quant_except: _options.Patterns | None = None,
    layer_keys: str | None = None,
    max_shard_size: Size = "5GB",
    dry_run: bool = False,
    overwrite: bool = False,
    fsync: bool = True,
    threads: int | None = None,
    max_memory: Size | None = None,
) -> RepairReport:
    """Writes `broken` to `dst` with its faults of arrangement undone, in its own layout or `to`.

    `like` is the model that it was converted or trained from. Ambiguous evidence is an error.
    `patch` applies to `broken`.
    """
    source, base = (
        open_side(broken, config, prefer, carry, patch),
        open_side(like, config, prefer, carry, tolerant=False),
    )
    report = _core.repair(
        source,
        dst,
        base,
        _options.target(
            to or "", dtype, quant, layer_keys, quant_only=quant_only, quant_except=quant_except
        ),
        _core.SaveOptions(_options.size(max_shard_size), dry_run, overwrite, fsync),
        _options.resources(threads, max_memory),
    )
    return RepairReport(save_report(source, report.saved), _findings(report.repaired))


def open_side(
    side: Weights | Source,
    config: StrPath | None,
    prefer: str | None,
    carry: bool,
    patch: Patches | None = None,
    *,
    to_compare: bool = True,
    tolerant: bool = True,
    like: StrPath | None = None,
) -> _core.Weights:
    if isinstance(side, Weights):
        _options.refuse_patches(patch, "weights that are open")
        return side._current()
    if not isinstance(side, str | os.PathLike):
        return _opening.open(side, patch=patch, carry=carry)._core
    return _options.open_core(
        side,
        config,
        prefer,
        to_compare=to_compare,
        tolerant=tolerant,
        carry=carry,
        like=like,
        patch=patch,
    )


def _findings(findings: list[_core.Finding]) -> list[Finding]:
    return [Finding(finding.parameter, finding.cause, finding.detail) for finding in findings]


def logits_report(report: _core.LogitsReport | None) -> LogitsReport | None:
    if report is None:
        return None
    return LogitsReport(
        report.max_kl,
        report.mean_kl,
        report.max_abs,
        report.top1_agreement,
        report.tokens,
        report.max_kl_allowed,
        report.first_difference or None,
    )
