"""Weights between Reloom and real Megatron-Bridge, each direction alone."""

import bridge_models as bridge
import pytest
import torch
from megatron.bridge import AutoBridge

import reloom
from judges.tensors import assert_same_bits
from test_every_family import assert_reads_back


def written(source, folder, **options):
    reloom.convert(source, folder, "megatron-bridge", fsync=False, **options)
    return folder / "iter_0000000"


def test_bridge_loads_what_reloom_wrote(built, parallel, tmp_path):
    iteration = written(built.folder, tmp_path / "out")

    def job():
        models = [bridge.loaded(iteration)]
        if not built.case.bridge_refusal:
            models.append(bridge.load_into(bridge.own_model(built.folder), iteration))
            mapped = bridge.tensors_of(bridge.imported(built.folder))
            for model in models:
                assert_same_bits(bridge.tensors_of(model), mapped)
        for model in models:
            bridge.assert_runs(model, built)

    bridge.on_ranks(job, parallel)


@pytest.mark.imports
def test_bf16_loads_as_bridges_own_import(built, tmp_path):
    source = tmp_path / "bf16"
    reloom.convert(built.folder, source, "hf", dtype="bf16", fsync=False)
    iteration = written(source, tmp_path / "out")

    def job():
        ours = bridge.load_into(bridge.own_model(source, torch.bfloat16), iteration)
        theirs = bridge.imported(source, torch.bfloat16)
        assert_same_bits(bridge.tensors_of(ours), bridge.tensors_of(theirs))
        bridge.loaded(iteration)

    bridge.on_ranks(job)


def test_reloom_reads_what_bridge_saved(built, parallel, tmp_path):
    ours = built.case.bridge_refusal and written(built.folder, tmp_path / "out")

    def job():
        model = bridge.loaded(ours) if ours else bridge.imported(built.folder)
        bridge.assert_runs(model, built)
        bridge.save(model, tmp_path / "saved")

    bridge.on_ranks(job, parallel)
    assert_reads_back(tmp_path / "saved", built.folder, built, tmp_path)


@pytest.mark.imports
def test_reloom_reads_a_save_of_bridges_own_provider(built, tmp_path):
    """Trainers such as NeMo-RL use it even where Bridge imports by a builder."""
    try:
        bridge.own_config(built.folder, builder=False)
    except NotImplementedError as error:
        pytest.skip(str(error))
    bridge.on_ranks(
        lambda: bridge.save(bridge.imported(built.folder, builder=False), tmp_path / "saved")
    )
    assert_reads_back(tmp_path / "saved", built.folder, built, tmp_path, generic=True)


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen2"])
def test_bridge_loads_per_layer_keys_by_the_root(name, build, tmp_path):
    built = build(name)
    iteration = written(built.folder, tmp_path / "out", layer_keys="per-layer")

    def job():
        settings = bridge.kernel_settings(bridge.saved_config(iteration))
        own = AutoBridge.from_hf_pretrained(built.folder)
        [model] = own.load_megatron_model(tmp_path / "out", mp_overrides=settings)
        bridge.assert_runs(model.eval(), built)

    bridge.on_ranks(job)
