"""The README's first command, on a model of the hub and with an empty cache."""

from pathlib import Path

import huggingface_hub
import transformers

from judges.hf_models import load_model
from judges.tensors import assert_same_bits, read_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPANIONS = [
    "README.md",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def test_to_megatron_and_back_with_all_its_files(reloom, work):
    cache, back = str(work / "cache"), work / "back"
    reloom("convert", MODEL, work / "megatron", "--to", "megatron", HF_HUB_CACHE=cache)
    # With no cache and no hub, the files can come only from the Megatron checkpoint.
    alone = {"HF_HUB_CACHE": str(work / "no cache"), "HF_HUB_OFFLINE": "1"}
    reloom("convert", work / "megatron", back, "--to", "hf", **alone)
    reloom("verify", back, MODEL, "--logits", HF_HUB_CACHE=cache)

    wanted = [*COMPANIONS, "config.json", "model.safetensors"]
    source = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=wanted, cache_dir=cache))
    assert_same_bits(back, source)
    assert read_config(back).items() >= read_config(source).items()
    for name in COMPANIONS:
        assert (back / name).read_bytes() == (source / name).read_bytes(), name

    tokenizer = transformers.AutoTokenizer.from_pretrained(back)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    tokens = load_model(back).generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(tokens[0])
