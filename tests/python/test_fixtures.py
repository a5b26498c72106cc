"""Checkpoints that other software wrote convert to their Hugging Face twins, bit for bit."""

import json

import pytest

from judges import folders
from judges.dcp import read_dcp
from judges.hf_models import assert_transformers_agrees, stored_reference
from judges.megatron import iteration_folder
from judges.tensors import assert_same_bits, read_config

MEGATRON = [
    "gptoss_h2i_tp2",
    "gptoss_mcore015",
    "gptoss_square_ep2",
    "gptoss_tp2_pp2_ep2",
    "qwen3moe_localspec_tp2_ep2",
    "qwen3moe_mcore015_singleton",
    "qwen3moe_optimizer_ep2",
    "qwen3moe_tp2_pp2_ep2",
]


def assert_is_twin(folder, home):
    assert_same_bits(folder, home / "hf")
    assert_transformers_agrees(folder, stored_reference(folder, home / "hf_logits.safetensors"))


def test_every_megatron_fixture_is_listed(fixtures):
    assert sorted(path.name for path in (fixtures / "megatron").iterdir()) == MEGATRON


@pytest.mark.parametrize("name", MEGATRON)
def test_megatron_to_twin(run, fixtures, tmp_path, name):
    home = fixtures / "megatron" / name
    run("convert", home / "megatron", tmp_path / "out", "--to", "hf", "--config", home / "hf")
    assert_is_twin(tmp_path / "out", home)
    run("verify", home / "megatron", home / "hf", "--config", home / "hf")


@pytest.mark.parametrize(
    "name", ["gptoss_square_ep2", "qwen3moe_localspec_tp2_ep2", "qwen3moe_tp2_pp2_ep2"]
)
def test_the_trainers_own_settings_suffice(run, fixtures, tmp_path, name):
    home = fixtures / "megatron" / name
    run("convert", home / "megatron", tmp_path / "out", "--to", "hf")
    assert_is_twin(tmp_path / "out", home)


def test_a_setting_that_args_lack_is_asked_for_and_can_be_given_alone(run, fixtures, tmp_path):
    home = fixtures / "megatron/gptoss_tp2_pp2_ep2"
    convert = ["convert", home / "megatron", tmp_path / "out", "--to", "hf"]
    folders.assert_refused(run, tmp_path, *convert, naming=["rope_scaling", "--config"])
    yarn = read_config(home / "hf")["rope_parameters"]
    del yarn["rope_theta"]
    (tmp_path / "yarn.json").write_text(json.dumps({"rope_scaling": yarn}))
    run(*convert, "--config", tmp_path / "yarn.json")
    assert_is_twin(tmp_path / "out", home)


@pytest.mark.parametrize("name", ["gptoss_h2i_tp2", "gptoss_square_ep2", "qwen3moe_tp2_pp2_ep2"])
def test_twin_to_the_tensors_that_megatron_saved(run, fixtures, tmp_path, name):
    home = fixtures / "megatron" / name
    run("convert", home / "hf", tmp_path / "out", "--to", "megatron")
    expected = read_dcp(iteration_folder(home / "megatron"))
    found = read_dcp(tmp_path / "out/release")
    assert_same_bits({key: found[key] for key in expected}, expected)


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("gpt-oss-mxfp4", "gpt-oss-mxfp4"),
        ("gpt-oss-mxfp4-square", "gpt-oss-mxfp4-square"),
        ("gpt-oss-original", "gpt-oss-mxfp4"),
    ],
)
@pytest.mark.parametrize(("quant", "expected"), [("keep", "."), ("none", "expected")])
def test_mxfp4_to_twin(run, fixtures, tmp_path, name, twin, quant, expected):
    out, home = tmp_path / "out", fixtures / "hf" / twin
    run("convert", fixtures / "hf" / name, out, "--to", "hf", "--quant", quant)
    assert_same_bits(out, home / expected)
    assert_transformers_agrees(out, stored_reference(out, home / "logits.safetensors"))


def test_openai_layout_equals_the_fixture(run, fixtures, tmp_path):
    run("convert", fixtures / "hf/gpt-oss-mxfp4", tmp_path / "out", "--to", "openai")
    assert_same_bits(tmp_path / "out", fixtures / "hf/gpt-oss-original")
    # OpenAI's loader rejects any key that it does not know.
    assert read_config(tmp_path / "out") == read_config(fixtures / "hf/gpt-oss-original")
