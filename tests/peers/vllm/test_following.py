"""Real vLLM at TP2 follows real trainers by deltas, and ends as a server that loaded the result."""

import contextlib
import shutil

import huggingface_hub
import pytest
import torch
import transformers
import vllm_server
from following_loop import follow
from vllm_encoded import SIZES

import reloom
from judges import hf_models, megatron_ranks, plain_ranks
from judges.megatron_ranks import Parallel, Spec
from reloom.distributed import LiveModel

STEPS = 20
# About one value in a hundred then reaches another bf16 value in a step.
RATE = 3e-6
CONFIG = hf_models.MODELS["qwen3-moe"] | SIZES | {"head_dim": 32, "num_experts_per_tok": 2}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLAGS = ["--dtype=bfloat16", "--tensor-parallel-size=2", "--no-enable-prefix-caching"]
ENCODINGS = {
    "bf16": {},
    # vLLM's CPU build has a kernel for these in dense matrices alone.
    "fp8": {"quant": "fp8-channel", "quant_except": ["*.experts.*"]},
}


@contextlib.contextmanager
def serve(folder, scratch):
    scratch.mkdir()
    with vllm_server.serve(folder, scratch, FLAGS) as server:
        yield server


def state_of(server):
    """Each worker's parameters, and what they compute, since some only a kernel holds."""
    request = {"prompt": list(range(3, 40)), "max_tokens": 1, "prompt_logprobs": 5}
    [choice] = server.post("/v1/completions", request | {"temperature": 0})["choices"]
    hashes = server.post("/collective_rpc", {"method": "faults_hashes"})["results"]
    assert len(hashes) == 2 and all(hashes) and len(choice["prompt_logprobs"]) == 37
    return hashes, choice["prompt_logprobs"]


def job_for(server, start, end, **options):
    engine = {"urls": server.url, "api_key": vllm_server.API_KEY, "timeout": 300} | options
    return {"start": start, "end": end, "steps": STEPS, "rate": RATE, "engine": engine}


def assert_deltas(ranks):
    assert all(reports == ranks[0] for reports in ranks)
    first, *later = ranks[0]
    print(first, later[-1], sep="\n")
    assert len(later) == STEPS
    for report in later:
        assert report.route == "direct" and not report.whole and not report.drifted
        assert 0 < report.changed < 0.05
        assert report.bytes_sent < first.bytes_sent / 10
        assert report.proved and "arrived" not in report.proved


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_follows_megatron_and_then_fsdp(tmp_path, encoding):
    plain, first, second = (tmp_path / name for name in ("plain", "first", "second"))
    hf_models.random_model(CONFIG).save_pretrained(plain)

    def to_serve(trained, **options):
        options = options or ENCODINGS[encoding] | {"dtype": "bf16"}
        return reloom.convert(trained, trained.with_suffix(".served"), "hf", **options).path

    with serve(to_serve(plain), tmp_path / "0") as server:
        before = state_of(server)
        spec = Spec(CONFIG, per_layer_keys=True, vocab_multiple=128)
        case = job_for(server, plain, first) | {"spec": spec}
        [ranks] = megatron_ranks.launch(
            "following_jobs:megatron", [case], Parallel(tp=2, pp=2, ep=2)
        )
        assert_deltas(ranks)
        followed = state_of(server)
    assert all(old != new for old, new in zip(before, followed, strict=True))

    with serve(release := to_serve(first), tmp_path / "1") as server:
        assert state_of(server) == followed
        # Told of the release, a trainer keeps its scales.
        like, serves = ({"like": release}, release) if ENCODINGS[encoding] else ({}, None)
        case = job_for(server, first, second, serves=serves)
        assert_deltas(plain_ranks.launch("following_jobs:fsdp", 3, **case))
        before, followed = followed, state_of(server)
    assert all(old != new for old, new in zip(before, followed, strict=True))

    with serve(to_serve(second, **like), tmp_path / "2") as server:
        assert state_of(server) == followed


def train_two_layers(start, end, **job):
    model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.bfloat16)
    trained = model.requires_grad_(False).model.layers[-2:].requires_grad_()

    def backward(ids):
        model(ids[:1, :4], labels=ids[:1, :4]).loss.backward()

    reports = follow(LiveModel(model), trained.parameters(), backward, **job)
    model.save_pretrained(end)
    return reports


def test_released_granite_follows_one_rank_that_trains_two_layers(tmp_path):
    """It takes 3 GB of disk."""
    start = huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    try:
        with serve(start, tmp_path / "0") as server:
            before = state_of(server)
            assert_deltas([train_two_layers(**job_for(server, start, tmp_path / "trained"))])
            followed = state_of(server)
        assert all(old != new for old, new in zip(before, followed, strict=True))
        with serve(tmp_path / "trained", tmp_path / "1") as server:
            assert state_of(server) == followed
    finally:
        shutil.rmtree(tmp_path / "trained", ignore_errors=True)
