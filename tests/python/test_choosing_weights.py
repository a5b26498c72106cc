"""A folder with several sets of weights gives the right one, or an error that names them."""

import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import reloom
from judges import folders
from judges.hf_models import load_model
from judges.model_files import others_in, update, write
from judges.tensors import assert_same_bits, read_config, read_tensors
from judges.tokenizer import chat_words, save_tokenizer

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def saves(fixtures):
    """One of each trainer's saves, by the name that the tests use."""
    automodel = fixtures / "hf/automodel-qwen3-moe"
    return {
        "hf": automodel / "hf",
        "shards": automodel / "safetensors-ep2-shard2/model",
        "iteration": fixtures / "megatron/gptoss_h2i_tp2/megatron/iter_0000007",
    }


@pytest.fixture
def make_run(saves, tmp_path):
    def make_run(places, files=()):
        root = tmp_path / "run"
        for place, save in places.items():
            shutil.copytree(saves[save], root / place, dirs_exist_ok=True)
            if save == "iteration":
                shutil.copy(saves[save].parents[1] / "hf/config.json", root / place)
        return write(root, files)

    return make_run


STEP = {"epoch_0_step_9/model": "shards"}
LATEST = {"LATEST.txt": "epoch_0_step_9"}
ITERATION = {"iter_0000007": "iteration"}


@pytest.mark.parametrize(
    "export", [{"model": "shards"}, {"consolidated": "hf"}, {"model/consolidated": "hf"}], ids=str
)
@pytest.mark.parametrize(("step", "pointer"), [(STEP, LATEST), (ITERATION, {TRACKER: "7"})])
def test_the_step_that_a_pointer_names_wins_over_an_export(make_run, export, step, pointer):
    root = make_run(step | export, pointer)
    assert reloom.open(root).describe()["path"] == str(root / next(iter(step)))


@pytest.mark.parametrize(
    ("save", "export", "pointer"),
    [
        ({"step_3/model": "shards"}, "step_3/consolidated", {}),
        (ITERATION, "iter_0000007/consolidated", {TRACKER: "7"}),
        (ITERATION, "step_9/consolidated", {TRACKER: "7"}),
        ({"step_3/policy/weights/iter_0000000": "iteration"}, "step_3/consolidated", {}),
    ],
)
def test_a_trainers_save_wins_over_an_export_in_a_step(make_run, save, export, pointer):
    root = make_run(save | {export: "hf"}, pointer)
    assert reloom.open(root).describe()["path"] == str(root / next(iter(save)))


@pytest.mark.parametrize(
    ("places", "files", "naming"),
    [
        (STEP | {".": "hf"}, LATEST, ["epoch_0_step_9", "model.safetensors"]),
        (STEP | {".": "hf"}, {}, ["epoch_0_step_9", "model.safetensors"]),
        (STEP | {"model": "shards"}, {}, ["epoch_0_step_9", "run/model"]),
        (ITERATION | {"consolidated": "hf"}, {}, ["iter_0000007", "consolidated"]),
        (ITERATION | {".": "hf"}, {}, ["iter_0000007", "model.safetensors"]),
        (ITERATION | STEP, LATEST | {TRACKER: "7"}, ["epoch_0_step_9", TRACKER]),
        ({"release": "iteration"} | STEP, {TRACKER: "release"}, ["epoch_0_step_9", "release"]),
        ({"checkpoints/step_2/model": "shards", ".": "hf"}, {}, ["step_2", "model.safetensors"]),
        (ITERATION | {".": "iteration"}, {TRACKER: "7"}, ["iter_0000007", "of its own"]),
        ({"checkpoint-9": "hf", "consolidated": "hf"}, {}, ["checkpoint-9", "consolidated"]),
        ({"checkpoint-9": "hf", ".": "hf"}, {"trainer_state.json": {"global_step": 8}}, ["-9"]),
        ({".": "hf"}, ["latest", "global_step9/mp_rank_00_model_states.pt"], ["global_step9"]),
    ],
)
def test_an_export_beside_steps_that_nothing_settles(run, make_run, places, files, naming):
    root = make_run(places, files)
    convert = ["convert", root, root.parent / "out", "--to", "hf"]
    folders.assert_refused(run, root.parent, *convert, naming=naming)
    if places.get(".") == "hf":
        assert reloom.open(root / "model.safetensors.index.json").describe()["path"] == str(root)


