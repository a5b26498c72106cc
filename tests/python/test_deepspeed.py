"""Saves of real DeepSpeed's, as they are and as people spoil them."""

import json
import pickle
import shutil
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import reloom
from judges.folders import assert_refused
from judges.tensors import assert_same_bits, edit_config, read_tensors

STEP = "run/global_step3"


@pytest.fixture(scope="module")
def saves(fixtures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    shutil.unpack_archive(fixtures / "deepspeed.tar.xz", folder, filter="data")
    return folder


@pytest.fixture
def copy_of(saves, tmp_path):
    return lambda name: shutil.copytree(saves / name, tmp_path / name)


@pytest.fixture
def convert(run, tmp_path):
    def convert(folder, *options):
        config = folder / "expected/config.json"
        arguments = (folder / "run", tmp_path / "out", "--to", "hf", "--config", config, *options)
        result = run("convert", *arguments, "--no-fsync")
        return read_tensors(tmp_path / "out"), result.stdout + result.stderr

    return convert


@pytest.fixture
def refuses(run, tmp_path):
    def refuses(folder, *naming):
        arguments = (folder / "run", tmp_path / "out", "--config", folder / "expected/config.json")
        assert_refused(run, tmp_path, "convert", *arguments, "--to", "hf", naming=naming)

    return refuses


def optimizer_file(folder, rank, step=STEP):
    return folder / step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


class StandIn:
    def __init__(self, *_):
        pass


class WithoutDeepSpeed(pickle.Unpickler):
    def find_class(self, module, name):
        return StandIn if module.startswith("deepspeed") else super().find_class(module, name)


def edit(file, change):
    module = types.SimpleNamespace(__name__="pickle", Unpickler=WithoutDeepSpeed)
    states = torch.load(file, pickle_module=module, weights_only=False)
    change(states)
    torch.save(states, file)


@pytest.mark.parametrize(
    "name", ["plain-bf16", "plain-fused", "zero1-bf16-optimizer", "zero2", "zero2-aligned", "zero3"]
)
def test_the_output_is_the_masters(saves, convert, name):
    found, said = convert(saves / name)
    assert_same_bits(found, saves / name / "expected")
    assert "rounded" not in said and "optimizer's step" not in said


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_frozen_tensors_are_cast_and_verified_with_the_rest(saves, convert, run, name):
    expected = saves / name / "expected"
    found, _ = convert(saves / name, "--dtype", "bf16", "--carry")
    assert_same_bits(found, {k: v.bfloat16() for k, v in read_tensors(expected).items()})
    run("verify", saves / name / "run", expected, "--config", expected)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_missing_rank_is_named(copy_of, refuses, name, rank):
    folder = copy_of(name)
    optimizer_file(folder, rank).unlink()
    refuses(folder, f"missing for rank {rank}")


def test_a_missing_model_file_is_named(copy_of, refuses):
    folder = copy_of("zero3")
    (folder / STEP / "zero_pp_rank_2_mp_rank_00_model_states.pt").unlink()
    refuses(folder, "model_states.pt of 3 ranks are missing for rank 2")


@pytest.mark.parametrize(
    "name,files,cause",
    [
        ("zero2", "*_rank_1_*optim*", "step is 3"),
        ("zero2", "*optim*", "does not round to its copy"),
        ("zero2", "*model*", "does not round to its copy"),
        ("zero3", "*_rank_2_*optim*", "step is 3"),
        ("zero3", "*_rank_0_*model*", "global_steps is 2"),
    ],
)
def test_files_of_the_step_before_are_refused(copy_of, refuses, name, files, cause):
    folder = copy_of(name)
    for file in (folder / "run/global_step2").glob(files):
        shutil.copy(file, folder / STEP)
    refuses(folder, "different steps", cause)


def test_a_rank_under_anothers_name_is_refused(copy_of, refuses):
    folder = copy_of("zero3")
    shutil.copy(optimizer_file(folder, 0), optimizer_file(folder, 1))
    refuses(folder, "another rank's file")


def test_a_stale_rank_of_a_larger_run_is_refused(copy_of, refuses):
    folder = copy_of("zero2")
    edit(shutil.copy(optimizer_file(folder, 2), optimizer_file(folder, 3)), lambda _: None)
    refuses(folder, "3 ranks saved this step", "different run")


def test_an_unfinished_step_is_passed_over_unless_it_is_named(copy_of, convert, refuses):
    folder = copy_of("zero3")
    file = optimizer_file(folder, 1)
    file.write_bytes(file.read_bytes()[:-100])
    refuses(folder, f"{file.name} is truncated")
    (folder / "run/latest").unlink()
    _, said = convert(folder)
    assert "global_step2 (the latest complete step)" in said


@pytest.mark.parametrize("name,key", [("zero2", "single_"), ("zero3", "fp32_flat_groups")])
def test_a_flipped_bit_in_a_partition_is_found(copy_of, refuses, name, key):
    folder = copy_of(name)
    file, partitions = optimizer_file(folder, 1), []
    data = file.read_bytes()
    edit(
        file,
        lambda s: partitions.extend(v for k, v in s["optimizer_state_dict"].items() if key in k),
    )
    at = data.index(partitions[0][0].numpy().tobytes())  # The lowest bits of a value.
    file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    refuses(folder, f"{file.name} is damaged", "CRC")


def test_without_optimizer_files_the_rounded_copy_is_all_there_is(copy_of, convert, refuses):
    two, three = copy_of("zero2"), copy_of("zero3")
    for file in [*two.rglob("*optim_states.pt"), *three.rglob("*optim_states.pt")]:
        file.unlink()
    refuses(three, "optim_states.pt are missing", "placeholders")
    found, said = convert(two)
    assert_same_bits(found, {k: v.bfloat16() for k, v in read_tensors(two / "expected").items()})
    assert "rounded copies" in said


def test_masters_that_round_alike_are_not_guessed(copy_of, convert):
    folder = copy_of("plain-bf16")
    names = ["model.norm.weight", "model.layers.0.input_layernorm.weight"]

    def make_alike(states):
        masters = [master for group in states["optimizer"]["fp32_groups"] for master in group]
        for number, name in enumerate(names, 1):
            copy = states["module"][name]
            [master] = [m for m in masters if torch.equal(m.bfloat16(), copy)]
            master.data.fill_(1 + number * 1e-4)
            copy.fill_(1)

    edit(folder / STEP / "mp_rank_00_model_states.pt", make_alike)
    found, said = convert(folder)
    ones = {name: torch.ones(8) for name in names}
    assert_same_bits(found, read_tensors(folder / "expected") | ones)
    assert "2 of the optimizer's" in said


def test_older_versions_list_no_shared_tensors_or_paddings(copy_of, convert):
    folder = copy_of("zero2")
    edit(folder / STEP / "mp_rank_00_model_states.pt", lambda states: states.pop("shared_params"))
    for file in (folder / STEP).glob("*optim_states.pt"):
        edit(file, lambda states: states["optimizer_state_dict"].pop("param_alignment_paddings"))
    assert_same_bits(convert(folder)[0], folder / "expected")


def test_ulysses_numbers_files_but_cuts_no_tensor(copy_of, convert):
    folder = copy_of("zero3")
    for file in list((folder / STEP).iterdir()):
        rank = file.name.split("_pp_rank_")[1][0]
        renamed = file.rename(file.with_name(file.name.replace("mp_rank_00", f"mp_rank_0{rank}")))
        edit(renamed, lambda states: states.update(mp_world_size=3))
    assert_same_bits(convert(folder)[0], folder / "expected")


@pytest.mark.parametrize(
    "name,cause",
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_states.pt", "tensor or pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "DeepSpeed-MoE"),
        ("offloaded_tensors/rank0", "NVMe"),
        ("zero/optimizer_state.pt", "universal checkpoint"),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", "different runs"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", "different runs"),
    ],
)
def test_other_forms_are_refused_by_name(copy_of, refuses, name, cause):
    folder = copy_of("zero2")
    (folder / STEP / name).parent.mkdir(exist_ok=True)
    (folder / STEP / name).touch()
    refuses(folder, cause)


