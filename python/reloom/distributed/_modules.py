"""A rank's share of a model with Hugging Face's or NeMo Automodel's names, under any wrappers."""

from collections.abc import Mapping
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom._ranks import headers_of, model_of
from reloom.distributed._megatron import is_megatron
from reloom.distributed._placements import Runs, cuts_of, runs_of
from reloom.distributed._process import values_of
from reloom.distributed._round import Round
from reloom.torch._packed import Frozen
from reloom.torch._state import (
    add_generation_config,
    opaque_experts,
    origin_of,
    reshard,
    state_of,
    unwrap,
)

# The distinct cuts, and which of them each tensor has, in the order of the names.
Place = dict[str, Any]


def config_of(chunks: list[Any]) -> Any:
    """That of a transformers or Automodel module, if there is one."""
    modules = (m for chunk in chunks if isinstance(chunk, torch.nn.Module) for m in chunk.modules())
    for module in modules:
        if is_megatron(module):
            break
        if hasattr(config := vars(module).get("config"), "model_type"):
            return config
    return None


class ModuleSource:
    """Modules, or dicts of their tensors and DTensors."""

    def __init__(self, chunks: list[Any]) -> None:
        self.modules: list[Any] = []
        """As of the last call."""
        self._places: list[Place] | None = None
        self._follow(chunks)

    def description(self) -> _core.Model:
        """The modules' own config, with the tokenizer of the checkpoint that they came from."""
        inner = unwrap(self.modules[0])
        model = model_of(inner.config)
        if (origin := origin_of(inner)) is not None:
            model.take_companions(origin)
        add_generation_config(inner, model)
        return model

    def tensors(self, chunks: list[Any]) -> list[Mapping[str, Any]]:
        """Each chunk's tensors as they are now."""
        self._follow(chunks)
        for module in self.modules:
            reshard(module)
        states = [_weights(chunk) for chunk in chunks]
        if self._places not in (None, [_place(state) for state in states]):
            raise Error("its tensors or their sharding changed; make a new LiveModel")
        return states

    def require_config(self, model: _core.Model) -> None:
        for module in self.modules:
            for setting, ours, given in model_of(unwrap(module).config).differences(model):
                raise Error(f"'{setting}' is {ours} in the model, but {given} in the config")

    def settings(self) -> str:
        """Changes when the description would."""
        inner = unwrap(self.modules[0])
        return repr((inner.config, getattr(inner, "generation_config", None)))

    def places(self, chunks: list[Any], model: _core.Model, current: Round) -> list[Place]:
        self.require_config(model)
        self._places = [_place(state) for state in self.tensors(chunks)]
        return self._places

    @staticmethod
    def local(tensor: Any) -> Any:
        if not hasattr(tensor, "to_local"):
            return values_of(tensor)
        local = tensor.detach().to_local()
        runs = runs_of(tuple(tensor.shape), cuts_of("", tensor))
        if list(local.shape) != [sum(size for _, size in axis) for axis in runs]:
            raise Error(
                f"a DTensor of shape {list(tensor.shape)} and placements {tensor.placements} has "
                f"a local part of shape {list(local.shape)}, which they do not explain"
            )
        return values_of(local)

    def shard(self, model: _core.Model, place: Place, headers: Any) -> _core.Shard:
        """From any rank's place and headers."""
        # A pipeline stage, or a rank that is given some experts by name, lacks the others.
        return model.module_shard(parts_of(place, headers), True)

    def _follow(self, chunks: list[Any]) -> None:
        self.modules = [chunk for chunk in chunks if isinstance(chunk, torch.nn.Module)]
        for module in self.modules:
            _require_plain(module)


def parts_of(place: Place, headers: Any) -> list[tuple[str, str, list[int], Runs]]:
    return [
        (name, dtype, shape, runs_of(tuple(shape), place["cuts"][number]))
        for (name, dtype, shape), number in zip(headers, place["numbers"], strict=True)
    ]


def _weights(chunk: Any) -> Mapping[str, Any]:
    return chunk if isinstance(chunk, Mapping) else state_of(chunk)


def _place(state: Mapping[str, Any]) -> Place:
    numbers: dict[str, int] = {}
    each = [
        numbers.setdefault(cuts_of(name, state[name]), len(numbers))
        for name, _, _ in sorted(headers_of(state))
    ]
    return {"cuts": list(numbers), "numbers": each}


def _require_plain(model: Any) -> None:
    if opaque_experts(model) or any(isinstance(module, Frozen) for module in model.modules()):
        raise Error(
            "the model's experts are packed (MXFP4 or mapped), and no rank holds them. Use "
            "reloom.open(model), which reads them from their checkpoint"
        )
    if any(name.endswith("_flat_param") for name in state_of(model)) or any(
        type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()
    ):
        raise Error(
            "FSDP1 flattens its parameters. Pass a config, and a function that gathers them at "
            "each call: lambda: get_model_state_dict(model, "
            "options=StateDictOptions(full_state_dict=True))"
        )
