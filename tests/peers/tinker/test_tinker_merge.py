"""Adapters in Tinker's form, judged by tinker-cookbook's own merge. Its trainer is a service."""

import json

import pytest
import torch
from safetensors.torch import save_file
from tinker_cookbook.weights import _merge

import reloom
from judges import family_models
from judges.families import first_cases
from judges.tensors import read_config, read_tensors

TYPES = [
    "llama",
    "qwen3_moe",
    "gpt_oss",
    "deepseek_v3",
    "nemotron_h",
    "qwen3_5_moe",
    "qwen3_vl_moe",
    "kimi_k25",
]
SETTINGS = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "target_modules": "all-linear"}
PLAIN = ("q_proj", "v_proj", "o_proj", "out_proj", "in_proj_z", "kv_a_proj_with_mqa", "up_proj")


def tinkers_modules(model, config):
    """The shape of each matrix that Tinker trains, by its name for it."""
    decoder = model.get_decoder()
    text = family_models.text_config(config)
    shapes = {"model.unembed_tokens": model.lm_head.weight.shape}
    for path, module in decoder.named_modules(prefix="model"):
        parent, _, leaf = path.rpartition(".")
        if leaf in PLAIN:
            is_oss = config["model_type"] == "gpt_oss"
            shapes[path.replace("self_attn", "attn") if is_oss else path] = module.weight.shape
        elif leaf == "in_proj_qkv":
            rows, columns = module.weight.shape
            keys = text["linear_num_key_heads"] * text["linear_key_head_dim"]
            for part, size in zip("qkv", [keys, keys, rows - 2 * keys], strict=True):
                shapes[f"{parent}.in_proj_{part}"] = (size, columns)
        elif leaf == "in_proj":
            shape = (text["mamba_num_heads"] * text["mamba_head_dim"], module.weight.shape[1])
            shapes |= {f"{parent}.gate_proj": shape, f"{parent}.x_proj": shape}
        elif leaf == "experts":
            down = (
                module.down_proj.mT if getattr(module, "is_transposed", False) else module.down_proj
            )
            gated = hasattr(module, "gate_up_proj")
            shapes |= {f"{path}.w1": down.mT.shape, f"{path}.w2": down.shape}
            shapes[f"{path}.w3"] = down.mT.shape if gated else None
    return shapes


def random_factors(shapes):
    draw, tensors = family_models.Draw(0), {}
    for module, shape in shapes.items():
        a, b = torch.ones(0), torch.ones(0)
        if shape is not None:
            *experts, rows, columns = shape
            shared = [1] * len(experts)
            a = draw.matrix(*(experts if module.endswith("w2") else shared), 3, columns)
            b = draw.matrix(*(shared if module.endswith("w2") else experts), rows, 3)
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = b
    return tensors


@pytest.mark.parametrize("model_type", TYPES)
def test_it_equals_the_cookbooks_merge(model_type, tmp_path):
    (case,) = (case for case in first_cases() if case.model_type == model_type)
    source = family_models.build(case, tmp_path).folder
    config, expected = read_config(source), read_tensors(source)
    tensors = random_factors(tinkers_modules(family_models.load(tmp_path / "saved"), config))
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps(SETTINGS))

    reloom.convert(source, tmp_path / "out", "hf", lora=adapter)

    profile = _merge.detect_merge_profile(config, set(expected))
    for steps in _merge.plan_merge_ops(tensors, SETTINGS, set(expected), profile).values():
        for step in steps:
            _merge.apply_merge_op(expected, step)
    theirs = family_models.write_folder(tmp_path / "theirs", expected, config)
    found, expected = (
        family_models.load(folder).state_dict() for folder in [tmp_path / "out", theirs]
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
