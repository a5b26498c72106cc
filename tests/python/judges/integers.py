"""compressed-tensors' integers in torch. A form is the `weights` of a config group."""

import torch


def form(bits=4, group=32, symmetric=True, **more):
    """`group` may be "channel" or "tensor"."""
    grouped = isinstance(group, int)
    return {
        "num_bits": bits,
        "type": "int",
        "symmetric": symmetric,
        "strategy": "group" if grouped else group,
        "group_size": group if grouped else None,
    } | more


def settings(weights, packed=True, **more):
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "pack-quantized" if packed else "int-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    } | more


def pack(codes, bits):
    """Along rows."""
    biased = codes.long() + 2 ** (bits - 1)
    padded = torch.nn.functional.pad(biased, (0, -codes.shape[1] % (32 // bits)))
    return (padded.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def unpack(words, bits, columns):
    fields = (words.long()[..., None] >> torch.arange(0, 32, bits)) % 2**bits
    return fields.flatten(1)[:, :columns] - 2 ** (bits - 1)


def _groups(matrix, weights):
    if weights["strategy"] == "tensor":
        return matrix.reshape(1, 1, -1)
    return matrix.unflatten(1, (-1, weights["group_size"] or matrix.shape[1]))


def nearest(matrix, weights, packed=True):
    """The planes by suffix. Scales and zero points are computed in the matrix's dtype."""
    bits, groups = weights["num_bits"], _groups(matrix, weights)
    least, most = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    steps = torch.full_like(low, most - least)
    if weights["symmetric"]:
        scales, zeros = torch.maximum(high, -low) / (steps / 2), torch.zeros_like(low)
    else:
        scales = (high - low) / steps
        zeros = (least - low / scales).clamp(least, most).round()
    codes = (groups.float() / scales.float()[..., None]).round() + zeros[..., None]
    codes = codes.clamp(least, most).reshape(matrix.shape).to(torch.int8)
    zeros = zeros.to(torch.int8)
    if weights["strategy"] == "tensor":
        scales, zeros = scales[0], zeros[0]
    elif packed:
        zeros = pack(zeros.T, bits).T
    planes = {"_scale": scales} | ({} if weights["symmetric"] else {"_zero_point": zeros})
    if not packed:
        return planes | {"": codes}
    return planes | {"_packed": pack(codes, bits), "_shape": torch.tensor(matrix.shape)}


def decode(planes, weights):
    bits, scales = weights["num_bits"], planes["_scale"].float()
    codes = planes.get("")
    if codes is None:
        codes = unpack(planes["_packed"], bits, planes["_shape"][1])
    zeros = planes.get("_zero_point", torch.zeros_like(scales))
    if zeros.dtype == torch.int32:
        zeros = unpack(zeros.T, bits, len(codes)).T
    if "_g_idx" in planes:
        groups = planes["_g_idx"].long()
        return (codes.float() - zeros[:, groups]) * scales[:, groups]
    steps = _groups(codes.float(), weights) - zeros[..., None]
    return (steps * scales[..., None]).reshape(codes.shape)


def encoded(tensors, weights, packed=True, chosen=lambda name: name.endswith("_proj.weight")):
    result = {}
    for name, tensor in tensors.items():
        planes = nearest(tensor, weights, packed) if chosen(name) else {"": tensor}
        result |= {name + suffix: plane for suffix, plane in planes.items()}
    return result


def decoded(tensors, weights):
    """In f32, under the names of an unquantized folder. `weights` may be a function of the name."""
    left, result = dict(tensors), {}
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith("weight_scale")]:
        own = [key for key in tensors if key.startswith(name)]
        planes = {key.removeprefix(name): left.pop(key) for key in own}
        result[name] = decode(planes, weights(name) if callable(weights) else weights)
    return result | {name: tensor.float() for name, tensor in left.items()}
