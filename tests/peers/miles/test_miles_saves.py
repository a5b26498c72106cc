"""The runs of miles' and slime's FSDP backend, against the trainer's gathered weights."""

import pytest
import transformers
from miles_jobs import model_of

import reloom
from judges import plain_ranks
from judges.tensors import assert_same_bits

CONFIGS = {
    "known": transformers.Qwen3MoeConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        moe_intermediate_size=10,
        num_experts=4,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
    ),
    "carried": transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_three_ranks(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_ranks, "PRELOADED", ["miles_jobs"])
    run, trained = tmp_path / "run", tmp_path / "trained"
    gathered = plain_ranks.launch("miles_jobs:train", 3, config=CONFIGS[kind], root=run)[0]
    model = model_of(CONFIGS[kind])
    model.load_state_dict(gathered)
    model.save_pretrained(trained)
    for number, source in enumerate([run, run / "iter_0000010", run / "iter_0000010/model"]):
        out = tmp_path / f"out-{number}"
        reloom.convert(source, out, "hf", config=trained / "config.json", fsync=False)
        assert_same_bits(out, trained)
