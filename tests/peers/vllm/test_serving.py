"""Real vLLM, judged by transformers' log-probabilities. The first two tests need a fresh server."""

import math

import pytest

import reloom
from judges import folders, hf_models
from judges.tensors import read_tensors
from reloom import _weights
from reloom.sync._calls import start

WRONG = "does not hold these weights"


def is_paused(running):
    return running.server.get("/is_paused")["is_paused"]


def assert_holds(running, index, version):
    for other, reference in enumerate(running.references):
        if other == index:
            running.check(reference)
        else:
            with pytest.raises(reloom.Error, match=WRONG):
                running.check(reference)
    assert running.server.get("/weight_info") == {"weight_version": version}


def test_serves_a_conversion_from_megatron(running):
    running.check(running.references[0])
    # Also by the default probe, against Reloom's own forward pass.
    running.client().check(running.megatron, tolerance=running.tolerance)


def test_a_reload_goes_wrong_without_the_worker_extension(running):
    """It is idle until Reloom's first update. When this fails, vLLM no longer needs it."""
    reference = running.references[1]
    request = {"method": "reload_weights", "kwargs": {"weights_path": str(reference.folder)}}
    running.server.post("/collective_rpc", request)
    running.server.post("/reset_prefix_cache")
    with pytest.raises(reloom.Error, match=WRONG) as caught:
        running.check(reference)
    print(caught.value)


def test_takes_two_updates_from_disk(running, tmp_path):
    with running.client() as engine:
        for index in (2, 1):
            folder = tmp_path / str(index)
            reloom.convert(running.references[index].folder, folder, "hf")
            engine.update_from_disk(folder, version=index)
            assert_holds(running, index, str(index))


@pytest.mark.parametrize("route", ["direct", "stock"])
def test_takes_two_distributed_updates(running, gloo_for_nccl, route):
    # Buckets this small part every layer's q from its k and v, and its experts from each other.
    with running.client(bucket_size=1000, route=route) as engine:
        engine.update(reloom.open(running.references[2].folder), version="a")
        assert_holds(running, 2, "a")
        engine.update(running.megatron, version="b")
        assert_holds(running, 0, "b")


def test_one_transposed_expert_fails_the_check(running, tmp_path):
    reference = running.references[1]
    tensors = read_tensors(reference.folder)
    if running.name.startswith("gpt-oss"):
        name = "model.layers.0.mlp.experts.down_proj"
        expert = tensors[name][1]
    else:
        expert = tensors[name := "model.layers.0.mlp.experts.1.down_proj.weight"]
    expert.copy_(expert.T.reshape(expert.shape).clone())
    folders.copy(reference.folder, planted := tmp_path / "planted")
    folders.edit_tensors(planted, {name: tensors[name]})
    running.client().update_from_disk(planted)
    with pytest.raises(reloom.Error, match=WRONG) as caught:
        running.check(reference)
    print(caught.value)
    running.check(hf_models.reference_of(planted))


@pytest.mark.parametrize("healed_by", ["update", "update_from_disk"])
@pytest.mark.parametrize("failing", ["sender", "engine"])
def test_a_new_client_heals_a_broken_stock_update(
    running, gloo_for_nccl, monkeypatch, failing, healed_by
):
    def broken_in_a_layer(*arguments):
        for name, tensor in whole(*arguments):
            if name.endswith("layers.1.self_attn.k_proj.weight"):
                if failing == "sender":
                    raise OSError("the disk is gone")
                name = "no.such.module"
            yield name, tensor

    whole = _weights._read
    running.client().update_from_disk(running.references[0].folder, version="old")
    with monkeypatch.context() as patch, pytest.raises(reloom.Error, match="stays paused"):
        patch.setattr(_weights, "_read", broken_in_a_layer)
        running.client(bucket_size=1, route="stock").update(
            reloom.open(running.references[1].folder), "lost"
        )
    assert is_paused(running)
    assert running.server.get("/weight_info") == {"weight_version": "reloom-unfinished:running:old"}

    folder = running.references[2].folder
    with running.client() as engine:
        getattr(engine, healed_by)(reloom.open(folder) if healed_by == "update" else folder, "new")
    assert_holds(running, 2, "new")


@pytest.mark.parametrize("route", ["update", "update_from_disk"])
def test_a_users_pause_and_its_requests_outlast_an_update(running, gloo_for_nccl, route):
    folder = running.references[1].folder
    running.client().update_from_disk(running.references[0].folder, version="old")
    running.server.post("/pause?mode=keep")
    request = {"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True}
    held = start(lambda: running.server.post("/v1/completions", request))
    with running.client() as engine:
        report = getattr(engine, route)(reloom.open(folder) if route == "update" else folder, "new")
    assert is_paused(running) and report.paused == [running.server.url]
    assert not held.done()
    running.server.post("/resume")
    assert held.result(120)["choices"][0]["finish_reason"] == "length"
    assert_holds(running, 1, "new")


def test_refuses_nan_and_keeps_serving(running, gloo_for_nccl, tmp_path):
    running.client().update_from_disk(running.references[0].folder, version="sound")
    folder = folders.copy(running.references[1].folder, tmp_path / "diverged")
    norm = read_tensors(folder)["model.norm.weight"].clone()
    norm[-1] = math.nan
    folders.edit_tensors(folder, {"model.norm.weight": norm})
    with running.client() as engine:
        for send, source in [
            (engine.update, reloom.open(folder)),
            (engine.update_from_disk, folder),
        ]:
            with pytest.raises(reloom.Error, match=r"nothing was sent: model\.norm\.weight.*NaN"):
                send(source, "diverged")
    assert_holds(running, 0, "sound")


def test_refuses_another_model_and_keeps_serving(running, tmp_path):
    engine, reference = running.client(), running.references[0]
    engine.update_from_disk(reference.folder)
    hf_models.random_model(hf_models.MODELS[running.name]).save_pretrained(tmp_path)
    with pytest.raises(reloom.Error, match=r"nothing was sent.*serves another model"):
        engine.update_from_disk(tmp_path)
    running.check(reference)
