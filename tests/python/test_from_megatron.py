"""Real transformers loads what Reloom wrote from checkpoints that megatron-core saved."""

import json
import shutil

import pytest

from judges import folders
from judges.hf_models import assert_transformers_agrees, make_reference
from judges.megatron import Parallel, save_with_megatron
from judges.tensors import assert_same_bits, edit_config, read_config
from judges.tokenizer import chat_words, save_tokenizer

# Every model has two KV heads, so TP4 cuts through their groups.
SAVES = [
    ("gpt-oss", Parallel(tp=2, pp=2, ep=2), {"vocab_multiple": 128}),
    ("gpt-oss-square", Parallel(tp=4, ep=4), {"per_layer_keys": True}),
    ("gpt-oss-half", Parallel(pp=2, vpp=2, ep=2), {"singleton_keys": True}),
    ("qwen3-moe", Parallel(tp=2, ep=2, etp=2), {"te_norm_keys": False}),
    ("qwen3-moe-square", Parallel(ep=2, etp=2), {"singleton_keys": True}),
    ("qwen3-moe-half", Parallel(tp=2, pp=2, ep=2), {"vocab_multiple": 128}),
    ("qwen3-moe-mixed", Parallel(tp=2, pp=2, vpp=2, etp=2), {"per_layer_keys": True}),
    ("qwen3-moe-mixed", Parallel(), {"per_layer_keys": True, "te_norm_keys": False}),
    ("llama", Parallel(tp=2), {"singleton_keys": True}),
    ("llama-biased-tied", Parallel(tp=2, pp=2), {"vocab_multiple": 128}),
    ("qwen2", Parallel(tp=4), {}),
    ("qwen3-tied", Parallel(pp=2, first_stage_layers=3), {"per_layer_keys": True}),
]


@pytest.mark.parametrize(
    ("name", "parallel", "options"), SAVES, ids=[f"{name}-{ranks}" for name, ranks, _ in SAVES]
)
def test_saved_by_megatron(run, tmp_path, name, parallel, options):
    reference = make_reference(tmp_path / "hf", name)
    saved = save_with_megatron(tmp_path / "saved", reference, parallel, **options)
    config = reference.folder / "config.json"
    run("convert", saved, tmp_path / "out", "--to", "hf", "--config", config)
    assert_transformers_agrees(tmp_path / "out", reference)
    assert_same_bits(tmp_path / "out", reference.folder)


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """A root with iterations 9 and 10, each of other weights, and the twin of each."""
    home = tmp_path_factory.mktemp("run")
    twins = {step: make_reference(home / f"hf{step}", "qwen3-moe", seed=step) for step in (9, 10)}
    for step, twin in twins.items():
        save_with_megatron(home / "root", twin, iteration=step)
    return home / "root", {step: twin.folder for step, twin in twins.items()}


@pytest.mark.parametrize("step", [9, 10])
def test_the_tracker_chooses_the_iteration_and_reloom_says_which(run, training_run, tmp_path, step):
    root, twins = training_run
    root = folders.copy(root, tmp_path / "root")
    (root / "latest_checkpointed_iteration.txt").write_text(f"{step}\n")
    done = run("convert", root, tmp_path / "out", "--to", "hf", "--config", twins[10])
    assert_same_bits(tmp_path / "out", twins[step])
    assert f"iter_{step:07}" in done.stdout + done.stderr


def test_an_iteration_folder_is_taken_whatever_the_tracker_says(run, training_run, tmp_path):
    root, twins = training_run
    run("convert", root / "iter_0000009", tmp_path / "out", "--to", "hf", "--config", twins[10])
    assert_same_bits(tmp_path / "out", twins[9])


def test_a_tracker_that_names_a_missing_iteration_is_refused(run, training_run, tmp_path):
    root, twins = training_run
    root = folders.copy(root, tmp_path / "root")
    shutil.rmtree(root / "iter_0000010")
    convert = ["convert", root, tmp_path / "out", "--to", "hf", "--config", twins[10]]
    folders.assert_refused(run, tmp_path, *convert, naming=["iter_0000010"])


@pytest.mark.parametrize(
    ("given", "step"),
    [(".", 10), ("step_9", 9), ("step_9/policy", 9), ("step_9/policy/weights", 9)],
)
def test_a_nemo_rl_run_and_its_tokenizer(run, training_run, tmp_path, given, step):
    root, twins = training_run
    for number in twins:
        policy = tmp_path / f"results/step_{number}/policy"
        folders.copy(root / f"iter_{number:07}", policy / "weights/iter_0000000")
        (policy / "weights/latest_checkpointed_iteration.txt").write_text("0")
        save_tokenizer(policy / "tokenizer", "second")
    base = folders.copy(twins[9], tmp_path / "base")
    save_tokenizer(base, "first")
    out = tmp_path / "out"
    done = run("convert", tmp_path / "results" / given, out, "--to", "hf", "--config", base)
    assert_same_bits(out, twins[step])
    assert chat_words(out) == ["second", "hello", "wörld"]
    assert given != "." or "step_10" in done.stdout + done.stderr


def test_config_supplies_the_tokenizer_and_having_none_is_a_warning(run, training_run, tmp_path):
    root, twins = training_run
    base = folders.copy(twins[10], tmp_path / "base")
    done = run("convert", root, tmp_path / "bare", "--to", "hf", "--config", base)
    assert "tokenizer" in (done.stdout + done.stderr).replace(str(tmp_path), "")
    save_tokenizer(base)
    run("convert", root, tmp_path / "out", "--to", "hf", "--config", base)
    assert chat_words(tmp_path / "out") == ["first", "hello", "wörld"]


def test_a_checkpoint_without_settings_asks_for_a_config(run, training_run, tmp_path):
    convert = ["convert", training_run[0], tmp_path / "out", "--to", "hf"]
    folders.assert_refused(run, tmp_path, *convert, naming=["--config"])


def test_a_disagreement_is_an_error_until_a_side_is_preferred(run, fixtures, tmp_path):
    home = fixtures / "megatron/qwen3moe_tp2_pp2_ep2"
    base = folders.copy(home / "hf", tmp_path / "base")
    trained = read_config(base)["rope_parameters"]["rope_theta"]
    edit_config(base, rope_parameters={"rope_type": "default", "rope_theta": 54321.0})
    convert = ["convert", home / "megatron", "--to", "hf", "--config", base]
    naming = ["rope_theta", "54321", "--prefer"]
    folders.assert_refused(run, tmp_path, *convert, tmp_path / "out", naming=naming)
    for side, theta in [("config", 54321), ("checkpoint", trained)]:
        run(*convert, tmp_path / side, "--prefer", side)
        assert json.loads((tmp_path / side / "config.json").read_text())["rope_theta"] == theta
