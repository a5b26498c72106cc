"""Gemma 3, Gemma 4 and MiMo-V2-Flash, whose sliding layers have a RoPE of their own."""

import math

from judges.families import Case

SLIDING, FULL = "sliding_attention", "full_attention"

_TEXT = {
    "vocab_size": 128,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "sliding_window": 7,
}


def _rope(full, sliding):
    return {
        FULL: {"rope_type": "default", "rope_theta": 20000.0} | full,
        SLIDING: {"rope_type": "default", "rope_theta": 300.0} | sliding,
    }


_GEMMA3 = _TEXT | {
    "num_hidden_layers": 6,
    "rms_norm_eps": 1e-5,  # Megatron-Bridge has no other in some norms.
    "query_pre_attn_scalar": 24,
    "rope_parameters": _rope({"rope_type": "linear", "factor": 4.0}, {}),
}
_SIGLIP = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "layer_norm_eps": 1e-5,
    "vision_use_head": False,
}
_GEMMA3_VL = {
    "text_config": _GEMMA3,
    "vision_config": _SIGLIP,
    "mm_tokens_per_image": 4,
    "image_token_index": 120,
    "boi_token_index": 121,
    "eoi_token_index": 122,
}


def _release_gemma3(tensors, config, draw):
    """As transformers 4 saved it."""
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        rest = name.removeprefix("vision_tower.").removeprefix("vision_model.")
        tensors["vision_tower.vision_model." + rest] = tensors.pop(name)
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    text["rope_theta"] = rope[FULL].pop("rope_theta")
    text["rope_scaling"] = rope[FULL]
    text["rope_local_base_freq"] = rope[SLIDING]["rope_theta"]
    text["sliding_window_pattern"] = text.pop("layer_types").index(FULL) + 1


_GEMMA4 = _TEXT | {
    "layer_types": [SLIDING, FULL] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": _rope({"rope_type": "proportional", "partial_rotary_factor": 0.4}, {}),
}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 128}
_KEYS_AS_VALUES = {
    "attention_k_eq_v": True,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
}
_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
    "rms_norm_eps": 1e-5,
}
_SHARING = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "num_kv_shared_layers": 3,
}
_TOWERS = {
    "vision_config": {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "patch_size": 4,
        "position_embedding_size": 10,
        "pooling_kernel_size": 2,
        "use_clipped_linears": True,
        "standardize": True,
    },
    "audio_config": {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "subsampling_conv_channels": [8, 6],
        "conv_kernel_size": 3,
        "output_proj_dims": 20,
        "residual_weight": 0.25,
    },
    "image_token_id": 120,
    "video_token_id": 121,
    "audio_token_id": 122,
}
_NO_IDLE_NORMS = {"bridge_refusal": "it asks for a k_norm in the layers that share keys"}


def _soften(model, draw):
    """Its scores are not scaled, so norms near 1 would make each softmax magnify rounding."""
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight"):
            tensor.mul_(0.25)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.copy_(draw.vector(len(tensor)))
        elif name.endswith(("_min", "_max")):
            limit = math.inf if "k_proj" in name else 3 + draw.vector(1).item()
            tensor.fill_(limit if name.endswith("_max") else -limit)


def _release_gemma4(tensors, config, draw):
    text = config.get("text_config", config)
    sizes = next(iter(text.pop("per_layer_config").values()))
    text["global_head_dim"] = sizes["head_dim"]
    text["num_global_key_value_heads"] = sizes.get("num_key_value_heads")


def _gemma4(name, text, towers=None, **options):
    config = _GEMMA4 | text
    options = {"release": _release_gemma4, "adjust": _soften} | options
    # Megatron-Bridge has no pipeline for the dense ones.
    if "enable_moe_block" not in text:
        options["shardings"] = ("1", "tp2-ep2")
    if towers is None:
        return Case(name, "gemma4_text", config, **options)
    return Case(name, "gemma4", {"text_config": config} | towers, **options)


_MIMO = _TEXT | {
    "num_attention_heads": 8,
    "head_dim": 24,
    "v_head_dim": 10,
    "attention_value_scale": 0.6,
    "rms_norm_eps": 1e-3,
    "layer_types": [FULL, SLIDING, SLIDING, FULL],
    "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
    "rope_parameters": _rope({"partial_rotary_factor": 0.5}, {"partial_rotary_factor": 0.5}),
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 20,
    "routed_scaling_factor": 1.5,
}


