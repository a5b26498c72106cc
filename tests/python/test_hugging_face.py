"""Hugging Face folders in, and Hugging Face folders out, judged by transformers and torch."""

import pytest
import torch
import transformers

from judges import folders
from judges.hf_models import (
    MODELS,
    assert_transformers_agrees,
    load_model,
    make_reference,
    reference_of,
)
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors
from judges.tokenizer import chat_words, save_tokenizer

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# Ties, and the edges of f16's range and of its subnormals.
AWKWARD = [-0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65280, 2**-24, 2**-25, 1e-40]


@pytest.mark.parametrize("name", MODELS)
def test_output_in_small_shards_is_the_same_model(run, tmp_path, name):
    reference, out = make_reference(tmp_path / "hf", name), tmp_path / "out"
    run("convert", reference.folder, out, "--to", "hf", "--max-shard-size", "100000")
    assert len(list(out.glob("*.safetensors"))) > 2
    assert_same_bits(out, reference.folder)
    assert_transformers_agrees(out, reference)


@pytest.mark.parametrize(
    "name", ["qwen3-moe", "qwen3-moe-square", "qwen3-moe-half", "qwen3-moe-mixed"]
)
def test_fused_qwen_experts_become_the_released_form(run, tmp_path, name):
    fused = make_reference(tmp_path / "fused", name, fused=True)
    assert "model.layers.0.mlp.experts.gate_up_proj" in read_tensors(fused.folder)
    run("convert", fused.folder, tmp_path / "out", "--to", "hf")
    assert_same_bits(tmp_path / "out", make_reference(tmp_path / "hf", name).folder)


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_casts_equal_torchs(run, tmp_path, source, target):
    folder = make_reference(tmp_path / "hf", "gpt-oss").folder
    generator, tensors = torch.Generator().manual_seed(2), {}
    for name, tensor in read_tensors(folder).items():
        exponents = torch.randint(-28, 12, tensor.shape, generator=generator)
        values = torch.randn(tensor.shape, generator=generator).ldexp(exponents)
        if values.numel() > len(AWKWARD):
            values.view(-1)[: len(AWKWARD)] = torch.tensor(AWKWARD)
        tensors[name] = values.to(DTYPES[source])
    folders.write_shards(folder, tensors)
    expected = {name: tensor.to(DTYPES[target]) for name, tensor in tensors.items()}
    run("convert", folder, tmp_path / "out", "--to", "hf", "--dtype", target)
    assert_same_bits(tmp_path / "out", expected)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dtype == DTYPES[target]
    # The same cast again, now inside the kernels that transpose and interleave.
    run("convert", folder, tmp_path / "megatron", "--to", "megatron", "--dtype", target)
    run("convert", tmp_path / "megatron", tmp_path / "back", "--to", "hf")
    assert_same_bits(tmp_path / "back", expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dtype_alone_decodes_mxfp4(run, fixtures, tmp_path, dtype):
    home = fixtures / "hf/gpt-oss-mxfp4"
    run("convert", home, tmp_path / "out", "--to", "hf", "--dtype", dtype)
    decoded = read_tensors(home / "expected")
    assert_same_bits(tmp_path / "out", {n: t.to(DTYPES[dtype]) for n, t in decoded.items()})


@pytest.mark.parametrize("layout", ["hf", "megatron", "slime", "megatron-bridge"])
def test_tokenizer_and_generation_settings_travel(run, tmp_path, layout):
    source = make_reference(tmp_path / "hf", "qwen3-moe").folder
    save_tokenizer(source)
    settings = {"do_sample": True, "temperature": 0.625, "top_k": 17, "eos_token_id": [2, 5]}
    transformers.GenerationConfig(**settings).save_pretrained(source)
    edit_config(source, pad_token_id=3, router_aux_loss_coef=0.125)
    run("convert", source, tmp_path / "between", "--to", layout)
    source.rename(tmp_path / "gone")
    out = tmp_path / "out"
    run("convert", tmp_path / "between", out, "--to", "hf")
    assert chat_words(out) == ["first", "hello", "wörld"]
    model = load_model(out)
    assert {name: getattr(model.generation_config, name) for name in settings} == settings
    assert (model.config.pad_token_id, model.config.router_aux_loss_coef) == (3, 0.125)


@pytest.mark.parametrize("preset", ["gpt-oss", "qwen3-moe", "llama", "qwen2", "qwen3"])
def test_a_tiny_sample_runs_in_transformers(run, tmp_path, preset):
    run("sample", tmp_path / "out", "--model", f"tiny-{preset}")
    reference = reference_of(tmp_path / "out")
    assert reference.config["model_type"] == preset.replace("-", "_")
    assert 0.05 < reference.logits.std() < 50
    for name, tensor in read_tensors(tmp_path / "out").items():
        assert len(tensor.unique()) > 1, name


@pytest.mark.parametrize("fixture", ["gpt-oss-mxfp4", "qwen3-moe"])
def test_a_sample_of_a_config_has_its_tensors(run, fixtures, tmp_path, fixture):
    def outline(folder):
        return {name: (t.dtype, t.shape) for name, t in read_tensors(folder).items()}

    home = fixtures / "hf" / fixture
    run("sample", tmp_path / "out", "--model", home / "config.json")
    assert outline(tmp_path / "out") == outline(home)


def test_a_deep_sample_keeps_its_activations_finite(run, tmp_path):
    run("sample", tmp_path / "out", "--model", "tiny-gpt-oss", "--layers", "36")
    assert read_config(tmp_path / "out")["num_hidden_layers"] == 36
    with torch.no_grad():
        logits = load_model(tmp_path / "out").bfloat16()(torch.arange(16)[None]).logits
    assert logits.isfinite().all()


def test_a_sample_depends_on_its_seed_alone(run, tmp_path):
    for name, seed, threads in [("a", "1", "1"), ("b", "1", "3"), ("c", "2", "1")]:
        options = ["--model", "tiny-gpt-oss", "--seed", seed, "--threads", threads]
        run("sample", tmp_path / name, *options)
    assert folders.snapshot(tmp_path / "a") == folders.snapshot(tmp_path / "b")
    assert folders.snapshot(tmp_path / "a") != folders.snapshot(tmp_path / "c")
