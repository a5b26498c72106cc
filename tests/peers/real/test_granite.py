"""A trained mixture of experts, by its hub id. It takes 8 GB of memory and 6 of disk."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file

from judges import folders
from judges.hf_models import TOLERANCE, load_model
from judges.tensors import assert_same_bits, read_config, read_tensors

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Berlin is the capital of Germany, Rome is that of Italy, and the capital of France is"


@pytest.fixture(scope="module")
def granite():
    return Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    )


def test_the_forward_pass_gives_transformers_logits(reloom, granite, work):
    tokenizer = transformers.AutoTokenizer.from_pretrained(granite)
    input_ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = load_model(granite)(input_ids).logits
    assert logits[0, -1].argmax() == tokenizer(" Paris").input_ids[0]
    save_file({"input_ids": input_ids, "logits": logits}, work / "logits.safetensors")
    verdict = reloom("verify", MODEL, "--against", work / "logits.safetensors", "--json")
    assert json.loads(verdict)["logits"]["max_abs"] < TOLERANCE, verdict


def test_it_comes_back_from_automodel_bit_for_bit(reloom, granite, work):
    reloom("convert", MODEL, work / "automodel", "--to", "automodel", "--no-fsync")
    reloom("convert", work / "automodel", work / "back", "--to", "hf", "--no-fsync")
    shutil.rmtree(work / "automodel")
    assert_same_bits(work / "back", granite)
    assert read_config(work / "back").items() >= read_config(granite).items()
    shutil.rmtree(work / "back")


@pytest.fixture(scope="module")
def spoiled(granite, work):
    """Each planted matrix keeps its shape and its spread."""
    tensors = read_tensors(granite)
    downs = tensors["model.layers.5.block_sparse_moe.output_linear.weight"]
    downs[11] = downs[11].T.reshape(downs[11].shape)
    torch.manual_seed(0)
    for side in ("input", "output"):
        matrix = tensors[f"model.layers.17.block_sparse_moe.{side}_linear.weight"][23]
        matrix.normal_(std=matrix.float().std().item())
    folder = work / "spoiled"
    shutil.copytree(granite, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    folders.write_shards(folder, tensors)
    return folder


@pytest.mark.parametrize("options", [[], ["--logits"]], ids=["weights", "logits"])
def test_verify_names_the_planted_experts_and_no_others(reloom, spoiled, options):
    verdict = json.loads(reloom("verify", spoiled, MODEL, "--json", *options, code=1))
    named = {
        (each["parameter"], each["cause"], *re.findall(r"experts? (\d+)", each["detail"]))
        for each in verdict["findings"]
    }
    noise = {(f"layers.17.experts.{name}", "unrelated", "23") for name in ("gate", "up", "down")}
    assert named == noise | {("layers.5.experts.down", "transposed", "11")}, verdict
