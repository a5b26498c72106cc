"""The families that descend from DeepSeek-V3."""

import re

import torch

from judges.families import Case

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 50000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
_LATENT = {
    "vocab_size": 160,
    "hidden_size": 48,
    "intermediate_size": 80,
    "moe_intermediate_size": 12,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 28,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.3,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,  # With any other, Megatron's latent norms are not transformers'.
    "rope_parameters": {"rope_type": "default", "rope_theta": 30000.0},
}
_SQUARE = dict.fromkeys(
    ["hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"], 32
) | {"v_head_dim": 8, "qk_nope_head_dim": 8}
_INDEXED = _LATENT | {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 7}
_GLM5 = _INDEXED | {"indexer_rope_interleave": True}
_OTHER_EPS = {"rms_norm_eps": 1e-2}
_MAKERS_EPS = "it follows the makers' epsilon in the latent norms"
_ODD_LAYERS = {"mlp_layer_types": ["sparse", "dense", "dense", "sparse"]}
# These compute the same either way.
_PLAIN_ROPE = ("kv_channels", "rope_type", "mscale_all_dim")
# Bridge's own dispatcher needs DeepEP, and it would pad the vocabulary if asked to.
_PORTABLE = (
    "moe_token_dispatcher_type",
    "moe_flex_dispatcher_backend",
    "moe_flex_dispatcher_num_sms",
    "make_vocab_size_divisible_by",
)

# Neither these nor the fused RoPE, which needs Triton, change what is computed.
_V4_OTHERWISE = (
    *_PORTABLE,
    "apply_rope_fusion",
    "is_hybrid_model",
    "moe_layer_freq",
    "output_layer_init_method",
    "seq_length",
)
_NO_SPARSE = "it has no sparse attention on a CPU"

_TOWER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": 2,
    "pos_emb_height": 3,
    "pos_emb_width": 5,
    "pos_emb_time": 2,
    "merge_kernel_size": [1, 3],
}
_KIMI = {
    "text_config": _LATENT | {"rope_parameters": _YARN},
    "vision_config": _TOWER,
    "projection_hidden_size": 24,
    "projection_layer_norm_eps": 1e-4,
    "tie_word_embeddings": False,
    "image_token_id": 150,
    "video_token_id": 151,
    "vision_start_token_id": 152,
    "vision_end_token_id": 153,
}
_OWN_TOWER = "Only with a stand-in for its tower, which is the release's own code"

_V4 = {
    "vocab_size": 160,
    "hidden_size": 48,
    "moe_intermediate_size": 20,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 24,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 28,
    "o_groups": 2,
    "o_lora_rank": 12,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.3,
    "swiglu_limit": 0.8,
    "sliding_window": 5,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 3,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 4,
    "num_hash_layers": 2,
    "compress_ratios": [0, 4, 128, 4],
    "max_position_embeddings": 256,
    "rope_theta": 3000.0,
    "compress_rope_theta": 20000.0,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "num_nextn_predict_layers": 0,
}


def _rename(tensors, *rules):
    for name in list(tensors):
        new = name
        for pattern, replacement in rules:
            new = re.sub(pattern, replacement, new)
        tensors[new] = tensors.pop(name)


def _add_mtp(tensors, config, draw, vocabulary=True):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    prefix = f"model.layers.{layers}."
    tensors |= draw.layer(tensors, f"model.layers.{layers - 1}.", prefix)
    tensors |= draw.layer(tensors, "model.layers.0.self_attn.", prefix + "self_attn.")
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{prefix}{norm}.weight"] = draw.vector(hidden, around=1)
    tensors[prefix + "eh_proj.weight"] = draw.matrix(hidden, 2 * hidden)
    if vocabulary:
        tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"]
    config["num_nextn_predict_layers"] = 1


def _release_glm5(tensors, config, draw):
    _add_mtp(tensors, config, draw, vocabulary=False)


def _release_kimi(tensors, config, _):
    _rename(
        tensors,
        (r"^language_model\.model\.blocks", "language_model.model.layers"),
        (r"^model\.mm_projector", "mm_projector"),
        (r"encoder\.patch_embed", "patch_embed"),
    )
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["text_config"] |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}


def _fill_tables(model, draw):
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(table), model.config.n_routed_experts, generator=draw.generator)
            table.copy_(order.argsort()[:, : table.shape[1]])


def _respell_v4(tensors, config, _):
    _rename(
        tensors,
        (r"^model\.", ""),
        (r"^embed_tokens", "embed"),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    )
    config["num_nextn_predict_layers"] = 0


