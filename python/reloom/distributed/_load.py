"""Reads a checkpoint into live shards."""

import os
from functools import partial
from typing import Any

import torch

from reloom import _core, _hub, _options, _weights
from reloom._error import Error
from reloom.distributed._kernels import is_weight
from reloom.distributed._round import Round
from reloom.distributed._shards import Held, Shards, device_of
from reloom.distributed._staging import Staging
from reloom.torch._carried import Carried


def open_checkpoint(
    source: Any, model: _core.Model, patch: _options.Patches | None
) -> _weights.Weights:
    """A trainer's checkpoint often does not describe its model, and then takes the live one's
    config."""
    if isinstance(source, _weights.Weights):
        _options.refuse_patches(patch, "weights that are open")
        return source
    if not isinstance(source, str | os.PathLike):
        raise Error(f"load needs a path, a hub id or a Weights, not {type(source).__name__}")
    patches = _options.patches(patch)
    return _weights.Weights(
        _core.open_for(model, source, _hub.download, "checkpoint", patches=patches)
    )


def _as_carried(weights: _weights.Weights, model: _core.Model, carried: Carried) -> _core.Weights:
    core, faults = carried.read_as(weights._current(), model)
    for setting, theirs, ours in carried.differences(weights.config):
        raise Error(
            f"the checkpoint is of another model: '{setting}' is {theirs} there, but {ours} here. "
            'To load it all the same, open it with this config and prefer="config"'
        )
    if core is None:
        raise Error(f"the checkpoint is not this model's: {faults[0][2]}")
    return core


def load(
    weights: _weights.Weights,
    model: _core.Model,
    carried: Carried | None,
    shards: Shards,
    held: Held,
    resources: _core.Resources,
    current: Round,
) -> None:
    core = weights._current() if carried is None else _as_carried(weights, model, carried)
    loaders = {n: _core.ShardLoader(core, model, shards.all[n].core) for n in held}
    if everything := [t for each in held.values() for t in each if is_weight(t)]:
        dtype = str(max(everything, key=torch.Tensor.numel).dtype).removeprefix("torch.")
        remedy = 'Load it into an f32 model, or to accept the loss, save it with dtype="bf16" first'
        weights._require_update_in(dtype, remedy)
    if current.rank == 0:
        _core.check_replicas(core, resources)
    # No rank changes its weights until all have accepted the checkpoint.
    current.barrier()
    staging = Staging(device_of(held))
    for shard, tensors in held.items():
        for number, tensor in enumerate(tensors):
            staging.fill(tensor, partial(loaders[shard].read, number, resources=resources))
            current.pulse()
    staging.finish()
