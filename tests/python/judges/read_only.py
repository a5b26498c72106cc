"""GPTQ, AWQ and bitsandbytes in torch. Each gives a matrix's planes, and the values that they mean.

tests/peers/quantizers holds these to their owners' software.
"""

import json

import torch

from judges import folders
from judges.tensors import edit_config, read_tensors

AWQ_ROWS = [0, 2, 4, 6, 1, 3, 5, 7]  # Of a word's nibbles, from the lowest.
NF4 = torch.tensor(
    [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
     -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
     0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
     0.7229568362236023, 1.0]
)  # fmt: skip
FP4 = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3, -0.0, -0.0625, -8, -12, -4, -6, -2, -3]) / 12


def words(codes, bits):
    """Each row as a stream of bits, the lowest first, in i32."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    return (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def rounded(weight, bits, group, shuffled=False, symmetric=False):
    """Codes, scales, zero points, each column's group, and the values. Some zero points are 0."""
    rows, columns = weight.shape
    generator = torch.Generator().manual_seed(rows + columns)
    groups = torch.arange(columns) // (columns if group == -1 else group)
    if shuffled:
        groups = groups[torch.randperm(columns, generator=generator)]
    parts = [weight.float()[:, groups == index] for index in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0.01)
    low[torch.rand(low.shape, generator=generator) < 0.05] = 0
    top = 2**bits - 1
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half()
    zeros = (
        torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    )
    codes = ((weight.float() / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(weight, bits=4, group=32, shuffled=False, version=1, indexed=True, symmetric=False):
    codes, scales, zeros, groups, values = rounded(weight, bits, group, shuffled, symmetric)
    packed = words(zeros.T, bits)
    if version == 1 and bits == 3:
        packed = words((zeros.T - 1) % 8, bits)
    elif version == 1:
        packed -= words(torch.ones(1, 32 // bits), bits)
    planes = {"qweight": words(codes, bits).T, "scales": scales.T, "qzeros": packed}
    return planes | ({"g_idx": groups.int()} if indexed else {}), values


def awq(weight, group=32):
    codes, scales, zeros, _, values = rounded(weight, 4, group)

    def packed(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., AWQ_ROWS].flatten(1), 4)

    return {"qweight": packed(codes), "scales": scales.T, "qzeros": packed(zeros)}, values


def json_plane(state):
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


def in_blocks(flat, table, size):
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % size)).view(-1, size)
    scales = padded.abs().amax(1)
    codes = ((padded / scales[:, None])[..., None] - table).abs().argmin(-1).flatten()
    return codes[: len(flat)], scales


def nf4(weight, kind="nf4", block=64, nested=False, storage=torch.uint8):
    table, count = {"nf4": NF4, "fp4": FP4}[kind], weight.numel()
    codes, scales = in_blocks(weight.float().flatten(), table, block)
    pairs = torch.nn.functional.pad(codes, (0, count % 2)).view(-1, 2)
    planes = {
        "weight": (pairs[:, 0] << 4 | pairs[:, 1]).byte().view(storage)[:, None],
        "weight.absmax": scales,
        "weight.quant_map": table.clone(),
    }
    state = {"quant_type": kind, "blocksize": block, "dtype": "float32", "shape": weight.shape}
    if nested:
        offset, steps = scales.mean(), torch.linspace(-1, 1, 256) ** 3
        coded, outer = in_blocks(scales - offset, steps, 256)
        scales = steps[coded] * outer.repeat_interleave(256)[: len(coded)] + offset
        planes["weight.absmax"] = coded.byte()
        planes |= {"weight.nested_absmax": outer, "weight.nested_quant_map": steps}
        state |= {
            "nested_blocksize": 256,
            "nested_dtype": "float32",
            "nested_offset": float(offset),
        }
    planes[f"weight.quant_state.bitsandbytes__{kind}"] = json_plane(state)
    return planes, (table[codes] * scales.repeat_interleave(block)[:count]).view(weight.shape)


def quantized_copy(source, folder, config, encode):
    """Stores each projection as `encode(name, weight)` says, if not None. Gives all values."""
    stored, exact = {}, {}
    for name, tensor in read_tensors(source).items():
        coded = encode(name, tensor) if name.endswith("_proj.weight") else None
        planes, values = coded or ({name: tensor}, tensor)
        module = name.removesuffix("weight") if coded else ""
        stored |= {module + key: plane for key, plane in planes.items()}
        exact[name] = values.float()
    folders.write_shards(folders.copy(source, folder), stored)
    edit_config(folder, quantization_config=config)
    return exact