def _release_v4(tensors, config, draw):
    _respell_v4(tensors, config, draw)
    hidden = config["hidden_size"]
    layer = draw.layer(tensors, f"layers.{config['num_hidden_layers'] - 1}.", "mtp.0.")
    tensors |= {
        name: each for name, each in layer.items() if not re.search("compressor|indexer", name)
    }
    tensors |= draw.layer(tensors, "hc_head_", "mtp.0.hc_head_")
    for norm in ("enorm", "hnorm", "norm"):
        tensors[f"mtp.0.{norm}.weight"] = draw.vector(hidden, around=1)
    for matrix in ("e_proj", "h_proj"):
        tensors[f"mtp.0.{matrix}.weight"] = draw.matrix(hidden, hidden)
    for newer in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"):
        del config[newer]
    del config["partial_rotary_factor"]
    config |= {key: _V4[key] for key in ("num_hash_layers", "rope_scaling")}
    config |= {"compress_ratios": [*_V4["compress_ratios"], 0], "num_nextn_predict_layers": 1}


def _v4(name, changes, release=_respell_v4, **options):
    # Megatron runs its attention at a tensor parallel size of 1 only.
    options |= {"adjust": _fill_tables, "release": release, "shardings": ("1", "ep2", "pp2")}
    options["not_in_vllm"] = "its AVX2 build has no kernels for this attention"
    mtp = "mtp_hybrid_override_pattern" if release is _release_v4 else "mtp_num_layers"
    corrections = (*_V4_OTHERWISE, mtp)
    return Case(name, "deepseek_v4", _V4 | changes, corrections=corrections, **options)


CASES = [
    Case("glm-4.7-flash", "glm4_moe_lite", _LATENT, release=_add_mtp, corrections=_PLAIN_ROPE),
    Case(
        "glm-5",
        "glm_moe_dsa",
        _GLM5 | {"index_topk_freq": 2, "index_skip_topk_offset": 1},
        release=_release_glm5,
        corrections=_PLAIN_ROPE + _PORTABLE,
        not_in_vllm=_NO_SPARSE,
    ),
    Case(
        "deepseek-v3.2",
        "deepseek_v32",
        _INDEXED | {"rope_parameters": _YARN},
        release=_add_mtp,
        bridge_refusal="Megatron-Bridge has no DeepSeek-V3.2",
        not_in_vllm=_NO_SPARSE,
    ),
    Case("kimi-k2.5", "kimi_k25", _KIMI, release=_release_kimi, cannot_build=_OWN_TOWER),
    _v4("deepseek-v4", {}, _release_v4),
    Case(
        "glm-4.7-flash-square",
        "glm4_moe_lite",
        _LATENT | _SQUARE | _ODD_LAYERS | _OTHER_EPS | {"rope_parameters": _YARN},
        cannot_run=_MAKERS_EPS,
        corrections=("mtp_num_layers",),
        needs_config=True,
    ),
    Case(
        "glm-4.7-flash-halves",
        "glm4_moe_lite",
        _LATENT | {"rope_interleave": False, "q_lora_rank": None, "tie_word_embeddings": True},
        megatron_refusal="rope_interleave",
    ),
    Case(
        "glm-5-square",
        "glm_moe_dsa",
        _GLM5 | _SQUARE | _ODD_LAYERS | {"index_n_heads": 32, "index_head_dim": 32},
        corrections=_PLAIN_ROPE[1:] + _PORTABLE,
        not_in_vllm=_NO_SPARSE,
    ),
    Case(
        "glm-5-irregular",
        "glm_moe_dsa",
        _GLM5
        | _OTHER_EPS
        | {"num_hidden_layers": 5, "index_topk_pattern": "FSFFS", "attention_bias": True},
        megatron_refusal="regular intervals",
        not_in_vllm=_NO_SPARSE,
    ),
    Case(
        "kimi-k2.5-tied",
        "kimi_k25",
        _KIMI | {"text_config": _LATENT | _SQUARE | _OTHER_EPS, "tie_word_embeddings": True},
        release=_release_kimi,
        cannot_build=_OWN_TOWER,
    ),
    _v4(
        "deepseek-v4-square",
        dict.fromkeys(["hidden_size", "moe_intermediate_size", "q_lora_rank", "head_dim"], 32)
        | {
            "o_groups": 4,
            "o_lora_rank": 8,
            "scoring_func": "sigmoid",
            "hc_mult": 2,
            "num_hash_layers": 0,
        },
    ),
    _v4(
        "deepseek-v4-short-groups",
        _OTHER_EPS
        | {
            "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 7},
            "mlp_layer_types": ["moe", "hash_moe", "moe", "hash_moe"],
            "hc_eps": 1e-2,
            "rope_scaling": None,
        },
        megatron_refusal="groups of 4 and of 128",
    ),
]
