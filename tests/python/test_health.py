"""`verify` on one checkpoint."""

import json

import pytest
import torch

import reloom
from judges import dcp, faults, folders
from judges.faults import DOWN, GATE, UP, named
from judges.megatron import iteration_folder
from judges.tensors import bits

one_of_each_family = pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe"])


@pytest.fixture
def findings(run, tmp_path):
    """The details that the command gives for a faulty model, by (parameter, cause)."""

    def findings(model, *args):
        result = run("verify", model.write(tmp_path / "model"), "--json", *args, code=1)
        verdict = json.loads(result.stdout)
        assert (verdict["same"], verdict["logits"]) == (False, None)
        return {(f["parameter"], f["cause"]): f["detail"] for f in verdict["findings"]}

    return findings


def test_what_the_real_stacks_wrote_is_sound(run, fixtures):
    for folder in (fixtures / "hf").iterdir():
        if folder.name.startswith("automodel"):
            folder /= "safetensors-ep2-shard2"
        assert run("verify", folder).stdout.startswith("Sound")
    for home in (fixtures / "megatron").iterdir():
        assert reloom.verify(home / "megatron", config=home / "hf") == reloom.Verdict(True, [])


@pytest.mark.parametrize(
    ("name", "key", "parameters"),
    [
        ("gpt-oss", "mlp.experts.gate_up_proj", [GATE, UP]),
        ("gpt-oss", "self_attn.sinks", ["attention.sinks"]),
        ("qwen3-moe", "mlp.experts.10.down_proj.weight", [DOWN]),
    ],
)
def test_a_missing_tensor(findings, name, key, parameters):
    model = faults.base(name)
    del model.tensors[f"model.layers.1.{key}"]
    found = findings(model)
    assert found.keys() == {(f"layers.1.{parameter}", "missing") for parameter in parameters}
    assert all(key in detail for detail in found.values())


def test_missing_scales(findings):
    model = faults.quantized(faults.base("gpt-oss"))
    del model.tensors["model.layers.0.mlp.experts.down_proj_scales"]
    assert findings(model).keys() == {("layers.0.experts.down", "missing")}


@one_of_each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite(findings, value, dtype, name):
    model = faults.base(name).map(lambda _, tensor: tensor.to(dtype))
    model.views((GATE, UP), 1, 3)[1]["weight"][-1, -1] = value
    assert findings(model).keys() == {("layers.1.experts.up", "non_finite")}


def test_the_mxfp4_scale_that_means_nan(findings):
    model = faults.quantized(faults.base("gpt-oss"))
    model.views((DOWN,), 0, 1)[0]["scales"][7, 1] = 255
    assert findings(model).keys() == {("layers.0.experts.down", "non_finite")}


@pytest.mark.parametrize(
    ("name", "packed"), [("gpt-oss", False), ("gpt-oss", True), ("qwen3-moe", False)]
)
def test_one_expert_of_zeros(findings, name, packed):
    model = faults.quantized(faults.base(name)) if packed else faults.base(name)
    model.views((GATE, UP), 1, 2)[0]["weight"].zero_()
    [(finding, detail)] = findings(model).items()
    assert finding == ("layers.1.experts.gate", "all_zero")
    assert "expert 2" in detail


def test_zeros_of_either_sign_but_not_nearly_all_zeros(findings):
    model = faults.base("gpt-oss")
    model.tensors["lm_head.weight"] *= 0
    model.tensors["model.embed_tokens.weight"].view(-1)[:-1] = 0
    assert findings(model).keys() == {("head", "all_zero")}


def test_a_bias_of_zeros(findings):
    model = faults.base("gpt-oss")
    model.tensors["model.layers.0.mlp.experts.down_proj_bias"].zero_()
    assert findings(model).keys() == {("layers.0.experts.down.bias", "all_zero")}


def test_a_transposed_shape_is_named_but_not_converted(run, tmp_path):
    model, expected = faults.broken(faults.base("gpt-oss"), "down-shape")
    folder = model.write(tmp_path / "model")
    assert named(reloom.verify(folder).findings) == expected
    assert "--like BASE" in run("verify", folder, code=1).stdout
    args = ["convert", folder, tmp_path / "out", "--to", "hf"]
    folders.assert_refused(run, tmp_path, *args, naming=["down_proj", "shape"])


def test_a_flipped_bit_is_an_error(run, fixtures, tmp_path):
    home = fixtures / "megatron/gptoss_square_ep2"
    saved = iteration_folder(folders.copy(home / "megatron", tmp_path / "model"))
    key = "decoder.layers.mlp.experts.experts.linear_fc2.weight"
    tail = bits(dcp.read_dcp(saved)[key])[-32:].numpy().tobytes()
    [shard] = [file for file in saved.glob("*.distcp") if tail in file.read_bytes()]
    shard.write_bytes(shard.read_bytes().replace(tail, bytes([tail[0] ^ 1]) + tail[1:]))
    repair = ["repair", saved, tmp_path / "out", "--like", home / "hf"]
    for args in [["verify", saved], ["verify", home / "hf", saved], repair]:
        folders.assert_refused(run, tmp_path, *args, naming=[shard.name, key, "CRC"])
