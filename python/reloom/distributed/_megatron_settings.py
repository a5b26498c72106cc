"""What a live Megatron model computes, as the fields that its run_config.yaml would have."""

import json
import math
from typing import Any

import torch

from reloom import _core

# Only a longer wave is stretched by the whole factor.
_LLAMA3_POSITIONS = 8192


def wrappers(chunk: Any) -> list[Any]:
    """The chunk, and each module within a DistributedDataParallel or a Float16Module."""
    inner = getattr(chunk, "module", None)
    return [chunk, *wrappers(inner)] if isinstance(inner, torch.nn.Module) else [chunk]


def language_model(chunk: Any) -> Any:
    """A model with a vision tower holds it beside the tower."""
    inner = wrappers(chunk)[-1]
    return getattr(inner, "language_model", inner)


def check_settings(chunk: Any, model: _core.Model) -> None:
    model.check_megatron_settings(json.dumps(_settings(chunk, model)))


def _settings(module: Any, model: _core.Model) -> dict[str, Any]:
    """Those of the TransformerConfig, with what only the model or its builder's config knows."""
    chunk = language_model(module)
    built_from = (each.model_config for each in wrappers(module) if hasattr(each, "model_config"))
    fields = {
        **vars(next(built_from, None) or chunk.config),
        **vars(chunk.config),
        "_target_": chunk.decoder,
    }
    # A provider's vocabulary may be the tokenizer's. The embedding's shape is what is checked.
    fields.pop("vocab_size", None)
    rotary = getattr(chunk, "rotary_pos_emb", None)
    for name, owner, attribute in [
        ("share_embeddings_and_output_weights", chunk, "share_embeddings_and_output_weights"),
        ("hybrid_layer_pattern", chunk, "hybrid_layer_pattern"),
        ("position_embedding_type", chunk, "position_embedding_type"),
        ("rotary_base", chunk, "rotary_base"),
        ("rotary_percent", chunk, "rotary_percent"),
        ("rope_scaling", chunk, "rotary_scaling"),
        ("seq_len_interpolation_factor", rotary, "seq_len_interpolation_factor"),
    ]:
        if hasattr(owner, attribute):
            fields[name] = getattr(owner, attribute)
    if not hasattr(chunk, "rotary_percent") and (frequencies := _frequencies(rotary)):
        fields |= _rotary_fields(frequencies, chunk.config.kv_channels, model)
    if fields.get("multi_latent_attention"):  # It makes its own table, whatever the model was told.
        fields["rotary_base"] = chunk.config.rotary_base
    if fields.get("rope_scaling") and (factor := _llama3_factor(chunk, rotary)):
        fields["rope_scaling_factor"] = factor
    return {name: _plain(value) for name, value in fields.items()}


def _frequencies(rotary: Any) -> list[float]:
    frequencies = getattr(rotary, "inv_freq", None)
    return [] if frequencies is None or frequencies.is_meta else frequencies.flatten().tolist()


def _rotary_fields(
    frequencies: list[float], head_size: int, model: _core.Model
) -> dict[str, float]:
    """HybridModel keeps neither, but they made its table."""
    fields = {"rotary_percent": 2 * len(frequencies) / head_size}
    if len(frequencies) > 1:
        base = frequencies[-1] ** (len(frequencies) / (1 - len(frequencies)))
        stated = json.loads(model.megatron_fields()).get("rotary_base")
        agrees = isinstance(stated, int | float) and math.isclose(base, stated, rel_tol=1e-4)
        fields["rotary_base"] = stated if agrees else float(f"{base:.5g}")
    return fields


def _llama3_factor(chunk: Any, rotary: Any) -> float | None:
    """GPTModel does not keep it, but it has divided the lowest frequency."""
    if not (frequencies := _frequencies(rotary)):
        return None
    unscaled = chunk.rotary_base ** (1 / len(frequencies) - 1)
    if 2 * math.pi / unscaled <= _LLAMA3_POSITIONS:
        return None
    return float(f"{unscaled / frequencies[-1]:.5g}")


def _plain(value: Any) -> Any:
    """As JSON can hold it. A function becomes its dotted name."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(type(value), "model_type") and hasattr(value, "to_dict"):  # A tower's config.
        value = value.to_dict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    known = value if hasattr(value, "__name__") else type(value)
    return f"{getattr(known, '__module__', '')}.{known.__name__}"
