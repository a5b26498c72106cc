"""Whole updates of stand-in engines, over NCCL where there is a GPU."""

import pytest

import reloom
from gpu import engines
from judges.engine_launcher import same_as_fresh_load
from judges.gpu_ranks import launch
from judges.tensors import assert_same_bits


@pytest.fixture(scope="module")
def folders(generations):
    return dict(zip(["first", "checkpoint", "live"], generations("gpt-oss-square"), strict=True))


@pytest.fixture(scope="module")
def sender(folders, device):
    sources = {name: folders[name] for name in ("checkpoint", "live")}
    with engines.running(folders["first"], device) as both:
        return launch("gpu.engine_update_jobs:run", 2, device=device, engines=both, **sources)[0]


@pytest.mark.parametrize("source", ["checkpoint", "live"])
@pytest.mark.parametrize("engine", ["SGLang", "VLLM"])
def test_the_engine_equals_a_fresh_load(sender, folders, engine, source):
    status, rollout = sender[engine][source]
    assert status == ("running", source)
    assert same_as_fresh_load(rollout, folders[source])


@pytest.mark.parametrize("engine", ["SGLang", "VLLM"])
def test_checking_against_logits_on_the_device(sender, engine):
    assert sender[engine]["check"].mean_abs < 1e-3


def test_experts_are_encoded_as_on_the_cpu(sender, folders, device):
    places, found = sender["mxfp4"]
    expected = dict(reloom.open(folders["live"]).tensors("sglang", dtype="f32", quant="mxfp4"))
    assert places == {device}
    assert_same_bits(found, expected)
