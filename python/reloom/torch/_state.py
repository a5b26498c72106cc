"""Reads a transformers model in this process as if it were a checkpoint."""

import json
import os
from typing import Any

import torch

from reloom import _core, _options
from reloom._error import Error
from reloom._ranks import bytes_of, headers_of, model_of
from reloom._weights import Weights
from reloom.torch._blueprint import Blueprint, saved_config
from reloom.torch._carried import Carried, shared_memories
from reloom.torch._experts import layer_of_experts
from reloom.torch._packed import Frozen
from reloom.torch._source import read_tensors

_MATRICES = ("gate_up_proj", "down_proj")


def unwrap(model: Any) -> Any:
    """The transformers model inside any wrappers."""
    for module in model.modules():
        if hasattr(vars(module).get("config"), "model_type"):
            return module
    raise Error(f"{type(model).__name__} is not a transformers model, and wraps none")


def state_of(model: Any) -> dict[str, Any]:
    """Parameters and stored buffers, with no copy and none of a wrapper's state_dict hooks."""
    state = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                state[f"{prefix}.{name}" if prefix else name] = tensor
    return state


def reshard(model: Any) -> None:
    """After a forward pass, FSDP2 may show whole copies in the compute dtype, and not its own."""
    for module in model.modules():
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            module.reshard()


def opaque_experts(model: Any) -> list[str]:
    """The modules whose MXFP4 experts are in a form that only transformers' kernels know."""
    return [
        name
        for name, module in model.named_modules()
        if not isinstance(module, Frozen)
        and any(_is_opaque(_own(module, matrix)) for matrix in _MATRICES)
    ]


def open_model(wrapped: Any, carry: bool = False) -> _core.Weights:
    """Contiguous CPU tensors are not copied. Packed experts are read from their checkpoint."""
    model = unwrap(wrapped)
    if carry or not _core.has_family(model.config.model_type):
        return _open_carried(model)
    settings = model.config.to_dict()
    settings.pop("quantization_config", None)
    # The config still describes the head of the checkpoint that the model was loaded from.
    settings.pop("has_value_head", None)
    if any(
        "Classification" in name
        for name in [type(model).__name__, str(settings.get("architectures"))]
    ):
        settings["architectures"] = [type(model).__name__]
    description, state = model_of(settings), state_of(model)
    origin = getattr(getattr(model, "_reloom_weights", None), "weights", None)
    source = None if origin is None else origin._core
    stores = {module._store for module in model.modules() if isinstance(module, Frozen)}
    if len(stores) > 1 or any(store.weights is not origin for store in stores):
        raise Error("the model has packed experts of another model; load it with decoded ones")
    _require_own_places(model)
    if opaque := opaque_experts(model):
        source = _checkpoint_of(model, description, state)
        owners = tuple(f"{name}." for name in opaque)
        state = {k: v for k, v in state.items() if not k.startswith(owners) or k.endswith("_bias")}
    if source is not None:
        description.take_companions(source)
    add_generation_config(model, description)

    if stores:
        # What is not packed is small, so FSDP2's shards can be gathered.
        reshard(model)
        state = {name: whole(tensor) for name, tensor in state_of(model).items()}
    headers = _whole_headers(state)
    lender = source if stores or opaque else None
    shard = description.module_shard(headers, lender is not None)
    data = [bytes_of(state[name]) for name, _, _ in shard.tensors()]
    return description.join([("the model", shard)], [data], "hf", lender)


def origin_of(model: Any) -> _core.Weights | _core.Model | None:
    """The checkpoint that it came from, for its tokenizer."""
    origin: Weights | None = getattr(getattr(model, "_reloom_weights", None), "weights", None)
    if origin is not None:
        return origin._core
    folder = getattr(model.config, "name_or_path", "")
    is_there = folder and os.path.isfile(os.path.join(folder, "config.json"))
    return model_of(folder, carry=True) if is_there else None


def _open_carried(model: Any) -> _core.Weights:
    state = state_of(model)
    headers = _whole_headers(state)
    shapes = {_core.unwrapped_name(name): shape for name, _, shape, _ in headers}
    carried = Carried(Blueprint.of(model), shapes, shared_memories(state))
    description = carried.describe(saved_config(model), origin_of(model))
    add_generation_config(model, description)
    shard = carried.layout(description).shard(headers)
    data = [bytes_of(state[name]) for name, _, _ in shard.tensors()]
    return description.join([("the model", shard)], [data], "hf")


