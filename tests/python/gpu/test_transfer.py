"""A LiveModel on two ranks of three, beside the trainer's own groups."""

import signal

import pytest

import reloom
from judges.gpu_ranks import launch
from judges.hf_models import MODELS
from judges.plain_jobs import PARALLEL
from judges.plain_ranks import random_state
from judges.tensors import assert_same_bits

CONFIG = MODELS["gpt-oss"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("transfer")


@pytest.fixture(scope="module")
def ranks(device, home):
    return launch("gpu.transfer_jobs:run", 3, device=device, config=CONFIG, out=home / "out")


def test_no_message_is_in_flight_during_the_callers_collectives(ranks):
    states = [random_state(CONFIG, PARALLEL, rank, 2) for rank in range(2)]
    expected = reloom.from_megatron_ranks(states, CONFIG, PARALLEL)
    assert_same_bits(ranks[0]["tensors"], dict(expected.tensors()))
    assert ranks[0]["fingerprint"] == expected.fingerprint()
    assert set(ranks[0]["in flight"]) == {0}


def test_a_subset_leaves_the_trainers_next_group_alone(ranks):
    assert ranks[0]["next group"] == ranks[2]["next group"] == 3
    assert ranks[0]["same environment"]


@pytest.mark.parametrize(
    ("value", "words"),
    [("nan", "NaN or infinite"), ("-inf", "NaN or infinite"), ("100000.0", "too large for f16")],
)
def test_another_ranks_unfit_value_stops_an_export_and_a_save(ranks, home, value, words):
    for message in ranks[0]["errors"][value]:
        assert message.startswith("layers.1.experts.down holds") and words in message
        assert "linear_fc2.weight1 on rank 1" in message
    assert not any(home.iterdir())


def test_a_dead_rank_is_an_error_and_not_the_end_of_the_process(ranks):
    assert ranks[1] == -signal.SIGKILL
    assert "died" in ranks[0]["death"] and ranks[0]["device works"]
