"""One small model in every encoding: by Reloom where it can write it, and otherwise by torch."""

import functools

import pytest
import torch

import reloom
from judges import faults, read_only
from judges.hf_models import MODELS, random_model
from judges.tensors import read_config

WRITTEN = [
    "fp8-block",
    "fp8-channel",
    "fp8-tensor",
    "mxfp8",
    "int8",
    "int4:group=32",
    "int4:group=64,asymmetric",
    "nvfp4",
    "nvfp4:modelopt",
    "mxfp4",
]


def _rounded(weight, shuffled=False, spread=None):
    """To 4 bits, in groups of 32. Each column's error goes to later ones by its row of `spread`."""
    weight, groups = weight.float().clone(), torch.arange(weight.shape[1]) // 32
    if shuffled:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))]
    low, high = weight[:, groups.argsort()].unflatten(1, (-1, 32)).aminmax(dim=-1)
    scales = ((high - low) / 15).clamp(min=1e-6).half()
    zeros = (-low / scales).round()
    scale, zero = scales[:, groups].float(), zeros[:, groups]
    for column in range(0 if spread is None else len(groups)):
        code = (weight[:, column] / scale[:, column]).round() + zero[:, column]
        error = weight[:, column] - (code.clamp(0, 15) - zero[:, column]) * scale[:, column]
        weight[:, column + 1 :] -= error[:, None] * spread[column, column + 1 :]
    return ((weight / scale).round() + zero).clamp(0, 15), scales, zeros, groups


def gptq(weight, **options):
    codes, scales, zeros, groups = _rounded(weight, **options)
    planes = {"qweight": read_only.words(codes, 4).T, "qzeros": read_only.words(zeros.T, 4)}
    return planes | {"scales": scales.T, "g_idx": groups.int()}, weight


def awq(weight):
    codes, scales, zeros, _ = _rounded(weight)

    def packed(fields):
        return read_only.words(
            fields.T.unflatten(1, (-1, 8))[..., read_only.AWQ_ROWS].flatten(1), 4
        )

    return {"qweight": packed(codes), "scales": scales.T, "qzeros": packed(zeros)}, weight


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
GPTQ["checkpoint_format"] = "gptq_v2"
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
READ_ONLY = {
    "gptq": (GPTQ, functools.partial(gptq, shuffled=True)),
    "awq": (_AWQ, awq),
    "nf4": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        functools.partial(read_only.nf4, nested=True),
    ),
}
ALL = [*WRITTEN, *READ_ONLY]

_SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
_SIZES |= {"num_experts": 2, "num_experts_per_tok": 2}


def precision(encoding):
    name = encoding.split(":")[0].split("-")[0]
    return {"gptq": "int4", "awq": "int4"}.get(name, name)


def encode(source, folder, encoding):
    if encoding in READ_ONLY:
        config, planes = READ_ONLY[encoding]
        read_only.quantized_copy(source, folder, config, lambda _, weight: planes(weight))
    else:
        reloom.convert(source, folder, "hf", quant=encoding, fsync=False)
    return folder


def decode(source, folder, dtype="f32"):
    reloom.convert(source, folder, "hf", quant="none", dtype=dtype, fsync=False)
    return folder


def decoded_in_memory(source):
    config = read_config(source)
    config.pop("quantization_config", None)
    tensors = dict(reloom.open(source).tensors(dtype="f32"))
    return faults.Stored(config, tensors)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A Qwen3-MoE in bf16, whose projections are all square."""
    folder = tmp_path_factory.mktemp("original")
    random_model(MODELS["qwen3-moe"] | _SIZES).to(torch.bfloat16).save_pretrained(folder / "saved")
    reloom.convert(folder / "saved", folder / "model", "hf", fsync=False)
    return folder / "model"


@pytest.fixture(scope="session")
def encoded(original, tmp_path_factory):
    """Gives `original` in an encoding. Copy it before changing it."""
    return functools.cache(
        lambda encoding: encode(original, tmp_path_factory.mktemp("encoded") / "model", encoding)
    )
