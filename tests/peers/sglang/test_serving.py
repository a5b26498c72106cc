"""Real SGLang, judged by transformers' log-probabilities and by its own checksums."""

import pytest
import torch
from sglang_probes import (
    ending,
    is_paused,
    mean_error,
    rollout,
    start_rollout,
    with_a_transposed_expert,
)

import reloom
from judges import hf_models
from judges.megatron_ranks import Parallel, launch
from reloom.sync._calls import start


def test_decodes_as_transformers_does(running):
    """The shim's sinks and SGLang's window, past the prompt."""
    running.client().update_from_disk(running.references[0].folder, "first")
    running.assert_holds(0, "first")
    if running.tolerance < 1e-4:
        prompt = running.references[0].input_ids[:1]
        tokens = rollout(running.server, prompt[0].tolist(), 12)["output_ids"]
        ids = torch.cat([prompt, torch.tensor([tokens])], 1)
        logits = hf_models.load_model(running.references[0].folder)(ids).logits
        assert logits[0, -13:-1].argmax(-1).tolist() == tokens


def test_follows_megatrons_ranks(running):
    case = {"running": running, "order": [1, 2, 0]}
    launch("sglang_jobs:follow", [case], Parallel(tp=2, pp=2, ep=2))


def test_takes_two_updates_from_disk(running, tmp_path):
    with running.client() as engine:
        for index in (2, 0):
            folder = tmp_path / str(index)
            reloom.convert(running.references[index].folder, folder, "hf")
            engine.update_from_disk(folder, version=index)
            running.assert_holds(index, index)


@pytest.mark.parametrize("running", ["gpt-oss-square/stock"], indirect=True)
def test_one_transposed_expert_fails_the_check(running, tmp_path):
    """So the judge sees the fault, and SGLang does not mend it."""
    reference = running.references[1]
    _, planted = with_a_transposed_expert(reference.folder, tmp_path / "planted")
    with running.client() as engine:
        engine.update(reloom.open(planted))
        with pytest.raises(reloom.Error, match="does not hold these weights"):
            engine.check(
                reference.logits, input_ids=reference.input_ids, tolerance=running.tolerance
            )
    assert mean_error(running.server, hf_models.reference_of(planted)) < running.tolerance


@pytest.mark.parametrize("running", ["gpt-oss/stock", "gpt-oss/direct"], indirect=True)
@pytest.mark.parametrize(
    ("rollouts", "end", "version"),
    [("abort", "abort", None), ("finish", "length", "old"), ("continue", "length", "new")],
)
def test_a_running_rollout(running, rollouts, end, version):
    with running.client(rollouts=rollouts) as engine:
        engine.update(reloom.open(running.references[1].folder), "old")
        future = start_rollout(running.server, 150)
        assert not engine.update(reloom.open(running.references[2].folder), "new").cut_short
    assert ending(future) == end
    assert version in (None, future.result()["meta_info"]["weight_version"])
    running.assert_holds(2, "new")


def test_a_users_pause_and_its_requests_outlast_an_update(running):
    running.server.post("/pause_generation", {"mode": "retract"})
    held = start(lambda: rollout(running.server, [1, 2, 3], 2))
    with running.client() as engine:
        report = engine.update(reloom.open(running.references[2].folder), "new")
    assert is_paused(running.server) and report.paused == [running.server.url]
    assert not held.done()
    running.server.post("/continue_generation")
    assert ending(held) == "length"
    running.assert_holds(2, "new")
