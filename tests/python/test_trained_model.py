"""A real trained model, named by its hub id, goes to Megatron and comes back."""

import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from judges.hf_models import Reference, load_model
from judges.megatron import Load, assert_megatron_agrees
from judges.tensors import assert_same_bits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def reloom(*args):
    subprocess.run([sys.executable, "-m", "reloom", *map(str, args)], check=True)


def prompt(tokenizer):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")


def answer(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = load_model(folder).generate(**prompt(tokenizer), max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0])


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_through_megatron(tmp_path):
    try:
        source = Path(huggingface_hub.hf_hub_download(MODEL, "config.json")).parent
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    reloom("convert", MODEL, tmp_path / "megatron", "--to", "megatron", "--no-fsync")

    input_ids = prompt(transformers.AutoTokenizer.from_pretrained(source))["input_ids"]
    reference = Reference(source, input_ids, load_model(source)(input_ids).logits)
    assert_megatron_agrees([Load(tmp_path / "megatron", reference)])

    reloom("convert", tmp_path / "megatron", tmp_path / "back", "--to", "hf", "--no-fsync")
    assert_same_bits(tmp_path / "back", source)
    expected = answer(source)
    assert "Paris" in expected
    assert answer(tmp_path / "back") == expected
