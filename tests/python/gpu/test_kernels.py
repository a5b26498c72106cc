"""The copies and digests for a GPU, by Triton and by torch, against the C++ ones.

With no GPU, Triton's run in its interpreter, which takes a process of its own.
"""

import itertools
import math
import os
import random
import re
import subprocess
import sys

import pytest
import torch

import reloom
from judges.hf_models import MODELS
from judges.tensors import assert_same_bits
from reloom import _core, _options
from reloom._ranks import model_of
from reloom.distributed import _batches, _kernels, _torch_kernels
from reloom.distributed._batches import Copies, Digests
from reloom.distributed._moves import Axis, Form, Move, for_writing, move_of

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ROUTES = ["torch", "triton"] if INTERPRETED or torch.cuda.is_available() else ["torch"]
CASTS = list(itertools.product(_kernels.DTYPES, repeat=2))


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(_batches, "_passes", lambda *_: False)
        monkeypatch.setattr(_torch_kernels, "_DIGEST_VALUES", 4000)
    return request.param


def shards_of(config, dtype, ranks):
    """Their tensors are flat, and every other one is not aligned."""
    model, generator = model_of(config | {"num_hidden_layers": 1}), torch.Generator().manual_seed(0)
    etp = 1 if config["model_type"] == "gpt_oss" else max(1, ranks // 2)
    parallel = reloom.MegatronParallel(tp=ranks, ep=min(2, ranks), etp=etp)
    shards, data = [], []
    for rank in range(ranks):
        [place] = parallel._core().places(model, rank, ranks)
        headers = [(key, dtype, shape) for key, shape in model.megatron_shapes(place)]
        shards.append((f"rank {rank}", model.megatron_shard(place, headers)))
        values = [torch.randn(math.prod(h[2]), generator=generator) for h in headers]
        data.append([tensor.to(_kernels.DTYPES[dtype]) for tensor in values])
    return model, shards, data


def placed(tensors, device):
    """Copies that do not start at their storage's start. Every third is not aligned."""
    pads = itertools.cycle((8, 8, 3))
    return [
        torch.cat([tensor.new_zeros(pad), tensor]).to(device)[pad:]
        for tensor, pad in zip(tensors, pads, strict=False)
    ]


def copy(copies, sources, target):
    Copies(move_of(each.tensor, 0, each) for each in copies).run(sources, [target])


def digests(parts, tensor):
    return Digests([move_of(0, n, part) for n, part in enumerate(parts)]).run([tensor])


@pytest.mark.parametrize(
    ("name", "held", "wanted"),
    [
        ("gpt-oss", "bf16", "bf16"),
        ("gpt-oss-square", "f32", "bf16"),
        ("qwen3-moe", "bf16", "f16"),
    ],
)
def test_copies(route, name, held, wanted, device):
    model, shards, data = shards_of(MODELS[name], held, 4)
    moved = [placed(tensors, device) for tensors in data]
    exchange = _core.Exchange(model, shards, _options.target("hf", wanted, None, None), 20_000)
    dtype = _kernels.DTYPES[wanted]
    for number, (key, _, shape) in enumerate(exchange.tensors()):
        expected = torch.zeros(math.prod(shape), dtype=dtype)
        direct, sent = torch.ones(2, len(expected), dtype=dtype, device=device)
        for message in exchange.messages(number):
            _kernels.copy(message.direct, data[message.shard], expected)
            copy(message.direct, moved[message.shard], direct)
            packed = torch.empty(message.count, dtype=dtype, device=device)
            copy(message.pack, moved[message.shard], packed)
            if message.offset is None:
                copy(message.unpack, [packed], sent)
            else:
                sent[message.offset :][: message.count] = packed
        assert_same_bits({key: direct.cpu()}, {key: expected})
        assert_same_bits({key: sent.cpu()}, {key: expected})


def every_kind_of_value(dtype):
    """Each 16-bit pattern. In f32, random ones, and others at and beside the ties of a cast."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype != torch.float32:
        return upper.short().view(dtype)
    ends = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    generator = torch.Generator().manual_seed(0)
    lower = ends[torch.randint(len(ends), upper.shape, generator=generator)].int()
    return (upper << 16 | lower).view(dtype)


def embedding_of_every_value(dtype):
    config = MODELS["qwen3-moe"] | {"hidden_size": 128, "vocab_size": 512}
    model, shards, _ = shards_of(config, dtype, 1)
    return model, shards, every_kind_of_value(_kernels.DTYPES[dtype])


@pytest.mark.parametrize(("held", "wanted"), CASTS)
def test_casts(route, held, wanted, device):
    model, shards, values = embedding_of_every_value(held)
    dtype = _kernels.DTYPES[wanted]
    values[values.isfinite() & values.to(dtype).isinf()] = 0  # These are refused.
    if route == "torch" and held != wanted:
        values[values.isnan()] = 0  # These too, and torch does not keep their bits.
    exchange = _core.Exchange(model, shards, _options.target("hf", wanted, None, None), 1 << 20)
    [message], expected = exchange.messages(0), torch.zeros(len(values), dtype=dtype)
    found = torch.ones_like(expected, device=device)
    _kernels.copy(message.direct, [values], expected)
    copy(message.direct, [values.to(device)], found)
    assert found.cpu().view(torch.uint8).equal(expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", _kernels.DTYPES)
def test_digests_of_every_kind_of_value(route, dtype, device):
    model, shards, values = embedding_of_every_value(dtype)
    parts = model.parts(shards[0][1], 0)
    assert digests(parts, values.to(device)) == _kernels.digests(parts, values)


def test_digests_of_a_shard_in_mixed_dtypes(route, device):
    model, shards, data = shards_of(MODELS["gpt-oss"], "f32", 4)
    tensors = [t.to(d) for t, d in zip(data[3], itertools.cycle(_kernels.DTYPES.values()))]
    moves, expected = [], []
    for number, tensor in enumerate(tensors):
        parts = model.parts(shards[3][1], number)
        moves += [move_of(number, len(moves) + n, part) for n, part in enumerate(parts)]
        expected += _kernels.digests(parts, tensor)
    assert Digests(moves).run(placed(tensors, device)) == expected


def random_moves(rng, unit, sources, targets):
    """Each fills a place of its own. Gives them, and how many values any tensor needs."""
    moves, free = [], 0
    for _ in range(8):
        shape = [unit * rng.randint(1, 80 // unit) for _ in range(2)]
        shape[0] = rng.choice([1, shape[0], shape[0], shape[0]])

        def steps(gap, shape=shape):
            inner = rng.randrange(2)
            outer = gap * shape[inner] + unit * rng.randint(0, 2)
            return (outer, gap) if inner else (gap, outer)

        ways = rng.randint(1, 2)
        rows, columns = map(Axis, shape, steps(rng.choice([1, 1, 1, 2])), steps(ways))
        source, target = rng.randrange(sources), rng.randrange(targets)
        for way in range(rng.choice([1, ways, ways])):
            start = rng.choice([way, unit * rng.randint(0, 50)])
            moves.append(Move(source, target, start, free + way, rows, columns))
        free = -(moves[-1].target_end() // -unit) * unit
    rng.shuffle(moves)
    return moves, max(free, *(move.source_end() for move in moves))


def positions(move, side):
    rows, columns = (torch.arange(axis.size) * axis[1 + side] for axis in move.axes)
    return move[2 + side] + rows[:, None] + columns


def test_random_plans(route, device):
    forms = set()
    for seed in range(12):
        moves, count = random_moves(random.Random(seed), (8, 8, 1)[seed % 3], 3, 2)
        forms |= {(move.form(), move.weave is None) for move in for_writing(moves)}
        batch = Copies(moves)
        # The second run has other tensors, which are aligned otherwise.
        for order in (slice(None), slice(None, None, -1))[: 1 + (seed < 3)]:
            values = torch.randn(5, count, generator=torch.Generator().manual_seed(seed))
            values = list(values.bfloat16())
            found = placed(values[order], device)[order]
            for move in moves:
                values[3 + move.target][positions(move, 1)] = values[move.source][
                    positions(move, 0)
                ]
            batch.run(found[:3], found[3:])
            assert all(a.cpu().equal(b) for a, b in zip(found, values, strict=True)), seed
    assert len(forms) == 5, "each form, and woven where it can be"


@pytest.mark.parametrize(("held", "wanted"), [("bf16", "f32"), ("f32", "bf16"), ("f16", "f16")])
def test_a_shift_is_added_in_f32(route, held, wanted, device):
    source = (torch.randn(2, 8, 16) ** 3).to(_kernels.DTYPES[held])
    values = torch.stack([source[0].float() + 1, source[1].float()], -1)
    # But for the shift, these two would be woven into one.
    moves = [
        Move(0, 0, 128 * way, way, Axis(8, 16, 32), Axis(16, 1, 2), shift=shift)
        for way, shift in enumerate((1.0, 0.0))
    ]
    flat = source.flatten().to(device)
    found = torch.zeros(256, dtype=_kernels.DTYPES[wanted], device=device)
    Copies(moves).run([flat], [found])
    assert found.cpu().equal(values.flatten().to(found.dtype))
    expected = _torch_kernels._hashes(torch.arange(256), values.flatten()).sum().item() % 2**64
    assert Digests(moves).run([flat])[0] == expected


def test_offsets_beyond_32_bits(route, device):
    far, values = 2**31, torch.randn(2, 8).bfloat16()
    huge = torch.empty(far + 64, dtype=torch.bfloat16, device=device)  # Hardly any is touched.
    near = values.flatten().to(device)
    Copies([Move(0, 0, 0, 8, Axis(2, 8, far), Axis(8, 1, 1))]).run([near], [huge])
    assert torch.stack([huge[8:16], huge[far + 8 : far + 16]]).cpu().equal(values)
    move = Move(0, 0, 8, 2**40, Axis(2, far, 2**33), Axis(8, 1, 1))
    expected = _torch_kernels._hashes(positions(move, 1), values).sum().item() % 2**64
    assert Digests([move]).run([huge]) == [expected]


def test_a_tensor_that_is_too_small_is_refused(device):
    moves = [Move(0, 0, 1, 1, Axis(2, 8, 8), Axis(8, 1, 1))]
    short, enough = torch.zeros(16, device=device), torch.ones(17, device=device)
    for call in (
        lambda: Copies(moves).run([short], [enough]),
        lambda: Copies(moves).run([enough], [short]),
        lambda: Digests(moves).run([short]),
    ):
        with pytest.raises(reloom.Error, match="has 16 values, but the plan needs 17"):
            call()
    assert not short.any() and enough.all()


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("kernel", "words"), [(lambda *_: None, "a wrong result"), (no_compiler, "C compiler")]
)
def test_a_kernel_that_fails_its_trial_is_not_used(kernel, words, device, monkeypatch):
    monkeypatch.setattr(_batches, "_passes", _batches._passes.__wrapped__)
    monkeypatch.setattr(_batches._triton(), "is_interpreted", lambda: device == "cpu")
    monkeypatch.setattr(_batches._triton(), "copy", kernel)
    monkeypatch.setattr(_batches._triton(), "digest", kernel)
    move = Move(0, 0, 0, 0, Axis(3, 1, 5), Axis(5, 3, 1))
    source, target = torch.randn(2, 15, device=device)
    with pytest.warns(RuntimeWarning, match=words):
        Copies([move]).run([source], [target])
    assert target.equal(source.view(5, 3).T.flatten())
    with pytest.warns(RuntimeWarning, match=words):
        [digest] = Digests([move]).run([source])
    assert digest == _torch_kernels._hashes(torch.arange(15), target.cpu()).sum().item() % 2**64


def test_each_trial_has_the_form_that_it_tries():
    for form in Form:
        assert {move.form() for move in for_writing(_batches._TRIALS[form])} == {form}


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


if not torch.cuda.is_available() and not INTERPRETED:

    @pytest.mark.slow
    def test_in_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        quick = "-k 'triton and not (square or qwen3)'"
        environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": quick}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("form", "shift"), [*((form, 0.0) for form in [*Form, None]), (Form.STRAIGHT, 1.0), (None, 1.0)]
)
def test_compiled_for_hopper_the_kernels_use_whole_cache_lines(form, shift):
    import triton
    from triton.backends.compiler import GPUTarget

    kernels = _batches._triton()
    signature = {"table": "*i64", "count": "i32", "sources": "i32", "sums": "*i64"}
    rows, columns, warps = kernels._COPY_TILES.get(form, kernels._DIGEST_TILE)
    kernel = kernels.digest_tiles if form is None else kernels.copy_tiles
    held = triton.language.bfloat16
    known = {"HELD": held, "WANTED": held, "FORM": int(form or 0), "ROWS": rows, "COLUMNS": columns}
    known["SHIFT"] = shift
    source = triton.compiler.ASTSource(
        kernel,
        {name: signature.get(name, "constexpr") for name in kernel.arg_names},
        {name: known[name] for name in kernel.arg_names if name in known},
    )
    options = {"num_warps": warps, "enable_fp_fusion": False}
    code = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm
    if form in (Form.STRAIGHT, Form.TRANSPOSED):
        assert "ld.global.v4" in code["ptx"] and "st.global.v4" in code["ptx"]
        assert "global.b16" not in code["ptx"]
    else:
        assert set(re.findall(r"threadsPerWarp = \[(.*?)\]", code["ttgir"])) == {"32"}
