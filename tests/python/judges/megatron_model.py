"""Builds and runs a rank's part of a real GPTModel, in fp32. For a rank's process only."""

import math

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention


class _LatentCore(DotProductAttention):
    """Latent attention passes two sizes that only Transformer Engine's class takes."""

    def __init__(self, *, k_channels=None, v_channels=None, **options):
        super().__init__(**options)


class _PlainQueries(MLASelfAttention):
    """With no q_lora_rank, Megatron would fuse a norm into linear_q_proj. DeepSeek has none."""

    def _resolve_qk_norm_config(self, submodules):
        return vars(submodules)


def _rope(hf):
    rope = {"rope_theta": hf.get("rope_theta"), "rope_type": "default"}
    return rope | (hf.get("rope_scaling") or hf.get("rope_parameters") or {})


def _latent_settings(hf):
    rope = _rope(hf)
    yarn = rope["rope_type"] == "yarn"
    return {
        "q_lora_rank": hf["q_lora_rank"],
        "kv_lora_rank": hf["kv_lora_rank"],
        "qk_head_dim": hf["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": hf["qk_rope_head_dim"],
        "v_head_dim": hf["v_head_dim"],
        "qk_layernorm": True,
        "rope_type": "yarn" if yarn else "rope",
        "rotary_base": rope["rope_theta"],
        "rotary_scaling_factor": rope.get("factor", 1),
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", 4096),
        "beta_fast": rope.get("beta_fast", 32),
        "beta_slow": rope.get("beta_slow", 1),
        "mscale": rope.get("mscale", 1),
        "mscale_all_dim": rope.get("mscale_all_dim", 0),
    }


def _sigmoid_settings(hf):
    grouped = hf["n_group"] > 1
    return {
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": hf["routed_scaling_factor"],
        "moe_router_num_groups": hf["n_group"] if grouped else None,
        "moe_router_group_topk": hf["topk_group"] if grouped else None,
        "moe_shared_expert_intermediate_size": hf["n_shared_experts"] * hf["moe_intermediate_size"],
    }


def _family_settings(hf):
    family = hf["model_type"]
    if family == "gpt_oss":
        return {
            "activation_func": quick_gelu,
            "activation_func_clamp_value": 7.0,
            "glu_linear_offset": 1.0,
            "add_bias_linear": True,
            "softmax_type": "learnable",
            "window_size": (hf["sliding_window"] - 1, 0),  # Megatron counts earlier tokens only.
            "window_attn_skip_freq": [int(t == "sliding_attention") for t in hf["layer_types"]],
        }
    if family == "deepseek_v3":
        return _sigmoid_settings(hf) | _latent_settings(hf)
    if family == "glm4_moe":
        attention = {"add_qkv_bias": hf["attention_bias"], "qk_layernorm": hf["use_qk_norm"]}
        return _sigmoid_settings(hf) | attention
    assert family in ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"), family
    return {
        "window_size": (hf["sliding_window"] - 1, 0) if family == "mistral" else None,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": hf.get("mlp_bias", False),
        "add_qkv_bias": family == "qwen2",
        "qk_layernorm": family.startswith("qwen3"),
        "moe_router_pre_softmax": family == "qwen3_moe" and not hf["norm_topk_prob"],
    }


def _expert_settings(spec):
    hf = spec.config
    if not spec.experts:
        return {}
    sparse = [
        int(
            n not in hf.get("mlp_only_layers", range(hf.get("first_k_dense_replace", 0)))
            and (n + 1) % hf.get("decoder_sparse_step", 1) == 0
        )
        for n in range(hf["num_hidden_layers"])
    ]
    assert spec.per_layer_keys or all(sparse), "layers that differ cannot be stacked"
    return {
        "num_moe_experts": spec.experts,
        "moe_router_topk": hf["num_experts_per_tok"],
        "moe_ffn_hidden_size": hf.get("moe_intermediate_size", hf["intermediate_size"]),
        # Any list, even of ones as in slime's scripts, makes Megatron ask for per-layer keys.
        "moe_layer_freq": sparse if spec.per_layer_keys else 1,
        "moe_token_dispatcher_type": "allgather",  # The only one that needs no CUDA stream.
    }


def _transformer_config(spec, parallel):
    hf = spec.config
    head = hf.get("v_head_dim") or hf.get("head_dim")
    return (MLATransformerConfig if "kv_lora_rank" in hf else TransformerConfig)(
        num_layers=hf["num_hidden_layers"],
        hidden_size=hf["hidden_size"],
        ffn_hidden_size=hf["intermediate_size"],
        num_attention_heads=hf["num_attention_heads"],
        num_query_groups=hf["num_key_value_heads"],
        kv_channels=head or hf["hidden_size"] // hf["num_attention_heads"],
        normalization="RMSNorm",
        layernorm_epsilon=hf["rms_norm_eps"],
        gated_linear_unit=True,
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        num_layers_in_first_pipeline_stage=parallel.first_stage_layers,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.etp,
        pipeline_dtype=torch.float32,
        transformer_impl="local",
        use_cpu_initialization=True,
        perform_initialization=False,
        mtp_num_layers=hf.get("num_nextn_predict_layers") or None,
        **_family_settings(hf),
        **_expert_settings(spec),
    )


def _set_up_rope(hf, config):
    """Returns GPTModel's rotary arguments. It takes YaRN's from `config` instead."""
    rope = _rope(hf)
    arguments = {"position_embedding_type": "rope", "rotary_base": rope["rope_theta"]}
    if config.multi_latent_attention:
        return arguments
    arguments["rotary_percent"] = (hf | rope).get("partial_rotary_factor", 1.0)
    if rope["rope_type"] == "llama3":
        return arguments | {"rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        vars(config).update(
            yarn_rotary_scaling_factor=rope["factor"],
            yarn_original_max_position_embeddings=rope["original_max_position_embeddings"],
            yarn_beta_fast=rope.get("beta_fast", 32.0),
            yarn_beta_slow=rope.get("beta_slow", 1.0),
            yarn_correction_range_round_to_int=rope.get("truncate", True),
            yarn_mscale=1.0,
            yarn_mscale_all_dim=0.0,
        )
        return arguments | {"position_embedding_type": "yarn"}
    assert rope["rope_type"] == "default", rope
    return arguments


def on_cpu(block, config):
    for layer in block.layer_specs if config.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = _LatentCore
    return block


def _block_spec(config, virtual):
    block = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=virtual)
    for layer in on_cpu(block, config).layer_specs if config.multi_latent_attention else ():
        if config.q_lora_rank is None:
            layer.submodules.self_attention.module = _PlainQueries
    return block


