"""`verify` takes what llm-compressor writes for a rounding, and sees training through it."""

import compressor_runs
import datasets
import pytest
import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.awq import AWQModifier
from llmcompressor.modifiers.quantization import GPTQModifier

import reloom
from judges.faults import Stored, fine_tuned
from judges.tokenizer import save_tokenizer

PRESETS = [
    "W4A16",
    "W4A16_ASYM",
    "W8A8",
    "FP8_BLOCK",
    "FP8_DYNAMIC",
    "NVFP4A16",
    "MXFP4A16",
    "MXFP8",
]


def causes(*pair):
    return {finding.cause for finding in reloom.verify(*pair).findings}


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    model = fine_tuned(Stored.read(tiny("llama")), 0.05)
    return model.write(tmp_path_factory.mktemp("tuned") / "model")


@pytest.mark.parametrize("preset", PRESETS)
def test_rounding_to_nearest(tiny, released, tuned, preset):
    for name in compressor_runs.MODELS:
        assert reloom.verify(released(name, preset))
        assert causes(released(name, preset), tiny(name)) == {"rounded"}
    assert causes(released("llama", preset), tuned) == {"changed"}


@pytest.mark.parametrize(("preset", "quant"), [("W4A16", "int4"), ("NVFP4A16", "nvfp4")])
def test_two_encoders_round_one_model(tiny, released, preset, quant, tmp_path):
    reloom.convert(tiny("llama"), tmp_path / "ours", "hf", quant=quant, fsync=False)
    assert causes(tmp_path / "ours", released("llama", preset)) == {"rounded"}


@pytest.mark.parametrize(
    ("modifier", "scheme", "how"),
    [(GPTQModifier, "W4A16", "errors compensated"), (AWQModifier, "W4A16_ASYM", "that cancel")],
)
def test_calibrated_methods(tiny, tuned, tmp_path, monkeypatch, modifier, scheme, how):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # It needs a GPU.
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.bfloat16)
    tokens = torch.randint(104, (8, 32), generator=torch.Generator().manual_seed(0)).tolist()
    data = datasets.Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * 32] * 8})
    save_tokenizer(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    recipe = modifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=data,
        recipe=recipe,
        num_calibration_samples=8,
    )
    model.save_pretrained(tmp_path, save_compressed=True)
    findings = reloom.verify(tmp_path, tiny("llama")).findings
    assert {finding.cause for finding in findings} == {"rounded"}, findings
    assert any(how in finding.detail for finding in findings)
    assert "rounded" not in causes(tmp_path, tuned)
