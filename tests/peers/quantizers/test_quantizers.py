"""What bitsandbytes, GPTQModel, AutoAWQ and AutoRound pack is read as their decoders read it."""

import importlib.util
import sys
from functools import partial

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from gptqmodel.nn_modules.qlinear.fp8 import quantize_fp8_weight
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.config import FP8Config, QuantizeConfig
from gptqmodel.utils import model as gptq_utils

import reloom
from judges import lora, read_only
from judges.hf_models import MODELS, TOLERANCE, random_model
from judges.tensors import assert_same_bits, read_tensors

SIZES = {"hidden_size": 96, "head_dim": 16, "num_attention_heads": 6, "intermediate_size": 224}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    random_model(MODELS["qwen2"] | SIZES | {"num_hidden_layers": 2}).float().save_pretrained(folder)
    return folder


def linear_of(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight.clone()
    return linear


def assert_read_as(plain, folder, config, encode):
    exact = read_only.quantized_copy(plain, folder, config, lambda _, weight: encode(weight))
    assert_same_bits(dict(reloom.open(folder).tensors(dtype="f32")), exact)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("group", "shuffled"), [(32, False), (64, True), (-1, False)])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel(plain, tmp_path, bits, group, shuffled, version):
    form = {1: "gptq", 2: "gptq_v2"}[version]
    config = QuantizeConfig(bits=bits, group_size=group, desc_act=shuffled, sym=False, format=form)

    def encode(weight):
        _, scales, zeros, groups, values = read_only.rounded(weight, bits, group, shuffled)
        module = TorchLinear(bits, group, False, shuffled, *reversed(weight.shape))
        module.pack_original(linear_of(values), scales.float(), zeros, groups.int())
        if version == 1:
            gptq_utils.convert_gptq_v2_to_v1_format_module(module, config)
        planes = {name: plane.clone() for name, plane in module.state_dict().items()}
        assert_same_bits(planes, read_only.gptq(weight, bits, group, shuffled, version)[0])
        if version == 1:
            gptq_utils.convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
        module.scales = module.scales.float()
        return planes, module.dequantize_weight().T

    with torch.inference_mode():
        assert_read_as(plain, tmp_path / "coded", config.to_dict(), encode)


def test_gptqmodels_fp8_divides_by_its_scales_and_is_not_decoded(plain, tmp_path):
    def encode(_, weight):
        codes, scale = quantize_fp8_weight(weight, weight_scale_method="tensor")
        torch.testing.assert_close(codes.float() / scale, weight, rtol=1 / 16, atol=1e-4)
        return {"weight": codes, "weight_scale_inv": scale}, weight

    config = FP8Config(weight_scale_method="tensor").to_dict()
    read_only.quantized_copy(plain, tmp_path / "coded", config, encode)
    with pytest.raises(reloom.Error, match="cannot decode"):
        reloom.convert(tmp_path / "coded", tmp_path / "out", "hf", quant="none")