def test_a_trainers_final_model_converts_until_training_goes_on(make_run):
    root = make_run({"checkpoint-9": "hf", ".": "hf"})
    for file in root.rglob("model*"):
        os.utime(file)
    assert reloom.open(root).describe()["path"] == str(root)
    for file in root.glob("model*"):
        os.utime(file, (0, 0))
    with pytest.raises(reloom.Error, match="checkpoint-9"):
        reloom.open(root)
    write(
        root, {"trainer_state.json": {"best_global_step": 1, "global_step": 9, "loss": torch.nan}}
    )
    assert reloom.open(root).describe()["path"] == str(root)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A base with a tokenizer, and an adapter of it."""
    home = tmp_path_factory.mktemp("adapted")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 12}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.save_pretrained(home / "base")
    save_tokenizer(write(home / "base", ["README.md", "LICENSE"]))
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(home / "adapter")
    return home


@pytest.fixture
def base(originals, tmp_path):
    return folders.copy(originals / "base", tmp_path / "base")


@pytest.fixture
def adapter(originals, tmp_path):
    return folders.copy(originals / "adapter", tmp_path / "adapter")


def merge(base, adapter):
    reloom.convert(base, base.parent / "out", "hf", lora=adapter, dtype="f32", fsync=False)
    return base.parent / "out"


@pytest.mark.parametrize("place", [".", "lora", "adapters/chat"])
def test_an_adapter_with_the_weights_is_merged_or_refused(run, base, adapter, tmp_path, place):
    expected, plain = others_in(base), read_tensors(base)
    merged = dict(reloom.open(base, lora=adapter).tensors(dtype="f32"))
    shutil.copytree(adapter, base / place, dirs_exist_ok=True, ignore=lambda *_: ["README.md"])
    convert = ["convert", base, tmp_path / "out", "--to", "hf"]
    for more in ([], ["--lora", adapter]):
        folders.assert_refused(run, tmp_path, *convert, *more, naming=["adapter", "--lora"])
    assert_same_bits(merge(base, base / place), merged)
    assert others_in(tmp_path / "out") == expected
    assert_same_bits(dict(reloom.open(base / "model.safetensors").tensors()), plain)


def test_an_adapter_in_a_runs_root_is_refused(make_run):
    root = make_run(ITERATION, {TRACKER: "7", "lora/adapter_config.json": {}})
    with pytest.raises(reloom.Error, match=r"--lora .*lora.*iter_0000007"):
        reloom.open(root)


def test_the_latest_adapter_of_a_run_is_merged(base, adapter, tmp_path):
    for place in ("model", "step_5/model"):
        folders.copy(adapter, tmp_path / "run" / place)
    root = write(tmp_path / "run", {"LATEST.txt": "step_5"})
    assert reloom.open(base, lora=root).describe()["details"]["adapter"].endswith("step_5/model")


def save_trained_tokenizer(base, folder, stop="second"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": stop})
    tokenizer.chat_template = tokenizer.chat_template.replace("first", "second")
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("stop", ["second", "<new>"])
def test_the_adapters_tokenizer_template_and_stop_token_win(base, adapter, stop):
    write(base, {"special_tokens_map.json": {"eos_token": "</s>"}})
    trained = save_trained_tokenizer(base, adapter, stop)
    out = merge(base, adapter)
    assert chat_words(out) == ["second", "hello", "wörld"]
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == stop
    assert load_model(out).generation_config.eos_token_id == [trained.eos_token_id, 2]
    assert (out / "README.md").read_text() == (out / "LICENSE").read_text() == "x"


def test_an_adapters_inline_template_and_generation_config_win(base, adapter):
    settings = json.loads((base / "tokenizer_config.json").read_text())
    files = {"tokenizer_config.json": settings | {"chat_template": "user"}}
    out = merge(base, write(adapter, files | {"generation_config.json": {"eos_token_id": [7]}}))
    assert chat_words(out) == ["user"]
    assert load_model(out).generation_config.eos_token_id == [7]


def test_an_adapters_generation_config_that_names_no_stop_token_loses_none(base, adapter):
    trained = save_trained_tokenizer(base, adapter)
    out = merge(base, write(adapter, {"generation_config.json": {"max_new_tokens": 5}}))
    generation = load_model(out).generation_config
    assert (generation.max_new_tokens, generation.eos_token_id) == (5, [trained.eos_token_id, 2])


def test_a_named_adapter_finds_its_trainers_tokenizer(base, adapter, tmp_path):
    save_trained_tokenizer(base, write(tmp_path / "checkpoint-5", ["training_args.bin", "run.sh"]))
    out = merge(base, adapter.rename(tmp_path / "checkpoint-5/chat"))
    assert chat_words(out)[0] == "second"
    assert not (out / "run.sh").exists()


def test_an_adapters_token_without_a_row_is_refused(base, adapter):
    save_trained_tokenizer(base, adapter)
    update(adapter / "tokenizer.json", added_tokens=[{"id": 12, "content": "<new>"}])
    with pytest.raises(reloom.Error, match="token 12"):
        reloom.open(base, lora=adapter)


@pytest.fixture
def split(run, tmp_path):
    """A model whose index lacks its multi-token prediction layer: folder, that layer, and all."""
    folder = tmp_path / "glm"
    run("sample", folder, "--model", "tiny-glm-4.5", "--no-fsync")
    tensors = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    prefix = f"model.layers.{read_config(folder)['num_hidden_layers']}."
    mtp = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    assert mtp
    folders.write_shards(folder, {name: tensors[name] for name in tensors.keys() - mtp.keys()})
    return folder, mtp, tensors


@pytest.mark.parametrize(
    "name", ["mtp", "model-nextn", "model.draft", "model-00002-of-00002", "mtp/model"]
)
def test_multi_token_prediction_outside_the_index_is_not_dropped(run, split, tmp_path, name):
    folder, mtp, tensors = split
    (folder / name).parent.mkdir(exist_ok=True)
    save_file(mtp, folder / f"{name}.safetensors")
    convert = ["convert", folder, tmp_path / "out", "--to", "hf", "--no-fsync"]
    folders.assert_refused(run, tmp_path, *convert, naming=[f"{name}.safetensors", "--config"])
    run(*convert, "--config", folder)
    assert_same_bits(tmp_path / "out", tensors)
    assert others_in(tmp_path / "out") == {}
    alone = reloom.open(folder / "model.safetensors.index.json")
    assert dict(alone.tensors()).keys() == tensors.keys() - mtp.keys()


def test_a_base_restores_prediction_layers_from_outside_its_index(split, tmp_path):
    folder, mtp, tensors = split
    trained = folders.copy(folder, tmp_path / "trained")
    save_file(mtp, folder / "mtp.safetensors")
    assert_same_bits(dict(reloom.open(trained, folder).tensors()), tensors)


def test_two_rival_prediction_layers_are_refused(split):
    folder, mtp, _ = split
    for name in "ab":
        save_file(mtp, folder / f"{name}.safetensors")
    with pytest.raises(reloom.Error, match=r"a.safetensors and .*b.safetensors"):
        reloom.open(folder, folder)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "tensor", ["v_head.weight", "lm_head.weight", "model.layers.1.enorm.weight"]
)
def test_other_weights_outside_the_index_are_refused(run, base, tmp_path, tensor, sharded):
    tensors = {name: value.clone() for name, value in read_tensors(base).items()}
    if sharded:
        folders.write_shards(base, tensors)
    save_file({tensor: torch.ones(12, 16)}, base / "extra.safetensors")
    convert = ["convert", base, tmp_path / "out", "--to", "hf"]
    folders.assert_refused(run, tmp_path, *convert, naming=["extra.safetensors", tensor])
    convert[1] = next(base.glob("model.safetensors*"))
    assert "extra.safetensors" in run(*convert).stderr
    assert_same_bits(tmp_path / "out", tensors)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("model.v_head", "v_head.weight"),
        ("weights", "mtp.fc.weight"),
        ("checkpoint_head", "lm_head.weight"),
        ("model-head-00001-of-00001", "score.weight"),
        ("model-00003-of-00002", "lm_head.weight"),
    ],
)
def test_a_name_like_a_copys_hides_no_weights(base, tmp_path, name, tensor):
    reloom.convert(base, tmp_path / "shards", "hf", max_shard_size=7000, fsync=False)
    assert (tmp_path / "shards/model-00002-of-00002.safetensors").exists()
    save_file({tensor: torch.ones(12, 16)}, tmp_path / f"shards/{name}.safetensors")
    with pytest.raises(reloom.Error, match=f"{name}.safetensors.*{tensor}"):
        reloom.open(tmp_path / "shards")


def test_copies_and_other_tensors_stay_and_are_listed(base, tmp_path):
    tensors = {name: value.clone() for name, value in read_tensors(base).items()}
    extras = {
        "backup": {name: value + 1 for name, value in tensors.items()},
        "head": {"lm_head.weight": tensors["lm_head.weight"]},
        "theirs": {"tok_embeddings.weight": torch.ones(1), "layers.0.wq.weight": torch.ones(1)},
        "activations": {"logits": torch.ones(1)},
        "optimizer": {"lm_head.weight": torch.ones(1)},
        "model.fp16-00001-of-00002": {"lm_head.weight": torch.ones(1)},
        "model.fp16-00002-of-00002": {"model.rotary.weight": torch.ones(1)},
        "consolidated-00002-of-00002": {"output.weight": torch.ones(1)},
    }
    for name, content in extras.items():
        save_file(content, base / f"{name}.safetensors")
    notes = reloom.convert(base, tmp_path / "out", "hf", fsync=False).notes
    assert all(f"{name}.safetensors" in str(notes) for name in extras)
    assert [file.name for file in tmp_path.glob("out/*.safetensors")] == ["model.safetensors"]
    assert_same_bits(tmp_path / "out", tensors)
