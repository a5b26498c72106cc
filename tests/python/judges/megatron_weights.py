"""Where Hugging Face's tensors belong in a rank's GPTModel. For a rank's process only.

The mapping shares nothing with Reloom's, and each use of it is checked by logits.
"""

import torch
from megatron.core import parallel_state

from judges.megatron_model import weights

_NORMS = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
}
_MTP = {"enorm": "enorm", "hnorm": "hnorm", "final_layernorm": "shared_head.norm"}
_LATENT_MATRICES = {
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "linear_kv_up_proj": "kv_b_proj",
}


def _share(tensor, axis, group):
    return tensor.tensor_split(group.size(), axis)[group.rank()]


def _present(tensors):
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _within(prefix, tensors):
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def _prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _attention(hf, groups, tp):
    local = {
        "linear_proj.weight": _share(hf["o_proj.weight"], 1, tp),
        "linear_proj.bias": hf.get("o_proj.bias"),
    }
    if "kv_b_proj.weight" in hf:
        for ours, name in _LATENT_MATRICES.items():
            if f"{name}.weight" in hf:
                local[f"{ours}.weight"] = _share(hf[f"{name}.weight"], 0, tp)
        for latent in ("q", "kv"):
            local[f"{latent}_layernorm.weight"] = hf.get(f"{latent}_a_layernorm.weight")
        return _present(local)
    for kind in ("weight", "bias"):
        if f"q_proj.{kind}" in hf:
            q, k, v = (hf[f"{part}_proj.{kind}"].chunk(groups) for part in "qkv")
            rows = torch.cat([part for group in zip(q, k, v, strict=True) for part in group])
            local[f"linear_qkv.{kind}"] = _share(rows, 0, tp)
    if "sinks" in hf:
        local["core_attention.softmax_offset"] = _share(hf["sinks"], 0, tp)
    return _present(local)


def _mlp(hf, tp):
    local = {
        "linear_fc2.weight": _share(hf["down_proj.weight"], 1, tp),
        "linear_fc2.bias": hf.get("down_proj.bias"),
    }
    for kind in ("weight", "bias"):
        if f"gate_proj.{kind}" in hf:
            halves = [_share(hf[f"{half}_proj.{kind}"], 0, tp) for half in ("gate", "up")]
            local[f"linear_fc1.{kind}"] = torch.cat(halves)
    return _present(local)


def _gpt_oss_expert(experts, number):
    """As a plain MLP: GPT-OSS stores [in, out], with gate and up alternating."""
    weight, bias = experts["gate_up_proj"][number].T, experts["gate_up_proj_bias"][number]
    return {
        "gate_proj.weight": weight[0::2],
        "up_proj.weight": weight[1::2],
        "gate_proj.bias": bias[0::2],
        "up_proj.bias": bias[1::2],
        "down_proj.weight": experts["down_proj"][number].T,
        "down_proj.bias": experts["down_proj_bias"][number],
    }


def _moe(hf, expert_numbers, family, tp):
    local = _prefixed("router.", _within("router." if family == "gpt_oss" else "gate.", hf))
    if "router.e_score_correction_bias" in local:
        local["router.expert_bias"] = local.pop("router.e_score_correction_bias")
        local |= _prefixed("shared_experts.", _mlp(_within("shared_experts.", hf), tp))
    experts = _within("experts.", hf)
    for index, number in enumerate(expert_numbers):
        if family == "gpt_oss":
            expert = _gpt_oss_expert(experts, number)
        else:
            expert = _within(f"{number}.", experts)
        if family == "mixtral":
            names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
            expert = {f"{name}.weight": expert[f"{own}.weight"] for name, own in names.items()}
        etp = parallel_state.get_expert_tensor_parallel_group()
        local |= _prefixed(f"experts.local_experts.{index}.", _mlp(expert, etp))
    return local


def _layer(layer, hf, config, tp):
    local = _present({f"{ours}.weight": hf.get(f"{name}.weight") for ours, name in _NORMS.items()})
    attention = _attention(_within("self_attn.", hf), config["num_key_value_heads"], tp)
    if hasattr(layer.mlp, "router"):
        block = _within("mlp.", hf) or _within("block_sparse_moe.", hf)
        mlp = _moe(block, layer.mlp.local_expert_indices, config["model_type"], tp)
    else:
        mlp = _mlp(_within("mlp.", hf), tp)
    return local | _prefixed("self_attention.", attention) | _prefixed("mlp.", mlp)


def local_tensors(chunk, hf, config, padding):
    """What each parameter of `chunk` should hold. Rows beyond the vocabulary hold `padding`."""
    tp = parallel_state.get_tensor_model_parallel_group()

    def vocabulary_share(table):
        extra = (0, 0, 0, chunk.vocab_size - len(table))
        return _share(torch.nn.functional.pad(table, extra, value=padding), 0, tp)

    embedding = hf["model.embed_tokens.weight"]
    local = {}
    mtp_layers = chunk.mtp.layers if hasattr(chunk, "mtp") else []
    embeds = chunk.pre_process or mtp_layers
    if embeds:
        local["embedding.word_embeddings.weight"] = vocabulary_share(embedding)
    if chunk.post_process:
        local["decoder.final_layernorm.weight"] = hf["model.norm.weight"]
        if not config["tie_word_embeddings"]:
            local["output_layer.weight"] = vocabulary_share(hf["lm_head.weight"])
        elif not embeds:
            local["output_layer.weight"] = vocabulary_share(embedding)
    for index, layer in enumerate(chunk.decoder.layers):
        tensors = _within(f"model.layers.{layer.layer_number - 1}.", hf)
        local |= _prefixed(f"decoder.layers.{index}.", _layer(layer, tensors, config, tp))
    for index, layer in enumerate(mtp_layers):
        tensors = _within(f"model.layers.{config['num_hidden_layers'] + index}.", hf)
        own = {f"{ours}.weight": tensors[f"{name}.weight"] for ours, name in _MTP.items()}
        own["eh_proj.weight"] = _share(tensors["eh_proj.weight"], 0, tp)
        own |= _prefixed("mtp_model_layer.", _layer(layer.mtp_model_layer, tensors, config, tp))
        local |= _prefixed(f"mtp.layers.{index}.", own)
    assert local.keys() == weights(chunk).keys()
    return local


def fill(chunks, hf, config):
    """Gives the model these tensors. Its padding rows get a value that would be noticed."""
    for chunk in chunks:
        for name, tensor in local_tensors(chunk, hf, config, padding=99.0).items():
            parameter = weights(chunk)[name]
            assert parameter.shape == tensor.shape, name
            parameter.data.copy_(tensor)
