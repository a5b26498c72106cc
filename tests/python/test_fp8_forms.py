"""The forms of transformers' `fp8`, each direction judged by transformers' own code."""

import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import reloom
from judges import folders
from judges.family_models import load, write_folder
from judges.hf_models import MODELS, random_model
from judges.tensors import assert_same_bits, read_config, read_tensors

# Some matrices are square, and every side is whole blocks, since transformers misreads others.
SIZES = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"moe_intermediate_size": 96, "num_experts": 3, "num_experts_per_tok": 2}
QUERIES = "model.layers.0.self_attn.q_proj.weight"
FORMS = {
    "block": {"weight_block_size": [16, 32]},
    "e8m0": {"weight_block_size": [32, 16], "scale_fmt": "ue8m0"},
    "tensor": {"weight_block_size": None},
    "static": {"weight_block_size": None, "activation_scheme": "static"},
    "mxfp8": {"weight_block_size": [1, 32], "scale_fmt": "ue8m0", "quant_method": "mxfp8"},
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    random_model(MODELS["qwen3-moe"] | SIZES | {"num_hidden_layers": 1}).save_pretrained(folder)
    return folder


def converted(source, folder, layout="hf", **options):
    return reloom.convert(source, folder, layout, fsync=False, **options).path


def quantized_by_transformers(plain, form):
    settings = transformers.FineGrainedFP8Config(**FORMS[form])
    quantizer, tensors = Fp8Quantize(SimpleNamespace(quantization_config=settings)), {}
    for name, tensor in read_tensors(plain).items():
        if not name.endswith("_proj.weight"):
            tensors[name] = tensor
            continue
        tensors |= quantizer.convert({name: tensor})
        if form == "mxfp8":
            tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].view(torch.uint8)
        if form == "static":
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(len(name) / 64)
    return tensors, read_config(plain) | {"quantization_config": settings.to_dict()}


def assert_decoded_alike(folder, out):
    """transformers' f32 model of the quantized folder is that of Reloom's f32 copy."""
    expected = load(folder).state_dict()
    assert_same_bits(load(converted(folder, out, dtype="f32")).state_dict(), expected)
    return expected


@pytest.mark.parametrize("form", FORMS)
def test_what_transformers_quantized_is_decoded_and_kept(plain, tmp_path, form):
    release = write_folder(tmp_path / "release", *quantized_by_transformers(plain, form))
    assert not reloom.open(release).describe().get("carried")
    assert_decoded_alike(release, tmp_path / "f32")

    kept = converted(release, tmp_path / "kept")
    assert_same_bits(kept, release)
    settings = read_config(kept)["quantization_config"]
    assert {key: settings[key] for key in FORMS[form]} == FORMS[form]


@pytest.mark.parametrize(
    ("quant", "dtype", "shape"),
    [
        ("fp8-block:block=16x32", torch.float32, (4, 2)),
        ("fp8-block:block=32x32,e8m0", torch.float8_e8m0fnu, (2, 2)),
        ("fp8-tensor:fp8", torch.float32, ()),
        ("mxfp8:fp8", torch.uint8, (64, 2)),
    ],
)
def test_transformers_loads_what_reloom_quantized(plain, tmp_path, quant, dtype, shape):
    out = converted(plain, tmp_path / "out", quant=quant)
    scales = read_tensors(out)[f"{QUERIES}_scale_inv"]
    assert (scales.dtype, scales.shape) == (dtype, shape)
    found = assert_decoded_alike(out, tmp_path / "f32")
    torch.testing.assert_close(found, load(plain).state_dict(), rtol=1 / 16, atol=1e-5)


def test_matrices_that_an_engine_fuses_share_a_scale(plain, tmp_path):
    stored, before = (
        read_tensors(converted(plain, tmp_path / "out", quant="fp8-tensor:fp8")),
        read_tensors(plain),
    )
    for group in (
        "[qkv]_proj",
        "o_proj",
        r"\.1\.(gate|up)_proj",
        r"\.2\.(gate|up)_proj",
        r"\.1\.down",
    ):
        names = [name for name in before if re.search(f"{group}.*weight", name)]
        peak = max(before[name].float().abs().max() for name in names)
        assert {stored[f"{name}_scale_inv"].item() for name in names} == {(peak / 448).item()}


