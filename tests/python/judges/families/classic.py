"""The families of hf_models, which the suites of single features use too."""

from judges.families import Case
from judges.hf_models import LARGE_FAMILIES, MODELS

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_RELEASED_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}
_OWN_YARN = (
    "yarn_rotary_scaling_factor",
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
)
# Bridge's choices of kernels and losses, which these families' run_config.yaml leaves to the user.
_TRAINING = (
    "bias_activation_fusion",
    "bias_dropout_fusion",
    "persist_layer_norm",
    "moe_aux_loss_coeff",
    "moe_router_load_balancing_type",
    "moe_shared_expert_overlap",
)
_GLM = (*_TRAINING, "moe_router_bias_update_rate", "mtp_loss_scaling_factor")
_DEEPSEEK = (
    *_TRAINING,
    "attention_softmax_in_fp32",
    "cross_entropy_fusion_impl",
    "cross_entropy_loss_fusion",
    "gradient_accumulation_fusion",
    "masked_softmax_fusion",
    "make_vocab_size_divisible_by",
    # These come to the same model.
    "kv_channels",
    "moe_router_pre_softmax",
    "mtp_layer_spec_transform",
    "transformer_layer_spec",
)
_ALONE = {"bridge_refusal": "its own config or mapping lacks a setting of this model"}


def _case(name, like, changes=None, **options):
    config = (MODELS | LARGE_FAMILIES)[like] | (changes or {})
    return Case(name, config.pop("model_type"), config, **options)


def _variant(*arguments, **options):
    return _case(*arguments, **options, shardings=("1",))


def _add_mtp(tensors, config, draw):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    prefix = f"model.layers.{layers}."
    tensors |= draw.layer(tensors, f"model.layers.{layers - 1}.", prefix)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{prefix}{norm}.weight"] = draw.vector(hidden, around=1)
    tensors[prefix + "eh_proj.weight"] = draw.matrix(hidden, 2 * hidden)
    tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"]
    config.pop("num_mtp_layers", None)
    config["num_nextn_predict_layers"] = 1


CASES = [
    _case("gpt-oss", "gpt-oss", {"rope_scaling": _RELEASED_YARN}),
    _case("qwen3-moe", "qwen3-moe"),
    _case("llama", "llama"),
    _case("qwen2", "qwen2"),
    _case("qwen3", "qwen3-tied"),
    _case("deepseek-v3", "deepseek-v3", release=_add_mtp, corrections=_DEEPSEEK),
    _case("glm-4.5", "glm-4.5", {"n_shared_experts": 1}, release=_add_mtp, corrections=_GLM),
    _case("mixtral", "mixtral", bridge_refusal="it has no Mixtral"),
    _case("mistral", "mistral", needs_config=True),
    # Bridge's norm of k is as wide as that of q, and neither is shared among ranks.
    _case("olmoe", "olmoe", {"num_key_value_heads": 8}, shardings=("1", "ep2", "pp2")),
    _variant(
        "gpt-oss-square",
        "gpt-oss-square",
        {"rope_scaling": _RELEASED_YARN, "router_aux_loss_coef": 0.9},
    ),
    _variant("gpt-oss-half", "gpt-oss-half", corrections=_OWN_YARN, **_ALONE),
    _variant(
        "gpt-oss-windows",
        "gpt-oss",
        {"layer_types": ["full_attention"] + ["sliding_attention"] * 3},
        corrections=(*_OWN_YARN, "window_attn_skip_freq"),
        **_ALONE,
    ),
    _variant("qwen3-moe-square", "qwen3-moe-square"),
    _variant("qwen3-moe-half", "qwen3-moe-half"),
    _variant(
        "qwen3-moe-mixed",
        "qwen3-moe-mixed",
        corrections=("moe_layer_freq", "transformer_layer_spec"),
        **_ALONE,
    ),
    _variant("qwen3-moe-top-1", "qwen3-moe", {"num_experts_per_tok": 1, "norm_topk_prob": False}),
    _variant("llama-biased-tied", "llama-biased-tied", **_ALONE),
    _variant("llama-linear", "llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    _variant(
        "qwen2-windows",
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
        corrections=("window_size", "window_attn_skip_freq"),
        **_ALONE,
    ),
    _variant("qwen3-yarn", "qwen3-tied", {"rope_scaling": _YARN, "initializer_range": 0.01}),
    _variant(
        "qwen3-yarn-magnitude",
        "qwen3-tied",
        {"rope_scaling": _YARN | {"attention_factor": 1.5}},
        corrections=("yarn_mscale", "yarn_mscale_all_dim"),
        **_ALONE,
    ),
    _variant(
        "deepseek-v3-halves",
        "deepseek-v3",
        {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 1e-2},
        megatron_refusal="rope_interleave|bias",
    ),
    _variant(
        "deepseek-v3-unnormalised",
        "deepseek-v3",
        {"norm_topk_prob": False, "topk_group": 1, "v_head_dim": 24},
        megatron_refusal="norm_topk_prob|best 4",
    ),
    _variant(
        "deepseek-v3-mscale",
        "deepseek-v3",
        {"rope_scaling": _YARN | {"mscale_all_dim": 2.0}},
        **_ALONE,
    ),
    _variant(
        "glm-4.5-yarn",
        "glm-4.5",
        {"rope_scaling": _YARN, "partial_rotary_factor": 0.5, "use_qk_norm": False},
        megatron_refusal="under YaRN Megatron rotates the whole",
    ),
    _variant(
        "glm-4.5-whole-yarn",
        "glm-4.5",
        {"rope_scaling": _YARN, "partial_rotary_factor": 1.0},
        **_ALONE,
    ),
    _variant(
        "mixtral-window",
        "mixtral",
        {"sliding_window": 5, "intermediate_size": 32},
        **_ALONE,
    ),
    _variant(
        "mistral-yarn",
        "mistral",
        {"sliding_window": None, "rope_scaling": _YARN},
        needs_config=True,
        corrections=("cp_comm_type",),
    ),
    _variant(
        "olmoe-biased",
        "olmoe",
        {"attention_bias": True, "norm_topk_prob": True},
        megatron_refusal="bias",
    ),
    _case(
        "olmoe-grouped",
        "olmoe",
        {"num_key_value_heads": 2},
        shardings=("tp2-ep2", "tp4"),
        corrections=("transformer_layer_spec",),
        **_ALONE,
    ),
    _variant("deepseek-v3-plain", "deepseek-v3-plain", **_ALONE),
    _variant(
        "olmoe-square",
        "olmoe",
        {"num_key_value_heads": 8, "intermediate_size": 64, "tie_word_embeddings": True},
        corrections=("share_embeddings_and_output_weights",),
        **_ALONE,
    ),
]
