"""DeepSeek-V4 as it is released: MXFP4 experts among FP8 blocks, or FP8 alone in the base."""

import dataclasses
import re
import shutil

import pytest
import torch

import reloom
from judges import family_models, folders, patches, quantizers
from judges.families.latent import CASES
from judges.family_models import load, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors

SETTINGS = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
# What vLLM's model of it expects to be quantized.
QUANTIZED = re.compile(r"(attn\.(wq_[ab]|wkv|wo_[ab]|indexer\.wq_b)|\.w[123]|\.[eh]_proj)\.weight$")
IN_F32 = re.compile(r"hc_|attn_sink|\.ape|gate\.bias")
EXPERT = "layers.1.ffn.experts.2.w2"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The queries are two blocks high, and the experts' rows are one and two blocks long."""
    home = tmp_path_factory.mktemp("plain")
    case = next(case for case in CASES if case.name == "deepseek-v4")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 64, "n_routed_experts": 4}
    built = family_models.build(dataclasses.replace(case, config=case.config | sizes), home)
    tensors = {
        name: each.bfloat16() if each.is_floating_point() and not IN_F32.search(name) else each
        for name, each in read_tensors(built.folder).items()
    }
    return write_folder(home / "bf16", tensors, read_config(built.folder) | {"dtype": "bfloat16"})


def planes_of(name, tensor, experts):
    if experts == "fp4" and ".experts." in name:
        blocks, scales = quantizers.encode_mxfp4(tensor)
        return blocks.flatten(-2).view(torch.int8), scales.view(torch.float8_e8m0fnu)
    scales = quantizers.encode_fp8(tensor)[1].log2().ceil().exp2()
    codes = tensor / quantizers.decode_fp8(torch.ones_like(tensor), scales)
    dtype = torch.float8_e8m0fnu if experts == "fp4" else torch.float32
    return codes.to(torch.float8_e4m3fn), scales.to(dtype)


@pytest.fixture(scope="module", params=["fp4", "fp8"])
def release(request, plain, tmp_path_factory):
    tensors = read_tensors(plain)
    for name in list(filter(QUANTIZED.search, tensors)):
        planes = planes_of(name, tensors[name], request.param)
        tensors[name], tensors[name.replace(".weight", ".scale")] = planes
    config = read_config(plain) | {"quantization_config": SETTINGS, "expert_dtype": request.param}
    return write_folder(tmp_path_factory.mktemp(request.param) / "release", tensors, config)


def converted(source, folder, layout="hf", **options):
    return reloom.convert(source, folder, layout, fsync=False, **options).path


def signature(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read_tensors(folder).items()}


def assert_decoded_alike(folder, out):
    expected = load(folder).state_dict()
    assert_same_bits(load(converted(folder, out, dtype="f32")).state_dict(), expected)
    assert not {"expert_dtype", "quantization_config"} & read_config(out).keys()
    return expected


def test_it_is_decoded_as_transformers_does_and_kept(release, tmp_path):
    assert not reloom.open(release).describe().get("carried")
    assert_decoded_alike(release, tmp_path / "f32")
    assert_same_bits(converted(release, tmp_path / "kept"), release)
    for key in ("expert_dtype", "quantization_config"):
        assert read_config(tmp_path / "kept")[key] == read_config(release)[key]


def test_it_is_written_in_its_released_form(plain, release, tmp_path):
    experts = read_config(release)["expert_dtype"]
    quant = "mxfp4" if experts == "fp4" else "fp8-block:deepseek-v4"
    out = converted(plain, tmp_path / "out", quant=quant)
    assert signature(out) == signature(release)
    assert read_config(out)["expert_dtype"] == experts
    assert read_config(out)["quantization_config"].items() >= SETTINGS.items()

    found, theirs = assert_decoded_alike(out, tmp_path / "f32"), load(release).state_dict()
    for name, exact in load(plain).state_dict().items():
        errors = [(each[name] - exact).double().norm() for each in (found, theirs)]
        assert errors[0] <= errors[1] * (1 + 1e-6), name


def test_engines_are_told_that_the_experts_are_not_fp4(plain, tmp_path):
    assert (
        read_config(converted(plain, tmp_path / "out", quant="fp8-block"))["expert_dtype"] == "fp8"
    )


def test_it_comes_back_from_megatron_byte_for_byte(release, tmp_path):
    trained = converted(release, tmp_path / "bf16", dtype="bf16")
    run = converted(trained, tmp_path / "run", "megatron-bridge")
    shutil.rmtree(next(tmp_path.glob("run/iter_*/hf")))
    out = converted(run, tmp_path / "out", like=release)
    assert_same_bits(out, release)
    for key in ("expert_dtype", "quantization_config"):
        assert read_config(out)[key] == read_config(release)[key]

    out = converted(run, tmp_path / "plain", config=release)
    assert_same_bits(out, trained)
    assert not {"expert_dtype", "quantization_config"} & read_config(out).keys()


def test_a_patch_keeps_its_codes_or_decodes_them(release, tmp_path):
    wide = converted(release, tmp_path / "bf16", dtype="bf16")
    later = patches.trained(wide, tmp_path / "later", 0.5)
    for number, new in enumerate([later, converted(later, tmp_path / "coded", like=release)]):
        patch = reloom.diff(release, new, tmp_path / f"{number}.patch").path
        out = converted(release, tmp_path / str(number), patch=patch)
        assert_same_bits(out, new)
        assert read_config(out).get("expert_dtype") == read_config(new).get("expert_dtype")


def test_a_restored_prediction_layer_has_its_settings(release, tmp_path):
    torch.save(dict(reloom.open(release).tensors("transformers", dtype="bf16")), tmp_path / "a.pt")
    on_opening = converted(tmp_path / "a.pt", tmp_path / "opened", like=release)
    alone = reloom.open(tmp_path / "a.pt", config=release / "config.json")
    for out in (on_opening, alone.save(tmp_path / "saved", "hf", like=release).path):
        assert_same_bits(out, release)
        for key in ("compress_ratios", "num_nextn_predict_layers"):
            assert read_config(out)[key] == read_config(release)[key]


def test_verify_and_the_forward_pass_see_its_values(release, tmp_path):
    exact = converted(release, tmp_path / "f32", dtype="f32")
    assert reloom.verify(release, exact).same
    assert reloom.open(release).fingerprint() == reloom.open(exact).fingerprint()
    expected = family_models.expected_of(load(release))
    expected.assert_logits(reloom.open(release).logits(expected.input_ids))


def test_it_is_decoded_without_its_family_too(release, tmp_path):
    trained = converted(release, tmp_path / "carried", dtype="bf16", carry=True)
    assert_same_bits(load(trained).state_dict(), load(release).state_dict())
    assert_same_bits(converted(trained, tmp_path / "out", like=release, carry=True), release)


@pytest.mark.parametrize(
    "scale", [None, torch.ones(64, 2).to(torch.float8_e8m0fnu)], ids=["lost", "misfit"]
)
def test_an_experts_bad_scale_is_named(run, release, tmp_path, scale):
    broken = folders.copy(release, tmp_path / "broken")
    folders.edit_tensors(broken, {f"{EXPERT}.scale": scale})
    command = ["convert", broken, tmp_path / "out", "--to", "hf"]
    folders.assert_refused(run, tmp_path, *command, naming=[f"{EXPERT}.", "scale"])