def _release_mimo(tensors, config, draw):
    hidden, prefix = config["hidden_size"], "model.mtp.layers.{}."
    for start in (prefix.format(0), prefix.format(1)):
        tensors |= draw.layer(tensors, "model.layers.2.", start)
        del tensors[start + "post_attention_layernorm.weight"]
        for norm in ("enorm", "hnorm", "pre_mlp_layernorm", "final_layernorm"):
            tensors[f"{start}{norm}.weight"] = draw.vector(hidden, around=1)
        tensors[start + "eh_proj.weight"] = draw.matrix(hidden, 2 * hidden)
    rope = config["rope_parameters"]
    config |= {
        "hybrid_layer_pattern": [int(kind == SLIDING) for kind in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "layernorm_epsilon": config["rms_norm_eps"],
        "rope_theta": rope[FULL]["rope_theta"],
        "swa_rope_theta": rope[SLIDING]["rope_theta"],
        "partial_rotary_factor": rope[FULL]["partial_rotary_factor"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "scoring_func": "sigmoid",
    }


CASES = [
    Case("gemma3-text", "gemma3_text", _GEMMA3, release=_release_gemma3),
    Case(
        "gemma3-text-square",
        "gemma3_text",
        _GEMMA3
        | {"hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 4}
        | {"tie_word_embeddings": False, "layer_types": [FULL, SLIDING, SLIDING] * 2},
        bridge_refusal="it ignores layer_types, and has no name for a head",
        corrections=("interleaved_attn_pattern",),
    ),
    Case(
        "gemma3-text-capped",
        "gemma3_text",
        _GEMMA3
        | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0, "attention_bias": True}
        | {
            "rms_norm_eps": 1e-3,
            "rope_parameters": _rope(
                {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
                {"rope_type": "linear", "factor": 2.0},
            ),
        },
        megatron_refusal="biases",
    ),
    Case(
        "gemma3",
        "gemma3",
        _GEMMA3_VL,
        release=_release_gemma3,
        # It leaves the projector at the released sizes, and looks for tokens under other keys.
        corrections=(
            "vision_projector_config",
            "bos_token_id",
            "vision_start_token_id",
            "vision_end_token_id",
        ),
    ),
    Case(
        "gemma3-square-with-head",
        "gemma3",
        _GEMMA3_VL
        | {"vision_config": _SIGLIP | {"hidden_size": 48, "vision_use_head": True}}
        | {"tie_word_embeddings": False},
        release=_release_gemma3,
        cannot_build="it builds no pooling head, which test_unused_weights.py covers",
    ),
    _gemma4("gemma4-text-moe", _EXPERTS | _KEYS_AS_VALUES),
    _gemma4("gemma4-text-dense", _KEYS_AS_VALUES | _LAYER_INPUTS),
    _gemma4(
        "gemma4-text-sharing",
        _SHARING | _LAYER_INPUTS | {"tie_word_embeddings": False},
        **_NO_IDLE_NORMS,
    ),
    _gemma4(
        "gemma4-text-everything",
        _EXPERTS
        | _KEYS_AS_VALUES
        | _LAYER_INPUTS
        | _SHARING
        | {
            "attention_bias": True,
            "hidden_size": 64,
            "moe_intermediate_size": 64,
            "rms_norm_eps": 1e-3,
        }
        | {
            "rope_parameters": _rope(
                {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}, {}
            )
        },
        megatron_refusal="biases",
    ),
    _gemma4(
        "gemma4",
        _SHARING | _LAYER_INPUTS | {"use_double_wide_mlp": True},
        _TOWERS,
        **_NO_IDLE_NORMS,
    ),
    _gemma4("gemma4-dense", _LAYER_INPUTS, _TOWERS),
    _gemma4(
        "gemma4-moe",
        _EXPERTS | _KEYS_AS_VALUES | {"use_bidirectional_attention": "vision"},
        _TOWERS | {"audio_config": None},
        not_in_automodel="it multiplies per_expert_scale into the experts",
    ),
    Case(
        "mimo-v2-flash",
        "mimo_v2_flash",
        _MIMO,
        release=_release_mimo,
        not_in_vllm="it needs sliding_window_size, and ignores routed_scaling_factor",
        bridge_refusal="it needs sliding_window_size, which transformers reads as one more",
    ),
    # With a window beyond the prompt, since Megatron-Bridge's would be one token shorter.
    Case(
        "mimo-v2-flash-makers",
        "mimo_v2_flash",
        _MIMO
        | {"sliding_window_size": 30, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.0},
        release=_release_mimo,
        corrections=("hidden_dropout", "moe_permute_fusion"),
    ),
    Case(
        "mimo-v2-flash-scaled",
        "mimo_v2_flash",
        _MIMO
        | {
            "sliding_window_size": 5,
            "attention_bias": True,
            "norm_topk_prob": False,
            "hidden_size": 80,
        }
        | {
            "rope_parameters": _rope(
                {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.25}, {}
            )
        },
        megatron_refusal="norm_topk_prob",
    ),
]


def with_unused_keys(tensors, config, draw):
    """As Gemma 4's first releases have them, in the layers that share another's."""
    text = config.get("text_config", config)
    prefix = "model.language_model.layers.{}." if "text_config" in config else "model.layers.{}."
    kinds, added = text["layer_types"], {}
    for layer in range(len(kinds) - text["num_kv_shared_layers"], len(kinds)):
        like = prefix.format(kinds.index(kinds[layer]))
        for start in ("self_attn.k_", "self_attn.v_"):
            added |= draw.layer(tensors, like + start, prefix.format(layer) + start)
    return tensors | added
