"""What torchtitan saves after real steps, against its own gathered weights and logits."""

import json

import pytest
import torch
from titan_jobs import PROMPT, Ranks, train
from titan_models import BY_NAME, TINY
from torchtitan.components.optim.ema import EMA

import reloom
from judges import family_models
from judges.tensors import assert_same_bits, read_tensors

THREE = Ranks(shard=3)


def assert_converts(home, source, step):
    out = home / f"out-{step}"
    report = reloom.convert(source, out, "hf", config=home / "base", fsync=False)
    expected = read_tensors(home / f"gathered-{step}")
    found = read_tensors(out)
    for name in [name for name in expected if name.endswith("tid2eid")]:
        found[name] = found[name].to(expected[name].dtype)  # Its adapter makes floats of these.
        del expected[name.replace("tid2eid", "bias")]  # A layer with a table does not read it.
    assert_same_bits(found, expected)
    return out, report


def assert_trained_logits(home, out):
    logits = family_models.logits_of(family_models.load(out), PROMPT[None])[0]
    torch.testing.assert_close(logits, torch.load(home / "logits.pt"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("tiny", TINY, ids=str)
def test_three_ranks(tiny, tmp_path):
    home = train(tiny, THREE, tmp_path)
    _, report = assert_converts(home, home / "run/checkpoint/step-1", 1)
    assert any("optimizer" in note for note in report.notes), report.notes
    out, report = assert_converts(home, home / "run", 2)
    assert any("step-2" in note for note in report.notes), report.notes
    assert_trained_logits(home, out)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("llama", Ranks(shard=3, tp=2)),
        ("llama-square-tied", Ranks(shard=2, replicate=2)),
        ("qwen3-moe", Ranks(shard=6, ep=2)),
        ("gpt-oss-square", Ranks(shard=2, tp=2, ep=2)),
    ],
    ids=str,
)
def test_other_meshes(name, ranks, tmp_path):
    home = train(BY_NAME[name], ranks, tmp_path)
    assert_converts(home, home / "run/checkpoint/step-1", 1)
    assert_trained_logits(home, assert_converts(home, home / "run", 2)[0])


@pytest.mark.parametrize("indexed", [False, True])
def test_a_last_save_in_safetensors(indexed, tmp_path):
    tiny = BY_NAME["llama"]
    if indexed:  # It then shares the tensors among files as the base model does.
        names = read_tensors(train(tiny, Ranks(), tmp_path / "first") / "gathered-1")
        files = {k: f"model-{1 + n % 2:05}-of-00002.safetensors" for n, k in enumerate(names)}
        (tmp_path / "base").mkdir()
        index = tmp_path / "base/model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": files}))
    home = train(tiny, THREE, tmp_path, last_save_in_hf=True)
    assert not (home / "run/checkpoint/step-2/.metadata").exists()
    assert_trained_logits(home, assert_converts(home, home / "run", 2)[0])


def test_a_moving_average_is_left_behind(tmp_path):
    home = train(
        BY_NAME["qwen3"], THREE, tmp_path, EMA.Config(decays=[0.5]), last_save_model_only=False
    )
    _, report = assert_converts(home, home / "run", 2)
    assert any("moving average" in note for note in report.notes), report.notes
