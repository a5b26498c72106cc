"""A trained mixture of experts, in Mixtral's form. It takes 14 GB of memory and 9 of disk."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from granite import fold_into_mixtral

from judges import folders
from judges.hf_models import TOLERANCE, Reference, load_model
from judges.megatron import Load, assert_megatron_agrees
from judges.tensors import assert_same_bits, read_config, read_tensors

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Berlin is the capital of Germany, Rome is that of Italy, and the capital of France is"


@pytest.fixture(scope="module")
def granite():
    return Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    )


@pytest.fixture(scope="module")
def mixtral(granite, work):
    return fold_into_mixtral(granite, work / "mixtral")


@pytest.fixture(scope="module")
def reference(granite, mixtral):
    """The folded folder, with the logits of transformers' own GraniteMoe."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(granite)
    input_ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = load_model(granite)(input_ids).logits
    assert logits[0, -1].argmax() == tokenizer(" Paris").input_ids[0]
    return Reference(mixtral, input_ids, logits)


@pytest.fixture(scope="module")
def megatron(reloom, mixtral, work):
    reloom("convert", mixtral, work / "megatron", "--to", "megatron", "--no-fsync")
    return work / "megatron"


@torch.no_grad()
def test_the_fold_keeps_the_logits(reference):
    logits = load_model(reference.folder)(reference.input_ids).logits
    assert (logits - reference.logits).abs().max() < TOLERANCE


def test_megatron_gives_transformers_logits(megatron, reference):
    assert_megatron_agrees([Load(megatron, reference)])


def test_it_comes_back_bit_for_bit(reloom, megatron, mixtral, work):
    reloom("convert", megatron, work / "back", "--to", "hf", "--no-fsync")
    assert_same_bits(work / "back", mixtral)
    assert read_config(work / "back").items() >= read_config(mixtral).items()
    shutil.rmtree(work / "back")
    reloom("verify", megatron, mixtral, "--logits")


@pytest.fixture(scope="module")
def spoiled(mixtral, work):
    """Each planted matrix keeps its shape and its spread."""
    tensors = read_tensors(mixtral)
    name = "model.layers.5.block_sparse_moe.experts.11.w2.weight"
    tensors[name] = tensors[name].T.reshape(tensors[name].shape)
    torch.manual_seed(0)
    for matrix in ("w1", "w2", "w3"):
        tensor = tensors[f"model.layers.17.block_sparse_moe.experts.23.{matrix}.weight"]
        tensor.normal_(std=tensor.float().std().item())
    folder = work / "spoiled"
    shutil.copytree(mixtral, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    folders.write_shards(folder, tensors)
    return folder


@pytest.mark.parametrize("options", [[], ["--logits"]], ids=["weights", "logits"])
def test_verify_names_the_planted_experts_and_no_others(reloom, spoiled, megatron, options):
    verdict = json.loads(reloom("verify", spoiled, megatron, "--json", *options, code=1))
    named = {
        (each["parameter"], each["cause"], *re.findall(r"experts? (\d+)", each["detail"]))
        for each in verdict["findings"]
    }
    noise = {(f"layers.17.experts.{name}", "unrelated", "23") for name in ("gate", "up", "down")}
    assert named == noise | {("layers.5.experts.down", "transposed", "11")}, verdict
