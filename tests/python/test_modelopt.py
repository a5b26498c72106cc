"""ModelOpt's dialect, and its hf_quant_config.json. tests/peers/modelopt has the real writer."""

import json

import pytest
import torch

import reloom
from judges import folders, fp4
from judges.hf_models import MODELS, random_model
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

FILE = "hf_quant_config.json"
Q = "model.layers.0.self_attn.q_proj"
CARRY = pytest.mark.parametrize("carry", [False, True], ids=["family", "carried"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 96, "head_dim": 32}
    sizes |= {"num_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    random_model(MODELS["qwen3-moe"] | sizes).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def release(model, tmp_path):
    return fp4.save_modelopt(model, tmp_path / "release")


def converted(source, folder, to="hf", **options):
    reloom.convert(source, folder, to, fsync=False, **options)
    return folder


def says_nothing(folder):
    return not list(folder.rglob(FILE)) and "quantization_config" not in read_config(folder)


@CARRY
def test_a_release_with_only_its_own_file_is_decoded_and_the_file_stays(release, tmp_path, carry):
    out = converted(release, tmp_path / "out", dtype="f32", quant="none", carry=carry)
    assert_same_bits(out, fp4.decoded(read_tensors(release), "modelopt"))
    assert says_nothing(out)


@CARRY
def test_a_copy_keeps_the_calibration_and_states_the_settings_both_ways(release, tmp_path, carry):
    first = converted(release, tmp_path / "first", carry=carry)
    stated = read_config(first)["quantization_config"]
    assert (stated["quant_method"], stated["quant_algo"]) == ("modelopt", "NVFP4")
    assert stated["kv_cache_scheme"] == {"dynamic": False, "num_bits": 8, "type": "float"}
    (first / FILE).unlink()
    second = converted(first, tmp_path / "second", carry=carry)
    assert_same_bits(second, release)
    assert fp4.read_modelopt_file(second) == fp4.read_modelopt_file(release)


@CARRY
def test_the_file_never_describes_another_encoding(release, tmp_path, carry):
    options = {"carry": carry, "quant_only": ["*_proj"]} if carry else {}
    out = converted(release, tmp_path / "out", quant="mxfp8:modelopt", **options)
    stated = fp4.read_modelopt_file(out)["quantization"]
    assert (stated["quant_algo"], stated["kv_cache_quant_algo"]) == ("MXFP8", None)
    assert not [name for name in read_tensors(out) if name.endswith(("input_scale", "k_scale"))]
    assert not (converted(release, out, quant="nvfp4", overwrite=True, **options) / FILE).exists()


def test_without_calibration_only_the_weights_are_declared(model, tmp_path):
    out = converted(model, tmp_path / "out", quant="nvfp4:modelopt")
    stated, settings = (
        fp4.read_modelopt_file(out)["quantization"],
        read_config(out)["quantization_config"],
    )
    assert {"lm_head", "model.layers.0.mlp.gate"} <= set(stated["exclude_modules"])
    assert stated.pop("exclude_modules") == settings["ignore"]
    assert stated == {"quant_algo": "W4A16_NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
    assert "input_activations" not in settings["config_groups"]["group_0"]


def test_a_scheme_that_needs_calibration_is_refused(run, model, tmp_path):
    for quant in ("fp8-tensor:modelopt", "nvfp4:modelopt,static"):
        arguments = ["convert", model, tmp_path / "out", "--to", "hf", "--quant", quant]
        folders.assert_refused(run, tmp_path, *arguments, naming=["calibration", "--like"])


def test_through_megatron_and_back_like_the_release(release, tmp_path):
    megatron = converted(release, tmp_path / "megatron", "megatron")
    assert not list(megatron.rglob(FILE))
    out = converted(megatron, tmp_path / "out", like=release)
    assert_same_bits(out, release)
    assert fp4.read_modelopt_file(out) == fp4.read_modelopt_file(release)


def test_a_stale_file_beside_plain_weights_is_ignored(model, release, tmp_path):
    folders.write_shards(release, read_tensors(model))
    out = converted(release, tmp_path / "out")
    assert_same_bits(out, model)
    assert says_nothing(out)


@CARRY
def test_each_layer_of_a_mix_is_read_as_listed(model, tmp_path, carry):
    plain = read_tensors(model)
    tensors = plain | fp4.in_nvfp4({k: v for k, v in plain.items() if ".experts." in k}, "modelopt")
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    for letter in "qkvo":
        module = f"model.layers.0.self_attn.{letter}_proj"
        matrix = plain[f"{module}.weight"].float()
        scales = (matrix.abs().amax(1) if letter == "o" else matrix.abs().max()) / 448
        tensors[f"{module}.weight"] = (matrix / scales.reshape(-1, 1)).to(fp4.E4M3)
        tensors[f"{module}.weight_scale"] = scales
        layers[module] = {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN" if letter == "o" else "FP8"}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    release = fp4.save_modelopt(model, tmp_path / "release", tensors, **mixed)
    out = converted(release, tmp_path / "out", dtype="f32", quant="none", carry=carry)
    assert_same_bits(out, fp4.decoded(tensors, "modelopt"))
    assert_same_bits(converted(out, tmp_path / "again", like=release, carry=carry), release)


@CARRY
@pytest.mark.parametrize(
    ("settings", "beside"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "pre_quant_scale"),
        ({"quant_algo": "NVFP4_SVD"}, "svdquant_lora_a"),
        ({"pre_quant_scale": True}, "pre_quant_scale"),
        ({}, "pre_quant_scale"),
    ],
)
def test_what_changes_the_weights_meaning_is_copied_and_never_decoded(
    run, model, tmp_path, carry, settings, beside
):
    release = fp4.save_modelopt(model, tmp_path / "release", **settings)
    folders.edit_tensors(release, {f"{Q}.{beside}": torch.rand(64)})
    out = converted(release, tmp_path / "out", carry=carry)
    assert_same_bits(out, release)
    assert fp4.read_modelopt_file(out) == fp4.read_modelopt_file(release)
    arguments = ["convert", release, tmp_path / "decoded", "--to", "hf", "--quant", "none"]
    folders.assert_refused(run, tmp_path, *arguments, *["--carry"] * carry, naming=[])


@CARRY
@pytest.mark.parametrize("plane", ["weight_scale", "weight_scale_2"])
def test_a_missing_scale_is_named(run, release, tmp_path, carry, plane):
    folders.edit_tensors(release, {f"{Q}.{plane}": None})
    arguments = ["convert", release, tmp_path / "out", "--to", "hf", *["--carry"] * carry]
    folders.assert_refused(run, tmp_path, *arguments, naming=[f"{Q}.{plane}"])


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "nvfp4"}},
        {"quant_algo": "NVFP4", "producer": {"name": "modelopt"}, "quant_library": "modelopt"},
    ],
)
def test_other_spellings_in_the_config(release, tmp_path, settings):
    (release / FILE).unlink()
    edit_config(release, quantization_config=settings)
    out = converted(release, tmp_path / "out", dtype="f32")
    assert_same_bits(out, fp4.decoded(read_tensors(release), "modelopt"))


@pytest.mark.parametrize(
    ("stated", "naming"),
    [
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ({"quant_algo": "NVFP4", "group_size": "many"}, "group_size"),
        ({"quant_algo": "NVFP4", "exclude_modules": "lm_head"}, "not a list"),
    ],
)
def test_a_malformed_file_is_named(run, release, tmp_path, stated, naming):
    (release / FILE).write_text(json.dumps({"quantization": stated}))
    folders.assert_refused(run, tmp_path, "inspect", release, naming=[FILE, naming])