def _whole_headers(state: dict[str, Any]) -> list[tuple[str, str, list[int], Any]]:
    for name, tensor in state.items():
        if tensor.is_meta or hasattr(tensor, "to_local") or name.endswith("_flat_param"):
            raise Error(
                f"tensor {name} is not whole in this process; for a sharded model, use "
                "reloom.distributed.LiveModel"
            )
    return [(*header, [[(0, size)] for size in header[2]]) for header in headers_of(state)]


class ModelWeights(Weights):
    """A model that may go on training. Opening copies the tensors that are not plain CPU memory, so
    it is opened again for each call that reads values."""

    def __init__(self, model: Any, carry: bool) -> None:
        super().__init__(open_model(model, carry))
        self._model, self._carry, self._versions = model, carry, _shard_versions(model)

    def __getattr__(self, name: str) -> Any:
        if name != "_core":
            raise AttributeError(name)
        self._core = core = open_model(self._model, self._carry)
        return core

    def _current(self) -> _core.Weights:
        if not self._versions:
            vars(self).pop("_core", None)  # First, or memory would hold two copies.
        elif self._versions != _shard_versions(self._model):
            # Gathering again would wait for ranks that may not make this call.
            raise Error("the sharded model has changed since reloom.open; open it on every rank")
        return self._core


def open_source(
    source: Any, config: Any = None, prefer: str | None = None, patch: Any = None
) -> Weights:
    """What a new model is built from. A model's values are taken as they are now."""
    if isinstance(source, str | os.PathLike):
        return Weights(_options.open_core(source, config, prefer, patch=patch))
    _options.refuse_patches(patch, "a model or weights that are open")
    if not isinstance(source, Weights):
        _options.require_model(source)
        return Weights(open_model(source))
    if config is not None or prefer is not None:
        raise Error("config and prefer are for opening a path, and these weights are open")
    return source if type(source) is Weights else Weights(source._current())


def _shard_versions(wrapped: Any) -> list[int]:
    model = unwrap(wrapped)
    reshard(model)
    return [each._version for each in state_of(model).values() if hasattr(each, "full_tensor")]


def add_generation_config(model: Any, description: _core.Model) -> None:
    if settings := getattr(model, "generation_config", None):
        description.add_companion("generation_config.json", settings.to_json_string())


def _require_own_places(model: Any) -> None:
    """Packed experts are taken from the checkpoint by their layer's number."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Frozen) and layer_of_experts(name) != module._layer:
            raise Error(
                f"{name} holds the packed experts of layer {module._layer}; to save a model whose "
                'layers were moved, load it with experts="decoded"'
            )


def _require_same_biases(weights: _core.Weights, state: dict[str, Any], path: str) -> None:
    """They are the only part of opaque experts that can be compared."""
    biases = {_core.unwrapped_name(n): t for n, t in state.items() if n.endswith("_proj_bias")}
    for name, stored in read_tensors(Weights(weights), "transformers", "f32", biases.__contains__):
        if not torch.equal(stored.to(biases[name].dtype), biases[name].detach().cpu()):
            raise Error(f"{name} differs in {path}, which may hold other experts")


def whole(tensor: Any) -> Any:
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _own(module: Any, name: str) -> Any:
    return module._parameters.get(name, vars(module).get(name))


def _is_opaque(matrix: Any) -> bool:
    if isinstance(matrix, torch.Tensor):
        return bool(matrix.dtype == torch.uint8)
    return matrix is not None


def _checkpoint_of(model: Any, description: _core.Model, state: dict[str, Any]) -> _core.Weights:
    path = getattr(model.config, "name_or_path", "")
    if revision := getattr(model.config, "_commit_hash", None):
        path = path if os.path.exists(path) else f"{path}@{revision}"
    try:
        if not path:
            raise Error("it does not say where that is")
        weights = _options.open_core(path, None, None)
        if "mxfp4" not in json.loads(weights.describe())["encodings"]:
            raise Error(f"{path} holds none, so they were quantized while loading")
        for setting, ours, theirs in description.differences(_core.Model.parse(weights.config())):
            raise Error(f"'{setting}' is {theirs} in {path}, but {ours} in the model")
        _require_same_biases(weights, state, path)
    except Error as error:
        raise Error(
            f"the model's experts are packed MXFP4 objects, which can be read only from its "
            f"checkpoint, and {error}. Give the checkpoint's path instead, or load the model with "
            "Mxfp4Config(dequantize=True)"
        ) from None
    return weights
