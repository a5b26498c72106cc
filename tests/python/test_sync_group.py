"""Forming SGLang's update group. NCCL's rendezvous runs over gloo here, and for real in gpu/."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import reloom
from judges import nccl_over_gloo
from reloom.sync import SGLang, _nccl

CUMEM = "NCCL_CUMEM_ENABLE"


@pytest.fixture
def qwen(generations):
    return generations("qwen3-moe")


@pytest.fixture
def gloo_for_nccl(monkeypatch):
    for name in ("ProcessGroupNCCL", "ProcessGroupNCCL2"):
        monkeypatch.setattr(dist, name, nccl_over_gloo.Backend, raising=False)
    monkeypatch.setattr(_nccl, "sending_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setenv(CUMEM, "0")


def send(engines, folder, **options):
    with SGLang([engine.url for engine in engines], **options) as client:
        client.update(reloom.open(folder), "new")


def assert_never_paused(engine, folder):
    assert "/pause_generation" not in engine.calls
    assert engine.status == ("running", "default") and engine.holds(folder)


@pytest.mark.parametrize("how", ["reject", "stall"])
def test_a_group_that_does_not_form_pauses_nothing(start_engine, qwen, how):
    engines = [start_engine(qwen[0]) for _ in range(2)]
    engines[1].fail("/init_weights_update_group", how)
    with pytest.raises(reloom.Error, match=f"nothing was sent.*forming.*{engines[1].url}"):
        send(engines, qwen[1], timeout=3 if how == "stall" else 3600)
    for engine in engines:
        assert_never_paused(engine, qwen[0])


@pytest.mark.parametrize("ours", ["Backend", "LegacyBackend"])
@pytest.mark.parametrize("eager", [False, True])
def test_either_backend_meets_both(start_engine, qwen, gloo_for_nccl, monkeypatch, ours, eager):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", getattr(nccl_over_gloo, ours))
    engines = [
        start_engine(qwen[0], device="cuda", nccl="LegacyBackend", eager=eager, old=eager),
        start_engine(qwen[0], device="cuda", nccl="Backend", eager=eager),
    ]
    send(engines, qwen[1], timeout=60)
    assert all(engine.holds(qwen[1]) and engine.status == ("running", "new") for engine in engines)


@pytest.mark.parametrize("eager", [False, True])
def test_a_mismatch_is_found_before_pausing(start_engine, qwen, gloo_for_nccl, eager):
    engine = start_engine(qwen[0], device="cuda", nccl="MismatchedBackend", eager=eager)
    with pytest.raises(reloom.Error, match=f"nothing was sent.*Mismatched NCCL.*{CUMEM}"):
        send([engine], qwen[1])
    assert_never_paused(engine, qwen[0])
    engine.post("/begin_weight_update", selector="all")  # No session was left open.


_MAKE_AND_CONNECT = """
import datetime, os, torch
from reloom.distributed._nccl import nccl_backend

store, device = torch.distributed.HashStore(), torch.device("cuda", 3)
backend = nccl_backend(store, 0, [0, 1], "name", device, datetime.timedelta(seconds=5))
print("made for", backend.bound_device_id, flush=True)
try:
    backend.eager_connect_single_device(device)
except RuntimeError:
    print("looked for the GPU", flush=True)
os._exit(0)  # With no driver, its destructor aborts.
"""


@pytest.mark.skipif(
    getattr(dist, "ProcessGroupNCCL", 0) is not getattr(dist, "ProcessGroupNCCL2", None),
    reason="needs torch 2.16's NCCL backend",
)
def test_torchs_own_backend_connects_only_when_asked():
    command, no_gpu = [sys.executable, "-c", _MAKE_AND_CONNECT], {"CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | no_gpu)
    assert ran.stdout.splitlines() == ["made for cuda:3", "looked for the GPU"], ran.stderr


def test_cumem_is_matched_or_refused(start_engine, qwen, gloo_for_nccl, monkeypatch):
    launch = {"device": "cuda", "nccl": "LegacyBackend"}
    plain, symmetric = (start_engine(qwen[0], enable_symm_mem=x, **launch) for x in (False, True))
    with pytest.raises(reloom.Error, match=f"nothing was sent.*with {CUMEM}=1"):
        send([symmetric], qwen[1])
    monkeypatch.delenv(CUMEM)
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(reloom.Error, match=f"nothing was sent.*every rank with {CUMEM}=0"):
        send([plain], qwen[1])
    for engine in (plain, symmetric):
        assert_never_paused(engine, qwen[0])
    monkeypatch.delenv("WORLD_SIZE")
    send([plain], qwen[1])
    assert os.environ[CUMEM] == "0" and plain.holds(qwen[1])
