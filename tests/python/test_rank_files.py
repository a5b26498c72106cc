"""verl's and SkyRL's files for each rank. tests/peers/verl has the trainers themselves."""

import json
import random
import shutil
import tarfile

import peft
import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import reloom
from judges.hf_models import MODELS, random_model
from judges.rank_files import rank_file, save_ranks
from judges.tensors import assert_same_bits, read_tensors

UNKNOWN = {"model_type": "unknown", "architectures": ["Unknown"]}
VERSIONS = ["2.4", "2.6", "2.8", "2.10", "2.13", "2.16"]


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {f"part{n}.weight": torch.randn(7, 4, generator=generator) for n in range(4)}


def actor(folder, tensors, shape=(3,), place=lambda name, tensor: [Shard(0)]):
    save_ranks(folder, tensors, shape, place)
    (folder / "huggingface").mkdir(exist_ok=True)
    (folder / "huggingface/config.json").write_text(json.dumps(UNKNOWN))
    return folder


def converted(source, tmp_path, **options):
    return reloom.convert(source, tmp_path / "out", "hf", overwrite=True, **options).path


def assert_refused(source, tmp_path, words):
    with pytest.raises(reloom.Error, match=words):
        converted(source, tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def versions(fixtures, tmp_path_factory):
    home = tmp_path_factory.mktemp("versions")
    with tarfile.open(fixtures / "rank-files.tar.xz") as archive:
        archive.extractall(home, filter="data")
    (home / "config.json").write_text(json.dumps(UNKNOWN))
    return home


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_of_torch(versions, version, tmp_path):
    home = versions / f"torch-{version}"
    saves = [path for path in home.iterdir() if path.is_dir()]
    assert len(saves) >= 4
    for save in saves:
        out = converted(save, tmp_path, config=versions / "config.json")
        assert_same_bits(out, dict(torch.load(home / "whole.pt")))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("form", ["fsdp2", "sharded-tensors"])
def test_a_copy_of_one_rank_does_not_stand_for_another(versions, version, form, tmp_path):
    save = shutil.copytree(versions / f"torch-{version}" / form, tmp_path / "save")
    shutil.copy(versions / "config.json", save)
    shutil.copy(rank_file(save, 4, 0), rank_file(save, 4, 1))
    assert_refused(save, tmp_path, "is a copy")


@pytest.mark.parametrize("seed", range(8))
def test_random_meshes_and_placements(seed, tmp_path):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    shape = choose.choice([(1,), (3,), (5,), (2, 2), (2, 3), (3, 1), (2, 1, 2), (2, 2, 2)])
    tensors = {}
    for number in range(20):
        sizes = [choose.randint(1, 9) for _ in range(choose.randint(0, 4))]
        tensor = torch.randn(sizes).to(choose.choice([torch.float32, torch.bfloat16]))
        tensors[f"part{number}.weight"] = tensor.mT if len(sizes) > 1 and number % 3 else tensor

    def place(name, tensor):
        options = [Replicate(), *map(Shard, range(tensor.dim()))]
        return [choose.choice(options) for _ in shape] if choose.random() < 0.9 else None

    assert_same_bits(converted(actor(tmp_path / "a", tensors, shape, place), tmp_path), tensors)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_packed_shards(axis, tmp_path):
    tensors = {"experts.gate_up_proj": torch.randn(12, 6, 18)}
    packed = [_StridedShard(axis, split_factor=2), Shard((axis + 1) % 3)]
    save = actor(tmp_path / "a", tensors, (3, 2), lambda *_: packed)
    assert_same_bits(converted(save, tmp_path), tensors)


def test_a_family_is_joined_and_goes_to_megatron(fixtures, tmp_path):
    source = fixtures / "hf/qwen3-moe"
    save = actor(tmp_path / "a", read_tensors(source), (2,))
    shutil.copy(source / "config.json", save / "huggingface")
    megatron = reloom.convert(save, tmp_path / "megatron", "megatron").path
    assert_same_bits(converted(megatron, tmp_path), source)


def test_partial_sums_are_refused(tmp_path):
    save = actor(tmp_path / "a", weights(0), place=lambda *_: [Partial()])
    assert_refused(save, tmp_path, "Partial")


def test_missing_and_surplus_files(tmp_path):
    save = actor(tmp_path / "a", weights(0))
    shutil.copy(rank_file(save, 3, 0), rank_file(save, 3, 3))
    assert_refused(save, tmp_path, "no such rank")
    rank_file(save, 3, 3).rename(rank_file(save, 1, 0))
    assert_refused(save, tmp_path, "world sizes 1 and 3")
    rank_file(save, 1, 0).unlink()
    assert_refused(rank_file(save, 3, 0), tmp_path, "give the save's folder")
    rank_file(save, 3, 1).unlink()
    assert_refused(save, tmp_path, "lacks the file of rank 1 of 3")


def test_a_truncated_step_is_passed_over(tmp_path):
    for step in (9, 10):
        save = actor(tmp_path / f"run/global_step_{step}/actor", weights(step))
    rank_file(save, 3, 2).write_bytes(rank_file(save, 3, 2).read_bytes()[:-100])
    assert_refused(save, tmp_path, "rank_2.pt is truncated")
    assert_same_bits(converted(tmp_path / "run", tmp_path), weights(9))


def test_a_damaged_shard_fails_its_crc(tmp_path):
    tensors = {f"part{n}.weight": torch.full((6, 4), n + 0.5) for n in range(20)}
    file = rank_file(actor(tmp_path / "a", tensors), 3, 1)
    value = torch.tensor([7.5]).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(value * 8, bytes(4) + value * 7))
    assert_refused(tmp_path / "a", tmp_path, "CRC")


