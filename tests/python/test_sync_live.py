"""reloom.sync.SGLang with real megatron-core ranks as the source, against stand-in servers."""

import math

import pytest

import reloom
from judges.engine_launcher import UNFINISHED, same_as_fresh_load
from judges.marks import slow
from judges.megatron_ranks import Parallel, launch
from reloom.sync import SGLang

RECEIVE = "/update_weights_from_distributed"
FAMILIES = ["gpt-oss-square", "qwen3-moe"]
SPREAD = Parallel(tp=2, pp=2, ep=2)


@pytest.mark.parametrize("parallel", [SPREAD, *slow(Parallel(pp=2, ep=4))], ids=str)
def test_after_each_step_the_engine_equals_a_fresh_load(start_engine, generations, parallel):
    cases = [
        {"steps": steps, "engines": [start_engine(first, tp_size=2)]}
        for first, *steps in map(generations, FAMILIES)
    ]
    results = launch("sync_jobs:step_and_sync", cases, parallel)
    for case, (seen, *_) in zip(cases, results, strict=True):
        for version, (folder, engines) in enumerate(zip(case["steps"], seen, strict=True), 1):
            [(status, rollout)] = engines
            assert status == ("running", str(version))
            assert same_as_fresh_load(rollout, folder)


def test_every_rank_hears_of_an_engines_failure(start_engine, generations):
    first, second, _ = generations(FAMILIES[0])
    causes = {"reject": "HTTP 400", "stall": "no reply within 5 s", "die": "no reply"}
    cases = [
        {"folder": second, "engine": start_engine(first), "path": RECEIVE, "how": how}
        | {"timeout": 5 if how == "stall" else 3600}
        for how in causes
    ]
    results = launch("sync_jobs:fail_and_resend", cases, SPREAD)
    for case, ranks in zip(cases, results, strict=True):
        [(error, status)] = set(ranks)
        engine = case["engine"]
        assert all(part in error for part in (engine.url, causes[case["how"]], "stays paused"))
        if case["how"] != "die":
            assert status == UNFINISHED
            assert engine.status == ("running", "resent")
            assert engine.holds(second)


def test_no_rank_sends_what_an_engine_would_hold_as_nan_or_infinity(start_engine, generations):
    first, second, _ = generations(FAMILIES[0])
    engines = [start_engine(first, dtype=dtype) for dtype in ("float32", "float32", "float16")]
    cases = [
        {"folder": second, "engine": engine, "value": value}
        for engine, value in zip(engines, [math.nan, -math.inf, 1e5], strict=True)
    ]
    errors = [set(ranks) for ranks in launch("sync_jobs:send_a_bad_value", cases, SPREAD)]
    causes = ["NaN or infinite", "NaN or infinite", "f16"]
    for engine, [error], cause in zip(engines, errors, causes, strict=True):
        assert "nothing was sent" in error and cause in error
        assert engine.status == ("running", "default")
        assert "/pause_generation" not in engine.calls
    assert engines[0].holds(first)


@pytest.mark.parametrize("victim", [0, *slow(3)], ids=["the sender", "another"])
def test_a_dead_rank_leaves_the_engine_paused(start_engine, generations, tmp_path, victim):
    first, second, _ = generations(FAMILIES[0])
    engine = start_engine(first)
    case = {"folder": second, "engine": engine, "victim": victim, "errors": tmp_path, "timeout": 10}
    with pytest.raises(FileNotFoundError, match="result-0"):  # No rank returns.
        launch("sync_jobs:lose_a_rank", [case], SPREAD)
    errors = [file.read_text() for file in tmp_path.iterdir()]
    assert len(errors) == SPREAD.world - 1
    [error] = set(errors)
    assert f"rank {victim}" in error
    assert "stays paused" in error
    assert engine.status == UNFINISHED
    assert not engine.holds(first)
    assert not engine.holds(second)
    with SGLang(engine.url) as client:  # As a restarted trainer would.
        client.update(reloom.open(second), "resent")
    assert engine.status == ("running", "resent")
    assert engine.holds(second)
