"""A client's choice of route, and its promises on the direct one, against stand-in servers."""

import pytest

import reloom
from judges import folders
from judges.engine_launcher import UNFINISHED
from judges.engine_stand_in import summary
from judges.megatron_ranks import Parallel, launch
from judges.tensors import read_tensors
from judges.vllm_stand_in import KIND, WITH_WORKERS
from reloom.sync import VLLM
from reloom.sync._direct import hub
from test_sync_vllm import gloo_for_nccl  # noqa: F401

EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"


@pytest.fixture
def qwen(generations):
    return generations("qwen3-moe-square")


@pytest.fixture
def stepped(qwen, tmp_path):
    """The second model with one value changed, which no log-probability would show."""
    tensor = read_tensors(qwen[1])[EXPERT].clone()
    tensor[0, 1] *= 1.01
    folders.edit_tensors(folders.copy(qwen[1], tmp_path / "stepped"), {EXPERT: tensor})
    return tmp_path / "stepped"


def test_changes_go_directly_and_are_proved(start_engine, qwen, stepped):
    engines = [start_engine(qwen[0], WITH_WORKERS, workers=n) for n in (2, 1)]
    urls, tensors = [engine.url for engine in engines], read_tensors(stepped)
    with VLLM(urls) as client:
        first, second = (client.update(reloom.open(x), n) for n, x in enumerate([qwen[1], stepped]))
        assert (first.route, first.changed, list(first.whole)) == ("direct", None, urls)
        assert first.bytes_sent >= sum(tensor.nbytes for tensor in tensors.values())
        assert second.whole == {} and 0 < second.changed < 1e-4
        assert second.bytes_sent < first.bytes_sent / 20
        assert first.proved == second.proved == {"held": len(tensors)}
        assert all(x.verified and x.mean_abs < 1e-4 for x in client.check(reloom.open(stepped)))
        with pytest.raises(reloom.Error, match=EXPERT):
            client.check(reloom.open(qwen[1]))
        assert not any(x.verified for x in client.check(reloom.open(stepped).logits))
    assert all(engine.status == ("running", "1") and engine.holds(stepped) for engine in engines)
    calls = engines[1].calls
    assert calls[calls.index("/pause") - 1 :][:7] == [
        "/collective_rpc",
        "/pause",
        "/update_weight_version",
        "/collective_rpc",
        "/reset_prefix_cache",
        "/update_weight_version",
        "/resume",
    ]


def test_one_stock_engine_decides_the_route(start_engine, qwen):
    nccl = {"weight_transfer_config": {"backend": "nccl"}}
    engines = [start_engine(qwen[0], WITH_WORKERS, **nccl), start_engine(qwen[0], KIND)]
    urls, weights = [engine.url for engine in engines], reloom.open(qwen[1])
    with pytest.raises(reloom.Error, match=f"nothing was sent: {urls[1]}: .*--worker-extension"):
        VLLM(urls, route="direct").update(weights)
    for client in (VLLM(urls), VLLM(urls[0], route="stock")):
        with client:
            report = client.update(weights)
        assert report.route == "stock" and report.proved == {}
    assert all(engine.holds(qwen[1]) for engine in engines)


@pytest.mark.parametrize("route", ["update", "update_from_disk"])
def test_no_engine_resumes_unless_all_are_proved(start_engine, qwen, route):
    sound, faulty = (start_engine(qwen[0], WITH_WORKERS) for _ in range(2))
    source = reloom.open(qwen[1]) if route == "update" else qwen[1]
    faulty.post("/_skip", name=EXPERT)
    with pytest.raises(reloom.Error, match=f"{EXPERT}.*stays paused") as caught:
        getattr(VLLM([sound.url, faulty.url]), route)(source, 1)
    assert faulty.url in str(caught.value) and sound.url not in str(caught.value)
    assert sound.status == faulty.status == UNFINISHED
    faulty.post("/_skip", name=None)
    report = getattr(VLLM([sound.url, faulty.url]), route)(source, 1)
    assert report.proved == {"held": len(read_tensors(qwen[1]))}
    assert all(each.status == ("running", "1") and each.holds(qwen[1]) for each in (sound, faulty))


def test_a_flipped_bit_is_named_and_healed_in_a_users_pause(start_engine, qwen, stepped, caplog):
    sound, faulty = (start_engine(qwen[0], WITH_WORKERS) for _ in range(2))
    with VLLM([sound.url, faulty.url]) as client:
        client.update(reloom.open(qwen[1]))
        faulty.post("/_flip_a_bit", name=EXPERT)
        with pytest.raises(reloom.Error, match=EXPERT):
            client.check(reloom.open(qwen[1]))
        faulty.post("/pause?mode=keep")
        report = client.update(reloom.open(stepped), 2)
    assert list(report.whole) == report.paused == [faulty.url]
    assert EXPERT in report.drifted[0] and EXPERT in caplog.text
    assert (sound.status, faulty.status) == (("running", "2"), ("paused", "2"))


