"""Spreads one conversion over a Ray cluster whose nodes share a file system."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from reloom import _core, _frameworks, _hub, _options, _ray_cluster, _weights
from reloom._error import Error
from reloom._options import Patches, Patterns, Size, StrPath
from reloom._weights import SaveReport

__all__ = ["convert"]

# One worker fills a node's network link with about this many.
_THREADS = 8
# How often a part is started again after its worker or node was lost.
_RETRIES = 10


@dataclasses.dataclass(frozen=True)
class _Job:
    """What each machine needs to work out the same plan."""

    src: StrPath
    dst: StrPath
    to: str
    config: StrPath | None
    prefer: str | None
    lora: StrPath | None
    patch: list[Path]
    carry: bool
    base: StrPath | None
    dtype: str | None
    quant: str | None
    quant_only: list[str] | None
    quant_except: list[str]
    like: StrPath | None
    layer_keys: str | None
    max_shard_size: Size
    overwrite: bool
    resume: bool
    threads: int | None
    max_memory: Size | None

    def take(
        self, step: str, part: tuple[int, int] | None = None, *, dry_run: bool = False
    ) -> SaveReport:
        core = _options.open_core(
            self.src,
            self.config,
            self.prefer,
            lora=self.lora,
            carry=self.carry,
            like=self.like,
            patch=self.patch,
        )
        base = _weights.open_base(self.base, core)
        options = _weights.save_options(
            self.max_shard_size, dry_run, self.overwrite, True, base, self.resume, part
        )
        target = _options.target(
            self.to,
            self.dtype,
            self.quant,
            self.layer_keys,
            quant_only=self.quant_only,
            quant_except=self.quant_except,
            like=_weights.core_of(self.like),
        )
        resources = _options.resources(self.threads, self.max_memory)
        return _weights.save_report(core, core.save(self.dst, target, options, resources, step))


def convert(
    src: StrPath,
    dst: StrPath,
    to: str,
    *,
    config: StrPath | None = None,
    prefer: str | None = None,
    lora: StrPath | None = None,
    patch: Patches | None = None,
    carry: bool = False,
    base: StrPath | None = None,
    dtype: str | None = None,
    quant: str | None = None,
    quant_only: Patterns | None = None,
    quant_except: Patterns | None = None,
    like: StrPath | None = None,
    layer_keys: str | None = None,
    max_shard_size: Size = "5GB",
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    parts: int | None = None,
    threads: int | None = None,
    max_memory: Size | None = None,
) -> SaveReport:
    """As `reloom.convert`, with the files shared out among `parts` Ray tasks.

    Each task takes `threads` of a node's CPUs, by default up to 8, and there are by default as many
    tasks as fit the cluster. A task that is lost goes on elsewhere from where it stopped. If Ray is
    not connected and finds no cluster, a local one runs for the length of the call.
    """
    ray = _frameworks.require("ray", "reloom.ray needs Ray; pip install ray")
    if parts is not None and parts < 1:
        raise Error(f"parts is {parts}; it must be 1 or more, or None to fill the cluster")
    job = _Job(
        src=_located(src, weights=True),
        dst=Path(dst).absolute() if os.fspath(dst) else dst,
        to=to,
        config=config and _located(config, weights=False),
        prefer=prefer,
        lora=lora and _located(lora, weights=False),
        patch=[Path(each).absolute() for each in _options.patches(patch)],
        carry=carry,
        base=base and _located(base, weights=True),
        dtype=dtype,
        quant=quant,
        quant_only=_options.patterns("quant_only", quant_only) or None,
        quant_except=_options.patterns("quant_except", quant_except),
        like=like and _located(like, weights=True),
        layer_keys=layer_keys,
        max_shard_size=max_shard_size,
        overwrite=overwrite,
        resume=resume,
        threads=threads,
        max_memory=max_memory,
    )
    if dry_run:
        return job.take("all", dry_run=True)
    with _ray_cluster.connected(ray):
        job, slots = _fit(ray, job)
        begun = job.take("begin")
        if begun.published:
            return begun
        _write_parts(ray, job, min(parts or slots, begun.files))
    return job.take("finish")


def _located(path: StrPath, *, weights: bool) -> Path:
    """Workers have another working directory, and must not each download a copy."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path or a hub id, not {type(path).__name__}")
    return _core.locate(path, _hub.download, weights).absolute()


def _fit(ray: Any, job: _Job) -> tuple[_Job, int]:
    """Chooses the threads of a task, and counts how many tasks can run at once."""
    cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    cpus = [count for count in cpus if count > 0]
    _options.resources(job.threads, job.max_memory)
    threads = job.threads or min([_THREADS, *cpus])
    if cpus and threads > max(cpus):
        raise Error(f"threads is {threads}, but no node has more than {max(cpus)} CPUs")
    slots = max(sum(count // threads for count in cpus), 1)
    return dataclasses.replace(job, threads=threads), slots


def _write_part(job: _Job, index: int, count: int) -> None:
    job.take("help", (index, count))


def _write_parts(ray: Any, job: _Job, count: int) -> None:
    write = ray.remote(num_cpus=job.threads, max_retries=_RETRIES, scheduling_strategy="SPREAD")(
        _write_part
    )
    pending = [write.remote(job, index, count) for index in range(count)]
    try:
        while pending:
            done, pending = ray.wait(pending)
            ray.get(done)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        reason = cause if isinstance(cause, Error) else error
        raise Error(
            f"{reason}. Finished files are kept in .reloom-partial-*, for resume=True"
        ) from error
    finally:
        for task in pending:
            ray.cancel(task, force=True)
