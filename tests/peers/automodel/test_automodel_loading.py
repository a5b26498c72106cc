"""Automodel computes the reference's logits from what Reloom gives it."""

from pathlib import Path

import pytest
from torch.distributed.tensor import Shard

import reloom
from judges.hf_models import TOLERANCE, reference_of
from judges.mtp_models import make_mtp_reference
from judges.tensors import assert_same_bits, read_tensors

FIXTURES = Path(__file__).parents[2] / "fixtures"


def assert_reference_logits(logits, expected):
    assert (logits - expected.logits).abs().max() < TOLERANCE


def resumed(launch, source, expected, step, **case):
    reloom.convert(source, step, "automodel")
    for logits in launch("resume", ids=expected.input_ids, step=step, **case):
        assert_reference_logits(logits, expected)


@pytest.mark.parametrize(
    ("name", "ep", "layout"),
    [
        ("gpt-oss", 1, "hf"),
        ("gpt-oss-square", 2, "megatron"),
        ("qwen3-moe-mixed", 1, "megatron"),
        ("qwen3-moe-square", 2, "hf"),
    ],
)
def test_the_checkpointer_resumes(launch, reference, tmp_path, name, ep, layout):
    expected = reference(name, seed=1)
    reloom.convert(expected.folder, tmp_path / layout, layout)
    case = {"folder": reference(name).folder, "ep": ep, "recompute": True}
    resumed(launch, tmp_path / layout, expected, tmp_path / "step", **case)


def test_a_save_with_multi_token_prediction(launch, tmp_path):
    """Automodel has no such layer in these families: it loads past one, and saves none."""
    expected = make_mtp_reference(tmp_path / "base", "glm-4.5")
    resumed(launch, expected.folder, expected, tmp_path / "step", folder=expected.folder)
    reloom.convert(tmp_path / "step", tmp_path / "back", "hf")
    assert_same_bits(tmp_path / "back", expected.folder)

    launch("save", out=tmp_path / "run", folder=expected.folder)
    report = reloom.convert(tmp_path / "run", tmp_path / "out", "hf", config=expected.folder)
    assert any("optimizer state" in note for note in report.notes)
    found, stored = read_tensors(tmp_path / "out"), read_tensors(expected.folder)
    assert_same_bits(*({k: v.float() for k, v in each.items()} for each in (found, stored)))


def test_the_checkpointer_resumes_from_mxfp4(launch, tmp_path):
    source = FIXTURES / "hf/gpt-oss-mxfp4-square"
    # Automodel builds the model from this copy, whose weights are then erased.
    reloom.convert(source, tmp_path / "start", "hf", quant="none")
    resumed(
        launch, source, reference_of(source), tmp_path / "step", folder=tmp_path / "start", ep=2
    )


@pytest.mark.parametrize("name", ["gpt-oss-square", "qwen3-moe-mixed"])
@pytest.mark.parametrize("world", [2, 4])
def test_live_shards_are_filled(launch, reference, name, world):
    expected = reference(name, seed=1)
    case = {"folder": reference(name).folder, "ep": 2, "recompute": True}
    for rank in launch("load_live", world, ids=expected.input_ids, source=expected.folder, **case):
        assert_reference_logits(rank["logits"], expected)
        assert rank["placements"].get("ep") == Shard(0)
        assert rank["placements"].get("ep_shard") == (Shard(1) if world == 4 else None)