def test_one_rank_of_a_tensor_parallel_save_is_refused(copy_of, refuses):
    folder = copy_of("zero2")
    file = folder / STEP / "mp_rank_00_model_states.pt"
    edit(file, lambda states: states["checkpoint_parallel_dimensions"].update(tp_degree=2))
    refuses(folder, "tensor or pipeline parallelism")


@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize("hollow", ["weight", "proj.weight"])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_an_export_of_placeholders_is_refused(copy_of, refuses, carried, hollow, file):
    folder = copy_of("zero3")
    shutil.rmtree(folder / "run")
    (folder / "run").mkdir()
    config = json.loads((folder / "expected/config.json").read_text())
    config |= {"model_type": "unknown"} if carried else {}
    for home in ("run", "expected"):
        (folder / home / "config.json").write_text(json.dumps(config))
    tensors = read_tensors(folder / "expected")
    tensors |= {name: torch.empty(0) for name in tensors if name.endswith(hollow)}
    (torch.save if file.endswith(".bin") else save_file)(tensors, folder / "run" / file)
    refuses(folder, "ZeRO-3's placeholder")


@pytest.mark.parametrize(
    "name,frozen",
    [
        ("plain-bf16", "embed_tokens"),
        ("plain-bf16", "layers.1."),
        ("plain-bf16", "layers.0.self_attn.k_proj"),
        ("zero1-bf16-optimizer", None),
    ],
)
def test_a_carried_model_without_its_frozen_tensors_is_refused(
    copy_of, convert, refuses, name, frozen
):
    folder = copy_of(name)
    edit_config(folder / "expected", model_type="unknown")

    def exclude(states):
        for key in [key for key in states["module"] if frozen and frozen in key]:
            del states["module"][key]
        # Neither a wrapped name nor a numbered activation is a sign.
        for key in ("model.layers.0._checkpoint_wrapped_module.mlp.up_proj", "projector.layers.1"):
            states["module"]._metadata[key] = {"version": 1}

    edit(folder / STEP / "mp_rank_00_model_states.pt", exclude)
    if frozen:
        refuses(folder, "exclude_frozen_parameters")
    else:
        assert_same_bits(convert(folder)[0], folder / "expected")


