"""llm-compressor's releases come back byte for byte, and transformers loads their fine-tunes."""

import compressor_runs
import pytest
import torch

import reloom
from judges import releases
from judges.tensors import assert_same_bits, read_config

PRESETS = ["FP8_BLOCK", "FP8_DYNAMIC", "W4A16", "W4A16_ASYM", "W8A16", "W8A8", "NVFP4A16"]
PRESETS += ["MXFP4A16", "MXFP8A16"]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", compressor_runs.MODELS)
def test_a_release_returns_through_megatron(released, tmp_path, name, preset):
    release = released(name, preset)
    start = releases.decoded(release, tmp_path / "start")
    reloom.convert(start, tmp_path / "megatron", "megatron", fsync=False)
    out = reloom.convert(tmp_path / "megatron", tmp_path / "out", "hf", like=release).path
    assert_same_bits(out, release)
    assert read_config(out)["quantization_config"] == read_config(release)["quantization_config"]


def loss_of(model):
    return model(compressor_runs.PROMPT, labels=compressor_runs.PROMPT).loss


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16"])
def test_a_fine_tune_loads_and_has_learnt(released, tmp_path, preset):
    release = released("llama", preset)
    model = compressor_runs.load(releases.decoded(release, tmp_path / "start"))
    # Only what is quantized learns, so that nothing else can carry the update.
    matrices = [p for name, p in model.named_parameters() if name.endswith("proj.weight")]
    optimizer, before = torch.optim.Adam(matrices, lr=3e-3), loss_of(model).item()
    for _ in range(15):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    after = loss_of(model).item()
    assert after < before / 2
    model.save_pretrained(tmp_path / "tuned")

    report = reloom.convert(tmp_path / "tuned", tmp_path / "out", "hf", like=release)
    assert compressor_runs.signature(report.path) == compressor_runs.signature(release)
    assert loss_of(compressor_runs.load(report.path)).item() < after + 0.1 * (before - after)
    assert all(0.8 < entry.survived < 1.1 for entry in report.quantization), report.quantization
