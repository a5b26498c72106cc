"""The rules of docs/encodings.md in torch. Nothing here shares a trick with the kernels."""

import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def encode_mxfp4(values):
    """[..., in] to blocks [..., in / 32, 16] and scales [..., in / 32]."""
    blocks = values.double().unflatten(-1, (-1, 32))
    fraction, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True) / 7)
    exponent = exponent.clamp(min=-127).where(fraction != 0, -127)
    distances = (blocks.abs() / 2.0 ** exponent.double()).unsqueeze(-1).sub(FP4).abs()
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = even_first[distances[..., even_first].argmin(-1)] + 8 * blocks.signbit()
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponent[..., 0] + 127).byte()


def decode_mxfp4(blocks, scales):
    codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
    return (
        (torch.cat([FP4, -FP4])[codes] * 2.0 ** (scales.double() - 127)[..., None])
        .flatten(-2)
        .float()
    )


def encode_fp8(matrix, block=(128, 128)):
    largest = torch.tensor(
        [
            [part.abs().max() for part in band.split(block[1], 1)]
            for band in matrix.float().split(block[0])
        ]
    )
    scales = (largest / torch.full_like(largest, 448)).clamp(min=2.0**-126).where(largest != 0, 1)
    codes = matrix.float() / _spread(scales, matrix.shape, block)
    return codes.clamp(-448, 448).to(torch.float8_e4m3fn), scales


def decode_fp8(codes, scales, block=(128, 128)):
    return codes.float() * _spread(scales.float(), codes.shape, block)


def _spread(scales, shape, block):
    every = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return every[: shape[0], : shape[1]]


def in_mxfp4(tensors):
    result = {}
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            result[f"{name}_blocks"], result[f"{name}_scales"] = encode_mxfp4(tensor.mT)
        else:
            result[name] = tensor
    return result


def in_fp8(tensors, block=(128, 128)):
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            result[name], result[f"{name}_scale_inv"] = encode_fp8(tensor, block)
    return result


def decoded(tensors, block=(128, 128)):
    """In f32, under the names of an unquantized folder."""
    result = {}
    for name, tensor in tensors.items():
        if name.endswith("_blocks"):
            scales = tensors[name.replace("_blocks", "_scales")]
            result[name.removesuffix("_blocks")] = decode_mxfp4(tensor, scales).mT.contiguous()
        elif tensor.dtype == torch.float8_e4m3fn:
            result[name] = decode_fp8(tensor, tensors[f"{name}_scale_inv"], block)
        elif not name.endswith(("_scales", "_scale_inv")):
            result[name] = tensor.float()
    return result