def weights(chunk):
    """Its parameters, and the routers' correction biases, which are buffers."""
    buffers = {name: each for name, each in chunk.named_buffers() if name.endswith("expert_bias")}
    return dict(chunk.named_parameters()) | buffers


def build(spec, parallel, config=None, **arguments):
    """This rank's chunks, one for each virtual stage, with every weight NaN.

    `config` and GPTModel's rotary `arguments` replace those that the spec gives.
    """
    hf, config = spec.config, config or _transformer_config(spec, parallel)
    multiple = spec.vocab_multiple * parallel.tp
    stage = parallel_state.get_pipeline_model_parallel_rank()
    chunks = []
    for index in range(parallel.vpp):
        virtual = index if parallel.vpp > 1 else None
        place = index * parallel.pp + stage
        layers = _block_spec(config, virtual)
        if config.mtp_num_layers:
            mtp = get_gpt_mtp_block_spec(config, layers, False, vp_stage=virtual)
        chunk = GPTModel(
            config,
            layers,
            mtp_block_spec=mtp if config.mtp_num_layers else None,
            vocab_size=math.ceil(hf["vocab_size"] / multiple) * multiple,
            max_sequence_length=hf["max_position_embeddings"],
            pre_process=place == 0,
            post_process=place == parallel.vpp * parallel.pp - 1,
            parallel_output=False,
            share_embeddings_and_output_weights=hf["tie_word_embeddings"],
            vp_stage=virtual,
            **(arguments or _set_up_rope(hf, config)),
        )
        for layer in chunk.decoder.layers:
            if spec.te_norm_keys and hasattr(layer.mlp, "router"):
                layer.submodules_config.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        for parameter in weights(chunk).values():
            parameter.data.fill_(math.nan)
        chunks.append(chunk.eval())
    return chunks


def forward_with_mtp(chunks, input_ids, vocab_size):
    """On the last stage, the logits and then those of each MTP layer, stacked."""
    states = []
    if hasattr(last := chunks[-1], "mtp"):
        hook = last.mtp.register_forward_hook(lambda module, inputs, output: states.append(output))
    logits = forward(chunks, input_ids, vocab_size)
    if logits is None:
        return None
    hook.remove()
    tied = last.share_embeddings_and_output_weights
    head = last.shared_embedding_or_output_weight() if tied else None
    drafts = last.output_layer(states[0], weight=head)[0][..., :vocab_size]
    return torch.stack([each.transpose(0, 1) for each in drafts.split(input_ids.shape[1])])


def forward(chunks, input_ids, vocab_size):
    """Passes the prompt down the pipeline. Ranks of the last stage return logits, others None."""
    batch, length = input_ids.shape
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(length, batch, chunk.config.hidden_size)
            torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        output = chunk(input_ids, torch.arange(length).repeat(batch, 1), attention_mask=None)
        if chunk.post_process:
            return output[..., :vocab_size]
        torch.distributed.send(
            output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank()
        )
    return None
