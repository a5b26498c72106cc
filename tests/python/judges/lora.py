"""Adapters that PEFT itself makes, and ways to rewrite them as other trainers would."""

import json

import peft
import torch
from safetensors.torch import load_file, save_file

import reloom
from judges.tensors import read_tensors

TOLERANCE = 1e-6


def train(model, folder, config=None, **settings):
    """Saves an adapter in which all that PEFT would train is random."""
    config = config or peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings)
    adapted = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(1)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator) / 8
    adapted.save_pretrained(folder)
    return adapted.eval()


def with_lora(model):
    """For a real trainer to train."""
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        lora_alpha=6,
        target_modules=["o_proj"],
        modules_to_save=["model.norm"],
    )
    return peft.get_peft_model(model, config)


def assert_merges_to(merged, source, adapter, **options):
    weights = reloom.open(source, lora=adapter, **options)
    found = dict(weights.tensors("transformers", dtype="f32"))
    expected = merged if isinstance(merged, dict) else merged.state_dict()
    if "lm_head.weight" not in found:
        found["lm_head.weight"] = found["model.embed_tokens.weight"]
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).abs().max() <= TOLERANCE, name


def edit(adapter, file="adapter_config.json", **settings):
    path = adapter / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def edit_tensors(adapter, change):
    file = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)


def as_linear_layers(folder):
    """A module for each stored matrix, which is how transformers 4 holds Qwen's experts."""
    return linear_layers(read_tensors(folder))


def linear_layers(weights):
    root = torch.nn.Module()
    for name, tensor in weights.items():
        *path, leaf, _ = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        layer = torch.nn.Linear(tensor.shape[-1], len(tensor), bias=False)
        layer.weight.data = tensor.float()
        parent.add_module(leaf, layer)
    return root
