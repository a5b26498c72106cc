"""torchtitan's debug models, shrunk, each with the config that transformers has for it."""

import titan_cpu  # isort: skip  # noqa: F401

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable
from unittest import mock

from torchtitan.models.common.activation import Sigmoid

HIDDEN, VOCAB, LENGTH = 32, 106, 24


@dataclasses.dataclass(frozen=True)
class Tiny:
    name: str
    package: str
    flavor: str
    builders: dict
    """For functions of the package's `flavors`, the arguments that replace the flavor's."""
    config: dict
    options: dict = dataclasses.field(default_factory=dict)
    adjust: Callable = lambda model: None

    def __str__(self):
        return self.name

    def build(self, parallelism):
        flavors = importlib.import_module(f"torchtitan.models.{self.package}.flavors")
        with contextlib.ExitStack() as stack:
            for name, changes in self.builders.items():
                shrunk = functools.partial(_call_with, getattr(flavors, name), changes)
                stack.enter_context(mock.patch.object(flavors, name, shrunk))
            model = getattr(flavors, self.flavor)(
                **self.options, seq_len=LENGTH, parallelism=parallelism
            )
        vocab = self.config.get("text_config", self.config)["vocab_size"]
        model.dim, model.vocab_size, model.local_compile_regions = HIDDEN, vocab, []
        model.tok_embeddings.num_embeddings = model.lm_head.out_features = vocab
        model.tok_embeddings.embedding_dim = model.lm_head.in_features = HIDDEN
        setattr(model.norm, "dim" if hasattr(model.norm, "dim") else "normalized_shape", HIDDEN)
        model.enable_weight_tying = self.config["tie_word_embeddings"]
        self.adjust(model)
        return model


def _call_with(function, changes, *args, **options):
    changes = dict(changes)
    for name in [name for name in changes if name.startswith("rope") and name in options]:
        if isinstance(changes[name], dict):
            changes[name] = dataclasses.replace(options[name], **changes[name])
    return function(*args, **options | changes)


_VARLEN = {"attn_backend": "varlen"}
_TWO_LAYERS = {"dim": HIDDEN, "n_layers": 2}
_DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 44,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "max_position_embeddings": 163840,
}
# Where the ranks do not divide a tied embedding, torchtitan's forward pass never updates its last
# shard, so its logits are not those of its own state dict.
_TIED = {"tie_word_embeddings": True, "vocab_size": 108}
_HEADS = {"n_heads": 4, "n_kv_heads": 2}
_WIDE_HEADS = _HEADS | {"head_dim": 10, "rope": {"dim": 10}}

_LLAMA = _DECODER | {
    "model_type": "llama",
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_LLAMA_LAYERS = _TWO_LAYERS | _HEADS | {"hidden_dim": 44, "rope": {"dim": 8}}
_QWEN3 = _DECODER | {"model_type": "qwen3", "head_dim": 10, "rope_theta": 1e6}
_EXPERTS = {"moe_hidden_dim": 14, "num_experts": 4, "top_k": 2}
_HF_EXPERTS = {"moe_intermediate_size": 14, "num_experts": 4, "num_experts_per_tok": 2}

_LATENT_LAYERS = _TWO_LAYERS | {
    "n_heads": 4,
    "q_lora_rank": 22,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "dense_hidden_dim": 44,
    "moe_hidden_dim": 14,
    "num_experts": 4,
    "router_top_k": 2,
    "router_score_func": Sigmoid.Config(),
    "router_route_norm": True,
    "rope": {"dim": 8},
}
_DEEPSEEK = _DECODER | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 22,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 14,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 0,
    "rope_theta": 1e4,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 40.0,
        "mscale": 0.7,
        "mscale_all_dim": 0.7,
        "original_max_position_embeddings": 4096,
    },
}

_DELTA_LAYERS = _TWO_LAYERS | _HEADS
_DELTA_LAYERS |= {"head_dim": 16, "rotary_dim": 8, "full_attention_interval": 2}
_DELTA_LAYERS |= {"key_head_dim": 8, "value_head_dim": 10}
_DELTA_LAYERS |= {"rope": {"dim": 8, "mrope_section": [2, 1, 1]}}
_QWEN3_5 = _DECODER | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_TOWER = {"dim": 16, "ffn_dim": 20, "num_layers": 2, "num_heads": 2, "patch_size": 2}
_HF_TOWER = {"hidden_size": 16, "intermediate_size": 20, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"out_hidden_size": HIDDEN, "num_position_embeddings": 16}
_HF_QWEN_TOWER = _HF_TOWER | {"depth": 2, "num_heads": 2, "num_position_embeddings": 16}

_V4_LAYERS = {
    "dim": HIDDEN,
    "n_heads": 4,
    "head_dim": 16,
    "rope_head_dim": 8,
    "q_lora_rank": 22,
    "o_lora_rank": 10,
    "index_n_heads": 8,
    "index_head_dim": 16,
    "moe_inter_dim": 14,
    "top_k": 2,
    "vocab_size": VOCAB,
    "route_norm": True,
    "rope": {"dim": 8},
    "rope_compress": {"dim": 8},
}
_V4 = {
    "model_type": "deepseek_v4",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 22,
    "o_groups": 2,
    "o_lora_rank": 10,
    "moe_intermediate_size": 14,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 100.0,  # torchtitan does not clamp.
    "sliding_window": 16,
    "index_n_heads": 8,
    "index_head_dim": 16,
    "index_topk": 16,
    "hc_mult": 4,
    "num_hash_layers": 2,
    "compress_ratios": [0, 0, 4, 128],
    "rope_theta": 1e4,
    "compress_rope_theta": 4e4,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 65536},
    "tie_word_embeddings": False,
}