@pytest.mark.parametrize(
    ("settings", "suffix", "shape", "beside"),
    [
        (
            {"activation_scheme": "static", "ignored_layers": ["lm_head"]},
            "weight_scale",
            (),
            "input_scale",
        ),
        (
            {"activation_scheme": "dynamic", "kv_cache_scheme": "static"},
            "weight_scale",
            (1,),
            "k_scale",
        ),
        (
            {"activation_scheme": "static", "weight_block_size": None},
            "qscale_weight",
            (),
            "qscale_act",
        ),
        (
            {"quant_method": "fbgemm_fp8", "activation_scale_ub": 900.0},
            "weight_scale",
            (-1, 1),
            None,
        ),
    ],
    ids=["autofp8", "kv-cache", "mistral", "fbgemm"],
)
def test_other_writers_names(plain, tmp_path, settings, suffix, shape, beside):
    tensors, exact = read_tensors(plain), {}
    for name, tensor in list(tensors.items()):
        exact[name] = tensor.float()
        if name.endswith("_proj.weight"):
            peaks = exact[name].abs().amax(1 if len(shape) == 2 else (0, 1), keepdim=True)
            scales = (peaks / 448).bfloat16()
            tensors[name] = (exact[name] / scales).to(torch.float8_e4m3fn)
            tensors[name.removesuffix("weight") + suffix] = scales.view(shape)
            exact[name] = tensors[name].float() * scales.float()
            if beside:
                tensors[name.removesuffix("weight") + beside] = torch.tensor(len(name) / 64)
    settings = {"quant_method": "fp8"} | settings
    config = read_config(plain) | {"quantization_config": settings}
    release = write_folder(tmp_path / "release", tensors, config)

    assert_same_bits(converted(release, tmp_path / "f32", dtype="f32"), exact)
    assert_same_bits(converted(release, tmp_path / "kept"), release)
    assert read_config(tmp_path / "kept")["quantization_config"] == settings
    trained = converted(release, tmp_path / "bf16", dtype="bf16")
    assert_same_bits(converted(trained, tmp_path / "like", like=release), release)


@pytest.mark.parametrize("carry", [False, True], ids=["family", "carried"])
@pytest.mark.parametrize(
    ("form", "more"),
    [
        ("block", {"weight_scale_method": "block", "weight_scale_semantics": "inverse"}),
        ("tensor", {"weight_scale_method": "tensor", "weight_scale_semantics": "inverse"}),
        ("block", {"rotation_config": {"block_size": 32}}),
    ],
    ids=["divided-blocks", "divided-tensors", "rotated"],
)
def test_the_same_planes_with_another_meaning_are_never_decoded(plain, tmp_path, form, more, carry):
    tensors, config = quantized_by_transformers(plain, form)
    config["quantization_config"] |= more
    release = write_folder(tmp_path / "release", tensors, config)
    assert_same_bits(converted(release, tmp_path / "kept", carry=carry), release)
    with pytest.raises(reloom.Error, match="cannot decode"):
        converted(release, tmp_path / "decoded", quant="none", carry=carry)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{QUERIES}_scale_inv": None}, f"{QUERIES}_scale_inv"),
        ({f"{QUERIES}_scale_inv": torch.ones(2, 2)}, "fp8-tensor"),
        ({f"{QUERIES}_scale": torch.ones(())}, f"{QUERIES}_scale"),
    ],
    ids=["missing", "blocks", "twice"],
)
def test_bad_scales_of_whole_tensors(run, plain, tmp_path, changes, words):
    release = write_folder(tmp_path / "release", *quantized_by_transformers(plain, "tensor"))
    folders.edit_tensors(release, changes)
    command = ["convert", release, tmp_path / "out", "--to", "hf"]
    folders.assert_refused(run, tmp_path, *command, naming=[words])


@pytest.mark.parametrize(
    ("quant", "words"),
    [
        ("fp8-block:channel", "fp8-channel"),
        ("fp8-block:block=2048x128", "1024"),
        ("fp8-block:asymmetric", "asymmetric"),
        ("fp8-tensor:fp8,group=32", "no choice of block"),
        ("fp8-channel:fp8", "compressed-tensors"),
    ],
)
def test_options_that_do_not_apply(run, plain, tmp_path, quant, words):
    command = ["convert", plain, tmp_path / "out", "--to", "hf", "--quant", quant]
    folders.assert_refused(run, tmp_path, *command, naming=[words])
