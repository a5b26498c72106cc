"""examples/lens_plots.py: its three tables against plain transformers, and its picture."""

import runpy
import sys
from pathlib import Path

import matplotlib.image
import pytest
import torch

import reloom.lens
from judges.lens_bridge import LAYER, Plain, assert_close, hf_reference

EXAMPLE = str(Path(__file__).resolve().parents[3] / "examples/lens_plots.py")
pytestmark = pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "qwen3-moe"])


def test_the_tables(name):
    example, reference = runpy.run_path(EXAMPLE), hf_reference(name)
    tokens = reference.input_ids[:1]
    plain = Plain(type(reference)(reference.folder, tokens, reference.logits[:1]))
    model = reloom.lens.load(reference.folder, dtype="f32")
    _, cache = model.run_with_cache(tokens)

    output = plain.model(tokens, output_hidden_states=True)
    early = plain.model.lm_head(plain.model.model.norm(output.hidden_states[1]))[0].log_softmax(-1)
    expected = early[torch.arange(len(early)), output.logits[0].argmax(-1)]
    assert_close(example["logit_lens"](model, cache)[0], expected)

    share = plain.weights[plain.chosen == plain.busiest].sum() / tokens.numel()
    assert_close(example["routing"](model, cache)[LAYER, plain.busiest], share)

    # Scaling an expert's output is scaling its last matrix and bias.
    output.logits[0, -1].log_softmax(-1).max().backward()
    effects = plain.parts(plain.busiest, of=lambda p: p.data * p.grad)["hook_out"]
    expected = sum(effect.sum() for effect in effects)
    assert expected.abs() > 1e-3
    assert_close(example["attribution"](model, tokens)[LAYER, plain.busiest], expected)


def test_the_picture(name, tmp_path, monkeypatch):
    words = [hf_reference(name).folder, tmp_path / "plots.png", "--ids", 5, 9, 2, 7]
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, words)])
    runpy.run_path(EXAMPLE, run_name="__main__")
    picture = matplotlib.image.imread(tmp_path / "plots.png")
    assert picture.shape[:2] == (256, 960)
    assert picture.std() > 0.1
