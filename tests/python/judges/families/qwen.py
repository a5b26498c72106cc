"""Qwen3.5, Qwen3-Next, Qwen3-VL and Qwen2-MoE."""

import re

import torch

from judges.families import Case

LINEAR, FULL = "linear_attention", "full_attention"
DECODER = {
    "vocab_size": 160,
    "hidden_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-4,
    "max_position_embeddings": 512,
}
DENSE = {"intermediate_size": 80}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
SHARED = {"shared_expert_intermediate_size": 28}
DELTA_NET = {
    "head_dim": 24,
    "partial_rotary_factor": 0.5,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 3,
}
# Every projection is square, and each of DeltaNet's wide sections is as large as the others.
SQUARE = {
    "num_attention_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 5,
    "layer_types": [FULL, LINEAR, LINEAR, FULL],
}
ROPE = {"rope_type": "default", "rope_theta": 3000.0}
HALF_ROPE = ROPE | {"partial_rotary_factor": 0.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TOWER = {
    "depth": 3,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_heads": 2,
    "in_channels": 2,
    "patch_size": 4,
    "temporal_patch_size": 3,
    "spatial_merge_size": 3,
    "num_position_embeddings": 25,
    "out_hidden_size": 48,
}
# Megatron-Bridge leaves the language model's copies of these at their defaults.
PATCHES = ("patch_size", "spatial_merge_size", "temporal_patch_size")
# Nothing reads the last.
VL_CORRECTIONS = (*PATCHES, "hf_text_config")


def sections(rope, *counts):
    return {"rope_parameters": rope | {"mrope_section": list(counts), "mrope_interleaved": True}}


def with_tower(text, tower=None, **outer):
    tokens = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"]
    config = {"text_config": text, "vision_config": TOWER | (tower or {})}
    return config | {name: 150 + n for n, name in enumerate(tokens)} | outer


QWEN3_5 = DECODER | DELTA_NET | sections(HALF_ROPE, 3, 2, 1)
QWEN3_NEXT = DECODER | DENSE | DELTA_NET | EXPERTS | SHARED | {"rope_parameters": HALF_ROPE}
QWEN3_VL = DECODER | DENSE | {"head_dim": 16} | sections(ROPE, 4, 3, 1)
DEEPSTACK = {"deepstack_visual_indexes": [0, 2]}
QWEN2_MOE = DECODER | DENSE | EXPERTS | SHARED | {"rope_parameters": ROPE}


def add_mtp(tensors, config, draw):
    """transformers has none. It is a layer of full attention, between these."""
    text = config.get("text_config", config)
    root = "model.language_model." if "text_config" in config else "model."
    layer, hidden = text["layer_types"].index(FULL), text["hidden_size"]
    tensors |= draw.layer(tensors, f"{root}layers.{layer}.", "mtp.layers.0.")
    tensors["mtp.fc.weight"] = draw.matrix(hidden, 2 * hidden)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = draw.vector(hidden)
    text["mtp_num_hidden_layers"] = 1


def release_qwen3_next(tensors, config, draw):
    """The releases state no count, without which Megatron-Bridge would build no such layer."""
    add_mtp(tensors, config, draw)
    config["num_nextn_predict_layers"] = config.pop("mtp_num_hidden_layers")


def fuse_experts(tensors, prefix):
    pattern = re.compile(rf"({re.escape(prefix)}.*\.experts)\.(\d+)\.down_proj\.weight")
    counts = {}
    for found in filter(None, map(pattern.fullmatch, tensors)):
        counts[found[1]] = counts.get(found[1], 0) + 1
    for module, count in counts.items():
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{n}.{part}_proj.weight") for n in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{module}.gate_up_proj"] = torch.cat([gate, up], dim=1)
        tensors[f"{module}.down_proj"] = down


def release_qwen3_5_moe(tensors, config, draw):
    add_mtp(tensors, config, draw)
    fuse_experts(tensors, "model.")


def release_qwen3_vl_moe(tensors, config, draw):
    for name in tensors:
        if ".experts." in name:
            tensors[name] = tensors[name].transpose(1, 2)


