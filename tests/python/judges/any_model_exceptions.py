"""What the generic shrinking of any_model.py cannot work out for a type."""

import torch


def _text(**settings):
    return {"text_config": settings}


def _rope(**settings):
    return {"rope_type": "default", "rope_theta": 10000.0, **settings}


_HEAD = {"head_dim": 16}
_GLM_VISION = _text(rope_parameters=_rope(mrope_section=[2, 3, 3], partial_rotary_factor=1.0))
_COMPASS = {"rope_parameters": {"full_attention": _rope(mrope_section=[3, 3, 2])}}
_DOTS3 = {"per_layer_config": {}, "num_key_value_heads": 4}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_QUANTIZER = {"channel_multiplier": [1, 1], "num_res_blocks": 1}
_MOLMO = {"adapter_config": {"vision_feature_layer": [3, 1]}}
_EMU3_TOKENS = ["<image>", "<|extra_200|>", "<|visual token 000000|>"]
_ASSISTANT = _text(hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)

# Settings, nested as the config is. Those under "required" are given to the full-size config.
EXCEPTIONS = {
    "apertus1p5": {"image_token_offset": 72, "audio_token_offset": 136}
    | {"image_token_id": 2, "audio_token_id": 3, "vision_config": _QUANTIZER}
    | {"audio_config": {"num_filters": 4}},
    "blip-2": {"image_token_index": 190, "num_query_tokens": 2},
    "chameleon": {"vocabulary_map": {"<image>": 190}, "vq_config": _QUANTIZER},
    "cohere_compass": _text(**_COMPASS),
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": _text(mlp_layer_types=["dense", *["sparse"] * 3], num_experts_per_tok=2),
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": _text(num_experts=6, top_k_experts=2, moe_intermediate_size=32),
    "dots1": {"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": _text(**_DOTS3),
    "dots3_note_text": _DOTS3,
    "emu3": {"vocabulary_map": {token: 190 + i for i, token in enumerate(_EMU3_TOKENS)}}
    | {"vq_config": _QUANTIZER},
    "ernie4_5_vl_moe": _text(
        moe_intermediate_size=[32, 16], rope_parameters=_rope(mrope_section=[3, 3, 2])
    ),
    "florence2": {"vision_config": {"embed_dim": [32] * 4, "depths": [1] * 4}},
    "gemma4_assistant": {"required": _ASSISTANT},
    "glm46v": _GLM_VISION,
    "glm4v": _GLM_VISION,
    "glm_ocr": _GLM_VISION,
    "glmga": _GLM_VISION,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7"}
    | {"spatial_target_layers": [0, 1, 2, 3]},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 6, "moe_topk": 2},
    "hunyuan_vl": _text(**_HEAD, rope_parameters=_rope(mrope_section=[2, 2, 2, 2])),
    "inkling_mm_model": {"vision_config": {"n_layers": 2, "patch_size": 4}},
    "instructblip": {"image_token_index": 190, "num_query_tokens": 2},
    "janus": {"vq_config": _QUANTIZER},
    "kolibri1_1": {"index_layers": [2], "index_num_heads": 1, "kv_source_layers": None}
    | {"layer_types": ["sliding_attention"] * 2 + ["indexed_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24},  # A third of it is rotated, in pairs.
    "ministral": _HEAD,
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_spark": {"audio_config": {"hidden_sizes": [32] * 4}},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": _text(**_INDEXER),
    "qwen4_exp_text": _INDEXER,
    "step3p7": _text(sliding_window=16),
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def _images(config, input_ids):
    vision = getattr(config, "vision_config", None) or config.encoder
    return {"pixel_values": torch.randn(len(input_ids), 3, vision.image_size, vision.image_size)}


def _captions(config, input_ids):
    return _images(config, input_ids) | {"input_ids": None}


def _queries(config, input_ids):
    slots = torch.full((len(input_ids), config.num_query_tokens), config.image_token_index)
    return _images(config, input_ids) | {"input_ids": torch.cat([slots, input_ids], 1)}


def _instructions(config, input_ids):
    return _queries(config, input_ids) | {"qformer_input_ids": input_ids}


def _patches(config, input_ids):
    patches = torch.rand(len(input_ids), 5, 2 + config.vision_config.patch_embed_hidden_size)
    return {"flattened_patches": patches, "input_ids": None}


def _image_slots(config, input_ids):
    slots = torch.arange(input_ids.shape[1]).expand_as(input_ids) < 2
    embeddings = torch.randn(len(input_ids), 2, config.text_config.embed_dim)
    return {"image_embeds": embeddings, "image_embeds_position_mask": slots}


def _one_image_each(config, input_ids):
    mask = torch.ones(*input_ids.shape, 1, dtype=torch.long)
    images = _images(config, input_ids)["pixel_values"][:, None]
    return {"pixel_values": images, "image_attention_mask": mask}


# For types that do not run on text alone. None takes an input away.
MORE_INPUTS = {
    "blip": lambda config, input_ids: _images(config, input_ids) | {"use_cache": None},
    "blip-2": _queries,
    "idefics": _one_image_each,
    "instructblip": _instructions,
    "kosmos-2": _image_slots,
    "pix2struct": _patches,
    "pp_formulanet": _captions,
    "udop": lambda config, input_ids: {"bbox": torch.rand(*input_ids.shape, 4)},
    "vision-encoder-decoder": _captions,
}

# Why transformers itself cannot give a reference.
NOT_BUILT = {
    **dict.fromkeys(["fast_vlm", "gemma3n", "perception_lm"], "its vision tower needs timm"),
    "inkling_mm_model": "its vision tower needs scipy",
    "evolla": "its auto class does not know it",
    **dict.fromkeys(["musicgen", "musicgen_melody"], "its auto class gives it the wrong config"),
    "shieldgemma2": "it does not load what it saved",
}

# These give actions or drafts, or take only video. They are judged by their loaded tensors alone.
WITHOUT_LOGITS = {
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "instructblipvideo",
    "pi0",
    "pi05",
}
