"""MiniMax-M2, Hy3, Granite's mixtures of experts and Nemotron-H."""

import math

from judges.families import Case

_SIZES = {
    "vocab_size": 176,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "num_experts_per_tok": 3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROTARY = _SIZES | {"num_hidden_layers": 4, "rms_norm_eps": 3e-4, "rope_theta": 700.0}
# Every matrix is square, so no shape can tell one way round from the other.
_SQUARE = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
}

_MINIMAX = _ROTARY | {"head_dim": 16, "rotary_dim": 4, "num_local_experts": 6}
_HY3 = _ROTARY | {
    "head_dim": 16,
    "num_experts": 6,
    "moe_intermediate_size": 24,
    "num_shared_experts": 2,
    "router_scaling_factor": 1.7,
    "mlp_layer_types": ["dense", "dense", "sparse", "sparse"],
}
_GRANITE = _ROTARY | {
    "num_local_experts": 6,
    "attention_bias": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.45,
    "logits_scaling": 1.5,
}
_NEMOTRON = _SIZES | {
    "hybrid_override_pattern": "ME*-ME",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 10,
    "ssm_state_size": 6,
    "n_groups": 4,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 56,
    "moe_latent_size": 20,
    "routed_scaling_factor": 1.7,
}


def _release_minimax(tensors, config, draw):
    """The release names multi-token prediction, and has none."""
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config.pop("partial_rotary_factor", None)
    config.update(use_mtp=True, num_mtp_modules=3, use_qk_norm=True, qk_norm_type="per_layer")
    config.update(scoring_func="sigmoid", use_routing_bias=True, sliding_window=None)


def _add_joint(tensors, draw, hidden, first, last):
    for name in (first + "enorm", first + "hnorm", last + "final_layernorm"):
        tensors[name + ".weight"] = draw.vector(hidden, around=1)
    tensors[first + "eh_proj.weight"] = draw.matrix(hidden, 2 * hidden)


def _release_hy3(tensors, config, draw):
    layers = config["num_hidden_layers"]
    prefix = f"model.layers.{layers}."
    tensors |= draw.layer(tensors, f"model.layers.{layers - 1}.", prefix)
    _add_joint(tensors, draw, config["hidden_size"], prefix, prefix)
    config.update(num_nextn_predict_layers=1, expert_hidden_dim=config["moe_intermediate_size"])
    config.update(first_k_dense_replace=config["mlp_layer_types"].count("dense"), qk_norm=True)


def _release_nemotron(mtp_layers):
    def release(tensors, config, draw):
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
        config.update(hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))
        config.update(time_step_limit=[0.0, math.inf], rope_theta=10000, partial_rotary_factor=1.0)
        config.update(num_nextn_predict_layers=mtp_layers, mtp_hybrid_override_pattern="*E")
        del config["mtp_layers_block_type"]
        if mtp_layers > 1:
            config["mtp_use_repeated_layer"] = False
        for layer in range(mtp_layers):
            first, last = (f"mtp.layers.{2 * layer + n}." for n in (0, 1))
            for letter, prefix in (("*", first), ("E", last)):
                tensors |= draw.layer(tensors, f"backbone.layers.{pattern.index(letter)}.", prefix)
            _add_joint(tensors, draw, config["hidden_size"], first, last)

    return release


def _lengthen_steps(model, draw):
    """transformers 5.23 clamps a step at time_step_min, as nothing else does."""
    for name, bias in model.named_parameters():
        if name.endswith("dt_bias"):
            bias.copy_(draw.vector(*bias.shape, around=-0.5))


def _nemotron(name, changes, **options):
    return Case(name, "nemotron_h", _NEMOTRON | changes, adjust=_lengthen_steps, **options)


# Bridge leaves both unset. The factor is 1, and the release holds its router in f32.
_F32_ROUTER = {"corrections": ("moe_router_dtype", "moe_router_topk_scaling_factor")}
# Unset, where Bridge states what has no effect.
_ONE_GROUP = ("moe_router_num_groups", "moe_router_group_topk")
_NO_EXPERTS = (
    "num_moe_experts",
    "moe_shared_expert_intermediate_size",
    "moe_ffn_hidden_size",
    "moe_router_topk",
    "moe_router_topk_scaling_factor",
    "moe_router_score_function",
    "moe_router_dtype",
    "moe_router_enable_expert_bias",
    "moe_permute_fusion",
)
_NO_GRANITE = {"megatron_refusal": "residual_multiplier"}

CASES = [
    Case(
        "minimax-m2",
        "minimax_m2",
        _MINIMAX,
        release=_release_minimax,
        **_F32_ROUTER,
        # At 4 there are more ranks than KV heads, so two hold each share of k's norm.
        shardings=("1", "tp2-ep2", "pp2", "tp4"),
    ),
    Case(
        "minimax-m2-square",
        "minimax_m2",
        _MINIMAX | _SQUARE | {"tie_word_embeddings": True},
        **_F32_ROUTER,
    ),
    Case("hy3", "hy_v3", _HY3, release=_release_hy3, read_as="glm4_moe"),
    Case(
        "hy3-square",
        "hy_v3",
        _HY3
        | _SQUARE
        | {"moe_intermediate_size": 32, "mlp_layer_types": ["sparse", "dense", "dense", "sparse"]},
        needs_config=True,
        corrections=("mtp_num_layers",),  # Unset, for Bridge's 0.
    ),
    Case(
        "hy3-biased",
        "hy_v3",
        _HY3 | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        megatron_refusal="biases",
    ),
    Case(
        "granite-moe",
        "granitemoe",
        _GRANITE,
        **_NO_GRANITE,
        not_in_vllm="it drops attention's biases",
    ),
    Case(
        "granite-moe-square",
        "granitemoe",
        _GRANITE | _SQUARE | {"tie_word_embeddings": True, "attention_bias": False},
        **_NO_GRANITE,
    ),
    _nemotron(
        "nemotron-h",
        {},
        not_in_vllm="it has no ungated experts on a CPU",
        release=_release_nemotron(1),
        corrections=_ONE_GROUP,
    ),
    _nemotron(
        "nemotron-h-dense",
        {"hybrid_override_pattern": "M-M*-M", "moe_latent_size": None},
        release=_release_nemotron(0),
        corrections=_ONE_GROUP + _NO_EXPERTS,
    ),
    _nemotron(
        "nemotron-h-square",
        _SQUARE
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16}
        | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
        | {"moe_latent_size": None, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4},
        release=_release_nemotron(2),
    ),
    _nemotron(
        "nemotron-h-unusual",
        {"conv_kernel": 3, "use_conv_bias": False, "use_bias": True, "mlp_bias": True}
        | {"time_step_limit": [0.6, 1.5], "layer_norm_epsilon": 3e-3, "norm_topk_prob": False},
        megatron_refusal="conv_kernel is 3",
    ),
]
