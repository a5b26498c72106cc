"""LiveModel and per-rank tensors, on the models that Megatron-Bridge builds and fills."""

import argparse
import dataclasses

import bridge_models as bridge
import pytest
import torch
from megatron.core import parallel_state

import reloom
from judges.tensors import assert_same_bits, read_tensors
from reloom.distributed import LiveModel

pytestmark = pytest.mark.imports


def copies(model):
    return {name: tensor.clone() for name, tensor in bridge.tensors_of(model).items()}


def test_ranks_are_exported_digested_and_loaded(built, parallel, tmp_path):
    def job():
        model = bridge.imported(built.folder)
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


def test_a_bf16_model_is_loaded_as_bridge_imports_it(built, tmp_path):
    source = tmp_path / "bf16"
    reloom.convert(built.folder, source, "hf", dtype="bf16", fsync=False)

    def job():
        model = bridge.imported(source, torch.bfloat16)
        live, mapped = LiveModel(model, source), copies(model)
        bridge.save(model, tmp_path / "saved")
        saved = reloom.open(tmp_path / "saved", source)
        assert live.fingerprint() == saved.fingerprint()
        assert_same_bits(dict(live.tensors()), dict(saved.tensors()))
        bridge.emptied(model)
        live.load(source)
        assert_same_bits(copies(model), mapped)

    bridge.on_ranks(job)


def test_a_config_of_another_model_is_refused(built, tmp_path):
    config = reloom.open(built.folder).config
    text = config.get("text_config") or config
    [key] = [key for key in ("rms_norm_eps", "layer_norm_epsilon") if key in text]
    text[key] *= 4

    def job():
        with pytest.raises(reloom.Error, match=r"not this model's|Megatron"):
            LiveModel(bridge.imported(built.folder), config)

    bridge.on_ranks(job)


def _folder_of_rank(parallel):
    """As Megatron-LM's get_checkpoint_name has it."""
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if parallel.pp > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if parallel.ep > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return name


def test_per_rank_tensors_and_files_are_joined(built, parallel, tmp_path):
    args = argparse.Namespace(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.etp,
    )

    def job():
        state = bridge.imported(built.folder).state_dict_for_save_checkpoint()
        return _folder_of_rank(parallel), state

    ranks = bridge.on_ranks(job, parallel)
    sizes = {
        k: v for k, v in dataclasses.asdict(parallel).items() if k in ("tp", "pp", "ep", "etp")
    }
    states = [state for _, state in ranks]
    joined = reloom.from_megatron_ranks(states, built.folder, reloom.MegatronParallel(**sizes))
    assert_same_bits(dict(joined.tensors()), read_tensors(built.folder))

    for name, state in dict(ranks).items():
        (tmp_path / "iter_0000001" / name).mkdir(parents=True)
        file = tmp_path / "iter_0000001" / name / "model_optim_rng.pt"
        torch.save({"args": args, "checkpoint_version": 3.0, "model": state}, file)
    files = reloom.open(tmp_path / "iter_0000001", built.folder)
    assert_same_bits(dict(files.tensors()), read_tensors(built.folder))


@pytest.mark.multimodal
def test_a_language_model_without_its_towers(built, tmp_path):
    whole = read_tensors(built.folder)

    def job():
        model = bridge.imported(built.folder).language_model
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
    assert not any(tmp_path.iterdir())
