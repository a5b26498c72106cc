"""Releases of random codes and scales, which no encoder would choose."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

import reloom
from judges import folders
from judges.tensors import read_config, read_tensors

# Rows are whole groups of 128. Some matrices are square and some are not.
QWEN = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 128,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 384,
    "moe_intermediate_size": 256,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "vocab_size": 96,
}


def sampled(run, home):
    """That model, unquantized."""
    (home / "config.json").write_text(json.dumps(QWEN))
    run("sample", home / "plain", "--model", home / "config.json", "--no-fsync")
    return home / "plain"


def write(folder, tensors, config=None):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in Path(folder).glob("model*.safetensors*"):
        file.unlink()
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, Path(folder) / "model.safetensors", metadata={"format": "pt"})
    if config is not None:
        (Path(folder) / "config.json").write_text(json.dumps(config))
    return Path(folder)


def _scrambled(name, tensor, generator):
    def draw(low, high):
        return torch.randint(low, high, tensor.view(torch.uint8).shape, generator=generator).byte()

    if name.endswith(("global_scale", "scale_2")):
        return tensor * 0.83  # Those that were equal stay so.
    if "scale" in name.rpartition(".")[2]:
        if tensor.element_size() > 1:
            return (tensor * (0.6 + torch.rand(tensor.shape, generator=generator))).to(tensor.dtype)
        if tensor.dtype == torch.float8_e4m3fn:
            return draw(0x60, 0x7F).view(tensor.dtype)
        return (tensor.view(torch.uint8) + draw(0, 3)).view(tensor.dtype)
    if tensor.dtype == torch.float8_e4m3fn:
        return (draw(0, 0x70) + 128 * draw(0, 2)).view(tensor.dtype)  # None reaches 448.
    codes = draw(0, 256)
    codes[::2] &= 0xBB  # These hold no large 4-bit float.
    return codes.view(tensor.dtype)


def scramble(folder, plain, seed=0):
    """Replaces each plane. `plain` is the same model unquantized."""
    generator, before = torch.Generator().manual_seed(seed), read_tensors(plain)
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        is_plane = name not in before or (tensor.element_size() == 1)
        if is_plane and not name.endswith("weight_shape"):
            tensors[name] = _scrambled(name, tensor, generator)
    return write(folder, tensors)


def quantized(plain, folder, scheme, **options):
    reloom.convert(plain, folder, "hf", quant=scheme, fsync=False, **options)
    return scramble(folder, plain)


def decoded(release, folder, dtype="bf16"):
    """What training starts from."""
    return reloom.convert(release, folder, "hf", dtype=dtype, fsync=False).path


def changed(folder, destination, tensors=(), **settings):
    """A copy with other settings and tensors. None removes a tensor."""
    tensors = read_tensors(folder) | dict(tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return write(folders.copy(folder, destination), tensors, read_config(folder) | settings)