CASES = [
    Case(
        "qwen3.5-moe",
        "qwen3_5_moe",
        with_tower(QWEN3_5 | EXPERTS | SHARED),
        release=release_qwen3_5_moe,
        corrections=PATCHES,
    ),
    Case(
        "qwen3.5-moe-square",
        "qwen3_5_moe",
        with_tower(
            QWEN3_5 | EXPERTS | SHARED | SQUARE | {"moe_intermediate_size": 24},
            {"intermediate_size": 24, "spatial_merge_size": 1},
        ),
        seed=1,
        corrections=PATCHES,
        release=release_qwen3_5_moe,
    ),
    Case(
        "qwen3.5",
        "qwen3_5",
        with_tower(QWEN3_5 | DENSE, tie_word_embeddings=True),
        release=add_mtp,
        corrections=PATCHES,
        # With a tied head and MTP, a last stage has a head that Megatron neither uses nor loads.
        shardings=("1", "tp2-ep2"),
    ),
    Case(
        "qwen3.5-yarn",
        "qwen3_5",
        with_tower(QWEN3_5 | DENSE | sections(HALF_ROPE | YARN, 2, 2, 2)),
        megatron_refusal="YaRN|scaling",
    ),
    Case(
        "qwen3.5-moe-text",
        "qwen3_5_moe_text",
        QWEN3_5 | EXPERTS | SHARED,
        release=release_qwen3_5_moe,
        generic_needs_config=True,
    ),
    Case(
        "qwen3.5-text", "qwen3_5_text", QWEN3_5 | DENSE, release=add_mtp, generic_needs_config=True
    ),
    Case(
        "qwen3.5-text-yarn",
        "qwen3_5_text",
        QWEN3_5
        | DENSE
        | SQUARE
        | sections(ROPE | YARN | {"partial_rotary_factor": 1.0}, 4, 4, 4)
        | {"tie_word_embeddings": True},
        corrections=("mtp_num_layers",),
        generic_needs_config=True,
    ),
    Case(
        "qwen3.5-text-biases",
        "qwen3_5_text",
        QWEN3_5 | DENSE | {"attention_bias": True, "layer_types": None},
        megatron_refusal="biases",
    ),
    Case(
        "qwen3-next",
        "qwen3_next",
        QWEN3_NEXT,
        release=release_qwen3_next,
        corrections=("moe_layer_freq",),
        generic_needs_config=True,
    ),
    Case(
        "qwen3-next-unnormalised",
        "qwen3_next",
        QWEN3_NEXT | SQUARE | {"norm_topk_prob": False, "mlp_only_layers": [1]},
        bridge_refusal="it ignores norm_topk_prob and mlp_only_layers",
        generic_needs_config=True,
    ),
    Case(
        "qwen3-vl",
        "qwen3_vl",
        with_tower(QWEN3_VL, DEEPSTACK, tie_word_embeddings=True),
        corrections=VL_CORRECTIONS,
    ),
    Case(
        "qwen3-vl-moe",
        "qwen3_vl_moe",
        with_tower(QWEN3_VL | EXPERTS, DEEPSTACK),
        release=release_qwen3_vl_moe,
        corrections=VL_CORRECTIONS,
    ),
    Case(
        "qwen3-vl-moe-square",
        "qwen3_vl_moe",
        with_tower(
            QWEN3_VL | EXPERTS | {"moe_intermediate_size": 24},
            {"depth": 2, "deepstack_visual_indexes": [0, 1, 5]},
        ),
        corrections=VL_CORRECTIONS,
        shardings=("1", "tp2-ep2"),  # A first stage needs a layer for each merger.
    ),
    Case(
        "qwen3-vl-moe-mixed",
        "qwen3_vl_moe",
        with_tower(
            QWEN3_VL | EXPERTS | {"moe_intermediate_size": 48, "decoder_sparse_step": 2},
            {"deepstack_visual_indexes": []},
        ),
        megatron_refusal="every layer of this model experts",
    ),
    Case(
        "qwen2-moe",
        "qwen2_moe",
        QWEN2_MOE | {"mlp_only_layers": [2]},
        needs_config=True,
        bridge_refusal="it has no such family",
    ),
    Case(
        "qwen2-moe-windows",
        "qwen2_moe",
        QWEN2_MOE
        | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}
        | {"qkv_bias": False, "norm_topk_prob": True, "tie_word_embeddings": True},
        needs_config=True,
        bridge_refusal="it has no such family",
    ),
]
