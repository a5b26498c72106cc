"""Input that is odd but not wrong just works."""

import codecs
import hashlib
import json
import os

import pytest

from judges import folders
from judges.hf_models import assert_transformers_agrees, make_reference, stored_reference
from judges.tensors import assert_same_bits, read_config, read_tensors
from judges.tokenizer import chat_words, save_tokenizer

COMMIT = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture
def qwen(fixtures, tmp_path):
    return folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "source")


@pytest.fixture
def assert_is_qwen(fixtures):
    def check(folder):
        home = fixtures / "hf/qwen3-moe"
        assert_same_bits(folder, home)
        assert_transformers_agrees(folder, stored_reference(home, home / "logits.safetensors"))

    return check


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"1000000.0", b"1e6").replace(b"40960", b"1e6"),
        lambda text: text.replace(b'"vocab_size": 200', b'"vocab_size": 2e2'),
    ],
    ids=["bom", "crlf", "1e6", "2e2"],
)
def test_config_spelling(run, qwen, tmp_path, assert_is_qwen, respell):
    text = (qwen / "config.json").read_bytes()
    assert respell(text) != text
    (qwen / "config.json").write_bytes(respell(text))
    run("convert", qwen, tmp_path / "out", "--to", "hf")
    assert_is_qwen(tmp_path / "out")


def test_spaces_trailing_slashes_and_relative_paths(run, qwen, tmp_path, assert_is_qwen):
    qwen.rename(tmp_path / "my mödel")
    run("convert", "my mödel/", "for megatron/", "--to", "megatron", cwd=tmp_path)
    run("convert", ".", "../back again/", "--to", "hf", cwd=tmp_path / "for megatron")
    assert_is_qwen(tmp_path / "back again")


@pytest.mark.parametrize("given", ["", "/", "/release", "/release/"])
def test_megatron_root_or_iteration_folder(run, qwen, tmp_path, assert_is_qwen, given):
    run("convert", qwen, tmp_path / "root", "--to", "megatron")
    run("convert", f"{tmp_path}/root{given}", tmp_path / "out", "--to", "hf")
    assert_is_qwen(tmp_path / "out")


@pytest.mark.parametrize("given", ["path", "acme/tiny", "acme/tiny@main", f"acme/tiny@{COMMIT}"])
def test_hub_cache(run, qwen, tmp_path, assert_is_qwen, given):
    save_tokenizer(qwen)
    repository = tmp_path / "hub/models--acme--tiny"
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for file in list(qwen.iterdir()):
        blob = hashlib.sha256(file.read_bytes()).hexdigest()
        file.rename(repository / "blobs" / blob)
        (snapshot / file.name).symlink_to(f"../../blobs/{blob}")
    out, env = tmp_path / "out", os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    run("convert", snapshot if given == "path" else given, out, "--to", "hf", env=env)
    assert not any(file.is_symlink() for file in out.iterdir())
    assert_is_qwen(out)
    assert chat_words(out) == ["first", "hello", "wörld"]


def test_a_stale_shard_that_the_index_does_not_list(run, qwen, tmp_path, assert_is_qwen):
    (qwen / "model-00001-of-00009.safetensors").write_bytes(b"left by an earlier download")
    run("convert", qwen, tmp_path / "out", "--to", "hf")
    assert_is_qwen(tmp_path / "out")


def test_a_tied_head_that_was_saved_anyway(run, tmp_path):
    source = make_reference(tmp_path / "source", "qwen3-tied").folder
    tensors = read_tensors(source)
    folders.edit_tensors(source, {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    run("convert", source, tmp_path / "out", "--to", "hf")
    assert_same_bits(tmp_path / "out", tensors)


def test_a_config_given_as_a_file(run, qwen, tmp_path, assert_is_qwen):
    (tmp_path / "settings.json").write_text(json.dumps(read_config(qwen)))
    (qwen / "config.json").unlink()
    run("convert", qwen, tmp_path / "out", "--to", "hf", "--config", tmp_path / "settings.json")
    assert_is_qwen(tmp_path / "out")
