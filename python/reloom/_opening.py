"""Opens a source, which is a checkpoint or a transformers model."""

import os
from typing import Any

from reloom import _adapters, _core, _options
from reloom._error import Error
from reloom._options import Patches, Source, StrPath
from reloom._weights import SaveReport, Weights, core_of, folder_of


def open(
    path: Source,
    config: StrPath | None = None,
    *,
    prefer: str | None = None,
    lora: StrPath | None = None,
    patch: Patches | None = None,
    carry: bool = False,
) -> Weights:
    """Recognises a checkpoint or hub id, and checks that it is complete. Reads headers only.

    `config` is a Hugging Face folder, hub id or JSON file that supplies what the checkpoint lacks.
    Where the two disagree, `prefer` must say which wins: "config" or "checkpoint".
    `patch` is a file from `diff`, or a list of them, oldest first. They apply before `lora`.
    `lora` is a PEFT adapter's folder or hub id. It is merged into the weights as they are read.
    A type with no family is carried, each tensor under its own name, and with `carry` any is.

    `path` may also be a transformers model. Each call then reads its values as they are by then.
    """
    if isinstance(path, str | os.PathLike):
        return Weights(
            _options.open_core(path, config, prefer, lora=lora, carry=carry, patch=patch)
        )
    if config is not None or prefer is not None:
        raise Error("config and prefer are for a checkpoint; a model has its own config")
    if lora is not None:
        raise Error("lora is for a checkpoint; merge into a model with PEFT's merge_and_unload")
    _options.refuse_patches(patch, "a model")
    _options.require_model(path)
    from reloom.torch._state import ModelWeights

    return ModelWeights(path, carry)


def convert(
    src: Source,
    dst: StrPath,
    to: str,
    *,
    config: StrPath | None = None,
    prefer: str | None = None,
    lora: StrPath | None = None,
    patch: Patches | None = None,
    carry: bool = False,
    like: Weights | StrPath | None = None,
    **options: Any,
) -> SaveReport:
    """Opens `src` and saves it. Takes the keywords of `open` and `Weights.save`.

    Without a `config`, the release that it is to be `like` supplies what `src` lacks.
    To "peft", "vllm" or "sglang" it converts an adapter without merging, and `config` is the base.
    """
    if isinstance(src, str | os.PathLike) and _core.is_adapter_layout(str(to)):
        _options.refuse_patches(patch, "an adapter")
        adapter = _adapters.open_core(src, config, lora=lora, carry=carry)
        return _adapters.save(adapter, dst, to, like=like, **options)
    release = None if (core := core_of(like)) is None else Weights(core)
    if release is not None and isinstance(src, str | os.PathLike):
        core = _options.open_core(
            src, config, prefer, lora=lora, carry=carry, like=folder_of(like), patch=patch
        )
    else:
        core = open(src, config, prefer=prefer, lora=lora, patch=patch, carry=carry)._core
    # A plain Weights, since a model need not be opened again for its one call.
    return Weights(core).save(dst, to, like=release, **options)
