"""The hooked layout, judged in each direction by TransformerLens alone."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import save_file
from transformer_lens import HookedTransformer, HookedTransformerConfig, loading_from_pretrained

import reloom
from judges.hf_models import TOLERANCE, load_model, make_reference
from judges.tensors import assert_same_bits, read_config, read_tensors

BUFFERS = ("mask", "IGNORE", "rotary_sin", "rotary_cos")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}


def load_without_reloom(folder):
    model = HookedTransformer(HookedTransformerConfig.from_dict(read_config(folder)))
    missing, unknown = model.load_state_dict(read_tensors(folder), strict=False)
    assert not unknown
    assert all(name.endswith(BUFFERS) for name in missing), missing
    return model


def assert_computes(folder, reference):
    logits = load_without_reloom(folder)(reference.input_ids)
    assert (logits - reference.logits).abs().max() < TOLERANCE


def test_a_saved_fixture_gives_its_reference_logits(gpt_oss_fixture, tmp_path):
    weights, reference = gpt_oss_fixture
    weights.save(tmp_path / "out", "hooked", max_shard_size="100KB")
    assert_computes(tmp_path / "out", reference)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-oss", {}),
        ("gpt-oss-square", {"rope_scaling": YARN | {"truncate": True, "attention_factor": 1.3}}),
        ("gpt-oss-half", {"attention_bias": False, "tie_word_embeddings": True}),
        ("llama", {}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("llama-biased-tied", {"mlp_bias": False, "num_key_value_heads": 8}),
        ("mistral", {}),
        ("qwen2", WINDOWED),
        ("qwen3-tied", {"rope_scaling": YARN}),
    ],
)
def test_each_family_gives_the_logits_of_transformers(tmp_path, name, settings):
    reference = make_reference(tmp_path / "hf", name, **settings)
    reloom.convert(tmp_path / "hf", tmp_path / "out", "hooked")
    assert_computes(tmp_path / "out", reference)


def save_as_transformer_lens_converts(source, folder):
    """Its own config, weight converter and state dict, buffers included."""
    config = loading_from_pretrained.get_pretrained_model_config(str(source), device="cpu")
    config.tokenizer_name = None
    model = HookedTransformer(config)
    state = loading_from_pretrained.get_pretrained_state_dict(
        str(source), config, hf_model=load_model(source)
    )
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    save(model, folder)
    return model


def save(model, folder):
    folder.mkdir()
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(dataclasses.asdict(model.cfg), default=str))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-oss", {}),
        ("gpt-oss-square", {}),
        ("qwen2", {"head_dim": 8}),
        ("qwen3-tied", {}),
    ],
)
def test_what_transformer_lens_converted_reads_as_its_source(tmp_path, name, settings):
    make_reference(tmp_path / "hf", name, **settings)
    save_as_transformer_lens_converts(tmp_path / "hf", tmp_path / "lens")
    reloom.convert(tmp_path / "lens", tmp_path / "out", "hf", config=tmp_path / "hf", dtype="bf16")
    assert_same_bits(tmp_path / "out", tmp_path / "hf")


def test_ungrouped_attention_reads_too(tmp_path):
    make_reference(tmp_path / "hf", "qwen2", head_dim=8, num_key_value_heads=8)
    grouped = save_as_transformer_lens_converts(tmp_path / "hf", tmp_path / "grouped")
    model = HookedTransformer(dataclasses.replace(grouped.cfg, n_key_value_heads=None))
    state = grouped.state_dict()
    model.load_state_dict({name.replace("._", "."): value for name, value in state.items()})
    save(model, tmp_path / "lens")
    reloom.convert(tmp_path / "lens", tmp_path / "out", "hf", config=tmp_path / "hf", dtype="bf16")
    assert_same_bits(tmp_path / "out", tmp_path / "hf")


@pytest.mark.parametrize(("fold_ln", "naming"), [(True, "folded"), (False, "not all zeros")])
def test_processed_weights_are_refused(tmp_path, fold_ln, naming):
    make_reference(tmp_path / "hf", "qwen2", head_dim=8)
    model = save_as_transformer_lens_converts(tmp_path / "hf", tmp_path / "plain")
    with torch.no_grad():
        model.process_weights_(fold_ln=fold_ln)  # Also moves the value biases into b_O.
    save(model, tmp_path / "lens")
    with pytest.raises(reloom.Error, match=naming):
        reloom.open(tmp_path / "lens", config=tmp_path / "hf")
