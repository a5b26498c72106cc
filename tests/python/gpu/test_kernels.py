"""The torch executor and digest against the C++ ones, and a LiveModel in one process."""

import math

import pytest
import torch

import reloom
from judges.hf_models import MODELS
from judges.plain_ranks import random_state
from judges.tensors import assert_same_bits
from reloom import _core, _options
from reloom._ranks import model_of
from reloom.distributed import LiveModel, _kernels

CONFIG = MODELS["gpt-oss"]
ONE_RANK = reloom.MegatronParallel()


def shards_of(name, dtype):
    """Four ranks' shards, and flat tensors for them that do not start at their storage's start."""
    model, generator = model_of(MODELS[name]), torch.Generator().manual_seed(0)
    etp = 1 if name.startswith("gpt-oss") else 2
    shards, data = [], []
    for rank in range(4):
        [place] = reloom.MegatronParallel(tp=4, ep=2, etp=etp)._core().places(4, rank, 4)
        headers = [(key, dtype, shape) for key, shape in model.megatron_shapes(place)]
        shards.append((f"rank {rank}", model.megatron_shard(place, headers)))
        values = [torch.randn(math.prod(h[2]) + 3, generator=generator) for h in headers]
        data.append([tensor.to(_kernels.DTYPES[dtype])[3:] for tensor in values])
    return model, shards, data


@pytest.mark.parametrize(("held", "wanted"), [("bf16", "bf16"), ("f32", "bf16"), ("bf16", "f16")])
@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-square", "qwen3-moe"])
def test_copies(name, held, wanted, device):
    model, shards, data = shards_of(name, held)
    moved = [[tensor.to(device) for tensor in tensors] for tensors in data]
    exchange = _core.Exchange(model, shards, _options.target("hf", wanted, None, None), 3000)
    dtype = _kernels.DTYPES[wanted]
    for number, (key, _, shape) in enumerate(exchange.tensors()):
        expected = torch.zeros(math.prod(shape), dtype=dtype)
        direct, sent = torch.ones(2, len(expected), dtype=dtype, device=device)
        for message in exchange.messages(number):
            _kernels.copy(message.direct, data[message.shard], expected)
            _kernels.copy_in_torch(message.direct, moved[message.shard], direct)
            packed = torch.empty(message.count, dtype=dtype, device=device)
            _kernels.copy_in_torch(message.pack, moved[message.shard], packed)
            if message.offset is None:
                _kernels.copy_in_torch(message.unpack, [packed], sent)
            else:
                sent[message.offset :][: message.count] = packed
        assert_same_bits({key: direct.cpu()}, {key: expected})
        assert_same_bits({key: sent.cpu()}, {key: expected})


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_digests(dtype, device, monkeypatch):
    monkeypatch.setattr(_kernels, "_DIGEST_VALUES", 4000)
    model, shards, data = shards_of("gpt-oss", dtype)
    for number, tensor in enumerate(data[3]):
        tensor[:2] = torch.tensor([[-0.0, -math.nan], [1e-40, -math.inf]][number % 2])
        parts = model.parts(shards[3][1], number)
        expected = _kernels.digests(parts, tensor)
        assert _kernels.digests_in_torch(parts, tensor.to(device)) == expected


@pytest.mark.parametrize("dtype", _kernels.DTYPES.values(), ids=str)
def test_magnitudes(dtype, device):
    generator = torch.Generator().manual_seed(0)
    tensors, expected = [torch.empty(0, dtype=dtype)], [0.0]
    for count in (1, 77, 100_003):
        for value in (-8.0, 8.0, math.inf, -math.inf, math.nan):
            tensors.append(torch.rand(count, generator=generator).to(dtype))
            tensors[-1][torch.randint(count, (), generator=generator)] = value
            expected.append(abs(value))
    assert str(_kernels.magnitudes(tensors)) == str(expected)
    assert str(_kernels.magnitudes_in_torch([t.to(device) for t in tensors])) == str(expected)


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
