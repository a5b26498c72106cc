"""A LiveModel in one process."""

from collections import deque

import pytest
import torch

import reloom
from judges.hf_models import MODELS
from judges.plain_ranks import random_state
from judges.tensors import assert_same_bits
from reloom.distributed import LiveModel, _staging

CONFIG = MODELS["gpt-oss"]
ONE_RANK = reloom.MegatronParallel()


def test_one_process_needs_no_group(tmp_path, device):
    state = random_state(CONFIG, ONE_RANK, 0, 1)
    weights = reloom.from_megatron_ranks([state], CONFIG)
    # Transposed in memory, which loading must leave so.
    blank = {
        name: torch.zeros(t.t().shape, device=device).to(t.dtype).t() for name, t in state.items()
    }
    live = LiveModel(blank, CONFIG)
    live.load(weights)
    assert_same_bits({name: tensor.cpu() for name, tensor in blank.items()}, state)
    assert_same_bits({name: t.cpu() for name, t in live.tensors()}, dict(weights.tensors()))
    live.save(tmp_path / "out", dtype="f32")
    assert_same_bits(tmp_path / "out", dict(weights.tensors(dtype="f32")))
    assert live.fingerprint() == weights.fingerprint()


@pytest.mark.needs_gpu
def test_exports_reuse_their_memory_and_hold_two_buckets(device):
    config, bucket = (
        MODELS["qwen3-moe"] | {"hidden_size": 1024, "moe_intermediate_size": 1024},
        16 << 20,
    )
    state = {n: t.to(device) for n, t in random_state(config, ONE_RANK, 0, 1).items()}
    assert sum(tensor.nbytes for tensor in state.values()) > 4 * bucket
    live, reserved = LiveModel(state, config), torch.cuda.memory_reserved()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(12):
        deque(live.tensors(bucket_size=bucket), maxlen=0)
    assert torch.cuda.max_memory_allocated() - held <= 2 * bucket
    assert torch.cuda.memory_reserved() - reserved <= 6 * bucket


def test_staged_tensors_do_not_overwrite_each_other(device, monkeypatch):
    """Some fit the pinned memory and some do not, and the device is late in reading it."""
    monkeypatch.setattr(_staging, "_PINNED_BYTES", 1 << 16)
    staging = _staging.Staging(torch.device(device))
    sizes = [5000, 0, 1, 9000, 9000, 16384, 3, 40_000, 20_000, 50_000, 7000, 7000, 7000]
    expected = [torch.randn(size) for size in sizes]
    # Every other one has gaps.
    found = [torch.zeros(n * (1 + i % 2), device=device)[:: 1 + i % 2] for i, n in enumerate(sizes)]
    for values, tensor in zip(expected, found, strict=True):
        if device == "cuda":
            torch.cuda._sleep(20_000_000)
        staging.fill(tensor, lambda out, values=values: out.copy_(values.view(torch.uint8)))
    staging.finish()
    assert device == "cpu" or torch.cuda.current_stream().query()
    for values, tensor in zip(expected, found, strict=True):
        assert staging.bytes_of(tensor.contiguous()).equal(values.view(torch.uint8))


def test_bad_input(fixtures):
    state = random_state(CONFIG, ONE_RANK, 0, 1)
    live = LiveModel(state, CONFIG)
    before = live.fingerprint()
    for words, call in {
        "not Linear": lambda: LiveModel(torch.nn.Linear(1, 1), CONFIG),
        "is empty": lambda: LiveModel([], CONFIG),
        "vpp is 1": lambda: LiveModel([state, state], CONFIG),
        "timeout is 0": lambda: LiveModel(state, CONFIG, timeout=0),
        "no layout 'megatron'": lambda: list(live.tensors("megatron")),
        "dst is 1": lambda: list(live.tensors(dst=1)),
        "another model": lambda: live.load(fixtures / "hf/qwen3-moe"),
        "not int": lambda: live.load(3),
    }.items():
        with pytest.raises(reloom.Error, match=words):
            call()
    assert live.fingerprint() == before
    state["output_layer.weight"] = state["output_layer.weight"].clone()
    state["output_layer.weight"].untyped_storage().resize_(0)
    with pytest.raises(reloom.Error, match=r"output_layer\.weight has been offloaded"):
        live.fingerprint()
