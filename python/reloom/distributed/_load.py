"""Reads a checkpoint into live shards."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reloom import _core, _options, _weights
from reloom._error import Error
from reloom.distributed._round import Round
from reloom.distributed._shards import Held, Shards, device_of
from reloom.distributed._staging import Staging


def open_checkpoint(source: Any, model: _core.Model) -> _weights.Weights:
    if isinstance(source, _weights.Weights):
        return source
    if not isinstance(source, str | os.PathLike):
        raise Error(f"load needs a path, a hub id or a Weights, not {type(source).__name__}")
    try:
        return _weights.Weights(_options.open_core(source))
    except Error:
        # A trainer's checkpoint often does not describe its model. Any other fault will recur.
        return open_as(source, model)


def open_as(
    source: _options.StrPath, model: _core.Model, prefer: str | None = None, tolerant: bool = False
) -> _weights.Weights:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "config.json"
        config.write_text(model.config())
        try:
            return _weights.Weights(_options.open_core(source, config, prefer, tolerant=tolerant))
        except Error as error:
            message = str(error).replace(str(config), "the live model's config")
            raise Error(message.partition(". Choose with --prefer")[0]) from None


def load(
    weights: _weights.Weights,
    model: _core.Model,
    shards: Shards,
    held: Held,
    resources: _core.Resources,
    current: Round,
) -> None:
    core = weights._current()
    loaders = {n: _core.ShardLoader(core, model, shards.all[n].core) for n in held}
    if everything := [tensor for tensors in held.values() for tensor in tensors]:
        dtype = str(max(everything, key=torch.Tensor.numel).dtype).removeprefix("torch.")
        remedy = 'Load it into an f32 model, or to accept the loss, save it with dtype="bf16" first'
        weights._require_update_in(dtype, remedy)
    # No rank changes its weights until all have accepted the checkpoint.
    current.barrier()
    staging = Staging(device_of(held))
    for shard, tensors in held.items():
        for number, tensor in enumerate(tensors):
            staging.fill(tensor, partial(loaders[shard].read, number, resources=resources))
            current.pulse()
    staging.finish()
