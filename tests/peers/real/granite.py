"""Rewrites a GraniteMoe checkpoint as the Mixtral that computes the same function.

Granite is Mixtral with four multipliers. Folding them into bf16 matrices would round every weight,
so they go into the two tensors that can afford fp32, and into a power of two.
"""

import json
import math
import shutil

from safetensors.torch import load_file, save_file

_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def _experts(block, inputs, outputs):
    for number, (gate_up, down) in enumerate(zip(inputs, outputs, strict=True)):
        gate, up = gate_up.chunk(2)
        for name, matrix in {"w1": gate, "w3": up, "w2": down}.items():
            yield f"{block}.experts.{number}.{name}.weight", matrix.clone()


def fold_into_mixtral(source, destination):
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    attention, embedding, residual = map(config.pop, _MULTIPLIERS)

    # The residual stream is divided by its multiplier, which only the norms' epsilon can notice.
    table = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = table.float() * (embedding / residual)
    config["rms_norm_eps"] /= residual**2
    tensors["lm_head.weight"] = table
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float() / config.pop(
        "logits_scaling"
    )

    queries = attention * math.sqrt(config["hidden_size"] // config["num_attention_heads"])
    assert math.log2(queries).is_integer()
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}.self_attn.q_proj.weight"
        tensors[name] = tensors[name] * queries
        block = f"model.layers.{layer}.block_sparse_moe"
        tensors[f"{block}.gate.weight"] = tensors.pop(f"{block}.router.layer.weight")
        stacks = [tensors.pop(f"{block}.{side}_linear.weight") for side in ("input", "output")]
        tensors.update(_experts(block, *stacks))

    del config["attention_bias"]
    config.update(model_type="mixtral", architectures=["MixtralForCausalLM"])
    config.update(tie_word_embeddings=False, sliding_window=None)
    destination.mkdir()
    (destination / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, destination / "model.safetensors", metadata={"format": "pt"})
    for name in _TOKENIZER:
        shutil.copyfile(source / name, destination / name)
    return destination
