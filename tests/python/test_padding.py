"""Rows past the vocabulary are cut only where something shows that they are no tokens."""

import argparse
import json

import pytest
import torch

import reloom
from judges import dcp, folders
from judges.hf_models import make_reference
from judges.megatron import iteration_folder
from judges.tensors import assert_same_bits, edit_config, read_tensors

TABLES = ("embedding.word_embeddings.weight", "output_layer.weight")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A model of 104 tokens, and its tensors in Megatron."""
    home = tmp_path_factory.mktemp("padding")
    base = make_reference(home / "base", "qwen2").folder
    reloom.open(base).save(home / "megatron", "megatron", fsync=False)
    return base, dcp.read_dcp(iteration_folder(home / "megatron"))


def saved_with(start, folder, rows, args):
    pad = (0, 0, 0, rows - 104)
    tables = {key: torch.nn.functional.pad(start[1][key], pad, value=3) for key in TABLES}
    dcp.write_dcp(folder, start[1] | tables)
    if args:
        torch.save({"args": argparse.Namespace(**args)}, folder / "common.pt")
    return folder


@pytest.mark.parametrize(
    ("rows", "args"),
    [
        (128, {}),
        (112, {"make_vocab_size_divisible_by": 16, "padded_vocab_size": 112}),
        (200, {"vocab_size": 104, "padded_vocab_size": 200}),
        (120, {"vocab_size": 100, "padded_vocab_size": 120}),
    ],
)
def test_padding_is_cut(run, start, tmp_path, rows, args):
    saved = saved_with(start, tmp_path / "saved", rows, args)
    run("convert", saved, tmp_path / "out", "--to", "hf", "--config", start[0])
    assert_same_bits(tmp_path / "out", start[0])


@pytest.mark.parametrize(
    ("rows", "args"),
    [
        (105, {}),
        (112, {}),
        (256, {}),  # Right at TP 2, but one rank saved it.
        (256, {"padded_vocab_size": 256}),  # As after the tokenizer grew.
        (128, {"make_vocab_size_divisible_by": 8, "padded_vocab_size": 128}),
        (136, {"vocab_size": 104, "padded_vocab_size": 120}),
    ],
)
def test_rows_that_may_be_tokens_are_refused(run, start, tmp_path, rows, args):
    saved = saved_with(start, tmp_path / "saved", rows, args)
    command = "convert", saved, tmp_path / "out", "--to", "hf", "--config", start[0]
    naming = [f"has {rows} rows", "vocab_size that was trained", "padded_vocab_size"]
    folders.assert_refused(run, tmp_path, *command, naming=naming)


def test_each_remedy_works(run, start, tmp_path):
    saved = saved_with(start, tmp_path / "saved", 107, {})
    grown = folders.copy(start[0], tmp_path / "grown")
    edit_config(grown, vocab_size=107)
    run("convert", saved, tmp_path / "kept", "--to", "hf", "--config", grown)
    assert (read_tensors(tmp_path / "kept")["lm_head.weight"][104:] == 3).sum() == 3 * 64
    edit_config(grown, vocab_size=104, padded_vocab_size=107)
    run("convert", saved, tmp_path / "cut", "--to", "hf", "--config", grown)
    assert_same_bits(tmp_path / "cut", start[0])


def test_an_added_token_within_the_padding_is_refused(run, start, tmp_path):
    saved = saved_with(start, tmp_path / "saved", 128, {})
    (saved / "tokenizer").mkdir()
    (saved / "tokenizer/tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 106}]}))
    assert "tokenizer has token 106" in run("inspect", saved, "--config", start[0], code=2).stderr
