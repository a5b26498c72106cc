"""Writes what changed between two models."""

from dataclasses import dataclass
from pathlib import Path

from reloom import _core, _options
from reloom._options import Patches, Size, Source, StrPath
from reloom._verify import open_side
from reloom._weights import Weights, folder_of


@dataclass(frozen=True)
class PatchReport:
    """What `diff` wrote, or would write in a dry run."""

    path: Path
    bytes: int
    values: int
    """Of the model. Quantized weights count their bytes of codes, and their scales."""
    changed: int
    before: str | None
    """The fingerprint of the bits that it is for. None for "sparse_disk", which has none."""
    after: str | None
    notes: list[str]


def diff(
    old: Weights | Source,
    new: Weights | Source,
    dst: StrPath,
    *,
    form: str = "reloom",
    like: Weights | StrPath | None = None,
    patch: Patches | None = None,
    config: StrPath | None = None,
    prefer: str | None = None,
    carry: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    fsync: bool = True,
    threads: int | None = None,
    max_memory: Size | None = None,
) -> PatchReport:
    """Writes the file `dst`, which as a `patch` makes `new` of `old` in any of its layouts.

    `patch` applies to `old` first, and `config` serves either side as in `verify`. The `form`
    "sparse_disk" is vLLM's, for a server that started from `like`, or else from `old`.
    """
    resources = _options.resources(threads, max_memory)
    served = folder_of(like)
    before = open_side(old, config, prefer, carry, patch, tolerant=False, like=served)
    after = open_side(new, config, prefer, carry, tolerant=False, like=served)
    release = None if like is None else open_side(like, None, None, carry, tolerant=False)
    report = _core.diff(before, after, dst, form, release, dry_run, overwrite, fsync, resources)
    return PatchReport(
        report.path,
        report.bytes,
        report.values,
        report.changed,
        report.before or None,
        report.after or None,
        list(dict.fromkeys([*before.notes(), *after.notes(), *report.notes])),
    )
