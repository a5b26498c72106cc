"""Builds a transformers model, and fills it straight from a checkpoint."""

import functools
import json
import re
import types
from collections.abc import Mapping
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom._options import Patches, StrPath
from reloom._weights import Weights
from reloom.torch._blueprint import class_named_by, config_from, transformers_5
from reloom.torch._experts import PackedExperts, expert_blocks, is_clamped
from reloom.torch._packed import ExpertStore
from reloom.torch._source import (
    choose_dtype,
    has_decoded_weights,
    keeps_packed,
    read_tensors,
    require_update,
)
from reloom.torch._state import open_source


def load(
    source: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    device_map: str | Mapping[str, Any] | None = None,
    experts: str = "auto",
    n_layers: int | None = None,
    config: StrPath | None = None,
    prefer: str | None = None,
    patch: Patches | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """A transformers model in eval mode, from a path, a hub id, `Weights` or another model.

    `experts` is "packed" (frozen, mapped from the file, run on the CPU), "decoded" (trainable
    tensors) or "auto", which packs quantized experts whose layer is on the CPU. `n_layers` keeps
    the first layers only. `config`, `prefer` and `patch` are those of `reloom.open`.
    """
    weights = open_source(source, config, prefer, patch)
    if _core.model_in(weights._core).is_carried:
        if experts not in ("auto", "decoded") or n_layers is not None:
            _core.model_in(weights._core).require_family("choosing experts= or n_layers=")
        return _load_carried(weights, dtype, device, device_map, attn_implementation)
    named, dtype = dtype, choose_dtype(weights, dtype)
    model = _skeleton(weights, dtype, n_layers, attn_implementation)
    places = _device_map(model, device, device_map)
    packs = functools.cache(functools.partial(keeps_packed, weights, experts))
    blocks = expert_blocks(model)
    packed = {name: each for name, each in blocks.items() if packs(_place(places, name))}
    require_update(weights, named, len(packed) == len(blocks))
    if packed:
        store = ExpertStore(weights)
        for number, block in packed.values():
            block.experts = PackedExperts(block.experts, is_clamped(weights), store, number, dtype)
            block.experts.requires_grad_(False)
        model.save_pretrained = types.MethodType(save_pretrained, model)
    _fill(model, weights, dtype, places)
    _add_origin(model, weights)
    if device_map is not None:
        model.hf_device_map = places
    if len({torch.device(place) for place in places.values()}) > 1:
        from accelerate import dispatch_model

        dispatch_model(model, places, skip_keys=model._skip_keys_device_placement)
    return model.eval()


def _load_carried(
    weights: Weights, dtype: Any, device: Any, device_map: Any, attention: Any
) -> Any:
    """transformers renames and fuses the tensors itself."""
    if device is not None and device_map is not None:
        raise Error("give device or device_map, not both")
    settings = weights.config
    for each in (settings, settings.get("text_config") or {}):
        if each.pop("quantization_config", None) and not has_decoded_weights(weights):
            raise Error("Reloom cannot decode these quantized weights; load them with transformers")
    kind = class_named_by(settings)
    config = config_from(kind.config_class, settings)
    require_update(weights, dtype, packed=False)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=dict(read_tensors(weights, "hf", dtype, lambda _: True)),
        dtype=choose_dtype(weights, dtype),
        device_map=device_map,
        attn_implementation=attention,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for fault, names in report.items():
        if names:
            raise Error(f"{kind.__name__} reports {fault.replace('_', ' ')}, such as {min(names)}")
    _add_origin(model, weights)
    return (model if device is None else model.to(device)).eval()


def _add_origin(model: Any, weights: Weights) -> None:
    model._reloom_weights = _Shared(weights)
    facts = weights.describe()
    # PEFT records this as an adapter's base, which an unpatched folder is not.
    path = "" if "patches" in facts["details"] else facts["path"]
    model.name_or_path = model.config.name_or_path = path
    if text := _core.companions(weights._core).get("generation_config.json"):
        model.generation_config = transformers_5().GenerationConfig.from_dict(json.loads(text))


def save_pretrained(model: Any, save_directory: StrPath, **options: Any) -> None:
    """transformers' own would leave packed experts out."""
    ours = ("max_shard_size", "overwrite", "dtype", "quant")
    known = {key: options.pop(key) for key in ours if key in options}
    options = {key: value for key, value in options.items() if value is not None}
    if options.keys() - {"safe_serialization"}:
        raise Error(f"a model with packed experts cannot be saved with {', '.join(options)}")
    weights = open_source(model)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        weights.save(save_directory, "hf", **known)


class _Shared:
    """The checkpoint that a model came from, for its tokenizer. Copies of the model share it."""

    def __init__(self, weights: Weights | None = None) -> None:
        self.weights = weights

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self

    def __reduce__(self) -> Any:
        return type(None), ()


def _skeleton(weights: Weights, dtype: torch.dtype, layers: int | None, attention: Any) -> Any:
    transformers = transformers_5()
    settings = weights.config
    for key in ("quantization_config", "auto_map", "torch_dtype"):
        for each in (settings, settings.get("text_config") or {}):
            each.pop(key, None)
    # transformers may have the family's class under another model_type.
    description = _core.model_in(weights._core)
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        kind = class_named_by({"architectures": [description.class_name]})
        settings["model_type"] = kind.config_class.model_type
    if settings["model_type"] == "mistral" and "layer_types" in settings:
        settings["model_type"] = "ministral"  # As transformers reads it from a folder.
    if layers is not None:
        if not description.has_plain_layers:
            raise Error(f"n_layers cannot cut {description.class_name}; load all its layers")
        _keep_layers(settings, layers)
    config = config_from(transformers.CONFIG_MAPPING[settings["model_type"]], settings)
    auto = "AutoModelForImageTextToText" if description.is_multimodal else "AutoModelForCausalLM"
    build = getattr(transformers, auto).from_config
    if description.score_head == "score":
        build = class_named_by(settings)._from_config
    elif description.score_head:
        raise Error(
            f"transformers has no class with the head {description.score_head}. To load it as "
            "`score`, give a config whose 'architectures' names a *ForTokenClassification"
        )
    with torch.device("meta"):
        model = build(config, dtype=dtype, attn_implementation=attention)
    _compute_buffers(model)
    return model


def _compute_buffers(model: Any) -> None:
    """Those that no checkpoint holds, such as RoPE's frequencies, as `from_pretrained` does."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.empty_like(buffer, device="cpu")
    model.initialize_weights()


def _keep_layers(settings: dict[str, Any], layers: int) -> None:
    if not isinstance(layers, int) or not 1 <= layers <= settings["num_hidden_layers"]:
        raise Error(f"n_layers is {layers!r}, but the model has {settings['num_hidden_layers']}")
    settings["num_hidden_layers"] = layers
    if settings.get("layer_types"):
        settings["layer_types"] = settings["layer_types"][:layers]
    if settings.get("mlp_only_layers"):
        settings["mlp_only_layers"] = [n for n in settings["mlp_only_layers"] if n < layers]


def _device_map(model: Any, device: Any, device_map: Any) -> dict[str, Any]:
    if device is not None and device_map is not None:
        raise Error("give device or device_map, not both")
    if isinstance(device_map, Mapping):
        places = dict(device_map)
    elif device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        places = _inferred_map(model, device_map)
    else:
        places = {"": next(each for each in (device, device_map, "cpu") if each is not None)}
    for place in places.values():
        if place == "disk" or torch.device(place).type == "meta":
            raise Error(f'weights cannot be put on {place}; experts="packed" leaves them on disk')
    return places


def _inferred_map(model: Any, strategy: str) -> dict[str, Any]:
    if not torch.accelerator.is_available():
        return {"": "cpu"}
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    whole, memory = {"no_split_module_classes": list(model._no_split_modules)}, None
    if strategy != "sequential":
        memory = get_balanced_memory(model, low_zero=strategy == "balanced_low_0", **whole)
    places = infer_auto_device_map(model, memory, **whole)
    # It counts experts as decoded, but on the CPU they may stay packed.
    return {name: "cpu" if place == "disk" else place for name, place in places.items()}


def _place(places: Mapping[str, Any], name: str) -> Any:
    prefix = name
    while prefix and prefix not in places:
        prefix = prefix.rpartition(".")[0]
    if prefix not in places:
        raise Error(f"device_map gives no device for {name}")
    return places[prefix]


def _fill(model: Any, weights: Weights, dtype: torch.dtype, places: Mapping[str, Any]) -> None:
    wide = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        wide.update(model._keep_in_fp32_modules or ())
    wanted = {
        name: torch.float32
        if tensor.dtype == torch.float32 or any(re.search(p.replace("*", ".*"), name) for p in wide)
        else dtype
        for name, tensor in model.state_dict().items()
    }
    tensors = {}
    for each in set(wanted.values()):
        names = {name for name, kind in wanted.items() if kind == each}
        for name, tensor in read_tensors(weights, "transformers", each, names.__contains__):
            tensors[name] = tensor.to(
                _place(places, name), each if tensor.is_floating_point() else None
            )
    for follower, name in model.all_tied_weights_keys.items():
        tensors[follower] = tensors[name]
    expected = {name for name in _names(weights) if _is_kept(name, model)}
    if unmatched := sorted((wanted.keys() ^ tensors.keys()) | (expected - tensors.keys())):
        raise Error(f"this version of transformers has other tensors, such as {unmatched[0]}")
    model.load_state_dict(tensors, assign=True)
    model.tie_weights()
    for module in model.modules():
        if module._non_persistent_buffers_set:
            device = next(module.parameters(), model.get_input_embeddings().weight).device
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = buffer.to(device)


def _names(weights: Weights) -> list[str]:
    return _core.TensorReader(weights._core, _core.Target("transformers", "keep", "", "")).names()


def _is_kept(name: str, model: Any) -> bool:
    """False in the layers that were cut off, and for packed matrices."""
    parts = name.split(".")
    if name.startswith("model.layers.") and int(parts[2]) >= len(model.model.layers):
        return False
    if parts[-1] not in ("gate_up_proj", "down_proj"):
        return True
    return not isinstance(model.get_submodule(".".join(parts[:-1])), PackedExperts)