@pytest.fixture
def autoawq(monkeypatch):
    """Its package imports models that transformers no longer has, so only its modules are run."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    monkeypatch.setitem(sys.modules, "awq", package)
    return importlib.import_module("awq.modules.linear.gemm")


@pytest.mark.parametrize("group", [16, 32])
def test_autoawq(autoawq, plain, tmp_path, group):
    def encode(weight):
        _, scales, zeros, _, values = read_only.rounded(weight, 4, group)
        module = autoawq.WQLinear_GEMM.from_linear(
            linear_of(values), 4, group, scales=scales.T.float(), zeros=zeros.T
        )
        planes = module.state_dict()
        assert_same_bits(planes, read_only.awq(weight, group)[0])
        values = autoawq.dequantize_gemm(
            module.qweight, module.qzeros, module.scales.float(), 4, group
        )
        return planes, values.T

    config = transformers.AwqConfig(group_size=group).to_dict()
    assert_read_as(plain, tmp_path / "coded", config, encode)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("packing", "layers"),
    [("auto_round", qlinear_torch), ("auto_round:auto_gptq", qlinear_torch_zp)],
)
def test_auto_round(plain, tmp_path, packing, layers, bits):
    def encode(weight):
        _, scales, zeros, _, values = read_only.rounded(weight, bits, 32)
        module = layers.QuantLinear(bits, 32, *reversed(weight.shape), False)
        module.device = "cpu"
        module.pack(linear_of(values), scales.float(), zeros, None, "cpu")
        planes = {name: plane.clone() for name, plane in module.state_dict().items()}
        module.scales = module.scales.float()
        module.post_init()
        return planes, module(torch.eye(weight.shape[1])).T

    config = {"quant_method": "auto-round", "bits": bits, "group_size": 32, "sym": False}
    assert_read_as(plain, tmp_path / "coded", config | {"packing_format": packing}, encode)


def in_four_bits(folder, **settings):
    settings = {f"bnb_4bit_{name}": value for name, value in settings.items()}
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **settings
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


def dequantized(model):
    def values(parameter):
        if not isinstance(parameter, bnb.nn.Params4bit):
            return parameter.data
        return bnb.functional.dequantize_4bit(parameter.data, parameter.quant_state)

    return {name: values(parameter) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes_through_transformers(plain, tmp_path, kind, nested, storage):
    model = in_four_bits(plain, quant_type=kind, use_double_quant=nested, quant_storage=storage)
    model.save_pretrained(tmp_path / "coded")
    assert any("quant_state" in name for name in read_tensors(tmp_path / "coded"))
    weights = reloom.open(tmp_path / "coded")
    assert_same_bits(dict(weights.tensors(dtype="f32")), dequantized(model))
    ids = torch.arange(24).view(2, 12)
    with torch.no_grad():
        assert (torch.as_tensor(weights.logits(ids)) - model(ids).logits).abs().max() < TOLERANCE
    copy = weights.save(tmp_path / "copy", "hf", fsync=False).path
    assert_same_bits(copy, tmp_path / "coded")
    again = transformers.AutoModelForCausalLM.from_pretrained(copy, device_map="cpu")
    assert_same_bits(dequantized(again), dequantized(model))


@pytest.mark.parametrize("block", [32, 128, 4096])
def test_bitsandbytes_blocks_on_odd_shapes(tmp_path, block):
    sizes = {"hidden_size": 75, "intermediate_size": 333, "num_attention_heads": 3}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 1}
    random_model(MODELS["qwen2"] | sizes).save_pretrained(tmp_path / "plain")

    def encode(weight):
        codes, state = bnb.functional.quantize_4bit(
            weight.float(), blocksize=block, compress_statistics=True, quant_type="nf4"
        )
        planes = {
            f"weight.{name}": plane.clone() for name, plane in state.as_dict(packed=True).items()
        }
        return planes | {"weight": codes}, bnb.functional.dequantize_4bit(codes, state)

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    assert_read_as(tmp_path / "plain", tmp_path / "coded", config, encode)


@pytest.mark.parametrize("nested", [False, True])
def test_the_quick_suites_nf4_is_bitsandbytes(nested):
    weight = torch.randn(224, 96, generator=torch.Generator().manual_seed(0))
    planes, values = read_only.nf4(weight, nested=nested)
    codes = planes.pop("weight")
    state = bnb.functional.QuantState.from_dict(planes, torch.device("cpu"))
    assert torch.equal(bnb.functional.dequantize_4bit(codes, state), values)


def test_a_qlora_adapter_is_merged_as_peft_dequantizes_and_adds(plain, tmp_path):
    load = partial(in_four_bits, plain, quant_type="nf4", use_double_quant=True)
    load().save_pretrained(tmp_path / "base")
    expected = dequantized(load())
    adapted = lora.train(load(), tmp_path / "adapter", target_modules="all-linear")
    for name, module in adapted.base_model.model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            base = peft.utils.integrations.dequantize_module_weight(module.get_base_layer())
            expected[f"{name}.weight"] = base + module.get_delta_weight("default")
    merged = reloom.open(tmp_path / "base", lora=tmp_path / "adapter")
    written = merged.save(tmp_path / "merged", "hf", fsync=False).path
    torch.testing.assert_close(read_tensors(written), expected, rtol=0, atol=1e-6)
    ids = torch.arange(24).view(2, 12)
    with torch.no_grad():
        assert (torch.as_tensor(merged.logits(ids)) - adapted(ids).logits).abs().max() < TOLERANCE
