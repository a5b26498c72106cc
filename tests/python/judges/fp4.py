"""NVFP4 and MXFP4 in torch, and folders as ModelOpt and llm-compressor lay them out."""

import json
import re
from collections import defaultdict

import torch

from judges import folders
from judges.tensors import read_tensors

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn
# The suffixes of the codes, the scales and the global scale.
PLANES = {
    "modelopt": ("", "_scale", "_scale_2"),
    "compressed-tensors": ("_packed", "_scale", "_global_scale"),
}


def unpack(codes):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    return torch.cat([MAGNITUDES, -MAGNITUDES])[nibbles]


def pack(quotients):
    """To the nearest code, and from a tie to the even one."""
    middles, size = (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2, quotients.abs()
    lower, upper = (torch.bucketize(size, middles, right=side) for side in (False, True))
    nibbles = (torch.where(lower % 2 == 0, lower, upper) + 8 * quotients.signbit()).byte()
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def factors(scales, whole, dialect):
    """One for each value. MXFP4 has no global scale."""
    if whole is None:
        return torch.exp2(scales.float() - 127).repeat_interleave(32, -1)
    each = scales.float() * whole if dialect == "modelopt" else scales.float() / whole
    return each.repeat_interleave(16, -1)


def nearest_nvfp4(matrix, peak, dialect):
    largest = matrix.float().unflatten(-1, (-1, 16)).abs().amax(-1)
    if dialect == "modelopt":
        whole = peak / 2688
        scales = largest / (6 * whole)
    else:
        whole = torch.tensor([2688.0]) / peak
        scales = largest / 6 * whole
    scales = scales.clamp(2**-9, 448).to(E4M3)
    return pack(matrix.float() / factors(scales, whole, dialect)), scales, whole


def is_projection(name):
    return name.endswith("_proj.weight")


def in_nvfp4(tensors, dialect):
    """Every projection, under one global scale with those that an engine joins to it."""
    peaks, result = defaultdict(list), dict(tensors)
    joined = {name: re.sub(r"\.([qkv]|gate|up)_proj", "", name) for name in tensors}
    for name in filter(is_projection, tensors):
        peaks[joined[name]].append(tensors[name].float().abs().max())
    for name in filter(is_projection, tensors):
        planes = nearest_nvfp4(result.pop(name), max(peaks[joined[name]]), dialect)
        result |= {
            name + suffix: plane for suffix, plane in zip(PLANES[dialect], planes, strict=True)
        }
    return result


def decoded(tensors, dialect):
    """All in f32, and without the scales of activations and the KV cache."""
    left = {
        name: each for name, each in tensors.items() if not re.search(r"\.(input|k|v)_scale", name)
    }
    result = {}
    for name in [key.removesuffix("_scale") for key in left if key.endswith("weight_scale")]:
        codes, scales, whole = (left.pop(name + suffix, None) for suffix in PLANES[dialect])
        if codes.dtype == E4M3:
            result[name] = codes.float() * scales.reshape(-1, 1)  # For the tensor, or by row.
        else:
            result[name] = unpack(codes) * factors(scales, whole, dialect)
    return result | {name: tensor.float() for name, tensor in left.items()}


def save_modelopt(source, folder, tensors=None, **settings):
    """As an older release: calibrated, and with nothing of it in config.json."""
    tensors = tensors or in_nvfp4(read_tensors(source), "modelopt")
    modules = [
        name.removesuffix(".weight_scale") for name in tensors if name.endswith("weight_scale")
    ]
    scales = [f"{module}.input_scale" for module in modules]
    scales += [
        f"{module}.{module[-6]}_scale" for module in modules if module[-7:-5] in (".k", ".v")
    ]
    calibration = {name: torch.tensor(0.01 * (1 + number)) for number, name in enumerate(scales)}
    folders.write_shards(folders.copy(source, folder), tensors, calibration)
    usual = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    stated = {
        "producer": {"name": "modelopt", "version": "0.23.0"},
        "quantization": usual | {"exclude_modules": ["lm_head"]} | settings,
    }
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    return folder


def read_modelopt_file(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())