def test_the_folder_that_was_read_is_not_called_left_behind(copy_of, run, tmp_path):
    folder = copy_of("zero3")
    shutil.copy(folder / "expected/config.json", folder / "run")
    said = run("convert", folder / "run", tmp_path / "out", "--to", "hf", "--no-fsync").stderr
    assert "global_step2/" in said and "global_step3/" not in said


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_masters_that_are_not_those_of_the_trainers_copy(copy_of, tmp_path, name):
    folder = copy_of(name)
    step = (folder / "run").rename(tmp_path / "checkpoint-3")
    shutil.copy(folder / "expected/config.json", step)
    masters = read_tensors(folder / "expected")
    save_file({key: x.bfloat16() for key, x in masters.items()}, step / "model.safetensors")
    assert_same_bits(dict(reloom.open(step).tensors()), masters)
    save_file({key: (x * 2).bfloat16() for key, x in masters.items()}, step / "model.safetensors")
    with pytest.raises(reloom.Error, match=r"stale.*model\.safetensors"):
        reloom.open(step)
    assert_same_bits(dict(reloom.open(step / "global_step3").tensors()), masters)


def test_a_plain_dict_of_many_tensors(tmp_path):
    state = {f"blocks.{number}.weight": torch.full((2, 3), number / 2) for number in range(100)}
    states = {"module": state, "param_shapes": None, "buffer_names": [], "shared_params": {}}
    torch.save(states, tmp_path / "mp_rank_00_model_states.pt")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel"}))
    assert_same_bits(dict(reloom.open(tmp_path).tensors()), state)


def test_a_flipped_bit_in_an_adapters_partition_is_found(saves, tmp_path):
    base, step = saves / "zero3/expected", tmp_path / "adapter/global_step1"
    step.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (step.parent / "adapter_config.json").write_text(json.dumps(config))
    (step.parent / "latest").write_text(step.name)
    (step.parent / "trainer_state.json").write_text(json.dumps({"global_step": 1}))
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.{factor}.default.weight": shape
        for layer in range(2)
        for factor, shape in (("lora_A", torch.Size([2, 8])), ("lora_B", torch.Size([8, 2])))
    }
    flat, file = torch.arange(64.0), step / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    torch.save({"optimizer_state_dict": {"partition_count": 1, "fp32_flat_groups": [flat]}}, file)
    torch.save({"module": {}, "param_shapes": [shapes]}, step / file.name.replace("optim", "model"))
    reloom.convert(base, tmp_path / "whole", "hf", lora=step.parent, fsync=False)
    data = bytearray(file.read_bytes())
    data[data.index(flat.numpy().tobytes()) + 4] ^= 1
    file.write_bytes(data)
    with pytest.raises(reloom.Error, match="is damaged"):
        reloom.convert(base, tmp_path / "out", "hf", lora=step.parent, fsync=False)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_partitions_are_read_once_and_the_moments_never(tmp_path):
    shapes = {f"layers.{number}.weight": torch.Size([2048, 2048]) for number in range(16)}
    flat = torch.zeros(16 * 2048 * 1024)
    inner = {"state": {0: {"exp_avg": torch.zeros(flat.numel() // 2)}}}
    zero = {"partition_count": 2, "fp32_flat_groups": [flat], "optimizer_state_dict": inner}
    step = tmp_path / "step"
    step.mkdir()
    (step / "config.json").write_text('{"model_type": "unknown"}')
    torch.save({"optimizer_state_dict": zero}, tmp_path / "optim")
    torch.save({"module": {}, "param_shapes": [shapes]}, tmp_path / "model")
    for kind in ("model", "optim"):
        for rank in range(2):
            (step / f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt").hardlink_to(tmp_path / kind)
    before = bytes_read()
    reloom.convert(step, tmp_path / "out", to="hf", threads=1, fsync=False)
    assert 1 <= (bytes_read() - before) / (2 * flat.nbytes) < 1.25
