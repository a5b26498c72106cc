"""Megatron's layers, with latent attention as transformers computes it."""

import functools
from importlib import import_module
from typing import Any

from reloom import _core

__all__ = ["layer_spec", "mend_attention"]

# Transformer Engine fuses each norm into the projection after it.
_LATENT_NORMS = ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj")


@functools.cache
def _mended(attention: Any) -> type:
    def initialize(self: Any, *args: Any, **options: Any) -> None:
        attention.__init__(self, *args, **options)
        for name in _LATENT_NORMS:
            if hasattr(module := getattr(self, name, None), "eps"):
                # transformers does not take it from the config, and Megatron would.
                module.eps = _core.latent_norm_epsilon()  # type: ignore[union-attr]

    def resolve_norms(self: Any, submodules: Any) -> Any:
        if self.config.q_lora_rank is not None:
            return attention._resolve_qk_norm_config(self, submodules)
        # Megatron would fuse a norm into linear_q_proj.
        backend = import_module("megatron.core.models.backends")
        plain = backend.get_backend(self.config.transformer_impl).column_parallel_linear()
        return vars(submodules) | {"linear_q_proj": plain}

    members = {"__init__": initialize, "_resolve_qk_norm_config": resolve_norms}
    return type(attention.__name__, (attention,), members | {"__module__": __name__})


def mend_attention(config: Any, layer: Any) -> Any:
    """Changes the spec of one of Megatron's layers, and returns it."""
    attention = layer.submodules.self_attention
    if config.multi_latent_attention and attention.module.__module__ != __name__:
        attention.module = _mended(attention.module)
    return layer


def layer_spec(config: Any, vp_stage: int | None = None) -> Any:
    """The spec of this stage's decoder layers, for a `GPTModel` or Megatron-Bridge's provider."""
    block = import_module("megatron.core.models.gpt.gpt_layer_specs").get_gpt_decoder_block_spec(
        config,
        use_transformer_engine=config.transformer_impl == "transformer_engine",
        normalization=config.normalization,
        vp_stage=vp_stage,
    )
    for layer in block.layer_specs:
        mend_attention(config, layer)
    return block
