"""The hooked layout without TransformerLens. tests/peers/hooked has the real one judge it."""

import json

import pytest
import torch

import reloom
from judges import folders
from judges.hf_models import MODELS, random_model
from judges.tensors import assert_same_bits, read_config, read_tensors
from judges.tokenizer import chat_words, save_tokenizer


def save_model(folder, name, **settings):
    random_model(MODELS[name] | {"num_hidden_layers": 2} | settings).save_pretrained(folder)
    return folder


@pytest.fixture
def saved(run, fixtures, tmp_path):
    run("convert", fixtures / "hf/gpt-oss-mxfp4", tmp_path / "saved", "--to", "hooked")
    return tmp_path / "saved"


def expected_tensors(hf, config):
    """Some of each form, by torch's own reshaping."""
    layer, hidden, width = "model.layers.1.", config["hidden_size"], config["head_dim"]
    attention = {name: hf[f"{layer}self_attn.{name}_proj.weight"] for name in "qko"}
    gate_up, down = (hf[f"{layer}mlp.experts.{name}_proj"][2] for name in ("gate_up", "down"))
    return {
        "blocks.1.attn.W_Q": attention["q"].view(-1, width, hidden).mT,
        "blocks.1.attn._W_K": attention["k"].view(-1, width, hidden).mT,
        "blocks.1.attn.W_O": attention["o"].T.reshape(-1, width, hidden),
        "blocks.1.attn._b_V": hf[layer + "self_attn.v_proj.bias"].view(-1, width),
        "blocks.1.mlp.experts.2.W_gate.weight": gate_up[:, ::2].T,
        "blocks.1.mlp.experts.2.W_in.weight": gate_up[:, 1::2].T,
        "blocks.1.mlp.experts.2.W_out.weight": down.T,
        "unembed.W_U": hf["lm_head.weight"].T,
        "unembed.b_U": torch.zeros(config["vocab_size"]),
    }


@pytest.mark.parametrize(("dtype", "to"), [(None, torch.bfloat16), ("f32", torch.float32)])
@pytest.mark.parametrize("sizes", [(64, 64), (328, 150)])
def test_tensors_have_hooked_transformers_forms(tmp_path, sizes, dtype, to):
    save_model(tmp_path, "gpt-oss", hidden_size=sizes[0], intermediate_size=sizes[1])
    found = dict(reloom.open(tmp_path).tensors("hooked", dtype=dtype))
    assert {tensor.dtype for tensor in found.values()} == {to}
    for name, tensor in expected_tensors(read_tensors(tmp_path), read_config(tmp_path)).items():
        assert torch.equal(found[name], tensor.to(to)), name


def test_mxfp4_is_decoded_and_the_folder_opens(run, fixtures, saved, tmp_path):
    home = fixtures / "hf/gpt-oss-mxfp4"
    found = read_tensors(saved)
    for name, tensor in expected_tensors(
        read_tensors(home / "expected"), read_config(home)
    ).items():
        assert torch.equal(found[name], tensor.bfloat16()), name
    assert reloom.open(saved).describe()["layout"] == "hooked"
    run("verify", saved, home)
    run("convert", saved, tmp_path / "back", "--to", "hf")
    assert_same_bits(tmp_path / "back", home / "expected")


def test_a_tied_model_keeps_its_tie_and_tokenizer(run, tmp_path):
    source, out = save_model(tmp_path / "hf", "qwen3-tied"), tmp_path / "out"
    save_tokenizer(source)
    run("convert", source, out, "--to", "hooked")
    run("convert", source, out, "--to", "hooked", "--overwrite")
    run("convert", out, tmp_path / "back", "--to", "hf")
    assert_same_bits(tmp_path / "back", source)
    assert chat_words(tmp_path / "back") == chat_words(source)
    folders.edit_tensors(out, {"unembed.W_U": read_tensors(out)["unembed.W_U"] * 2})
    convert = ["convert", out, tmp_path / "untied", "--to", "hf"]
    folders.assert_refused(run, tmp_path, *convert, naming=["unembed.W_U", "embed.W_E"])


def test_repair_keeps_the_layout(run, fixtures, saved, tmp_path):
    good, name = read_tensors(saved), "blocks.0.mlp.W_gate.weight"
    folders.edit_tensors(saved, {name: good[name].T})
    run("repair", saved, tmp_path / "out", "--like", fixtures / "hf/gpt-oss-mxfp4")
    assert_same_bits(tmp_path / "out", good)


@pytest.mark.parametrize(
    "name", ["unembed.b_U", "blocks.1.attn._b_K", "blocks.0.attn.b_O", "blocks.1.mlp.b_in"]
)
def test_a_bias_that_the_model_lacks_must_be_zeros(run, tmp_path, name):
    out = tmp_path / "out"
    run("convert", save_model(tmp_path / "hf", "llama"), out, "--to", "hooked")
    bias = -read_tensors(out)[name]
    folders.edit_tensors(out, {name: bias})
    run("verify", out, tmp_path / "hf")
    bias.view(-1)[-1] = 2
    folders.edit_tensors(out, {name: bias})
    folders.assert_refused(run, tmp_path, "verify", out, naming=[name, "zeros"])
    folders.edit_tensors(out, {name: None})
    folders.assert_refused(run, tmp_path, "inspect", out, naming=[name, "missing"])


@pytest.mark.parametrize(
    ("key", "value", "naming"),
    [
        ("window_size", 3, "hf/config.json"),
        ("rotary_base", 123, "rotary_base"),
        ("yarn_truncate", None, "yarn_truncate"),
        ("use_attention_sinks", None, "use_attention_sinks"),
        ("use_local_attn", False, "use_local_attn"),
        ("rotary_adjacent_pairs", True, "rotary_adjacent_pairs"),
        ("attn_scale", 1.0, "attn_scale"),
        ("normalization_type", "RMSPre", "folded"),
        ("layer_norm_folding", True, "folded"),
        ("novelty", 1, "novelty"),
    ],
)
def test_a_config_that_means_another_model_is_refused(run, saved, tmp_path, key, value, naming):
    config = read_config(saved) | {key: value}
    if value is None:
        del config[key]
    (saved / "config.json").write_text(json.dumps(config))
    folders.assert_refused(run, tmp_path, "inspect", saved, naming=[naming])


def test_without_the_carried_config_one_must_be_given(run, saved, tmp_path):
    (saved / "hf").rename(tmp_path / "config")
    folders.assert_refused(run, tmp_path, "inspect", saved, naming=["--config"])
    run("verify", saved, "--config", tmp_path / "config")


@pytest.mark.parametrize(
    ("name", "settings", "naming"),
    [
        ("qwen3-moe", {}, "qwen3_moe"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "linear"),
        ("llama-biased-tied", {}, "mlp_bias"),
    ],
)
def test_what_it_cannot_compute_is_refused(run, tmp_path, name, settings, naming):
    source = save_model(tmp_path / "hf", name, **settings)
    convert = ["convert", source, tmp_path / "out", "--to", "hooked"]
    folders.assert_refused(run, tmp_path, *convert, naming=[naming, "reloom.lens.load"])
