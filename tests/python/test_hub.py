"""Hub ids, through the hub's own client and the cache that it builds."""

import hashlib
import json
import os
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import reloom
from judges import folders
from judges.hf_models import load_model
from judges.hub import COMMIT, serve
from judges.lora import train
from judges.model_files import COPIES, KNOWN, OTHER, others_in, write
from judges.tensors import assert_same_bits, read_tensors
from judges.tokenizer import chat_words, save_tokenizer


class Hub:
    def __init__(self, home, endpoint):
        self.remote, self.cache = home / "remote", home / "cache/hub"
        self.snapshot = self.cache / "models--org--model/snapshots" / COMMIT
        self.endpoint = endpoint
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGINGFACE"))}

    def reloom(self, *args, code=0, **more):
        env = self.env | {"HF_ENDPOINT": self.endpoint, "HF_HOME": str(self.cache.parent)} | more
        command = [sys.executable, "-m", "reloom", *map(str, args)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stderr
        return done.stderr

    def download(self, **options):
        options |= {"endpoint": self.endpoint, "cache_dir": self.cache, "token": False}
        huggingface_hub.snapshot_download("org/model", **options)


@pytest.fixture
def hub(fixtures, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    save_tokenizer(folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "remote"))
    with serve({"org/model": tmp_path / "remote"}) as endpoint:
        yield Hub(tmp_path, endpoint)


def test_files_in_the_store_that_repositories_share(run, hub, tmp_path):
    hub.download()
    for file in hub.snapshot.iterdir():
        blob = file.resolve()
        assert publish_blob_to_shared_store(
            blob_path=str(blob),
            xet_hash=hashlib.sha256(blob.read_bytes()).hexdigest(),
            cache_dir=hub.cache,
            expected_size=blob.stat().st_size,
        )
        assert file.resolve().parent.parent == hub.cache / "blobs"
    run("convert", hub.snapshot, tmp_path / "out", "--to", "hf")
    assert chat_words(tmp_path / "out") == ["first", "hello", "wörld"]
    assert_same_bits(tmp_path / "out", hub.remote)


@pytest.mark.parametrize(
    "setting",
    [{"HF_HOME": "~/cache"}, {"HF_HUB_CACHE": "${PLACE}/hub"}, {"HF_HOME": "$PLACE"}],
    ids=str,
)
def test_the_caches_path_is_expanded(run, hub, tmp_path, setting):
    hub.download()
    env = hub.env | {"HOME": str(tmp_path), "PLACE": str(tmp_path / "cache")} | setting
    assert str(hub.snapshot) in run("inspect", "org/model", "--json", env=env).stdout


def test_every_file_travels_and_no_copy_is_downloaded(fixtures, hub, tmp_path):
    expected = others_in(write(hub.remote, KNOWN | OTHER))
    write(hub.remote, [*COPIES, ".gitattributes"])
    said = hub.reloom("convert", "org/model@v2", tmp_path / "out", "--to", "hf")
    assert others_in(tmp_path / "out") == others_in(hub.snapshot) == expected
    assert "original/" in said and "tiny-q4.gguf" in said
    assert_same_bits(tmp_path / "out", fixtures / "hf/qwen3-moe")


def test_a_runs_repository_gives_only_known_files(hub, tmp_path):
    expected = others_in(write(hub.remote, KNOWN))
    write(hub.remote, ["optimizer.pt", "checkpoint-5/tokenizer.json", "train.py"])
    hub.reloom("convert", "org/model", tmp_path / "out", "--to", "hf")
    assert others_in(tmp_path / "out") == others_in(hub.snapshot) == expected


def test_a_config_brings_its_files_and_no_weights(hub, fixtures, tmp_path):
    pair = fixtures / "megatron/gptoss_h2i_tp2"
    write(hub.remote, KNOWN | {"config.json": (pair / "hf/config.json").read_text()})
    out = tmp_path / "out"
    hub.reloom("convert", pair / "megatron", out, "--to", "hf", "--config", "org/model")
    assert others_in(out) == others_in(hub.remote)
    assert not list(hub.snapshot.glob("model*"))


def test_a_partial_cache_serves_offline_and_says_what_it_lacks(hub, tmp_path):
    write(hub.remote, ["LICENSE"])
    hub.download(ignore_patterns="LICENSE")
    said = hub.reloom("convert", "org/model", tmp_path / "out", "--to", "hf", HF_HUB_OFFLINE="1")
    assert "LICENSE" in said and "not downloaded" in said


@pytest.mark.parametrize("name", ["mtp.safetensors", "lora/adapter_config.json"])
def test_weights_that_were_not_downloaded_are_missed(hub, name):
    write(hub.remote, [name])
    hub.download(ignore_patterns=name)
    with pytest.raises(reloom.Error, match=name.split("/")[0]):
        reloom.open(hub.snapshot)


def test_a_failed_download_names_the_repository_and_the_cause(hub):
    said = hub.reloom("inspect", "org/typo", code=2)
    assert "org/typo" in said and "404" in said


def test_a_repository_with_only_bin_files(hub, tmp_path):
    state = read_tensors(hub.remote)
    for file in hub.remote.glob("model*"):
        file.unlink()
    torch.save(state, hub.remote / "pytorch_model-00001-of-00001.bin")
    homes = dict.fromkeys(state, "pytorch_model-00001-of-00001.bin")
    (hub.remote / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    hub.reloom("convert", "org/model", tmp_path / "out", "--to", "hf")
    assert_same_bits(tmp_path / "out", state)


def test_an_adapters_value_head_is_fetched_with_it(hub, tmp_path):
    base = hub.remote.rename(tmp_path / "base")
    model = load_model(base)
    head = {"v_head.summary.weight": torch.rand(1, 64), "v_head.summary.bias": torch.rand(1)}
    train(model, hub.remote, target_modules=["q_proj"])
    torch.save(head, hub.remote / "pytorch_model.bin")
    merge = ["--to", "hf", "--lora", "org/model", "--dtype", "f32"]
    hub.reloom("convert", base, tmp_path / "out", *merge)
    assert_same_bits({name: read_tensors(tmp_path / "out")[name] for name in head}, head)
