"""Megatron's tensors on a device, in one process. The same tensors on the CPU are the judge."""

import pytest

import reloom
from judges.hf_models import MODELS
from judges.plain_ranks import random_state
from judges.tensors import assert_same_bits
from reloom._ranks import model_of
from reloom.slime._assembly import Assembly, Plan, check_reports

FAMILIES = ["gpt-oss", "gpt-oss-square", "qwen3-moe"]


@pytest.mark.parametrize("name", FAMILIES)
def test_joining_ranks(name, device):
    config, parallel = MODELS[name], reloom.MegatronParallel(ep=2)
    states = [random_state(config, parallel, rank, 2) for rank in range(2)]
    moved = [{key: tensor.to(device, copy=True) for key, tensor in each.items()} for each in states]
    found, expected = (reloom.from_megatron_ranks(x, config, parallel) for x in (moved, states))
    assert_same_bits(dict(found.tensors()), dict(expected.tensors()))


@pytest.mark.parametrize("name", FAMILIES)
def test_assembling_for_slime(name, device):
    config = MODELS[name]
    state = random_state(config, reloom.MegatronParallel(), 0, 1)
    plan = Plan(model_of(config))
    assembly, found = Assembly(plan), {}
    for key, tensor in reversed(state.items()):
        found.update(assembly.add(key, tensor.to(device)))
    check_reports(plan, [assembly.report()], None)
    assert {tensor.device.type for tensor in found.values()} == {device}
    expected = reloom.from_megatron_ranks([state], config).tensors("sglang")
    assert_same_bits({key: tensor.cpu() for key, tensor in found.items()}, dict(expected))
