"""Names as wrappers and trainers leave them give the same model as clean ones."""

import random

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import reloom
from judges import folders
from judges.hf_models import load_model, random_model
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 16,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
MODELS = {
    "tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "moe": {"model_type": "mixtral", "num_local_experts": 2},
    "carried": {"model_type": "phi3"},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    home = tmp_path_factory.mktemp("named")
    for name, settings in MODELS.items():
        random_model(SIZES | settings).save_pretrained(home / name)
    return home


@pytest.fixture(params=MODELS)
def clean(request, originals):
    return originals / request.param


def saved_as(clean, folder, tensors):
    folders.write_shards(folders.copy(clean, folder), {n: t.clone() for n, t in tensors.items()})
    return folder


def assert_gives(folder, clean):
    assert_same_bits(dict(reloom.open(folder).tensors()), clean)


def test_the_state_dict_of_a_compiled_and_checkpointed_model(clean, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(clean)
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(layer)
    tensors = dict(torch.nn.DataParallel(torch.compile(model)).named_parameters())
    assert "module._orig_mod.model.layers.0._checkpoint_wrapped_module" in " ".join(tensors)
    assert_gives(saved_as(clean, tmp_path / "in", tensors), clean)


def test_any_wrappers_in_any_order(clean, tmp_path):
    draw = random.Random(4)
    inner = ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."]
    for trial in range(10):
        outer = "".join(draw.choices([*inner, "module."], k=draw.randrange(3)))
        outer += draw.choice(["", "model."])
        wrapper = "".join(draw.choices(inner, k=draw.randrange(3)))
        tensors = {
            outer + name.replace("layers.1.", "layers.1." + wrapper): tensor
            for name, tensor in read_tensors(clean).items()
        }
        assert_gives(saved_as(clean, tmp_path / str(trial), tensors), clean)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "model.layers.0._fsdp_wrapped_module."])
def test_two_tensors_that_would_get_one_name_are_refused(clean, tmp_path, prefix):
    tensors = read_tensors(clean)
    name = "model.layers.0.input_layernorm.weight"
    other = prefix + name.removeprefix(prefix.partition("_")[0])
    with pytest.raises(reloom.Error, match=f"{name} under two names"):
        reloom.open(saved_as(clean, tmp_path / "in", tensors | {other: tensors[name] + 1}))


def test_two_models_in_one_file_are_refused(originals, tmp_path):
    tensors = read_tensors(originals / "tied").items()
    both = {role + name: tensor for role in ("actor.", "ema.") for name, tensor in tensors}
    with pytest.raises(reloom.Error, match=r"several models.*'actor\.', 'ema\.'"):
        reloom.open(saved_as(originals / "tied", tmp_path / "in", both))


def test_a_tied_model_saved_without_its_head(originals, tmp_path):
    transformers.AutoModel.from_pretrained(originals / "tied").save_pretrained(tmp_path / "in")
    reloom.convert(tmp_path / "in", tmp_path / "out", "hf", fsync=False)
    assert_same_bits(tmp_path / "out", originals / "tied")
    assert read_config(tmp_path / "out")["architectures"] == [
        type(load_model(tmp_path / "out")).__name__
    ]


def test_an_untied_one_needs_its_head(originals, tmp_path):
    clean = originals / "moe"
    transformers.AutoModel.from_pretrained(clean).save_pretrained(tmp_path / "in")
    with pytest.raises(reloom.Error, match="without its head"):
        reloom.open(tmp_path / "in")
    folders.edit_tensors(tmp_path / "in", {"lm_head.weight": read_tensors(clean)["lm_head.weight"]})
    assert_gives(tmp_path / "in", clean)


def test_rotary_tables_are_set_aside(clean, tmp_path):
    tables = {
        f"model.{place}rotary_emb.{name}_cached": torch.ones(1, 1, 8, 8)
        for place in ("", "layers.0.self_attn.")
        for name in ("cos", "sin")
    }
    assert_gives(saved_as(clean, tmp_path / "in", read_tensors(clean) | tables), clean)


def test_an_index_whose_shards_are_gone_is_stale(clean, tmp_path):
    old = [{name: tensor + 1} for name, tensor in read_tensors(clean).items()]
    folders.write_shards(folders.copy(clean, tmp_path / "in"), *old)
    (tmp_path / "in/model.safetensors").write_bytes((clean / "model.safetensors").read_bytes())
    *shards, last = sorted(tmp_path.glob("in/model-*"))
    for file in shards:
        with pytest.raises(reloom.Error):
            reloom.open(tmp_path / "in")
        file.unlink()
    last.unlink()
    assert_gives(tmp_path / "in", clean)


def test_a_state_dict_with_an_unmerged_lora_is_refused(clean, tmp_path):
    factor = {"model.layers.0.self_attn.o_proj.lora_A.default.weight": torch.ones(2, 16)}
    for prefix in ("", "base_model.model."):
        tensors = {prefix + name: value for name, value in (read_tensors(clean) | factor).items()}
        with pytest.raises(reloom.Error, match="LoRA"):
            reloom.open(saved_as(clean, tmp_path / f"in{prefix}", tensors))


@pytest.fixture
def carried(originals, tmp_path):
    """Converts a state dict that torch.save wrote, for a copy of the carried model in `base`."""
    base = folders.copy(originals / "carried", tmp_path / "base")

    def convert(state, config=base / "config.json"):
        torch.save(state, tmp_path / "model.pt")
        options = {"config": config, "overwrite": True, "fsync": False}
        return reloom.convert(tmp_path / "model.pt", tmp_path / "out", "hf", **options).path

    return base, convert


@pytest.mark.parametrize("prefix", ["policy.", "model.module.", "model.model."])
def test_a_trainers_module_around_a_carried_model(carried, prefix):
    base, convert = carried
    state = {prefix + name: tensor for name, tensor in read_tensors(base).items()}
    assert_same_bits(convert(state), base)
    with pytest.raises(reloom.Error, match="other tensors beside it"):
        convert(state | {"probe.weight": torch.ones(2, 16)})


def test_a_second_model_prefix_in_a_carried_model_of_several_parts(carried):
    base, convert = carried
    edit_config(base, vision_config={"depth": 1})
    state = {f"model.{name}": tensor for name, tensor in read_tensors(base).items()}
    assert_same_bits(convert(state), base)


def test_a_carried_save_needs_none_of_its_bases_masks(carried):
    base, convert = carried
    state = read_tensors(base)
    masks = {f"model.layers.0.{module}.bias": torch.ones(4, 4) for module in ("attn", "attention")}
    folders.edit_tensors(base, masks)
    assert_same_bits(convert(state, base), state)


def test_a_carried_config_is_given_the_saves_dtype_and_a_class_that_exists(carried):
    base, convert = carried
    edit_config(base, dtype="float16", architectures=["FSDPPhi3ForCausalLM"])
    config = read_config(convert({n: t.bfloat16() for n, t in read_tensors(base).items()}))
    assert (config["dtype"], config["architectures"]) == ("bfloat16", ["Phi3ForCausalLM"])


def test_scores_beside_a_state_dict_are_no_model_but_a_head_is(carried):
    base, convert = carried
    state = read_tensors(base)
    scores = {"best_k_models": {"/run/epoch=1.ckpt": torch.tensor(0.3)}}
    assert_same_bits(convert({"state_dict": state, "callbacks": scores}), base)
    with pytest.raises(reloom.Error, match="'model', 'value_head'"):
        convert({"model": state, "value_head": torch.nn.Linear(16, 1).state_dict()})
