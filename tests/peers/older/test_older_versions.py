"""megatron-core 0.15 and transformers 4.57 read what Reloom writes."""

import importlib.metadata
import os
import subprocess
from pathlib import Path

import pytest

from judges.hf_models import assert_transformers_agrees, make_reference, stored_reference
from judges.megatron import ONE_RANK, Load, assert_megatron_agrees, spread
from judges.tensors import edit_config, read_config

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"


def convert(source, out, layout):
    command = [os.environ["RELOOM_COMMAND"], "convert", source, out, "--to", layout]
    subprocess.run(command, check=True)
    return out


def test_these_are_the_older_versions():
    assert importlib.metadata.version("megatron-core").startswith("0.15.")
    assert importlib.metadata.version("transformers").startswith("4.57.")


@pytest.mark.parametrize(
    ("name", "layout", "per_layer"),
    [
        ("gpt-oss", "megatron", False),
        ("gpt-oss-square", "slime", True),
        ("gpt-oss-half", "megatron", False),
        ("qwen3-moe", "megatron", False),
        ("qwen3-moe-half", "slime", True),
        ("qwen3-moe-mixed", "megatron", True),
        ("llama", "megatron", False),
        ("qwen2", "slime", False),
        ("qwen3-tied", "megatron", False),
    ],
)
def test_megatron_core_loads_it(tmp_path, name, layout, per_layer):
    reference = make_reference(tmp_path / "hf", name)
    out = convert(reference.folder, tmp_path / "out", layout)
    for parallel in (ONE_RANK, spread(reference)):
        assert_megatron_agrees([Load(out, reference, {"per_layer_keys": per_layer})], parallel)


def test_megatron_core_loads_decoded_mxfp4(tmp_path):
    home = FIXTURES / "hf/gpt-oss-mxfp4-square"
    reference = stored_reference(home / "expected", home / "logits.safetensors")
    assert_megatron_agrees([Load(convert(home, tmp_path / "out", "megatron"), reference)])


def respell_as_transformers_5(folder):
    config = read_config(folder)
    rope = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    new = {"rope_parameters": rope | (config.get("rope_scaling") or {})}
    if "num_experts" in config:
        new["num_local_experts"] = config["num_experts"]
    edit_config(folder, remove=["rope_theta", "rope_scaling", "num_experts"], **new)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe", "llama", "qwen2", "qwen3-tied"])
def test_transformers_reads_the_config_of_a_newer_source(tmp_path, name):
    reference = make_reference(tmp_path / "hf", name)
    respell_as_transformers_5(reference.folder)
    # Given the source itself, this version falls back on its defaults.
    with pytest.raises((AssertionError, RuntimeError)):
        assert_transformers_agrees(reference.folder, reference)
    assert_transformers_agrees(convert(reference.folder, tmp_path / "out", "hf"), reference)


@pytest.mark.parametrize("name", ["gptoss_square_ep2", "qwen3moe_tp2_pp2_ep2"])
@pytest.mark.parametrize("source", ["hf", "megatron"])
def test_transformers_reads_what_newer_software_saved(tmp_path, name, source):
    home = FIXTURES / "megatron" / name
    assert "rope_parameters" in read_config(home / "hf")
    out = convert(home / source, tmp_path / "out", "hf")
    assert_transformers_agrees(out, stored_reference(out, home / "hf_logits.safetensors"))
