"""What Automodel trains, Reloom exports from its memory and from its files."""

import pytest
import torch

import reloom
from judges.hf_models import load_model
from judges.tensors import assert_same_bits
from judges.tokenizer import chat_words, save_tokenizer

STEPS = 50
# Automodel wraps whole blocks under expert parallelism, and otherwise `mlp` and its siblings.
CASES = [
    ("gpt-oss", 1, "model.layers.1.mlp"),
    ("gpt-oss-square", 2, "model.layers.1"),
    ("qwen3-moe-mixed", 1, "model.layers.1.mlp"),
    ("qwen3-moe-mixed", 2, "model.layers.1"),
]


@torch.no_grad()
def largest_kl(logits, folder, ids):
    ours, theirs = (x.double().log_softmax(-1) for x in (logits, load_model(folder)(ids).logits))
    return (ours.exp() * (ours - theirs)).sum(-1).max().item()


@pytest.mark.parametrize(("name", "ep", "wrapped"), CASES)
def test_transformers_reloads_what_was_trained(launch, reference, tmp_path, name, ep, wrapped):
    start = reference(name)
    # Automodel consolidates into the dtypes of the checkpoint that it started from.
    load_model(start.folder).save_pretrained(tmp_path / "start")
    save_tokenizer(tmp_path / "start")
    case = {"folder": tmp_path / "start", "ep": ep, "recompute": True}
    ranks = launch("train_and_export", ids=start.input_ids, out=tmp_path, steps=STEPS, **case)
    for rank in ranks:
        assert wrapped in rank["wrapped"]
        assert ("ep" in rank["placements"]) == (ep > 1)
        assert rank["losses"][-1] < rank["losses"][0] / 4
        assert rank["report"].cause == "none", str(rank["report"])
        assert rank["report"].logits_routed_alike, "the routers' choices were not seen"
        assert rank["stale"].cause == "weights"

    logits, live = ranks[0]["logits"], tmp_path / "live"
    assert largest_kl(logits, start.folder, start.input_ids) > 0.1
    assert largest_kl(logits, live, start.input_ids) < 1e-6
    assert reloom.open(live).fingerprint() == ranks[0]["fingerprint"]
    assert chat_words(live) == chat_words(start.folder)

    for form, source, options in [
        ("sharded", tmp_path / "run", {}),
        ("consolidated", tmp_path / "run/LATEST/model/consolidated", {}),
        ("distributed", tmp_path / "dcp", {"config": start.folder}),
    ]:
        reloom.convert(source, tmp_path / form, "hf", **options)
        assert largest_kl(logits, tmp_path / form, start.input_ids) < 1e-6
        assert_same_bits(tmp_path / form, live)
        assert chat_words(tmp_path / form) == chat_words(start.folder)
        assert not list((tmp_path / form).glob("fqn_*"))


def test_an_adapter_is_not_taken_for_the_model(launch, reference, tmp_path):
    errors = launch("train_adapter", folder=reference("qwen3-moe-mixed").folder, out=tmp_path)
    assert all("lora" in error.lower() for error in errors), errors
    with pytest.raises(reloom.Error, match="adapter"):
        reloom.convert(tmp_path / "run", tmp_path / "hf", "hf")
