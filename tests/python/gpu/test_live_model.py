"""A LiveModel on two ranks: Megatron's tensors, and a transformers model under FSDP2."""

import pytest

import reloom
from gpu.live_model_jobs import PARALLEL
from judges.gpu_ranks import launch
from judges.hf_models import MODELS, load_model, random_model
from judges.plain_ranks import random_state
from judges.tensors import assert_same_bits

CONFIG = MODELS["gpt-oss-square"] | {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def ranks(device, out):
    random_model(CONFIG).save_pretrained(out / "base")
    case = {"device": device, "config": CONFIG, "folder": out / "base", "out": out}
    return launch("gpu.live_model_jobs:run", 2, **case)


@pytest.fixture(scope="module")
def megatron(ranks):
    return [rank["megatron"] for rank in ranks]


@pytest.fixture(scope="module")
def fsdp(ranks):
    return [rank["fsdp"] for rank in ranks]


@pytest.fixture(scope="module")
def states():
    return [random_state(CONFIG, PARALLEL, rank, 2) for rank in range(2)]


@pytest.fixture(scope="module")
def joined(states):
    return reloom.from_megatron_ranks(states, CONFIG, PARALLEL)


def test_exports(megatron, joined):
    for seen in megatron:
        assert_same_bits(seen["to all"], dict(joined.tensors()))
        assert seen["fingerprint"] == joined.fingerprint()
    assert megatron[0]["to the second, in f32"] == {}
    assert_same_bits(megatron[1]["to the second, in f32"], dict(joined.tensors(dtype="f32")))


def test_an_export_waits_for_queued_writes(megatron, joined):
    for seen in megatron:
        assert_same_bits(seen["negated"], {name: -tensor for name, tensor in joined.tensors()})


def test_saving_and_loading(megatron, joined, states, out):
    assert_same_bits(out / "megatron", dict(joined.tensors()))
    for seen, state in zip(megatron, states, strict=True):
        assert_same_bits(seen["loaded"], state)


def test_an_export_that_was_broken_off_spoils_nothing(megatron, joined):
    assert "rank 0 stopped reading" in megatron[1]["error"]
    for seen in megatron:
        assert_same_bits(seen["after the error"], dict(joined.tensors()))
        assert seen["the trainer's sum"] == 2


def test_fsdp_exports_saves_and_loads_the_latest_step(fsdp, out):
    trained = fsdp[0]["trained"]
    assert_same_bits(load_model(out / "fsdp").state_dict(), trained)
    for seen in fsdp:
        assert_same_bits(seen["exported"], trained)
        assert_same_bits(seen["loaded"], trained)


def test_fsdp_tells_its_own_checkpoint_from_a_stale_one(fsdp):
    for seen in fsdp:
        assert seen["saved"].cause == "none", seen["saved"]
        assert seen["saved"].logits.max_kl < 1e-6
        assert seen["in bf16"].cause in ("arithmetic", "routing"), seen["in bf16"]
        assert seen["stale"].cause == "weights"
