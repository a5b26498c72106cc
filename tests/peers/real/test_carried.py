"""Released models of types that have no family, by hub id, judged by transformers."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from judges import folders
from judges.any_model_trials import assert_is_merge, train_adapter
from judges.tensors import assert_same_bits, read_tensors

GPT2 = "openai-community/gpt2"
# The prompt, and a word of the answer.
MODELS = {
    GPT2: ("Berlin is the capital of Germany, Rome is the capital of", "Italy"),
    "google/flan-t5-small": ("Translate English to German: The house is old.", "Haus"),
}


def downloaded(model):
    wanted = ["config.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits_of(model, input_ids):
    more = {"decoder_input_ids": input_ids} if model.config.is_encoder_decoder else {}
    return model(input_ids, **more).logits


@pytest.fixture
def output(work):
    yield work / "output"
    shutil.rmtree(work / "output", ignore_errors=True)


@pytest.mark.parametrize("name", MODELS)
def test_into_shards_that_compute_the_same(reloom, name, output):
    assert json.loads(reloom("inspect", name, "--json"))["carried"]
    reloom("convert", name, output, "--to", "hf", "--max-shard-size", "100MB", "--no-fsync")
    assert len(list(output.glob("*.safetensors"))) >= 3
    assert_same_bits(output, downloaded(name))
    reloom("verify", name)
    reloom("verify", name, output)

    prompt, answer = MODELS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    input_ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = logits_of(load(downloaded(name)), input_ids)
    model = load(output)
    torch.testing.assert_close(logits_of(model, input_ids), expected, rtol=0, atol=1e-4)
    assert answer in tokenizer.decode(model.generate(input_ids, max_new_tokens=8)[0])


def test_a_transposed_matrix_of_gpt2_is_named_and_mended(reloom, work, output):
    tensors, name = read_tensors(downloaded(GPT2)), "h.5.attn.c_proj.weight"
    broken = work / "broken"
    broken.mkdir()
    shutil.copyfile(downloaded(GPT2) / "config.json", broken / "config.json")
    folders.write_shards(broken, tensors | {name: tensors[name].T})
    findings = json.loads(reloom("verify", broken, GPT2, "--json", code=1))["findings"]
    assert [(each["parameter"], each["cause"]) for each in findings] == [(name, "transposed")]
    reloom("repair", broken, output, "--like", GPT2, "--no-fsync")
    assert_same_bits(output, tensors)


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_merges_into_gpt2(reloom, work, output):
    """The release leaves `transformer.` off its names, and holds its matrices as [in, out]."""
    adapted = train_adapter(load(downloaded(GPT2)), work / "adapter", target_modules="all-linear")
    reloom("convert", GPT2, output, "--to", "hf", "--lora", work / "adapter", "--no-fsync")
    assert_is_merge(output, adapted)
