"""Opening, reading and writing checkpoints."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from reloom import _core, _frameworks, _options, _tokens
from reloom._error import Error
from reloom._options import Patterns, Size, StrPath


@dataclass(frozen=True)
class QuantizationError:
    """What quantizing did to one kind of parameter, over all layers."""

    parameter: str
    error: float
    """The norm of the change, over that of the values."""
    survived: float | None
    """With a base, a release or an adapter: the share of the update that is left, along it."""
    kept: float | None = None
    """With a release: the share of blocks that kept its bytes."""
    rescaled: int = 0
    """With a release: the matrices whose own scale had to grow."""


@dataclass(frozen=True)
class SaveReport:
    """What a call wrote, or would write in a dry run."""

    path: Path
    files: int
    tensors: int
    bytes: int
    notes: list[str]
    """Choices made on the way, and warnings."""
    megatron_args: list[str]
    """For Megatron layouts: the launch flags that match."""
    quantization: list[QuantizationError] = field(default_factory=list)
    published: bool = True
    """False in a dry run, and for each part but the last."""


class Weights:
    """An open checkpoint, from `reloom.open`. Threads may share it."""

    def __init__(self, core: _core.Weights) -> None:
        self._core = core

    def _current(self) -> _core.Weights:
        """For a call that reads values."""
        return self._core

    def __repr__(self) -> str:
        facts = self.describe()
        return f"<reloom.Weights: {facts['family']} as {facts['layout']} at {facts['path']!r}>"

    @property
    def config(self) -> dict[str, Any]:
        """The model's Hugging Face config.json."""
        return dict(json.loads(self._core.config()))

    @property
    def notes(self) -> list[str]:
        """Choices made while opening, such as which iteration was taken, and warnings."""
        return self._core.notes()

    def describe(self) -> dict[str, Any]:
        """What `reloom inspect --json` prints."""
        return dict(json.loads(self._core.describe()))

    def megatron_args(self) -> list[str]:
        """The flags that make Megatron-LM build this model."""
        return self._core.megatron_args()

    def fingerprint(
        self, *, threads: int | None = None, max_memory: Size | None = None
    ) -> dict[str, Any]:
        """A `version`, and under `parameters` a digest of each, the same in every layout."""
        found = self._current().fingerprint(_options.resources(threads, max_memory))
        digests = {name: f"{digest:016x}" for name, digest in found.parameters.items()}
        return {"version": found.version, "parameters": digests}

    def logits(
        self, input_ids: Any, *, threads: int | None = None, max_memory: Size | None = None
    ) -> Any:
        """Runs the model in fp32 on ids of shape [T] or [B, T], and adds an axis of vocabulary.

        A torch tensor gives a torch tensor on the CPU. Lists and NumPy arrays give a NumPy array.
        """
        ids, shape = _tokens.flatten(input_ids)
        wrap = _frameworks.wrapper(_tokens.framework_of(input_ids))
        sequences = shape[0] if len(shape) == 2 else 1
        resources = _options.resources(threads, max_memory)
        _, dtype, full_shape, data = self._current().logits(sequences, ids, resources)
        return wrap(data, dtype, [*shape, full_shape[-1]])

    def tensors(
        self,
        layout: str = "hf",
        *,
        framework: Literal["torch", "numpy"] = "torch",
        dtype: str | None = None,
        quant: str | None = None,
        quant_only: Patterns | None = None,
        quant_except: Patterns | None = None,
        like: "Weights | StrPath | None" = None,
        layer_keys: str | None = None,
        down_proj: Literal["out-in", "in-out"] | None = None,
        threads: int | None = None,
        max_memory: Size | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """Yields each name and tensor of a layout. A tensor is read when its turn comes, into
        memory of its own.

        Without `dtype`, `quant` or `like`, losing over 10% of an adapter's update is an error.
        """
        wrap = _frameworks.wrapper(framework)
        resources = _options.resources(threads, max_memory)
        target = _options.target(
            layout,
            dtype,
            quant,
            layer_keys,
            down_proj,
            quant_only=quant_only,
            quant_except=quant_except,
            like=core_of(like),
        )
        return _read(self._current().tensors(target, resources), resources, wrap)

    def _require_update_in(self, dtype: str, remedy: str, *, packed_experts: bool = False) -> None:
        """Refuses if a model in `dtype` would lose over 10% of the adapter's update."""
        resources = _options.resources(None, None)
        _core.require_update_in(self._core, dtype, packed_experts, remedy, resources)

    def save(
        self,
        dst: StrPath,
        to: str,
        *,
        dtype: str | None = None,
        quant: str | None = None,
        quant_only: Patterns | None = None,
        quant_except: Patterns | None = None,
        like: "Weights | StrPath | None" = None,
        layer_keys: str | None = None,
        base: "Weights | StrPath | None" = None,
        max_shard_size: Size = "5GB",
        dry_run: bool = False,
        overwrite: bool = False,
        fsync: bool = True,
        resume: bool = False,
        part: tuple[int, int] | None = None,
        threads: int | None = None,
        max_memory: Size | None = None,
    ) -> SaveReport:
        """Writes the folder `dst` in the layout `to`. It appears whole or not at all.

        `like` is the release that the model was trained from: each tensor gets its name, dtype and
        encoding. Otherwise `quant` names an encoding, the patterns of `quant_only` and
        `quant_except` choose modules for it, and `base` is the model to measure a fine-tune from.
        `resume` goes on from where an interrupted call stopped. `part=(i, n)` writes share `i` of
        `n`, from 0; the last part to finish publishes the folder.
        """
        core = self._current()
        base = open_base(base, core)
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
        return save_report(core, core.save(dst, target, options, resources, "all"))


def core_of(model: Weights | StrPath | None) -> _core.Weights | None:
    if model is None:
        return None
    return model._current() if isinstance(model, Weights) else _options.open_core(model)


def folder_of(model: Weights | StrPath | None) -> StrPath | None:
    """A model in memory has none."""
    return (model.describe()["path"] or None) if isinstance(model, Weights) else model


def open_base(base: Weights | StrPath | None, trained: _core.Weights) -> Weights | None:
    """A carried model's base is carried too, so that their parameters have the same names."""
    if base is None or isinstance(base, Weights):
        return base
    return Weights(
        _options.open_core(base, carry=Weights(trained).describe().get("carried", False))
    )


def save_options(
    max_shard_size: Size,
    dry_run: bool,
    overwrite: bool,
    fsync: bool,
    base: Weights | StrPath | None,
    resume: bool,
    part: tuple[int, int] | None,
) -> _core.SaveOptions:
    options = _core.SaveOptions(_options.size(max_shard_size), dry_run, overwrite, fsync)
    options.resume = bool(resume)
    if (core := core_of(base)) is not None:
        options.set_base(core)
    if part is not None:
        try:
            options.set_part(*part)
        except TypeError:
            raise Error(f"part is {part!r}; give (index, count), such as (0, 8)") from None
    return options


def save_report(source: _core.Weights | _core.Adapter, report: _core.SaveReport) -> SaveReport:
    notes = source.notes() + report.notes
    errors = [
        QuantizationError(e.parameter, e.error, e.survived, e.kept, e.rescaled)
        for e in report.quantization
    ]
    return SaveReport(
        report.path,
        report.files,
        report.tensors,
        report.bytes,
        notes,
        report.megatron_args,
        errors,
        report.published,
    )


def _read(
    stream: _core.TensorStream, resources: _core.Resources, wrap: _frameworks.Wrapper
) -> Iterator[tuple[str, Any]]:
    while (parts := stream.next(resources)) is not None:
        name, dtype, shape, data = parts
        yield name, wrap(data, dtype, shape)
        # Or this tensor would stay in memory while the next is read.
        del parts, data
