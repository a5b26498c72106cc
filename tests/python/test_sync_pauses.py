"""Which engines an update resumes: its own and a failed one's, but not those that a user paused."""

import pytest

import reloom
from judges.engine_launcher import UNFINISHED
from judges.vllm_stand_in import KIND
from reloom.sync import VLLM, SGLang

RECEIVE = "/update_weights_from_distributed"


@pytest.fixture
def qwen(generations):
    return generations("qwen3-moe")


def send(engines, folder, version=None, route="update"):
    """A new client knows no more than a new process would."""
    with SGLang([engine.url for engine in engines]) as client:
        return getattr(client, route)(reloom.open(folder) if route == "update" else folder, version)


@pytest.mark.parametrize("route", ["update", "update_from_disk"])
def test_each_engine_is_left_as_it_was_found(start_engine, qwen, route):
    paused = [start_engine(qwen[0]), start_engine(qwen[0], old=True)]
    running = [start_engine(qwen[0], **x) for x in ({}, {"old": True}, {"healthy": False})]
    for engine in paused:
        engine.post("/pause_generation", mode="in_place")
    report = send(paused + running, qwen[1], 1, route)
    assert [engine.status for engine in paused] == [("paused", "1")] * 2
    assert [engine.status for engine in running] == [("running", "1")] * 3
    assert all(engine.holds(qwen[1]) for engine in paused + running)
    assert report.paused == [engine.url for engine in paused]
    assert paused[0].aborts == 0


def test_a_retry_puts_back_what_the_failed_update_found(start_engine, qwen):
    engines = paused, running = start_engine(qwen[0]), start_engine(qwen[0])
    send(engines, qwen[0], "step:7\n")
    paused.post("/pause_generation")
    for _ in range(2):
        running.fail(RECEIVE, "fail-late")
        with pytest.raises(reloom.Error, match="stays paused"):
            send(engines, qwen[1], 8)
        assert paused.status == ("paused", "reloom-unfinished:paused:step:7\n")
        assert running.status == ("paused", "reloom-unfinished:running:step:7\n")
    with pytest.raises(reloom.Error, match="did not finish"):
        SGLang(running.url).check(reloom.open(qwen[1]))
    send(engines, qwen[2])
    assert [paused.status, running.status] == [("paused", "step:7\n"), ("running", "step:7\n")]
    assert paused.holds(qwen[2]) and running.holds(qwen[2])
    with pytest.raises(reloom.Error, match="it is paused"):
        SGLang(paused.url).check(reloom.open(qwen[2]))


def test_a_client_remembers_a_pause_that_it_could_not_mark(start_engine, qwen):
    engine = start_engine(qwen[0])
    client = SGLang(engine.url)
    for _ in range(2):
        engine.fail("/update_weight_version", "reject")
    with pytest.raises(reloom.Error, match="stays paused"):
        client.update_from_disk(qwen[1], 1)
    assert engine.status == ("paused", "default") and engine.holds(qwen[0])
    client.update_from_disk(qwen[1], 1)
    assert engine.status == ("running", "1")


def test_a_pause_after_another_client_has_healed_is_the_users(start_engine, qwen):
    engine = start_engine(qwen[0])
    client = SGLang(engine.url)
    engine.fail("/update_weights_from_disk", "reject")
    with pytest.raises(reloom.Error, match="stays paused"):
        client.update_from_disk(qwen[1], 1)
    assert engine.status == UNFINISHED
    send([engine], qwen[1], 1)
    engine.post("/pause_generation")
    client.update_from_disk(qwen[2], 2)
    assert engine.status == ("paused", "2")


@pytest.mark.parametrize("client", [SGLang, VLLM])
@pytest.mark.parametrize(
    ("options", "fates"),
    [
        ({}, ["aborted at default"] * 3),
        (
            {"rollouts": "finish", "timeout": 1},
            ["finished at default"] + ["aborted at default"] * 2,
        ),
        ({"rollouts": "continue"}, ["running"] * 3),
    ],
)
def test_a_rollout_spans_two_versions_only_on_request(start_engine, qwen, client, options, fates):
    engine = start_engine(qwen[0], *[KIND] * (client is VLLM))
    engine.post("/_start_rollout", seconds=0.1)
    engine.post("/_start_rollout", seconds=0.1, preempted=True)
    engine.post("/_start_rollout", seconds=3600)
    report = client(engine.url, **options).update_from_disk(qwen[1], 1)
    assert engine.rollouts == fates
    assert report.cut_short == [engine.url] * ("timeout" in options)
    assert engine.status == ("running", "1") and engine.holds(qwen[1])


def test_no_rollout_finishes_on_the_weights_of_a_failed_update(start_engine, qwen):
    engine = start_engine(qwen[0], KIND)
    client = VLLM(engine.url, rollouts="finish")
    engine.fail("/reset_prefix_cache", "reject")
    with pytest.raises(reloom.Error, match="stays paused"):
        client.update_from_disk(qwen[1], 1)
    engine.post("/_start_rollout", seconds=0)
    assert client.update_from_disk(qwen[1], 1).cut_short == []
    assert engine.rollouts == [f"aborted at {UNFINISHED[1]}"]
