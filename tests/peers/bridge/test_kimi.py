"""Kimi K2.5. Bridge takes its tower's classes from the release, so these stand in for them."""

import dataclasses

import bridge_models as bridge
import pytest
from megatron.bridge.models.kimi_vl import modeling_kimi_k25_vl
from test_weights import written
from torch import nn

import reloom
from judges.tensors import assert_same_bits, read_tensors
from test_every_family import assert_reads_back


class MoonViT3dEncoder:
    """Bridge patches the class of this name, beside the tower's."""


def holder_of(tensors, prefix):
    """A class of module with the released names and shapes, that computes nothing."""

    class Holder(nn.Module):
        def __init__(self, _):
            super().__init__()
            for name in (name for name in tensors if name.startswith(prefix)):
                *path, leaf = name.removeprefix(prefix).split(".")
                module = self
                for part in path:
                    if not hasattr(module, part):
                        module.add_module(part, nn.Module())
                    module = getattr(module, part)
                module.register_parameter(leaf, nn.Parameter(tensors[name].clone()))

    return Holder


@pytest.fixture
def kimi(build, monkeypatch, tmp_path):
    built = build("kimi-k2.5")
    reloom.convert(built.folder, tmp_path / "hf", "hf")  # Its config gets the release's own keys.
    built = dataclasses.replace(built, folder=tmp_path / "hf")
    tensors = read_tensors(built.folder)
    classes = {
        "MoonViT3dPretrainedModel": holder_of(tensors, "vision_tower."),
        "PatchMergerMLP": holder_of(tensors, "mm_projector."),
        "MoonViT3dEncoder": MoonViT3dEncoder,
    }
    monkeypatch.setattr(
        modeling_kimi_k25_vl,
        "get_class_from_dynamic_module",
        lambda name, *_, **__: classes.get(name.split(".")[1], lambda config: config),
    )
    return built


@pytest.mark.parametrize("ranks", ["1", "tp2-ep2"])
def test_bridge_loads_kimi_and_reloom_reads_its_save(kimi, ranks, tmp_path):
    iteration = written(kimi.folder, tmp_path / "out")
    own_code = {"hf_model_path": str(kimi.folder), "trust_remote_code": True}

    def job():
        theirs = bridge.imported(kimi.folder, **own_code)
        ours = bridge.loaded(iteration, **own_code)
        assert_same_bits(bridge.tensors_of(ours), bridge.tensors_of(theirs))
        for model in (ours, theirs):
            bridge.assert_runs(model, kimi)
        bridge.save(theirs, tmp_path / "saved")

    bridge.on_ranks(job, bridge.parallel_of(ranks))
    assert_reads_back(tmp_path / "saved", kimi.folder, kimi, tmp_path)
