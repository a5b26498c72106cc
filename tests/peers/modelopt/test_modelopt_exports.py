"""What ModelOpt quantizes and exports on a CPU, and its own decoders."""

import copy
import re
from types import SimpleNamespace

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization import qtensor

import reloom
from judges import folders, fp4, hf_models
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

# Some matrices are square and some are not, and some are a single block of 128.
SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
SIZES |= {"intermediate_size": 384}
MODELS = {
    "llama": hf_models.MODELS["llama-biased-tied"] | SIZES | {"tie_word_embeddings": False},
    "qwen3-moe": hf_models.MODELS["qwen3-moe"]
    | SIZES
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}
CALIBRATION = re.compile(r"\.(input_scale|[kv]_scale|[kv]_bias)$")


def joined(first, second, only=""):
    """The first preset, with the second's settings for the quantizers that it enables."""
    changes = [each for each in second["quant_cfg"] if "cfg" in each]
    changes = [each | {"quantizer_name": only + each["quantizer_name"]} for each in changes]
    return first | {"quant_cfg": first["quant_cfg"] + changes}


PRESETS = {
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "nvfp4-a16": mtq.W4A16_NVFP4_CFG,
    "nvfp4-kv": joined(mtq.NVFP4_DEFAULT_CFG, mtq.FP8_KV_CFG),
    "fp8-tensor": mtq.FP8_DEFAULT_CFG,
    "fp8-affine-kv": joined(mtq.FP8_DEFAULT_CFG, mtq.FP8_AFFINE_KV_CFG),
    "fp8-channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "fp8-block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "mxfp8": mtq.MXFP8_DEFAULT_CFG,
    "mxfp4": mtq.MXFP4_DEFAULT_CFG,
    "mixed": joined(mtq.NVFP4_DEFAULT_CFG, mtq.FP8_DEFAULT_CFG, only="*self_attn.?_proj"),
}
CASES = [("llama", preset) for preset in PRESETS]
CASES += [("qwen3-moe", preset) for preset in ("nvfp4", "nvfp4-a16", "fp8-tensor", "mixed")]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    made = {}

    def exported(name, preset):
        if (name, preset) not in made:
            folder = tmp_path_factory.mktemp(f"{name}-{preset}")
            model = hf_models.random_model(MODELS[name]).bfloat16()
            model.save_pretrained(folder / "plain")
            prompt = torch.randint(104, (4, 40), generator=torch.Generator().manual_seed(0))
            mtq.quantize(model, copy.deepcopy(PRESETS[preset]), lambda model: model(prompt))
            export_hf_checkpoint(model, torch.bfloat16, export_dir=folder / "release")
            made[name, preset] = SimpleNamespace(plain=folder / "plain", release=folder / "release")
        return made[name, preset]

    return exported


def decode(codes, scales, whole):
    packed = codes.dtype == torch.uint8
    form = torch.Size([len(codes), codes.shape[1] * (2 if packed else 1)]), torch.float32, codes
    if whole is not None:
        options = {"double_scale": whole, "block_sizes": {-1: 16}}
        return qtensor.NVFP4QTensor(*form).dequantize(scale=scales, **options)
    if packed:
        return qtensor.MXFP4QTensor(*form).dequantize(scale=scales, block_sizes={-1: 32})
    if scales.dtype == torch.uint8:
        return qtensor.MXFP8QTensor(*form).dequantize(scale=scales)
    if scales.dim() == 4:
        blocks = {-1: 128, -2: 128}
        return qtensor.FP8QTensor(*form).dequantize(scale=scales[:, 0, :, 0], block_sizes=blocks)
    return qtensor.FP8QTensor(*form).dequantize(scale=scales.reshape(-1, 1))


def decoded(folder):
    left = {
        name: each for name, each in read_tensors(folder).items() if not CALIBRATION.search(name)
    }
    result = {}
    for name in [key.removesuffix("_scale") for key in left if key.endswith("weight_scale")]:
        result[name] = decode(*(left.pop(name + end, None) for end in fp4.PLANES["modelopt"]))
    assert len(result) >= 7
    return result | {name: tensor.float() for name, tensor in left.items()}


