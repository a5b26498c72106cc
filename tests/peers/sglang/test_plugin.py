"""The direct route into real SGLang: changes, proof, and what goes wrong behind Reloom's back."""

import time

import pytest
import sglang_server
import torch
from sglang_probes import (
    edited,
    ending,
    is_paused,
    nudged,
    raw_checksums,
    rollout,
    start_rollout,
    with_a_transposed_expert,
)

import reloom
from judges.megatron_ranks import Parallel, launch
from judges.tensors import read_tensors
from reloom.distributed._outbox import Outbox
from reloom.sync._calls import start
from reloom.sync._http import Server

pytestmark = pytest.mark.parametrize(
    "running", ["gpt-oss-square/direct", "qwen3-moe-square/direct"], indirect=True
)


def load_unannounced(running, folder):
    running.server.post("/update_weights_from_disk", {"model_path": str(folder)})


def with_a_flipped_bit(folder, destination):
    """The lowest of the last value, which the second worker holds."""
    tensors = read_tensors(folder)
    tensors[name := "model.layers.1.self_attn.o_proj.weight"].view(torch.int16)[-1, -1] ^= 1
    return name, edited(folder, destination, tensors)


def test_twenty_steps_of_changes_end_as_a_fresh_load(running):
    case = {"running": running, "steps": 20}
    [[(whole, *changes, _), *_]] = launch("sglang_jobs:train", [case], Parallel(tp=2, pp=2, ep=2))
    assert list(whole.whole) == [running.server.url]
    print(f"{whole.bytes_sent} bytes whole, {changes[0].bytes_sent} as changes")
    for report in changes:
        assert not report.whole and not report.drifted
        assert 0.005 < report.changed < 0.02
        assert report.bytes_sent < whole.bytes_sent / 10
        assert report.proved == {"held": len(read_tensors(running.references[0].folder))}
    running.assert_holds(0, 20)


@pytest.mark.parametrize("plant", [with_a_transposed_expert, with_a_flipped_bit])
def test_a_fault_is_named_by_check_and_healed_by_an_update(running, tmp_path, plant):
    weights = reloom.open(folder := running.references[0].folder)
    with running.client() as engine:
        engine.update(weights)
        assert engine.check(weights)[0].verified
        name, planted = plant(folder, tmp_path / "planted")
        load_unannounced(running, planted)
        with pytest.raises(reloom.Error, match=name):
            engine.check(weights)
        report = engine.update(weights, "healed")
    assert name in report.drifted[0] and report.whole
    running.assert_holds(0, "healed")


def test_a_skipped_update_is_caught(running, tmp_path):
    first = running.references[0].folder
    second = reloom.open(edited(first, tmp_path / "next", nudged(read_tensors(first))))
    with running.client() as engine:
        engine.update(reloom.open(first))
        with pytest.raises(reloom.Error, match=r"model\.|lm_head"):
            engine.check(second)
        assert not engine.update(second).whole
        load_unannounced(running, first)
        report = engine.update(reloom.open(first), "back")
    assert report.whole and report.drifted
    running.assert_holds(0, "back")


def test_the_stock_route_and_a_folder_may_come_between(running):
    weights = [reloom.open(reference.folder) for reference in running.references]
    with running.client() as engine, running.client(route="stock") as stock:
        engine.update(weights[0])
        assert stock.update(weights[1]).route == "stock"
        assert engine.check(weights[1])[0].verified
        assert list(engine.update_from_disk(running.references[2].folder).proved) == ["held"]
        engine.update(weights[0], "last")
    running.assert_holds(0, "last")


def test_a_new_client_heals_a_broken_update(running, monkeypatch):
    def breaking(outbox, *arguments, **options):
        for number, step in enumerate(steps(outbox, *arguments, **options)):
            if number == 3 and is_paused(running.server):
                raise OSError("the disk is gone")
            yield step

    steps = Outbox.steps
    running.client().update_from_disk(running.references[1].folder, "old")
    with monkeypatch.context() as patch, pytest.raises(reloom.Error, match="stays paused"):
        patch.setattr(Outbox, "steps", breaking)
        running.client(bucket_size="16KiB").update(reloom.open(running.references[2].folder))
    assert is_paused(running.server)
    with running.client() as engine:
        engine.update(reloom.open(running.references[0].folder), "new")
    running.assert_holds(0, "new")


def test_a_check_disturbs_no_rollout(running):
    weights = reloom.open(running.references[0].folder)
    with running.client() as engine:
        engine.update(weights)
        future = start_rollout(running.server, 2000)
        assert engine.check(weights)[0].verified
        assert not future.done() and raw_checksums(running.server) == running.fresh
    running.server.post("/abort_request", {"abort_all": True})


def test_a_request_waits_while_others_finish(running):
    with running.client(rollouts="finish") as engine:
        engine.update(reloom.open(running.references[1].folder), "old")
        early = start_rollout(running.server, 150)
        update = start(lambda: engine.update(reloom.open(running.references[0].folder), "new"))
        while not (is_paused(running.server) or update.done()):
            time.sleep(0.01)
        assert not early.done()
        late = start(lambda: rollout(running.server, [1, 2, 3], 2))
        update.result(120)
    for future, version in [(early, "old"), (late, "new")]:
        assert ending(future) == "length"
        assert future.result()["meta_info"]["weight_version"] == version


def test_only_the_admin_reaches_the_workers(running):
    user = Server(running.server.url, sglang_server.API_KEY, timeout=60)
    empty = {"handler": "reloom"}
    assert user.request("POST", "/plugin_weight_update", empty).status in (401, 403)
    assert running.server.request("POST", "/plugin_weight_update", empty).status == 400
    assert ending(start(lambda: rollout(running.server, [1], 1))) == "length"
