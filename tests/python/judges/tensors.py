"""Reads a folder's tensors with the safetensors library, and compares them bit for bit."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edit_config(folder, remove=(), **settings):
    config = {key: value for key, value in read_config(folder).items() if key not in remove}
    (Path(folder) / "config.json").write_text(json.dumps(config | settings))


def read_tensors(folder):
    """Every tensor of a Hugging Face folder. An index must list exactly what is on disk."""
    tensors, homes = {}, {}
    for file in sorted(Path(folder).glob("*.safetensors")):
        if file.name == "logits.safetensors":
            continue
        for name, tensor in load_file(file).items():
            assert name not in tensors, f"{name} is in both {homes[name]} and {file.name}"
            tensors[name], homes[name] = tensor.clone(), file.name
    assert tensors, f"no tensors in {folder}"
    index = Path(folder) / "model.safetensors.index.json"
    if index.exists():
        assert json.loads(index.read_text())["weight_map"] == homes
    return tensors


def bits(tensor):
    return tensor.contiguous().flatten().view(torch.uint8)


def assert_same_bits(found, expected):
    """Each side is a folder or a dict of tensors. Tells -0 from 0, and a NaN equals itself."""
    found, expected = (x if isinstance(x, dict) else read_tensors(x) for x in (found, expected))
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())
    for name, tensor in expected.items():
        have, want = (found[name].dtype, found[name].shape), (tensor.dtype, tensor.shape)
        assert have == want, f"{name}: found {have}, expected {want}"
        assert torch.equal(bits(found[name]), bits(tensor)), f"{name} has other values"
