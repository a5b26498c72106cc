"""Megatron's per-rank state dicts, joined in one process."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from reloom import _core, _hub
from reloom._error import Error
from reloom._weights import Weights

StateDict = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class MegatronParallel:
    """How Megatron spreads a model over its ranks. The defaults are Megatron's own."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int | None = None
    """Expert tensor parallelism. None means `tp`."""
    vpp: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    embedding_is_a_layer: bool = False
    loss_is_a_layer: bool = False
    stage_layers: Sequence[int] | None = None
    """Instead of the four above: the layers of each stage of each virtual chunk, in turn."""

    def _core(self) -> _core.MegatronParallel:
        return _core.MegatronParallel(
            **{**vars(self), "stage_layers": list(self.stage_layers or [])}
        )


def model_of(config: Any, *, carry: bool = False) -> _core.Model:
    """From a folder, hub id, JSON file, dict or transformers config. A carried model has no
    parameters yet."""
    if isinstance(config, str | os.PathLike):
        return _core.Model.open(os.fspath(config), _hub.download, carry)
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise Error(f"config should be a path, a hub id or a dict, not {type(config).__name__}")
    return _core.Model.parse(json.dumps(dict(values), default=str), carry)


def headers_of(state: StateDict) -> list[tuple[str, str, list[int]]]:
    """The name, dtype and shape of each weight."""
    headers = []
    for name, value in state.items():
        if name.rpartition(".")[2].startswith("_extra_state"):
            continue
        if not hasattr(value, "shape"):
            raise Error(f"{name!r} should be a tensor, but is a {type(value).__name__}")
        local = getattr(value, "_local_tensor", value)
        if _is_quantized(local):
            raise Error(
                f"{name!r} is a quantized {type(local).__name__}; pass dequantized tensors, to a "
                "LiveModel through a function that makes them anew"
            )
        headers.append((name, str(value.dtype).removeprefix("torch."), list(value.shape)))
    return headers


def _is_quantized(tensor: Any) -> bool:
    """Transformer Engine's parameters in FP8 or FP4 state a dtype that is not that of their bytes.
    Its GroupedTensor is no QuantizedTensor, and may be either."""
    kinds = {kind.__name__ for kind in type(tensor).__mro__}
    if "GroupedTensor" in kinds:
        return tensor.quantizer is not None
    return "QuantizedTensor" in kinds


def bytes_of(tensor: Any) -> Any:
    """A flat view if it is contiguous and on the CPU, and otherwise a copy."""
    if not hasattr(tensor, "detach"):
        return tensor.ravel().view("uint8")

    return tensor.detach().cpu().contiguous().view(-1).view(import_module("torch").uint8)


def from_megatron_ranks(
    state_dicts: Sequence[StateDict | Sequence[StateDict]],
    config: Any,
    parallel: MegatronParallel | None = None,
) -> Weights:
    """Joins the state dicts of all ranks, given in rank order. With virtual pipeline stages, each
    rank gives a list of them.

    Contiguous CPU tensors are not copied, so later changes to them show in the result.
    """
    model = model_of(config)
    sizes = (parallel or MegatronParallel())._core()
    if isinstance(state_dicts, Mapping):
        raise Error("state_dicts should be a list, with one state dict for each rank")
    model.require_family("joining Megatron's ranks")
    if not state_dicts:
        raise Error("there are no ranks")
    ranks = [[given] if isinstance(given, Mapping) else list(given) for given in state_dicts]
    names = {name for chunks in ranks for state in chunks for name in state}
    model = _core.with_held_mtp(model, list(names))
    shards, data = [], []
    for rank, chunks in enumerate(ranks):
        places = sizes.places(model, rank, len(state_dicts), list(chunks[0] if chunks else ()))
        if len(chunks) != len(places):
            raise Error(f"rank {rank} has {len(chunks)} state dicts, but vpp is {len(places)}")
        for index, (state, place) in enumerate(zip(chunks, places, strict=True)):
            label = f"rank {rank}" + (f", chunk {index}" if len(chunks) > 1 else "")
            try:
                shard = model.megatron_shard(place, headers_of(state))
            except Error as error:
                raise Error(f"{label}: {error}") from None
            shards.append((label, shard))
            data.append([bytes_of(state[name]) for name, _, _ in shard.tensors()])
    return Weights(model.join(shards, data, "megatron"))
