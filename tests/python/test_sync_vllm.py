"""The vLLM client against a stand-in: versions, refusals and failures. For real vLLM, see peers."""

import sys
import types

import pytest
import torch
from safetensors.torch import save_file

import reloom
from judges import folders as files
from judges.engine_launcher import UNFINISHED
from judges.tensors import edit_config, read_tensors
from judges.vllm_gloo import GlooCommunicator
from judges.vllm_stand_in import KIND, Rendezvous
from reloom.sync import VLLM, _vllm_group

EXTENDED = {"parallel_config": {"worker_extension_cls": "reloom.sync.VLLMWorker"}}
DIRECT = {"environment": {"VLLM_RELOAD_MODE": "direct"}}
ON_CPU = {"device_config": {"device": "cpu"}}
NCCL_MODULE = "vllm.distributed.device_communicators.pynccl"
UNTOUCHED = "running", "default"


@pytest.fixture(autouse=True)
def gloo_for_nccl(monkeypatch):
    modules = {
        "vllm.distributed.utils": {"StatelessProcessGroup": Rendezvous},
        NCCL_MODULE: {"PyNcclCommunicator": GlooCommunicator},
    }
    for name, members in modules.items():
        vars(module := types.ModuleType(name)).update(members)
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(_vllm_group, "_sending_device", lambda: torch.device("cpu"))


@pytest.fixture
def qwen(generations):
    return generations("qwen3-moe-square")


def send(client, route, folder, version=None):
    return getattr(client, route)(reloom.open(folder) if route == "update" else folder, version)


@pytest.mark.parametrize(
    ("name", "launch"),
    [
        ("gpt-oss-square", EXTENDED | {"release": 29}),
        ("gpt-oss-square", DIRECT),
        ("qwen3-moe-square", {"release": 27}),
    ],
)
def test_each_route_replaces_every_weight(start_engine, generations, name, launch):
    folders = generations(name)
    engines = [start_engine(folders[0], KIND, workers=n, **launch) for n in (2, 1)]
    with VLLM([engine.url for engine in engines], bucket_size="64KiB", route="stock") as client:
        for step, route in enumerate(["update", "update", "update_from_disk"], 1):
            send(client, route, folder := folders[step % 3], step)
            for engine in engines:
                assert engine.status == ("running", str(step))
                assert engine.holds(folder)
        client.check(reloom.open(folders[0]), tolerance=1e-4)
        with pytest.raises(reloom.Error, match="does not hold"):
            client.check(reloom.open(folders[1]))
    assert engines[0].calls.count("/init_weight_transfer_engine") == 1


def test_the_version_is_set_after_the_weights_and_the_cache(start_engine, qwen):
    engine = start_engine(qwen[0], KIND)
    with VLLM(engine.url) as client:
        client.update(reloom.open(qwen[1]), 1)
    assert engine.calls[engine.calls.index("/is_paused") + 1 :] == [
        "/init_weight_transfer_engine",
        "/pause",
        "/update_weight_version",
        "/start_weight_update",
        "/update_weights",
        "/finish_weight_update",
        "/reset_prefix_cache",
        "/update_weight_version",
        "/resume",
        "/shutdown_weight_transfer_engine",
    ]


def test_data_parallel_workers_join_only_once_paused(start_engine, qwen):
    engine = start_engine(qwen[0], KIND, workers=2, parallel_config={"data_parallel_size": 2})
    with VLLM(engine.url) as client:
        client.update(reloom.open(qwen[1]), 1)
    assert engine.calls.index("/pause") < engine.calls.index("/init_weight_transfer_engine")
    assert engine.holds(qwen[1])


@pytest.mark.parametrize(("release", "route"), [(22, "update"), (17, "update_from_disk")])
def test_releases_that_keep_no_version(start_engine, qwen, release, route):
    engine = start_engine(qwen[0], KIND, release=release)
    with VLLM(engine.url) as client:
        send(client, route, qwen[1], 1)
    assert engine.status == UNTOUCHED
    assert engine.holds(qwen[1])


@pytest.mark.parametrize(
    ("name", "route", "launch", "message"),
    [
        ("gpt-oss-square", "update", {}, "old experts or attention sinks"),
        ("gpt-oss-square", "update_from_disk", {}, "--worker-extension-cls"),
        ("gpt-oss-square", "update", {"environment": {"VLLM_RELOAD_MODE": "auto"}}, "old experts"),
        ("gpt-oss-square", "update", EXTENDED | {"release": 28}, "0.29 or later"),
        (
            "gpt-oss-square",
            "update_from_disk",
            DIRECT | {"model_config": {"quantization": "gpt_oss_mxfp4"}},
            "mxfp4 by the server's config",
        ),
        (None, "update", {"model_config": {"quantization": "fp8"}}, "fp8"),
        (None, "update", {"model_config": {"hf_overrides": {"vocab_size": 8}}}, "another model"),
        (None, "update", {"model_config": {"model": "org/name"}}, "serves="),
        (None, "update_from_disk", ON_CPU, "without packing"),
        (None, "update_from_disk", ON_CPU | EXTENDED | DIRECT, "layerwise"),
        (None, "update", {"lora_config": {"max_loras": 1}}, "--enable-lora"),
        (None, "update", EXTENDED | {"release": 28, "weight_transfer_config": None}, "nccl"),
        (None, "update", {"dev_mode": False}, "VLLM_SERVER_DEV_MODE=1"),
        (None, "update", {"release": 17}, "no /start_weight_update"),
        (None, "update", {"weight_transfer_config": None}, "--weight-transfer-config"),
        (None, "update", {"weight_transfer_config": {"backend": "ipc"}}, "nccl"),
        (None, "update", {"parallel_config": {"enable_eplb": True}}, "--enable-eplb"),
        (None, "update", {"parallel_config": {"data_parallel_external_lb": True}}, "balancing"),
        (None, "update_from_disk", {"load_config": {"load_format": "dummy"}}, "dummy"),
    ],
)
def test_refuses_before_pausing(start_engine, generations, name, route, launch, message):
    folders = generations(name or "qwen3-moe-square")
    engine = start_engine(folders[0], KIND, **launch)
    with pytest.raises(reloom.Error, match=f"nothing was sent.*{message}"):
        send(VLLM(engine.url), route, folders[1])
    assert "/pause" not in engine.calls


