"""A checkpoint as the HookedTransformer of TransformerLens 3."""

import dataclasses
import functools
import importlib.metadata
import json
from collections.abc import Iterator
from typing import Any

import torch

from reloom._error import Error
from reloom._weights import Weights
from reloom.torch import _packed, _source

_WORKING_VERSION = "3.9.0"
_PROJECTIONS = {"W_gate": "gate", "W_in": "up", "W_out": "down"}
_UNEMBEDDING = "unembed.W_U"


def load(
    weights: Weights,
    *,
    dtype: Any,
    device: torch.device | str | None,
    n_layers: int | None,
    experts: str,
    tokenizer: Any,
) -> Any:
    settings = _first_layers(json.loads(weights._core.hooked_config()), n_layers)
    _require_support(settings)
    device = torch.device("cpu" if device is None else device)
    packed = _source.keeps_packed(weights, experts, device)
    _source.require_update(weights, dtype, packed)
    head = _read_head(weights, dtype)
    settings.update(dtype=head.dtype, device=str(device))
    with torch.device("meta"):
        model = _model_class()(settings, move_to_device=False)

    # HookedTransformer makes the transpose of W_U contiguous in every pass. This way it already is.
    model.unembed.W_U = torch.nn.Parameter(head.to(device).T)
    del head
    _fill_parameters(model, weights, packed)
    if packed:
        _pack_experts(model, weights)
    for block in model.blocks:
        _compute_buffers(block.attn, device)
    unfilled = [name for name, tensor in model.state_dict().items() if tensor.is_meta]
    if unfilled:
        raise _unsupported(f"has a tensor {unfilled[0]}, which the checkpoint does not fill")
    if tokenizer is not None:
        _set_tokenizer(model, tokenizer)
    return model.eval()


def _first_layers(settings: dict[str, Any], count: int | None) -> dict[str, Any]:
    if count is None:
        return settings
    if not 1 <= count <= settings["n_layers"]:
        raise Error(f"n_layers is {count}, outside 1 to {settings['n_layers']}")
    settings["n_layers"] = count
    if "attn_types" in settings:
        del settings["attn_types"][count:]
    return settings


def _unsupported(fault: str) -> Error:
    return Error(
        f"TransformerLens {importlib.metadata.version('transformer-lens')} {fault}. "
        f"Install transformer-lens=={_WORKING_VERSION}, or leave out hooked=True"
    )


def _require_support(settings: dict[str, Any]) -> None:
    import transformer_lens

    try:
        config_class = transformer_lens.HookedTransformerConfig
    except (AttributeError, ImportError):
        raise _unsupported("has no HookedTransformer") from None
    from transformer_lens.components import AbstractAttention

    lacking = settings.keys() - {field.name for field in dataclasses.fields(config_class)}
    if lacking:
        names = ", ".join(sorted(lacking))
        raise _unsupported(f"would compute this model wrongly: its config lacks {names}")
    if not hasattr(AbstractAttention, "_make_causal_mask"):
        raise _unsupported("keeps a mask of n_ctx by n_ctx in every layer")


def _read_head(weights: Weights, dtype: Any) -> torch.Tensor:
    tied = weights.config["tie_word_embeddings"]
    wanted = "model.embed_tokens.weight" if tied else "lm_head.weight"
    [(_, head)] = _source.read_tensors(weights, "hf", dtype, lambda name: name == wanted)
    return head


def _expert_projections(model: Any) -> Iterator[tuple[int, int, Any, str]]:
    for layer, block in enumerate(model.blocks):
        for number, expert in enumerate(block.mlp.experts):
            for name in _PROJECTIONS:
                yield layer, number, expert, name


def _fill_parameters(model: Any, weights: Weights, packed: bool) -> None:
    empty = {name: value for name, value in model.named_parameters() if value.is_meta}

    def wanted(name: str) -> bool:
        parts = name.split(".")
        if parts[0] != "blocks":
            return name != _UNEMBEDDING
        stays_packed = packed and "experts" in parts and parts[-1] == "weight"
        return int(parts[1]) < model.cfg.n_layers and not stays_packed

    for name, tensor in _source.read_tensors(weights, "hooked", model.cfg.dtype, wanted):
        if name not in empty or empty.pop(name).shape != tensor.shape:
            raise _unsupported(f"has no place for {name} of shape {list(tensor.shape)}")
        owner, _, attribute = name.rpartition(".")
        parameter = torch.nn.Parameter(tensor.to(model.cfg.device))
        setattr(model.get_submodule(owner), attribute, parameter)


def _pack_experts(model: Any, weights: Weights) -> None:
    store = _packed.ExpertStore(weights)
    for layer, number, expert, name in _expert_projections(model):
        bias = getattr(expert, name).bias
        linear = _packed.PackedLinear(
            store, layer, number, _PROJECTIONS[name], bias, model.cfg.dtype
        )
        setattr(expert, name, linear)


def _compute_buffers(attention: Any, device: torch.device) -> None:
    config = attention.cfg
    sin, cos = attention.calculate_sin_cos_rotary(
        config.rotary_dim, len(attention.rotary_sin), base=config.rotary_base, dtype=config.dtype
    )
    attention.rotary_sin, attention.rotary_cos = sin.to(device), cos.to(device)
    attention.IGNORE = torch.tensor(-torch.inf, device=device)
    attention.mask = torch.empty((0, 0), dtype=torch.bool, device=device)


def _set_tokenizer(model: Any, tokenizer: Any) -> None:
    # TransformerLens would load it again, from a folder that may be gone, to have it add a BOS.
    # Told that this is done, it finds out that it is not, and adds the BOS itself.
    settings = tokenizer.init_kwargs
    tokenizer.init_kwargs = {"name_or_path": "", "add_bos_token": True}
    try:
        model.set_tokenizer(tokenizer)
    finally:
        tokenizer.init_kwargs = settings


@functools.cache
def _model_class() -> Any:
    """Made at first use, since TransformerLens 4 has no such base."""
    import transformer_lens

    class HookedTransformer(transformer_lens.HookedTransformer):  # type: ignore[misc]
        """Leaves out the weight processing that would change what the model computes."""

        def load_and_process_state_dict(
            self,
            state_dict: dict[str, torch.Tensor],
            fold_ln: bool = True,
            center_writing_weights: bool = True,
            center_unembed: bool = True,
            fold_value_biases: bool = True,
            refactor_factored_attn_matrices: bool = False,
        ) -> None:
            if fold_ln and any(isinstance(part, _packed.PackedLinear) for part in self.modules()):
                raise Error(
                    "norms cannot be folded into packed experts. Pass fold_ln=False, or load with "
                    'experts="decoded"'
                )
            # With sinks a head's attention sums to less than 1, so its value bias is no constant.
            has_sinks = any(hasattr(block.attn, "sinks") for block in self.blocks)
            super().load_and_process_state_dict(
                state_dict,
                fold_ln=fold_ln,
                center_writing_weights=center_writing_weights,
                center_unembed=center_unembed,
                fold_value_biases=fold_value_biases and not has_sinks,
                refactor_factored_attn_matrices=refactor_factored_attn_matrices,
            )

    return HookedTransformer
