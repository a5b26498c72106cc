"""LiveModel and per-rank tensors, on the models that Megatron-Bridge builds and fills."""

import argparse
import functools

import bridge_models as bridge
import pytest
import torch
from megatron.core import parallel_state

import reloom
from judges.tensors import assert_same_bits, read_config, read_tensors
from reloom.distributed import LiveModel


def builder_of(built, tmp_path, **settings):
    """Gives a rank its filled model: Bridge's own import, or where it has none, its load."""
    if not built.case.bridge_refusal:
        return lambda: bridge.imported(built.folder, **settings)
    reloom.convert(built.folder, tmp_path / "start", "megatron-bridge", fsync=False)
    return lambda: bridge.loaded(tmp_path / "start/iter_0000000")


def copies(model):
    return {name: tensor.clone() for name, tensor in bridge.tensors_of(model).items()}


def test_ranks_are_exported_digested_and_loaded(built, parallel, tmp_path):
    make = builder_of(built, tmp_path)

    def job():
        model = make()
        live, mapped = LiveModel(model, built.folder), copies(model)
        assert_same_bits(dict(live.tensors(dst=None, bucket_size="64KB")), built.folder)
        assert live.fingerprint() == reloom.open(built.folder).fingerprint()
        assert LiveModel(model.state_dict, built.folder).fingerprint() == live.fingerprint()
        live.save(tmp_path / "saved", dtype="bf16", fsync=False)
        assert {each.cause for each in live.verify(tmp_path / "saved").findings} == {"rounded"}
        bridge.emptied(model)
        live.load(built.folder)
        assert_same_bits(copies(model), mapped)

    bridge.on_ranks(job, parallel)
    reloom.convert(built.folder, tmp_path / "expected", "hf", dtype="bf16", fsync=False)
    assert_same_bits(tmp_path / "saved", tmp_path / "expected")


@pytest.mark.imports
def test_a_bf16_model_is_loaded_as_bridge_imports_it(built, tmp_path):
    source = tmp_path / "bf16"
    reloom.convert(built.folder, source, "hf", dtype="bf16", fsync=False)

    def job():
        model = bridge.imported(source, torch.bfloat16)
        live, mapped = LiveModel(model, source), copies(model)
        bridge.save(model, tmp_path / "saved")
        saved = reloom.open(tmp_path / "saved", source)
        assert live.fingerprint() == saved.fingerprint()
        assert_same_bits(*(dict(each.tensors(dtype="f32")) for each in (live, saved)))
        bridge.emptied(model)
        live.load(source)
        assert_same_bits(copies(model), mapped)

    bridge.on_ranks(job)


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("nemotron-h", ["layer_norm_epsilon"], "eps"),
        ("deepseek-v3", ["rope_parameters", "rope_theta"], "rope_theta"),
        ("qwen3.5-moe-text", ["rope_parameters", "rope_theta"], "rope_theta"),
        ("qwen3.5-moe-text", ["rope_parameters", "partial_rotary_factor"], "partial_rotary_factor"),
        # No shape shows it, and q, k and v are grouped by it.
        ("qwen3.5-moe", ["vision_config", "num_heads"], "num_heads"),
        ("qwen3-vl", ["vision_config", "num_heads"], "num_heads"),
    ],
)
def test_a_config_of_another_model_is_refused(name, keys, words, build):
    folder = build(name).folder
    config = read_config(folder)
    holder = functools.reduce(dict.get, keys[:-1], config)
    holder[keys[-1]] = type(holder[keys[-1]])(holder[keys[-1]] / 2)

    def job():
        with pytest.raises(reloom.Error, match=f"not this model's.*{words}"):
            LiveModel(bridge.imported(folder), config)

    bridge.on_ranks(job)


def _folder_of_rank(parallel):
    """As Megatron-LM's get_checkpoint_name has it."""
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if parallel.pp > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if parallel.ep > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return name


def assert_ranks_join(built, parallel, tmp_path, stage_layers=None, **settings):
    """As state dicts, and as the files of `--ckpt-format torch`."""
    sizes = {name: getattr(parallel, name) for name in ("tp", "pp", "ep", "etp")}
    args = argparse.Namespace(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.etp,
        **settings,
    )
    stated = reloom.MegatronParallel(**sizes, stage_layers=stage_layers)
    make = builder_of(built, tmp_path, **settings)

    def job():
        model = make()
        state = model.state_dict_for_save_checkpoint()
        for live in (
            LiveModel(model, built.folder),
            LiveModel(state, built.folder, parallel=stated),
        ):
            assert live.fingerprint() == reloom.open(built.folder).fingerprint()
        return _folder_of_rank(parallel), state

    ranks = bridge.on_ranks(job, parallel)
    joined = reloom.from_megatron_ranks([state for _, state in ranks], built.folder, stated)
    assert_same_bits(dict(joined.tensors()), built.folder)

    for name, state in dict(ranks).items():
        (tmp_path / "iter_0000001" / name).mkdir(parents=True)
        file = tmp_path / "iter_0000001" / name / "model_optim_rng.pt"
        torch.save({"args": args, "checkpoint_version": 3.0, "model": state}, file)
    files = reloom.open(tmp_path / "iter_0000001", built.folder, prefer="config")
    assert_same_bits(dict(files.tensors()), built.folder)


def test_per_rank_tensors_and_files_are_joined(built, parallel, tmp_path):
    assert_ranks_join(built, parallel, tmp_path)


@pytest.mark.parametrize("name", ["nemotron-h", "qwen3.5-moe-text"])
def test_a_hybrid_pattern_may_end_a_stage_at_any_module(name, build, tmp_path):
    built = build(name)
    [pattern] = bridge.on_ranks(lambda: bridge.own_config(built.folder).hybrid_layer_pattern)
    stages = [3, len(pattern.partition("/")[0]) - 3]
    cut = f"{pattern[:3]}|{pattern[3:]}"
    assert_ranks_join(built, bridge.parallel_of("pp2"), tmp_path, stages, hybrid_layer_pattern=cut)


@pytest.mark.multimodal
def test_a_language_model_without_its_towers(built, tmp_path):
    whole, make = read_tensors(built.folder), builder_of(built, tmp_path)

    def job():
        model = make().language_model
        live, mapped = LiveModel(model, built.folder), copies(model)
        exported = dict(live.tensors())
        assert len(exported) < len(whole)
        assert_same_bits(exported, {name: whole[name] for name in exported})
        with pytest.raises(reloom.Error, match="only the language model"):
            live.save(tmp_path / "saved")
        bridge.emptied(model)
        live.load(built.folder)
        assert_same_bits(copies(model), mapped)

    bridge.on_ranks(job)
    assert {each.name for each in tmp_path.iterdir()} <= {"start"}
