"""A run's root, a step and an actor's folder give the latest complete weights, and say which."""

import os
import random
import shutil
import warnings

import pytest
import torch.distributed.checkpoint as dcp

import reloom
from judges import folders
from judges.hf_models import random_model
from judges.model_files import write
from judges.tensors import assert_same_bits, read_config
from judges.tokenizer import chat_words, save_tokenizer

TRACKER = "latest_checkpointed_iteration.txt"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 12}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """The same two models, `old` and `new`, in each form."""
    home = tmp_path_factory.mktemp("saves")
    for seed, age in enumerate(("old", "new")):
        model = random_model({"model_type": "llama", "num_hidden_layers": 1} | SIZES, seed)
        model.save_pretrained(home / age / "hf")
        model.save_pretrained(home / age / "shards", max_shard_size=2000)
        with warnings.catch_warnings(action="ignore"):
            dcp.save({"model": model.state_dict()}, checkpoint_id=home / age / "dcp", no_dist=True)
        reloom.convert(home / age / "hf", home / age / "root", "megatron", fsync=False)
        (home / age / "root/release").rename(home / age / "megatron")
    return home


# The folder of a step's weights, their form, the mark that is written last, and a file of theirs.
LAYOUTS = {
    "trainer": ("checkpoint-{}", "hf", "trainer_state.json", "model.safetensors"),
    "trainer-shards": ("checkpoint-{}", "shards", "trainer_state.json", "model-00002-*"),
    "trainer-fsdp": (
        "checkpoint-{}/pytorch_model_fsdp_0",
        "dcp",
        "trainer_state.json",
        ".metadata",
    ),
    "accelerate": ("checkpoints/checkpoint_{}", "hf", None, "model.safetensors"),
    "torchtitan": ("checkpoint/step-{}", "dcp", None, ".metadata"),
    "slime": ("iter_{:07}/model", "dcp", None, ".metadata"),
    "megatron": ("iter_{:07}", "megatron", None, "metadata.json"),
    "nemo-rl": ("step_{}/policy/weights/iter_0000000", "megatron", None, ".metadata"),
    "verl": ("global_step_{}/actor/dist_ckpt", "megatron", None, ".metadata"),
    "automodel": ("epoch_0_step_{}/model", "dcp", None, ".metadata"),
}


def add_step(saves, root, layout, number, age):
    place, form, mark, _ = LAYOUTS[layout]
    folder = folders.copy(saves / age / form, root / place.format(number))
    if mark:
        write(root / place.format(number).split("/")[0], {mark: {"global_step": number}})
    return folder


def assert_opens(saves, path, age, saying=()):
    weights = reloom.open(path, saves / "new/hf/config.json")
    assert_same_bits(dict(weights.tensors()), saves / age / "hf")
    assert all(words in " ".join(weights.notes) for words in saying), weights.notes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_latest_step_is_taken_from_any_folder_above_it(saves, tmp_path, layout):
    old, new = (add_step(saves, tmp_path, layout, *step) for step in ((9, "old"), (10, "new")))
    assert_opens(saves, tmp_path, "new", [str(new)])
    for folder in (new, *new.parents[: len(new.relative_to(tmp_path).parts)]):
        assert_opens(saves, folder, "new")
    assert_opens(saves, old, "old")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unfinished_step_is_passed_over_unless_it_is_named(run, saves, tmp_path, layout):
    old, new = (add_step(saves, tmp_path, layout, *step) for step in ((9, "old"), (10, "new")))
    next(new.glob(LAYOUTS[layout][3])).unlink()
    assert_opens(saves, tmp_path, "old", [str(old), "10 is passed over"])
    cause = "model-00002" if layout == "trainer-shards" else "did not finish"
    convert = ["convert", new, tmp_path / "out", "--to", "hf", "--config", saves / "new/hf"]
    folders.assert_refused(run, tmp_path, *convert, naming=[cause])
    shutil.rmtree(old)
    convert[1] = tmp_path
    folders.assert_refused(run, tmp_path, *convert, naming=[cause])


@pytest.mark.parametrize("layout", ["trainer", "trainer-fsdp"])
def test_a_step_without_the_trainers_state_is_unfinished_if_others_have_it(saves, tmp_path, layout):
    for step in ((9, "old"), (10, "new")):
        add_step(saves, tmp_path, layout, *step)
    (tmp_path / "checkpoint-10/trainer_state.json").unlink()
    assert_opens(saves, tmp_path, "old", ["trainer_state.json"])
    assert_opens(saves, tmp_path / "checkpoint-10", "new")
    (tmp_path / "checkpoint-9/trainer_state.json").unlink()
    assert_opens(saves, tmp_path, "new")


def test_a_half_written_file_is_passed_over(saves, tmp_path):
    add_step(saves, tmp_path, "accelerate", 1, "old")
    os.truncate(add_step(saves, tmp_path, "accelerate", 2, "new") / "model.safetensors", 3000)
    assert_opens(saves, tmp_path, "old", ["checkpoint_2 is passed over"])


@pytest.mark.parametrize(
    ("layout", "pointer", "text"),
    [
        ("verl", TRACKER, "{}"),
        ("verl", "latest_ckpt_global_step.txt", "{}\r\n"),
        ("slime", TRACKER, "{}\n"),
        ("automodel", "LATEST.txt", "/elsewhere/epoch_0_step_{}"),
    ],
)
def test_a_pointer_names_the_step(saves, tmp_path, layout, pointer, text):
    for step in ((9, "old"), (10, "new")):
        add_step(saves, tmp_path, layout, *step)
    assert_opens(saves, write(tmp_path, {pointer: text.format(9)}), "old", [pointer, "also"])
    assert_opens(saves, write(tmp_path, {pointer: text.format(10)}), "new", [pointer])
    with pytest.raises(reloom.Error, match="11', which is not there"):
        reloom.open(write(tmp_path, {pointer: text.format(11)}))