def test_a_folder_is_proved_as_it_is_and_is_no_drift(start_engine, qwen):
    engine = start_engine(qwen[0], WITH_WORKERS)
    with VLLM(engine.url, dtype="bf16") as client:
        assert client.update_from_disk(qwen[1]).proved.keys() == {"held"}
    with VLLM(engine.url) as client:
        client.update(reloom.open(qwen[2]))
        client.update_from_disk(qwen[1])
        report = client.update(reloom.open(qwen[2]))
    assert report.drifted == [] and engine.holds(qwen[2])


def test_digests_do_not_excuse_a_quantized_engine_that_answers_wrongly(
    start_engine, qwen, tmp_path, monkeypatch
):
    fp8 = {"quant": "fp8-block:block=16x16", "dtype": "f32"}
    release = reloom.convert(qwen[0], tmp_path / "release", "hf", **fp8).path
    engine = start_engine(qwen[0], WITH_WORKERS, model_config={"model": str(release)})
    engine.post("/_record")
    with VLLM(engine.url) as client:
        assert client.check(reloom.open(release))[0].verified
        monkeypatch.setattr(client, "_log_probs", lambda _, ids: [[0.0] * 63 for _ in ids])
        with pytest.raises(reloom.Error, match="The tolerance is 1 on average"):
            client.check(reloom.open(release))


def test_ranks_agree_after_one_of_them_has_sent_a_folder(start_engine, qwen):
    case = {"folder": qwen[1], "engine": start_engine(qwen[0], WITH_WORKERS), "name": EXPERT}
    [(ours, theirs)] = launch("sync_jobs:check_after_folders", [case], Parallel(tp=2))
    refusal, report = ours
    assert ours == theirs and "the last update failed" in refusal and report.verified


def test_workers_that_do_not_answer_are_never_paused(start_engine, qwen):
    engine = start_engine(qwen[0], WITH_WORKERS, workers=1)
    engine.fail("/collective_rpc", "reject")
    with pytest.raises(reloom.Error, match=r"nothing was sent.*told to fail.*route='stock'"):
        VLLM(engine.url).update(reloom.open(qwen[1]))
    assert "/pause" not in engine.calls


def test_workers_that_stall_are_named(start_engine, qwen, monkeypatch):
    monkeypatch.setattr(hub, "TICKS", 0.8)  # Rank 0 looks a little after the timeout.
    engine = start_engine(qwen[0], WITH_WORKERS, workers=1)
    engine.fail("/collective_rpc", "stall")
    with pytest.raises(reloom.Error, match=f"3 s while rank 0 waited for worker 0 of {engine.url}"):
        VLLM(engine.url, timeout=3).update(reloom.open(qwen[1]))


def test_a_worker_of_another_release_says_so(start_engine, qwen, monkeypatch):
    monkeypatch.setattr(hub, "PROTOCOL", 0)
    with pytest.raises(reloom.Error, match=r"nothing was sent.*install the same Reloom"):
        VLLM(start_engine(qwen[0], WITH_WORKERS).url).update(reloom.open(qwen[1]))


def test_every_rank_gets_the_same_reports(start_engine, qwen, tmp_path):
    fp8 = {"quant": "fp8-block:block=16x16", "dtype": "f32"}
    release = reloom.convert(qwen[0], tmp_path / "release", "hf", **fp8).path
    expected = [
        qwen[2],
        reloom.convert(qwen[2], tmp_path / "fresh", "hf", **fp8).path,
        reloom.convert(qwen[2], tmp_path / "like", "hf", like=release).path,
    ]
    cases = []
    for served, options in [(qwen[0], {}), (release, {}), (release, {"serves": release})]:
        engine = start_engine(qwen[0], WITH_WORKERS, model_config={"model": str(served)})
        engine.post("/_record")
        cases.append({"steps": qwen[1:], "engine": engine, "options": options})
    results = launch("sync_jobs:sync_directly", cases, Parallel(tp=2))
    for case, folder, (ours, theirs) in zip(cases, expected, results, strict=True):
        (whole, again, checked), error = ours
        assert ours == theirs and "differs in model." in error
        assert whole.route == "direct" and again.changed == 0 and checked.verified
        held = case["engine"].post("/_record")
        assert held == {name: summary(tensor) for name, tensor in read_tensors(folder).items()}