def assert_same_values(found, expected):
    """Its NVFP4 decoder drops the sign of zero."""
    assert_same_bits(
        *({name: each + 0 for name, each in side.items()} for side in (found, expected))
    )


def converted(source, folder, to="hf", **options):
    reloom.convert(source, folder, to, fsync=False, **options)
    return folder


def settings_of(folder):
    """The groups' numbers mean nothing."""
    settings = read_config(folder)["quantization_config"]
    groups = sorted(settings["config_groups"].values(), key=lambda group: group["targets"])
    return settings | {"config_groups": groups}


def signature(folder):
    """It leaves no axes on the scale of a single block, where vLLM expects the usual four."""
    return {
        name: (tensor.dtype, () if tensor.shape == (1, 1, 1, 1) else tuple(tensor.shape))
        for name, tensor in read_tensors(folder).items()
    }


@pytest.mark.parametrize("carry", [False, True], ids=["family", "carried"])
@pytest.mark.parametrize(("name", "preset"), CASES)
def test_reloom_decodes_its_exports(exported, tmp_path, name, preset, carry):
    release = exported(name, preset).release
    out = converted(release, tmp_path / "out", dtype="f32", quant="none", carry=carry)
    assert_same_values(read_tensors(out), decoded(release))
    assert not (out / "hf_quant_config.json").exists()


@pytest.mark.parametrize(("name", "preset"), CASES)
def test_through_bf16_and_megatron_and_back_like_the_release(exported, tmp_path, name, preset):
    release = exported(name, preset).release
    trained = converted(release, tmp_path / "bf16", dtype="bf16", quant="none")
    out = converted(
        converted(trained, tmp_path / "megatron", "megatron"), tmp_path / "out", like=release
    )
    assert_same_bits(out, release)
    assert settings_of(out) == settings_of(release)
    assert fp4.read_modelopt_file(out) == fp4.read_modelopt_file(release)


@pytest.mark.parametrize(("name", "preset"), CASES)
def test_either_statement_of_the_settings_gives_the_other(exported, tmp_path, name, preset):
    release = exported(name, preset).release
    older, bare = (folders.copy(release, tmp_path / each) for each in ("older", "bare"))
    edit_config(older, remove=["quantization_config"])
    (bare / "hf_quant_config.json").unlink()
    for source in (older, bare):
        out = converted(source, tmp_path / f"{source.name}-out")
        assert settings_of(out) == settings_of(release)
        assert fp4.read_modelopt_file(out) == fp4.read_modelopt_file(release)
        assert_same_values(decoded(out), decoded(release))


@pytest.mark.parametrize(
    ("name", "preset"),
    [("qwen3-moe", "nvfp4-a16")]
    + [("llama", preset) for preset in ("nvfp4-a16", "fp8-channel", "fp8-block", "mxfp8")],
)
def test_it_decodes_what_reloom_writes_with_no_more_error(exported, tmp_path, name, preset):
    case = exported(name, preset)
    out = converted(case.plain, tmp_path / "out", quant=f"{preset.removesuffix('-a16')}:modelopt")
    assert signature(out) == signature(case.release)
    stated, theirs = (fp4.read_modelopt_file(each) for each in (out, case.release))
    assert convert_hf_quant_config_format(stated) == read_config(out)["quantization_config"]
    excluded = set(theirs["quantization"].pop("exclude_modules")) - {"model.embed_tokens"}
    assert set(stated["quantization"].pop("exclude_modules")) == excluded
    assert stated["quantization"] == theirs["quantization"]

    found = decoded(out)
    assert_same_values(read_tensors(converted(out, tmp_path / "f32", dtype="f32")), found)
    ours, its = (
        sum(
            (side[key] - exact).double().square().sum()
            for key, exact in read_tensors(case.plain).items()
        )
        for side in (found, decoded(case.release))
    )
    assert ours <= its * (0.8 if preset == "nvfp4-a16" else 1 + 1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_nearest_nvfp4_has_its_very_bytes(exported, tmp_path, name):
    case = exported(name, "nvfp4-a16")
    out = converted(case.plain, tmp_path / "out", quant="nvfp4:modelopt,nearest")
    assert_same_bits(out, case.release)
