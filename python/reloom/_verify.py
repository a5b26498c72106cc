"""Comparing checkpoints."""

from dataclasses import dataclass

from reloom import _core, _options
from reloom._options import Size, StrPath
from reloom._weights import Weights


@dataclass(frozen=True)
class Finding:
    """One difference."""

    parameter: str
    """Such as "layers.3.experts.down", or a setting's name where the cause is "config"."""
    cause: str
    detail: str


@dataclass(frozen=True)
class Verdict:
    """True if the two checkpoints are the same."""

    same: bool
    findings: list[Finding]

    def __bool__(self) -> bool:
        return self.same


def verify(
    a: Weights | StrPath,
    b: Weights | StrPath,
    *,
    config: StrPath | None = None,
    prefer: str | None = None,
    threads: int | None = None,
    max_memory: Size | None = None,
) -> Verdict:
    """Compares the models' settings and every value, whatever the two layouts are.

    `config` serves a path that is a Megatron checkpoint, or that does not open without it.
    """

    def core(side: Weights | StrPath) -> _core.Weights:
        if isinstance(side, Weights):
            return side._core
        return _options.open_core(side, config, prefer, to_compare=True)

    same, findings = _core.verify(core(a), core(b), _options.resources(threads, max_memory))
    return Verdict(same, [Finding(*parts) for parts in findings])