def _without_tower(model):
    model.vision_encoder = None


def _shrink_last_mix(model):
    model.hc_head.dim = HIDDEN


TINY = [
    Tiny(
        "llama", "llama3", "_debugmodel", {"_build_llama3_layers": _LLAMA_LAYERS}, _LLAMA, _VARLEN
    ),
    Tiny(
        "llama-square-tied",
        "llama3",
        "_debugmodel",
        {"_build_llama3_layers": _LLAMA_LAYERS | {"n_kv_heads": 4, "hidden_dim": HIDDEN}},
        _LLAMA | {"num_key_value_heads": 4, "intermediate_size": HIDDEN} | _TIED,
        _VARLEN,
    ),
    Tiny(
        "qwen3",
        "qwen3",
        "_debugmodel",
        {"_build_qwen3_layers": _TWO_LAYERS | _WIDE_HEADS | {"hidden_dim": 44}},
        _QWEN3 | _TIED,
        _VARLEN,
    ),
    Tiny(
        "qwen3-moe",
        "qwen3",
        "_debugmodel_moe",
        {"_build_qwen3_moe_layers": _TWO_LAYERS | _WIDE_HEADS | _EXPERTS},
        _QWEN3 | _HF_EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
        _VARLEN,
    ),
    Tiny(
        "gpt-oss-square",
        "gpt_oss",
        "_debugmodel",
        {
            "_build_gptoss_layers": _TWO_LAYERS
            | {"hidden_dim": HIDDEN, "num_experts": 4, "top_k": 2, "rope": {"dim": 10}},
            "_make_gptoss_attn_config": _HEADS | {"head_dim": 10},
        },
        _DECODER
        | {"model_type": "gpt_oss", "head_dim": 10, "intermediate_size": HIDDEN}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5},
        _VARLEN,
    ),
    Tiny(
        "deepseek-v3-mtp",
        "deepseek_v3",
        "_debugmodel",
        {"_build_dsv3_layers": _LATENT_LAYERS, "_build_mtp_layers": {"dim": HIDDEN}},
        _DEEPSEEK | {"num_nextn_predict_layers": 1},
        _VARLEN | {"num_mtp_layers": 1},
    ),
    Tiny(
        "deepseek-v3-whole-q",
        "deepseek_v3",
        "_debugmodel",
        {"_build_dsv3_layers": _LATENT_LAYERS | {"q_lora_rank": 0}},
        _DEEPSEEK | {"q_lora_rank": None},
        _VARLEN,
    ),
    Tiny(
        "kimi-k2.5",
        "kimi_k2_7",
        "_debugmodel",
        {
            # Its clipping of q and k needs whole heads on each rank.
            "_build_kimi_layers": _LATENT_LAYERS | {"n_heads": 3},
            "_vision_encoder_config": _TOWER
            | {"init_pos_emb_height": 4, "init_pos_emb_width": 5, "text_hidden_size": HIDDEN},
        },
        {
            "model_type": "kimi_k25",
            "text_config": _DEEPSEEK
            | {"model_type": "kimi_k2", "rms_norm_eps": 1e-5}
            | {"num_attention_heads": 3, "num_key_value_heads": 3},
            "vision_config": _HF_TOWER
            | {"num_hidden_layers": 2, "num_attention_heads": 2}
            | {"pos_emb_height": 4, "pos_emb_width": 5},
            "projection_hidden_size": 16,
            "tie_word_embeddings": False,
        },
        {"attn_backend": "flex"},
    ),
    Tiny(
        "qwen3.5",
        "qwen3_5",
        "_debugmodel",
        {
            "_build_qwen35_layers": _DELTA_LAYERS | {"hidden_dim": 44},
            "_qwen35_vision_encoder_config": _QWEN_TOWER,
        },
        {
            "model_type": "qwen3_5",
            "text_config": _QWEN3_5 | _TIED,
            "vision_config": _HF_QWEN_TOWER | {"out_hidden_size": HIDDEN},
            "tie_word_embeddings": True,
        },
        _VARLEN,
    ),
    Tiny(
        "qwen3.5-moe-text",
        "qwen3_5",
        "_debugmodel_moe",
        {
            "_build_qwen35_moe_layers": _DELTA_LAYERS
            | _EXPERTS
            | {"shared_expert_hidden_dim": 22, "has_vision_encoder": False}
        },
        _QWEN3_5
        | _HF_EXPERTS
        | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 22},
        _VARLEN,
        _without_tower,
    ),
    Tiny(
        "deepseek-v4",
        "deepseek_v4",
        "_debugmodel",
        {"_build_v4_layers": _V4_LAYERS, "_build_mtp_layers": {"dim": HIDDEN, "rope": {"dim": 8}}},
        _V4 | {"num_nextn_predict_layers": 1},
        {"n_mtp_layers": 1},
        _shrink_last_mix,
    ),
]
BY_NAME = {tiny.name: tiny for tiny in TINY}
