"""pytorch_model.bin, whole or in shards, and a plain torch.save given as a file."""

import json
import os
import shutil

import pytest
import torch

import reloom
from judges import folders
from judges.tensors import assert_same_bits, edit_config, read_tensors

INDEX = "pytorch_model.bin.index.json"
BARE = {"_use_new_zipfile_serialization": False}


@pytest.fixture(scope="module")
def base(fixtures):
    return fixtures / "hf/qwen3-moe"


@pytest.fixture(scope="module")
def state(base):
    return read_tensors(base)


@pytest.fixture
def folder(base, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copyfile(base / "config.json", tmp_path / "model/config.json")
    return tmp_path / "model"


def converted(source, tmp_path, **options):
    return reloom.convert(source, tmp_path / "out", "hf", overwrite=True, **options).path


def write_bin_shards(folder, state, **options):
    homes = {name: f"pytorch_model-{n % 2 + 1:05}-of-00002.bin" for n, name in enumerate(state)}
    for file in set(homes.values()):
        torch.save({k: v for k, v in state.items() if homes[k] == file}, folder / file, **options)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize("options", [{}, BARE, BARE | {"pickle_protocol": 4}], ids=str)
@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model_fsdp.bin", INDEX])
def test_each_form(run, folder, state, name, options, tmp_path):
    if name == INDEX:
        write_bin_shards(folder, state, **options)
    else:
        torch.save(state, folder / name, **options)
    said = run("convert", folder, tmp_path / "out", "--to", "hf").stderr
    assert_same_bits(tmp_path / "out", state)
    assert "pytorch_model" not in said and not list((tmp_path / "out").glob("pytorch_model*"))
    assert_same_bits(converted(folder / name, tmp_path), state)


@pytest.mark.parametrize("options", [{}, BARE], ids=str)
@pytest.mark.parametrize("carry", [False, True])
def test_views_of_one_storage(folder, state, carry, options, tmp_path):
    flat = torch.cat([tensor.t().flatten() for tensor in state.values()])
    parts = flat.split([tensor.numel() for tensor in state.values()])
    views = {
        k: part.view(v.t().shape).t() for (k, v), part in zip(state.items(), parts, strict=True)
    }
    views["model.norm.weight"] = torch.nn.Parameter(flat[3:4].expand(64))
    views["lm_head.weight"].note = "a tensor with an attribute is pickled in a wrapper"
    torch.save(views | {"model._extra_state": None}, folder / "pytorch_model.bin", **options)
    assert_same_bits(converted(folder, tmp_path, carry=carry), views)


def test_a_tied_head_must_equal_the_embedding(folder, state, tmp_path):
    edit_config(folder, tie_word_embeddings=True)
    tied = state | {"lm_head.weight": state["model.embed_tokens.weight"]}
    torch.save(tied, folder / "pytorch_model.bin")
    del tied["lm_head.weight"]
    assert_same_bits(converted(folder, tmp_path), tied)
    torch.save(state, folder / "pytorch_model.bin")
    with pytest.raises(reloom.Error, match="values differ"):
        converted(folder, tmp_path)


def test_shards_beside_a_whole_file_or_without_an_index(folder, state, tmp_path):
    write_bin_shards(folder, state)
    newer = {name: tensor + 1 for name, tensor in state.items()}
    torch.save(newer, folder / "pytorch_model.bin")
    with pytest.raises(reloom.Error, match="two sets of weights"):
        converted(folder, tmp_path)
    (tmp_path / "shards").mkdir()
    for file in folder.glob("pytorch_model-*"):
        shard = shutil.move(file, tmp_path / "shards")
    assert_same_bits(converted(folder, tmp_path), newer)
    assert_same_bits(converted(tmp_path / "shards", tmp_path, config=folder), state)
    with pytest.raises(reloom.Error, match="give the save's folder"):
        converted(shard, tmp_path, config=folder)
    os.remove(shard)
    with pytest.raises(reloom.Error, match="lacks pytorch_model-0000"):
        converted(tmp_path / "shards", tmp_path, config=folder)


@pytest.mark.parametrize("options", [{}, BARE], ids=str)
def test_a_truncated_file(folder, state, options, tmp_path):
    file = folder / "pytorch_model.bin"
    torch.save(state, file, **options)
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(reloom.Error, match="truncated"):
        converted(folder, tmp_path)


def test_safetensors_come_first(base, state, tmp_path):
    both = folders.copy(base, tmp_path / "both")
    torch.save({name: tensor + 1 for name, tensor in state.items()}, both / "pytorch_model.bin")
    assert_same_bits(converted(both, tmp_path), state)


NESTINGS = {
    "bare": lambda state: state,
    "beside a counter": lambda state: state | {"epoch": 3},
    "model": lambda state: {"model": state, "optimizer": {"master": dict(state)}, "step": 3},
    "lightning": lambda state: {"state_dict": {f"model.{k}": v for k, v in state.items()}},
    "ddp": lambda state: {"module": {f"module.{k}": v for k, v in state.items()}},
    "twice": lambda state: {"a": {"b": [state]}, "best": state, "rng": {"cpu": torch.ones(3)}},
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_lone_file(base, state, nesting, tmp_path):
    torch.save(NESTINGS[nesting](state), tmp_path / "model.pt")
    (tmp_path / "notes.txt").write_text("not the model's")
    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    out = converted(tmp_path / "model.pt", tmp_path, config=base)
    assert_same_bits(out, state)
    assert not (out / "notes.txt").exists()


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_is_not_one_state_dict(base, state, tmp_path):
    for saved, words in [
        ({"model": state, "ema": dict(state)}, "several models, under 'model', 'ema'"),
        (torch.nn.Linear(2, 2), "pickled module"),
        ({"model": torch.nn.Linear(2, 2), "ema": state}, "pickled module"),
        (torch.ones(3), "no model's state dict"),
        (state | {"lm_head.weight": Runs(tmp_path / "ran")}, "lm_head.weight.*mkdir"),
        (state | {"lm_head.weight": torch.ones(2, device="meta")}, "meta device"),
        (state | {"lm_head.weight": torch.eye(2).to_sparse()}, "sparse"),
    ]:
        torch.save(saved, tmp_path / "model.pt")
        with pytest.raises(reloom.Error, match=words):
            converted(tmp_path / "model.pt", tmp_path, config=base)
    assert not (tmp_path / "ran").exists()
