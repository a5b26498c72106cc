"""Adapters by themselves, which are converted or compared without merging."""

import os

from reloom import _core, _hub, _options
from reloom._options import Patterns, Size, StrPath
from reloom._weights import SaveReport, Weights, core_of, save_options, save_report


def path_of(source: object) -> StrPath | None:
    """The source, if it is the path or hub id of an adapter."""
    if isinstance(source, str | os.PathLike) and _core.names_adapter(source, _hub.download):
        return source
    return None


def open_core(
    path: StrPath, config: StrPath | None, *, lora: StrPath | None = None, carry: bool = False
) -> _core.Adapter:
    return _core.open_adapter(path, config, _hub.download, lora, bool(carry))


def save(
    adapter: _core.Adapter,
    dst: StrPath,
    to: str,
    *,
    dtype: str | None = None,
    quant: str | None = None,
    quant_only: Patterns | None = None,
    quant_except: Patterns | None = None,
    like: Weights | StrPath | None = None,
    layer_keys: str | None = None,
    base: Weights | StrPath | None = None,
    max_shard_size: Size = "5GB",
    dry_run: bool = False,
    overwrite: bool = False,
    fsync: bool = True,
    resume: bool = False,
    part: tuple[int, int] | None = None,
    threads: int | None = None,
    max_memory: Size | None = None,
) -> SaveReport:
    """Takes the keywords of `Weights.save`, and refuses those that are only for a model."""
    options = save_options(max_shard_size, dry_run, overwrite, fsync, base, resume, part)
    target = _options.target(
        to,
        dtype,
        quant,
        layer_keys,
        quant_only=quant_only,
        quant_except=quant_except,
        like=core_of(like),
    )
    resources = _options.resources(threads, max_memory)
    return save_report(adapter, adapter.save(dst, target, options, resources))
