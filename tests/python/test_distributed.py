"""LiveModel on real megatron-core ranks, judged by transformers' tensors and logits."""

import json

import pytest
import torch

import reloom
from judges import mxfp4
from judges.hf_models import TOLERANCE, assert_transformers_agrees, make_reference
from judges.marks import slow
from judges.megatron import save_with_megatron
from judges.megatron_ranks import Parallel, Spec, launch
from judges.tensors import assert_same_bits, read_tensors

SPREAD = Parallel(tp=2, pp=2, ep=2)
# The models have 2 KV heads and a vocabulary of 104. Megatron splits no expert that has a bias.
SHAPES = {
    SPREAD: ["gpt-oss-square", "qwen3-moe-half"],
    Parallel(pp=2, ep=4): ["gpt-oss", "qwen3-moe"],
    Parallel(pp=2, vpp=2, ep=2): ["gpt-oss", "qwen3-moe-half"],
    Parallel(tp=2, pp=2, etp=2, first_stage_layers=1): ["qwen3-moe-mixed"],
    Parallel(tp=4, ep=2): ["gpt-oss", "qwen3-moe"],
}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    names = {name for names in SHAPES.values() for name in names}
    return {name: make_reference(folder / name, name) for name in names}


def spec_of(reference):
    return Spec(reference.config, per_layer_keys=True, vocab_multiple=128)


def on_ranks(parallel, cases):
    return launch("judges.live_jobs:run", cases, parallel)


def assert_exports(ranks, reference, out):
    expected = read_tensors(reference.folder)
    first, *others = ranks
    # Both engines take these families' Hugging Face tensors.
    assert_same_bits(first["engine"], expected)
    assert_same_bits(first["hf"], expected)
    assert_same_bits(first["stepped"], {name: -tensor for name, tensor in expected.items()})
    assert not any(rank["hf"] for rank in others)
    assert_same_bits(ranks[-1]["f32 on the last"], {n: t.float() for n, t in expected.items()})
    if reference.config["model_type"] == "gpt_oss":
        turned = {name: t.mT for name, t in expected.items() if name.endswith("down_proj")}
        assert_same_bits(first["out-in"], expected | turned)
    fingerprint = reloom.open(reference.folder).fingerprint()
    for rank in ranks:
        assert_same_bits(rank["everywhere"], expected)
        assert rank["fingerprint"] == fingerprint
        assert rank["report"] == first["report"]
    assert (first["report"].path, first["report"].tensors) == (out, len(expected))
    assert_same_bits(out, expected)
    sizes = [file.stat().st_size for file in out.glob("*.safetensors")]
    assert len(sizes) == len(ranks)
    assert max(sizes) < 1.5 * sum(sizes) / len(ranks)


def assert_loads(ranks, reference):
    last_stages = [logits for logits, _ in ranks if logits is not None]
    assert max((logits - reference.logits).abs().max() for logits in last_stages) < TOLERANCE
    assert ranks[0][1] == reloom.open(reference.folder).fingerprint()


def load_case(reference, checkpoint):
    return {
        "job": "load",
        "spec": spec_of(reference),
        "twin": reference.folder,
        "checkpoint": checkpoint,
        "input_ids": reference.input_ids,
    }


@pytest.mark.parametrize("parallel", [SPREAD, *slow(*list(SHAPES)[1:])], ids=str)
def test_export_save_and_load(references, tmp_path, parallel):
    names, cases = SHAPES[parallel], []
    for name in names:
        reference = references[name]
        (reference.folder / "tokenizer_config.json").write_text('{"pad_token": "x"}')
        export = {"spec": spec_of(reference), "twin": reference.folder, "out": tmp_path / name}
        cases += [export | {"job": "export"}, load_case(reference, reference.folder)]
    results = on_ranks(parallel, cases)
    for name, exported, loaded in zip(names, results[::2], results[1::2], strict=True):
        assert_exports(exported, references[name], tmp_path / name)
        assert_loads(loaded, references[name])
        assert_transformers_agrees(tmp_path / name, references[name])
        tokenizer = json.loads((tmp_path / name / "tokenizer_config.json").read_text())
        assert tokenizer == {"pad_token": "x"}


def test_load_from_mxfp4_and_megatron(references, tmp_path):
    packed = mxfp4.save_mxfp4(tmp_path / "packed", "gpt-oss")
    sources = [(mxfp4.decoded_twin(packed, tmp_path / "twin"), packed)]
    qwen = references["qwen3-moe"]
    # Written by Megatron itself under another layout, and with no word of the model in it.
    sources.append((qwen, save_with_megatron(tmp_path / "megatron", qwen)))
    results = on_ranks(SPREAD, [load_case(*source) for source in sources])
    for (reference, _), ranks in zip(sources, results, strict=True):
        assert_loads(ranks, reference)


def test_refusals_reach_every_rank(references, tmp_path):
    tied, gpt_oss = references["qwen3-moe-half"], references["gpt-oss"]
    drift = {"job": "drift", "spec": spec_of(tied), "twin": tied.folder, "out": tmp_path / "out"}
    cases = {
        "layers.2.router differ": drift | {"rank": 3, "name": "decoder.layers.0.mlp.router.weight"},
        "embedding differ: output_layer.weight": drift | {"rank": 2, "name": "output_layer.weight"},
    }
    for words, settings, config in [
        ("moe_mlp_glu_interleave_size", {"moe_mlp_glu_interleave_size": 32}, {}),
        ("layernorm_zero_centered_gamma", {"layernorm_zero_centered_gamma": True}, {}),
        ("sliding_window is 6 in the config, but 7", {"window_size": (6, 0)}, {}),
        ("beta_fast", {"yarn_beta_fast": 32.0}, {}),
        ("gelu", {"activation_func": torch.nn.functional.gelu}, {}),
        ("tie_word_embeddings", {}, {"tie_word_embeddings": True}),
        ("embedding.word_embeddings.weight has shape", {}, {"vocab_size": 300}),
        ("the trainer's vocab_size is 106", {"vocab_size": 106}, {}),
        ("may be tokens that were added", {"make_vocab_size_divisible_by": 16}, {}),
    ]:
        case = {"spec": spec_of(gpt_oss), "settings": settings, "config": config}
        cases[words] = case | {"job": "misconfigure"}
    for words, ranks in zip(cases, on_ranks(SPREAD, list(cases.values())), strict=True):
        assert all(rank == ranks[0] for rank in ranks)
        for message in ranks[0]:
            assert words in message
    assert not any(tmp_path.iterdir())
