"""Traced tensors, judged by torch itself on tensors that hold their own positions."""

import math
import random

import pytest
import torch

import reloom
from reloom import _core
from reloom._ranks import bytes_of, model_of
from reloom.torch._tracing import Traced


def factors(draw, count):
    shape = []
    for _ in range(draw.randrange(4)):
        shape.append(draw.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def random_step(draw, shape):
    """A function of a tensor that keeps each element once."""
    rank, axis = len(shape), draw.randrange(len(shape))
    size, cut = shape[axis], draw.randrange(shape[axis] + 1)
    order, picks = draw.sample(range(rank), rank), draw.sample(range(size), size)
    other, place = factors(draw, math.prod(shape)), draw.randrange(-rank, rank)
    before = (slice(None),) * axis
    return draw.choice(
        [
            lambda t: t.reshape(other),
            lambda t: t.permute(order).contiguous(),
            lambda t: t.transpose(axis, place),
            lambda t: torch.cat(t.split([cut, size - cut], axis)[::-1], axis),
            lambda t: torch.cat([t[(*before, slice(n, None, 2))] for n in (0, 1)], axis),
            lambda t: torch.stack(t.unbind(axis), place),
            lambda t: t[(*before, picks)],
        ]
    )


def random_runs(draw, size):
    """Two ranks' positions on an axis, in up to two runs each."""
    ends = [0, *sorted(draw.randrange(size + 1) for _ in range(3)), size]
    runs = [(ends[n], ends[n + 1] - ends[n]) for n in range(4)]
    return [[run for run in runs[rank::2] if run[1]] for rank in (0, 1)]


@pytest.mark.parametrize("seed", range(4))
def test_ranks_shares_of_any_rearrangement_are_saved_and_loaded(seed):
    for case in range(100):
        draw = random.Random(f"{seed} {case}")
        shape = factors(draw, draw.choice([24, 60, 288, 768]))
        live = torch.arange(math.prod(shape)).view(shape)
        live = live.to(draw.choice([torch.float32, torch.int64, torch.int16]))
        real, traced = live, Traced(_core.Trace(0, shape))
        for _ in range(draw.randrange(5)):
            step = random_step(draw, real.shape)
            real, traced = step(real), step(traced)
        expected = {f"part{n}": part for n, part in enumerate(real.chunk(2, -1))}
        saved = {f"part{n}": part.origin for n, part in enumerate(traced.chunk(2, -1))}

        model = _core.traced_model(model_of({"model_type": "mine"}), saved, [])
        module = _core.TracedModule(model, saved, [("live", shape)])
        axis, dtype = draw.randrange(len(shape)), str(live.dtype).removeprefix("torch.")
        shards, locals_ = [], []
        for runs in filter(None, random_runs(draw, shape[axis])):
            held = [runs if n == axis else [(0, size)] for n, size in enumerate(shape)]
            shards.append((str(runs), module.shard([("live", dtype, shape, held)])))
            locals_.append(torch.cat([live.narrow(axis, *run) for run in runs], axis))
        joined = model.join(shards, [[bytes_of(local)] for local in locals_], "hf")
        found = dict(reloom.Weights(joined).tensors())
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=f"case {case}")
        for (_, shard), local in zip(shards, locals_, strict=True):
            out = torch.zeros_like(local)
            _core.ShardLoader(joined, model, shard).read(0, bytes_of(out), _core.Resources(1, 0))
            assert torch.equal(out, local), f"case {case}"


@pytest.mark.parametrize(
    "change",
    [lambda t: t + 1, lambda t: t.half(), lambda t: torch.cat([t, torch.ones(1, 3)]), torch.flipud],
)
def test_what_is_no_plain_move_is_refused(change):
    with pytest.raises(reloom.Error, match=r"does more than move|adds values"):
        change(Traced(_core.Trace(0, [2, 3])))