def test_a_sender_without_vllm_is_refused_before_pausing(start_engine, qwen, monkeypatch):
    monkeypatch.setitem(sys.modules, NCCL_MODULE, None)
    engine = start_engine(qwen[0], KIND)
    with pytest.raises(reloom.Error, match=r"nothing was sent.*version of vllm installed"):
        VLLM(engine.url).update(reloom.open(qwen[1]))
    assert engine.status == UNTOUCHED


def test_a_disabled_communicator_is_an_error(start_engine, qwen, monkeypatch):
    monkeypatch.setattr(GlooCommunicator, "disabled", True)
    engine = start_engine(qwen[0], KIND)
    with pytest.raises(reloom.Error, match="would send nothing"):
        VLLM(engine.url).update(reloom.open(qwen[1]))
    assert engine.status == UNTOUCHED


@pytest.mark.parametrize(
    ("path", "how", "after"),
    [
        ("/update_weights", "reject", 2),
        ("/update_weights", "fail-late", 2),
        ("/update_weights", "stall", 2),
        ("/finish_weight_update", "reject", 0),
        ("/reset_prefix_cache", "deny", 0),
    ],
)
def test_a_failure_leaves_all_paused_until_a_resend(start_engine, qwen, path, how, after):
    engines = [start_engine(qwen[0], KIND) for _ in range(2)]
    urls = [engine.url for engine in engines]
    engines[1].fail(path, how, after)
    client = VLLM(urls, bucket_size="64KiB", timeout=3 if how == "stall" else 60)
    with pytest.raises(reloom.Error, match="stays paused"):
        client.update(reloom.open(qwen[1]))
    assert [engine.status for engine in engines] == [UNFINISHED] * 2
    engines[1].release()
    with VLLM(urls) as another:
        another.update(reloom.open(qwen[2]), "resent")
    for engine in engines:
        assert engine.status == ("running", "resent")
        assert engine.holds(qwen[2])


@pytest.mark.parametrize("route", ["update", "update_from_disk"])
def test_a_users_pause_is_kept_where_a_failure_can_be_marked(start_engine, qwen, route):
    engines = paused, running, unmarkable = [
        start_engine(qwen[0], KIND, release=release) for release in (27, 27, 22)
    ]
    for engine in (paused, unmarkable):
        engine.post("/pause?mode=keep")
    with VLLM([engine.url for engine in engines]) as client:
        report = send(client, route, qwen[1], 1)
    assert [paused.status, running.status] == [("paused", "1"), ("running", "1")]
    assert unmarkable.status == UNTOUCHED
    assert report.paused == [paused.url] and paused.aborts == 0
    assert all(engine.holds(qwen[1]) for engine in engines)


def test_an_engine_that_dies_leaves_the_other_paused(start_engine, qwen):
    lives, dies = (start_engine(qwen[0], KIND) for _ in range(2))
    dies.fail("/update_weights", "die", after=2)
    with pytest.raises(reloom.Error, match=f"{dies.url}: /update_weights: no reply"):
        VLLM([lives.url, dies.url], bucket_size="64KiB").update(reloom.open(qwen[1]), 1)
    assert lives.status == UNFINISHED


def test_without_sessions_a_failed_reload_is_followed_by_two(start_engine, qwen):
    engine = start_engine(qwen[0], KIND, weight_transfer_config=None)
    engine.fail("/collective_rpc", "reject")
    client = VLLM(engine.url)
    with pytest.raises(reloom.Error, match="stays paused"):
        client.update_from_disk(qwen[1], 1)
    for version, reloads in [("1", 3), ("2", 4)]:
        client.update_from_disk(qwen[1], version)
        assert engine.status == ("running", version)
        assert engine.calls.count("/collective_rpc") == reloads
    assert engine.holds(qwen[1])


def test_a_setting_that_vllm_ignores_is_refused(start_engine, generations, tmp_path):
    folder = files.copy(generations("gpt-oss-square")[0], tmp_path / "model")
    edit_config(folder, swiglu_limit=5.0)
    engine = start_engine(folder, KIND, **DIRECT)
    with pytest.raises(reloom.Error, match="ignores swiglu_limit"):
        VLLM(engine.url).update_from_disk(folder)
    assert engine.status == UNTOUCHED


def test_a_tied_folder_with_only_a_head_is_refused(start_engine, generations, tmp_path):
    source = generations("qwen3-moe-half")[0]
    folder, tensors = files.copy(source, tmp_path / "model"), read_tensors(source)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(reloom.Error, match="only as lm_head"):
        VLLM(start_engine(source, KIND).url).update_from_disk(folder)
