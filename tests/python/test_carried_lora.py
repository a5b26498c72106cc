"""Adapters merged into carried models, judged by PEFT's own merge."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from judges import any_model, folders
from judges.any_model_trials import assert_goes_through, assert_is_merge, train_adapter
from judges.marks import slow
from judges.tensors import edit_config, read_config, read_tensors
from reloom import _core

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
LINEAR = {"target_modules": "all-linear"}
# Conv1D; renamed stacks; fused on loading, with convolutions; towers; integers; two stacks.
TYPES = ["gpt2", "qwen3_5_moe", *slow("granitemoe", "gemma3", "gemma4", "deepseek_v4", "t5gemma2")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    home = tmp_path_factory.mktemp("bases")

    def folder(model_type):
        if not (home / model_type).exists():
            any_model.build(model_type, home / model_type)
        return home / model_type

    return folder


def carrying(source):
    """A type with no family is carried without being asked."""
    return ["--carry"] if _core.has_family(read_config(source)["model_type"]) else []


@pytest.mark.parametrize("model_type", TYPES)
def test_a_type_converts_loads_and_verifies(base, model_type, tmp_path):
    assert_goes_through(base(model_type), tmp_path, *carrying(base(model_type)))


@pytest.fixture
def adapt(tmp_path):
    return lambda source, **settings: train_adapter(
        any_model.load(source), tmp_path / "adapter", **settings
    )


@pytest.fixture
def merge(run, tmp_path):
    def merge(source, *options):
        arguments = [source, tmp_path / "merged", "--to", "hf", "--lora", tmp_path / "adapter"]
        run("convert", *arguments, "--no-fsync", *carrying(source), *options)
        return tmp_path / "merged"

    return merge


@pytest.fixture
def refused(run, tmp_path):
    def refused(source, *naming):
        arguments = [source, tmp_path / "merged", "--to", "hf", "--lora", tmp_path / "adapter"]
        folders.assert_refused(
            run, tmp_path, "convert", *arguments, *carrying(source), naming=naming
        )

    return refused


MERGED = {
    "conv1d": ("gpt2", LINEAR | {"lora_bias": True}),
    "conv1d-square": ("gpt2", {"target_modules": ["attn.c_proj"], "bias": "all"}),
    # The head is wrapped last, so the config is saved with fan_in_fan_out off.
    "conv1d-and-head": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "same-names-linear": ("gpt_bigcode", {"target_modules": ["attn.c_proj"]}),
    "tied-embedding": ("gpt2", {"target_modules": ["wte", "wpe"]}),
    "tied-alike": (
        "gemma2",
        {"target_modules": ["embed_tokens", "v_proj"], "ensure_weight_tying": True},
    ),
    "towers": ("gemma3", LINEAR | {"use_rslora": True, "rank_pattern": {"k_proj": 2}}),
    "one-tower": ("gemma3", {"target_modules": r".*language_model.*\.(q|o)_proj"}),
    "saved-modules": ("gemma3", LINEAR | {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "convolution-2d": ("gemma3", {"target_modules": ["patch_embedding"]}),
    "convolution-3d": ("qwen3_5_moe", {"target_modules": ["patch_embed.proj", "in_proj_qkv"]}),
    "fused-on-loading": ("qwen3_5_moe", {"target_modules": [], "target_parameters": EXPERTS}),
    "fused-and-saved": (
        "qwen2_moe",
        {"target_modules": ["v_proj"], "modules_to_save": ["experts"]},
    ),
    "renamed": ("granitemoe", {"target_parameters": [*EXPERTS, "router.weight"]} | LINEAR),
    "stacks-in-out": ("llama4_text", {"target_modules": [], "target_parameters": EXPERTS}),
}


@pytest.mark.parametrize("case", MERGED)
def test_it_equals_pefts_merge(base, adapt, merge, case):
    model_type, settings = MERGED[case]
    adapted = adapt(base(model_type), **settings)
    input_ids = load_file(base(model_type) / "logits.safetensors")["input_ids"]
    trained = any_model.logits_of(adapted, input_ids)
    merged = merge(base(model_type))
    assert_is_merge(merged, adapted)
    found = any_model.logits_of(any_model.load(merged), input_ids)
    torch.testing.assert_close(found, trained, rtol=1e-3, atol=1e-3)
    if case in ("tied-alike", "tied-embedding"):
        assert read_config(merged)["tie_word_embeddings"] == (case == "tied-alike")


def test_a_base_without_its_prefix_and_of_an_unknown_type(base, adapt, merge, tmp_path):
    adapted = adapt(base("gpt2"), target_modules=["attn.c_proj"])
    bare = folders.copy(base("gpt2"), tmp_path / "bare")
    folders.write_shards(
        bare, {name.removeprefix("transformer."): x for name, x in read_tensors(bare).items()}
    )
    edit_config(bare, model_type="unheard_of")
    merged = merge(bare)
    edit_config(merged, model_type="gpt2")
    assert_is_merge(merged, adapted)


def test_a_known_family_merges_alike_when_carried(fixtures, adapt, merge):
    source = fixtures / "hf/gpt-oss-mxfp4-square/expected"
    adapted = adapt(source, target_modules=["o_proj"], target_parameters=EXPERTS)
    assert_is_merge(merge(source, "--dtype", "f32"), adapted)


def test_a_square_that_nothing_speaks_for(base, fixtures, adapt, refused, tmp_path):
    for source, settings in [
        (base("gpt2"), {"target_modules": ["attn.c_proj", "lm_head"]}),
        (
            fixtures / "hf/gpt-oss-mxfp4-square/expected",
            {"target_modules": [], "target_parameters": EXPERTS[1:]},
        ),
    ]:
        adapt(source, **settings)
        unknown = folders.copy(source, tmp_path / "unknown")
        edit_config(unknown, model_type="unheard_of")
        refused(unknown, "square", "merge_and_unload")
        shutil.rmtree(unknown)


@pytest.mark.parametrize(
    ("model_type", "settings", "word"),
    [
        ("deepseek_v4", {"target_modules": ["q_a_proj"]}, "renames"),
        ("t5gemma2", {"target_modules": ["embed_tokens"]}, "tie"),
        ("zamba", {"target_modules": ["embed_tokens"]}, "tie"),
        ("qwen3_5_moe", {"target_modules": ["conv1d"], "r": 192}, "grouped"),
    ],
)
def test_what_cannot_be_right(base, adapt, refused, model_type, settings, word):
    adapt(base(model_type), **settings)
    refused(base(model_type), word)


@pytest.mark.parametrize("form", ["fp8", "packed", "scaled"])
def test_a_quantized_base(base, adapt, refused, form, tmp_path):
    adapt(base("gpt2"), target_modules=["c_fc"])
    source, name = folders.copy(base("gpt2"), tmp_path / "base"), "transformer.h.2.mlp.c_fc.weight"
    weight = read_tensors(source)[name]
    changes = {
        "fp8": {name: weight.to(torch.float8_e4m3fn)},
        "packed": {name: None, name.replace("weight", "qweight"): weight.int()},
        "scaled": {name + "_scale": torch.tensor(2.0)},
    }
    folders.edit_tensors(source, changes[form])
    refused(source, "quantization", "h.2.mlp.c_fc")


@pytest.mark.parametrize("lost", ["layers.2.self_attn.q_proj", "v_proj", "layers.1.mlp.experts"])
def test_an_incomplete_adapter(base, adapt, refused, lost, tmp_path):
    adapt(base("qwen2_moe"), target_modules=["q_proj", "v_proj"], target_parameters=EXPERTS)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if lost not in name}, file)
    refused(base("qwen2_moe"), "incomplete", lost)


def test_what_the_trainer_never_loaded_is_left_alone(base, adapt, merge, tmp_path):
    adapt(base("qwen2_moe"), target_modules=["q_proj"])
    source = folders.copy(base("qwen2_moe"), tmp_path / "base")
    extra = {
        f"{at}.self_attn.q_proj.weight": torch.ones(64, 64) for at in ("mtp.0", "model.layers.4")
    }
    folders.edit_tensors(source, extra)
    edit_config(source, num_nextn_predict_layers=1)
    merged = read_tensors(merge(source))
    assert all(torch.equal(merged[name], tensor) for name, tensor in extra.items())


def test_a_small_update_that_rounding_would_lose(run, base, adapt, refused, tmp_path):
    adapt(base("gemma3"), target_modules=["patch_embedding", "q_proj"])
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 1e-3}))
    run("convert", base("gemma3"), tmp_path / "bf16", "--to", "hf", "--dtype", "bf16", "--carry")
    refused(tmp_path / "bf16", "survives")