def mix(tmp_path, world, first="a", second="newer", **options):
    """Two steps, of which the second has the first's last rank."""
    old, new = (actor(tmp_path / name, weights(len(name)), **options) for name in (first, second))
    shutil.copy(rank_file(old, world, world - 1), new)
    return new


@pytest.mark.parametrize("crc", [True, False])
@pytest.mark.parametrize("placements", [None, [Replicate(), Shard(0)]], ids=["plain", "hybrid"])
def test_replicas_of_different_steps(placements, crc, tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": crc}):
        save = mix(tmp_path, 4, shape=(2, 2), place=lambda *_: placements)
    assert_refused(save, tmp_path, "values differ")
    assert_same_bits(converted(tmp_path / "a", tmp_path), weights(1))


@pytest.mark.parametrize("kind", ["extra_state", "optim"])
def test_trainer_state_of_different_steps(kind, tmp_path):
    save = mix(tmp_path, 3)
    for rank, step in enumerate([10, 10, 9]):
        scheduler = {"lr_scheduler": {"last_epoch": step}}
        optimizer = {"state": {0: {"step": torch.tensor(float(step))}}}
        torch.save(optimizer if kind == "optim" else scheduler, rank_file(save, 3, rank, kind))
    assert_refused(save, tmp_path, "different steps.*step 10.*step 9")


def test_one_file_in_two_steps(tmp_path):
    mix(tmp_path, 3, "global_step_9/actor", "global_step_10/actor")
    assert_refused(tmp_path / "global_step_10", tmp_path, "rank_2.pt is the same.*different steps")


def test_a_rank_that_holds_nothing_of_what_is_trained(tmp_path):
    for step in (9, 10):
        heads = {f"head{n}.weight": torch.randn(1, 4) for n in range(4)}
        actor(tmp_path / f"run/global_step_{step}", weights(0) | heads)
    assert_same_bits(converted(tmp_path / "run", tmp_path), weights(0) | heads)


def test_ranks_of_different_models(tmp_path):
    save = actor(tmp_path / "a", weights(0))
    for name, change in {"only one of": "more.weight", r"\[5, 4\]": "part0.weight"}.items():
        other = actor(tmp_path / "b", weights(0) | {change: torch.zeros(5, 4)})
        shutil.copy(rank_file(other, 3, 1), save)
        assert_refused(save, tmp_path, f"{name}.*different saves")


@pytest.mark.parametrize("settings", ["lora_train_meta.json", "lora_adapter", None])
def test_a_lora_run_is_merged(settings, tmp_path):
    model = random_model(MODELS["qwen3-tied"] | {"num_hidden_layers": 1}).float()
    model.config.save_pretrained(tmp_path / "a/huggingface")
    model.save_pretrained(base := tmp_path / "base")
    lora = peft.LoraConfig(
        r=2,
        lora_alpha=6,
        target_modules=["q_proj", "down_proj"],
        modules_to_save=["input_layernorm"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(model, lora)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.1
    save = save_ranks(tmp_path / "a", model.state_dict(), (3,), lambda *_: [Shard(0)])
    if settings is None:
        return assert_refused(save, tmp_path, "alpha")
    if settings == "lora_adapter":
        lora.save_pretrained(save / settings)
    else:
        (save / settings).write_text('{"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"}')
    expected = model.merge_and_unload().state_dict()
    del expected["lm_head.weight"]
    torch.testing.assert_close(read_tensors(converted(save, tmp_path)), dict(expected))
    back = reloom.diff(save, base, tmp_path / "back.patch", fsync=False).path
    assert_same_bits(dict(reloom.open(save, patch=back).tensors()), base)
    reloom.convert(save, tmp_path / "adapter", "peft", config=base)
    assert reloom.verify(save, tmp_path / "adapter", config=base)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close({name: adapted.state_dict()[name] for name in expected}, expected)
