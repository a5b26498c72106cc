"""What an export costs, and how it ends when a rank goes wrong. Ranks 2 and 3 repeat 0 and 1."""

import signal

import pytest

import reloom
from judges.hf_models import MODELS
from judges.plain_jobs import BUCKET, PARALLEL, TIMEOUT_S
from judges.plain_ranks import launch, random_state
from judges.tensors import assert_same_bits

CONFIG = MODELS["gpt-oss"]


def joined(config=CONFIG):
    states = [random_state(config, PARALLEL, rank, 2) for rank in range(2)]
    return reloom.from_megatron_ranks(states, config, PARALLEL)


def test_each_element_is_sent_once_in_bounded_memory():
    config = CONFIG | {"num_hidden_layers": 8}
    sizes = {name: tensor.nbytes for name, tensor in joined(config).tensors()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    largest, small = max(sizes.values()), BUCKET // 20
    assert sum(sizes.values()) > 5 * BUCKET > 5 * largest > 10 * small
    ranks = launch("judges.plain_jobs:measure", 4, config=config)
    for bucket in (BUCKET, small):
        assert [rank[bucket]["sent"] for rank in ranks] == [0, experts // 4, 0, experts // 4]
        assert all(rank[bucket]["peak"] <= bucket // 4 for rank in ranks[1:])
    assert BUCKET < ranks[0][BUCKET]["peak"] <= 2 * BUCKET  # More than one, so they overlap.
    assert largest <= ranks[0][small]["peak"] <= largest + small // 4
    assert ranks[0]["later keys"] == ranks[0]["keys"]


def test_groups_load_only_their_own_shares(tmp_path):
    config = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    folders = [tmp_path / "first", tmp_path / "second"]
    state = random_state(config, reloom.MegatronParallel(), 0, 1)
    for sign, folder in zip((1, -1), folders, strict=True):
        signed = {name: sign * tensor for name, tensor in state.items()}
        size = reloom.from_megatron_ranks([signed], config).save(folder, "hf").bytes
    ranks = launch("judges.plain_jobs:load_in_pairs", 4, config=config, folders=folders)
    assert all(0.5 * size < read < 0.6 * size for read, _ in ranks), size
    assert_same_bits(ranks[2][1], folders[0])
    assert_same_bits(ranks[3][1], folders[1])


def test_every_rank_gets_the_same_error_and_can_go_on(tmp_path):
    other = {name: -t for name, t in random_state(CONFIG, reloom.MegatronParallel(), 0, 1).items()}
    reloom.from_megatron_ranks([other], CONFIG).save(tmp_path / "base", "hf")
    ranks = launch("judges.plain_jobs:mishaps", 4, config=CONFIG, folder=tmp_path)
    stopped = "rank 0 stopped reading"
    expected = {
        "arguments differ": "but rank 1 called tensors('hf', 'f32'",
        "one rank lacks the checkpoint": "none",
        "consumer raises": "rank 0: ValueError: HTTP 400",
        "consumer raises last": "rank 0: ValueError: no commit",
        "consumer breaks": stopped,
        "consumer moves on": stopped,
        "consumer takes no more than there is": None,
        "stall": f"nothing moved for {TIMEOUT_S} s",
        "model changes": "rank 2: tensor extra was absent and is now float32 [1]",
        "copies drift": "the copies of layers.1.experts.down differ",
        "a duplicate is stale": "the copies of layers.1.experts.down differ",
        "disk fills": "rank 3: OSError: no space",
    }
    for name, words in expected.items():
        messages = [outcomes[name] for outcomes, _ in ranks]
        if words == stopped:
            assert messages.pop(0) is None, name
        assert len(set(messages)) == 1, messages
        assert messages[0] is None if words is None else words in messages[0], name
    assert "rank 1" in ranks[0][0]["stall"]
    assert_same_bits(ranks[0][1], dict(joined().tensors()))
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.parametrize(("victim", "words"), [(1, "rank 1"), (0, "usually rank 0")])
def test_a_killed_rank_hangs_nobody(victim, words):
    ranks = launch("judges.plain_jobs:die", 4, config=CONFIG, victim=victim)
    assert ranks.pop(victim) == -signal.SIGKILL
    [message] = {message for message, _ in ranks}
    assert words in message
    assert "died" in message
    assert max(seconds for _, seconds in ranks) < 4 * TIMEOUT_S
