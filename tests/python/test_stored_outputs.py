"""What an earlier Reloom wrote opens whole: every weight, every setting and every carried file."""

import json
import shutil

import pytest

import reloom
from judges.tensors import assert_same_bits, read_config, read_tensors

OUTPUTS = {
    "deepseek-v3-mtp": ["automodel", "hf", "hf-fp8", "megatron", "megatron-bridge", "slime"],
    "glm-4.5-mtp": ["hf", "megatron"],
    "gpt-oss": [
        "automodel",
        "hf",
        "hf-mxfp4",
        "hooked",
        "megatron-bridge",
        "megatron-per-layer",
        "megatron-stacked",
        "openai",
        "slime",
    ],
    "kimi-k2": ["megatron", "megatron-bridge"],
    "llama": ["megatron-f32", "megatron-per-layer", "megatron-stacked", "slime-per-layer"],
    "mixtral": ["megatron"],
    "qwen3-moe": [
        "automodel",
        "hf-fp8",
        "hf-shards",
        "megatron-per-layer",
        "megatron-stacked",
        "slime",
        "slime-stacked",
    ],
}
FOLDERS = [f"{model}/{name}" for model, names in OUTPUTS.items() for name in ["source", *names]]
# The folder that holds each lossy output's tensors under Hugging Face's names.
QUANTIZED = {"hf-fp8": "hf-fp8", "hf-mxfp4": "hf-mxfp4", "openai": "hf-mxfp4"}
MTP_LAYER = "model.layers.2."


@pytest.fixture(scope="module")
def stored(fixtures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(fixtures / "written-by-9af83e8.tar.xz", folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def fingerprints(stored):
    return json.loads((stored / "fingerprints.json").read_text())


def test_every_stored_folder_is_listed(fingerprints):
    assert sorted(fingerprints) == sorted(FOLDERS)


@pytest.mark.parametrize("name", FOLDERS)
def test_it_is_sound_and_has_its_fingerprint(stored, fingerprints, name):
    assert reloom.open(stored / name).fingerprint() == fingerprints[name]
    assert reloom.verify(stored / name).findings == []


@pytest.mark.parametrize("name", FOLDERS)
def test_it_converts_to_its_source(stored, tmp_path, name):
    folder, out = stored / name, tmp_path / "out"
    source = folder.with_name("source")
    dtype = "bf16" if folder.name == "megatron-f32" else None
    reloom.convert(folder, out, "hf", dtype=dtype, fsync=False)

    twin = folder.with_name(QUANTIZED.get(folder.name, "source"))
    tensors, config = read_tensors(twin), read_config(twin)
    if "mtp" in name and not folder.name.startswith(("hf", "source")):  # It was left behind.
        tensors = {key: value for key, value in tensors.items() if not key.startswith(MTP_LAYER)}
        config["num_nextn_predict_layers"] = 0
    assert_same_bits(out, tensors)
    assert read_config(out) == config
    for file in source.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            assert (out / file.name).read_bytes() == file.read_bytes()


def test_mixtral_for_automodel_under_the_released_names(fixtures, tmp_path):
    archive = fixtures / "mixtral-automodel-released-names.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    reloom.convert(tmp_path / "automodel", tmp_path / "out", "hf", fsync=False)
    assert_same_bits(tmp_path / "out", tmp_path / "source")