def test_any_history_of_saves_gives_the_highest_complete_one(saves, tmp_path):
    draw = random.Random(15)
    for trial in range(20):
        root, layout = tmp_path / str(trial), draw.choice(list(LAYOUTS))
        numbers = sorted(draw.sample([1, 2, 9, 10, 11, 99, 100, 1000], 4))
        best = draw.choice(numbers)
        for number in numbers:
            step = add_step(saves, root, layout, number, "new" if number == best else "old")
            if number > best:
                next(step.glob(LAYOUTS[layout][3])).unlink()
        assert_opens(saves, root, "new")


def test_the_config_and_the_tokenizer_are_found_around_the_weights(saves, tmp_path):
    weights = add_step(saves, tmp_path / "run", "trainer-fsdp", 3, "new")
    write(tmp_path / "run", {"config.json": {"learning_rate": 1}, "notes.txt": "private"})
    with pytest.raises(reloom.Error, match="--config"):
        reloom.open(weights)
    shutil.copy(saves / "new/hf/config.json", tmp_path / "run")
    save_tokenizer(tmp_path / "run", "first")
    save_tokenizer(weights.parent, "second")
    reloom.convert(weights, tmp_path / "out", "hf", fsync=False)
    assert_same_bits(tmp_path / "out", saves / "new/hf")
    assert chat_words(tmp_path / "out")[0] == "second"
    assert not (tmp_path / "out/notes.txt").exists()


def test_a_step_with_a_critic_gives_the_actor_and_names_the_other(saves, tmp_path):
    add_step(saves, tmp_path, "verl", 3, "new")
    critic = folders.copy(saves / "old/hf", tmp_path / "global_step_3/critic")
    assert_opens(saves, tmp_path, "new", [str(critic)])
    assert_opens(saves, critic, "old")


def test_a_trainers_best_model_wins_until_training_goes_on(saves, tmp_path):
    add_step(saves, tmp_path, "trainer-fsdp", 10, "new")
    shutil.copytree(saves / "old/hf", tmp_path, dirs_exist_ok=True)
    write(tmp_path, {"trainer_state.json": {"best_global_step": 5, "global_step": 10}})
    assert_opens(saves, tmp_path, "old", ["final or best model"])
    add_step(saves, tmp_path, "trainer-fsdp", 11, "new")
    with pytest.raises(reloom.Error, match=r"model\.safetensors and .*checkpoint-11"):
        reloom.open(tmp_path)


@pytest.fixture
def zero(fixtures, tmp_path):
    """A Trainer's root with one step of DeepSpeed's, and the folder that this must equal."""
    shutil.unpack_archive(fixtures / "deepspeed.tar.xz", tmp_path / "saves", filter="data")
    save = tmp_path / "saves/zero3"
    step = folders.copy(save / "run", tmp_path / "run/checkpoint-3")
    shutil.copy(save / "expected/config.json", step)
    return step.parent, save / "expected"


def test_a_step_whose_own_pointer_leads_nowhere_is_passed_over(zero):
    root, expected = zero
    step = write(root / "checkpoint-4", {"latest": "global_step4"})
    for _ in range(2):
        weights = reloom.open(root)
        assert "checkpoint-4 is passed over" in " ".join(weights.notes)
        assert_same_bits(dict(weights.tensors()), expected)
        with pytest.raises(reloom.Error, match="global_step4"):
            reloom.open(step)
        (step / "global_step4").mkdir(exist_ok=True)


def test_a_trainers_best_model_may_be_a_save_of_deepspeeds(saves, zero):
    root, expected = zero
    shutil.copytree(root / "checkpoint-3", root, dirs_exist_ok=True)
    add_step(saves, root, "trainer", 10, "new")
    write(root, {"trainer_state.json": {"global_step": 10}})
    assert_same_bits(dict(reloom.open(root).tensors()), expected)
    add_step(saves, root, "trainer", 11, "new")
    with pytest.raises(reloom.Error, match=r"global_step3 and .*checkpoint-11"):
        reloom.open(root)


def test_a_steps_own_files_come_before_a_tokenizers_folder_in_the_root(saves, tmp_path):
    step = add_step(saves, tmp_path / "run", "trainer-fsdp", 3, "new").parent
    for place, word in ((step, "first"), (step.with_name("tokenizer"), "second")):
        write(place, {"config.json": read_config(saves / "new/hf") | {"mark": word}})
        save_tokenizer(place, word)
    reloom.convert(tmp_path / "run", tmp_path / "out", "hf", fsync=False)
    assert read_config(tmp_path / "out")["mark"] == chat_words(tmp_path / "out")[0] == "first"


def test_links_in_a_circle_end(tmp_path):
    (tmp_path / "model").symlink_to(".")
    with pytest.raises(reloom.Error, match="no checkpoint"):
        reloom.open(tmp_path)


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_run_config_with_other_line_ends(fixtures, tmp_path, end):
    source = fixtures / "megatron/gptoss_square_ep2"
    file = next(folders.copy(source / "megatron", tmp_path / "run").rglob("run_config.yaml"))
    file.write_bytes(file.read_text().replace("\n", end).encode())
    assert reloom.verify(tmp_path / "run", source / "hf")
