"""Where a checkpoint and --config both have a say, and where a folder could mean two things."""

import json

import pytest

from judges import folders


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def tuned(fixtures, tmp_path):
    folder = folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "tuned")
    return write_files(folder, {"tokenizer.json": {"is": "tuned"}, "tokenizer_config.json": {}})


@pytest.fixture
def base(tuned, tmp_path):
    files = {
        "config.json": {**read(tuned / "config.json"), "eos_token_id": 5},
        "tokenizer.json": {"is": "base"},
        "tokenizer_config.json": {"chat_template": "{{ base }}"},
    }
    return write_files(tmp_path / "base", files)


@pytest.mark.parametrize("layout", ["hf", "megatron"])
def test_config_only_supplies_what_the_checkpoint_lacks(run, tuned, base, tmp_path, layout):
    source, out = tmp_path / "source", tmp_path / "out"
    run("convert", tuned, source, "--to", layout)
    done = run("convert", source, out, "--to", "hf", "--config", base)
    assert read(out / "tokenizer.json") == {"is": "tuned"}
    assert "using the tokenizer in" in done.stderr
    assert read(out / "config.json").get("eos_token_id") != 5
    assert (out / "chat_template.jinja").read_text() == "{{ base }}"

    run("convert", source, out, "--to", "hf", "--config", base, "--prefer", "config", "--overwrite")
    assert read(out / "tokenizer.json") == {"is": "base"}
    assert read(out / "config.json")["eos_token_id"] == 5


def test_a_partial_config_changes_only_what_it_names(run, fixtures, tmp_path):
    partial = {"rope_parameters": {"rope_theta": 9}, "rope_thetta": 5}
    config = write_files(tmp_path, {"partial.json": partial}) / "partial.json"
    source, out = fixtures / "hf/gpt-oss-mxfp4", tmp_path / "out"
    done = run("convert", source, out, "--to", "hf", "--config", config, "--prefer", "config")
    written = read(out / "config.json")
    assert (written["rope_theta"], written["rope_scaling"]["factor"]) == (9, 32)
    assert "warning: 'rope_thetta'" in done.stderr


def test_a_rope_scaling_block_may_not_hide_theta(run, tuned):
    config = read(tuned / "config.json")
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4}
    write_files(tuned, {"config.json": config})
    assert "'rope_scaling' hides 'rope_parameters'" in run("inspect", tuned, code=2).stderr


def test_a_run_beside_its_starting_weights_is_ambiguous(run, tuned):
    (tuned / "latest_checkpointed_iteration.txt").write_text("7")
    assert "both safetensors and a Megatron run" in run("inspect", tuned, code=2).stderr


def test_a_link_cannot_smuggle_a_file_into_the_output(run, tuned, tmp_path):
    (tmp_path / "secret").write_text("mine")
    (tuned / "merges.txt").symlink_to(tmp_path / "secret")
    assert "leads out of the checkpoint" in run("inspect", tuned, code=2).stderr
