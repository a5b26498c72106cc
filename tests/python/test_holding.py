"""A worker's side of the direct route, on a small engine whose loader each test writes."""

import contextlib
import random

import pytest
import torch

import reloom
from reloom.distributed import _batches, _kernels, _torch_kernels
from reloom.sync._direct import digesting
from reloom.sync._direct.holding import TracedHolding
from reloom.sync._direct.host import Host
from reloom.sync._direct.protocols import Box, Header

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


class Engine(Host):
    """Has a module for each parameter. It rolls the elements of those named in `packed`."""

    def __init__(self, shapes, load, dtype=BF16, packed=()):
        model = torch.nn.ModuleDict({name: torch.nn.Module() for name in shapes})
        for name, shape in shapes.items():
            values = torch.randn(shape).to(dtype)
            model[name].weight = torch.nn.Parameter(values, requires_grad=False)
        super().__init__(model)
        self.load, self.packed = load, packed

    def __getitem__(self, name):
        return self.model[name].weight

    def load_weights(self, tensors):
        for name, tensor in tensors:
            self.load(self, name, tensor)

    def reading(self, name):
        return None if name.split(".")[0] in self.packed else super().reading(name)

    def begin_reload(self, watch):
        self.watch = watch

    def end_reload(self):
        for name in self.packed:
            with self.watch(self.model[name]):
                self[name].copy_(self[name].roll(1))
                self.model[name].total = self[name].sum()


def weights(dtype=BF16, **shapes):
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def hold(engine, tensors):
    before = [bits(each).clone() for each in engine.model.parameters()]
    holding = TracedHolding(engine, [Header(n, t.dtype, t.shape) for n, t in tensors.items()])
    assert all(map(torch.equal, before, map(bits, engine.model.parameters())))
    return holding


def bits(tensor):
    return tensor.detach().view(-1).view(torch.uint8)


def cut(tensor, box):
    return tensor[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))]


def send(holding, tensors, old=None):
    holding.begin()
    for n, (part, name) in enumerate(zip(holding.parts, tensors, strict=True)):
        if part.boxes and old:
            for box, values in zip(part.boxes, holding.read(n), strict=True):
                expected = cut(old[name], box).to(part.dtype).to(values.dtype)
                assert torch.equal(bits(values), bits(expected.contiguous()))
    parts = zip(holding.parts, tensors.values(), strict=True)
    boxes = [[cut(tensor, box).contiguous().clone() for box in p.boxes] for p, tensor in parts]
    holding.load((n, values) for n, values in enumerate(boxes) if values)
    holding.end()


def wrong(holding, tensors):
    """Those whose digests are not the definition's."""

    def digest(tensor, part):
        index = torch.arange(tensor.numel()).view(tensor.shape)
        values = tensor.to(part.dtype)
        if values.element_size() == 1:
            values = values.view(torch.uint8).int().view(F32)
        hashes = _torch_kernels._hashes(index, values)
        return sum(cut(hashes, box).sum().item() for box in part.boxes) % 2**64

    found = zip(tensors.items(), holding.parts, holding.digests(), strict=True)
    return {name for (name, tensor), part, its in found if its != digest(tensor, part)}


def assert_follows(make_engine, make_weights):
    """Takes two updates, and then equals an engine that was given the whole tensors."""
    engine, fresh, (old, new) = make_engine(), make_engine(), (make_weights(), make_weights())
    holding = hold(engine, old)
    send(holding, old)
    assert not wrong(holding, old)
    send(holding, new, old)
    assert not wrong(holding, new)
    fresh.begin_reload(lambda _: contextlib.nullcontext())
    fresh.load_weights((name, tensor.clone()) for name, tensor in new.items())
    fresh.end_reload()
    for own, other in zip(engine.model.parameters(), fresh.model.parameters(), strict=True):
        assert torch.equal(bits(own), bits(other))
    return engine, holding, new


def second_rank(engine, name, tensor):
    if name in "qk":
        engine["qk"].data.narrow(0, 4 * (name == "k"), 4).copy_(tensor.chunk(2)[1])
    elif name == "experts":
        for expert, values in enumerate(tensor):
            engine[name][expert].copy_(values[:, 4:].t().contiguous())
    elif name == "bias":
        engine[name].copy_(torch.zeros_like(tensor))
    elif name == "table":
        engine[name][:3].copy_(tensor[4:])
        engine[name][3:].fill_(0)
    elif name == "decay":
        engine[name].copy_(tensor[2:])
        engine[name].copy_(-engine[name].exp())


SERVED = {"q": (8, 6), "k": (8, 6), "experts": (3, 4, 8), "bias": (6,), "table": (7, 2)}
SERVED |= {"decay": (4,), "elsewhere": (5,)}
HELD = {"qk": (8, 6), "experts": (3, 4, 4), "bias": (6,), "table": (4, 2), "decay": (2,)}


def sharded():
    return assert_follows(
        lambda: Engine(HELD, second_rank, packed=["experts"]), lambda: weights(**SERVED)
    )


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_it_holds_what_its_loader_takes(mode):
    with mode():
        _, holding, _ = sharded()
    assert [(part.boxes, part.grade) for part in holding.parts] == [
        ((Box((4, 0), (4, 6)),), "held"),
        ((Box((4, 0), (4, 6)),), "held"),
        ((Box((0, 0, 4), (3, 4, 4)),), "repacked"),
        ((), "held"),
        ((Box((4, 0), (3, 2)),), "held"),
        ((Box((0,), (4,)),), "arrived"),
        ((), "held"),
    ]


def test_every_flipped_bit_shows_and_is_healed():
    engine, holding, tensors = sharded()
    rng = random.Random(0)
    for name in [*HELD, "total"] * 6:
        tensor = engine.model["experts"].total if name == "total" else engine[name]
        bits(tensor)[rng.randrange(tensor.nbytes)] ^= 1 << rng.randrange(8)
        assert wrong(holding, tensors), name
        send(holding, tensors)
        assert not wrong(holding, tensors)


def test_a_fault_in_a_later_load_names_its_tensor():
    def transposing(engine, name, tensor):
        second_rank(engine, name, tensor)
        if name == "experts":
            engine[name][1].copy_(engine[name][1].t().clone())

    engine, holding, tensors = sharded()
    engine.load = transposing
    send(holding, tensors)
    assert wrong(holding, tensors) == {"experts"}
    engine.load = lambda engine, name, t: name == "k" or second_rank(engine, name, t)
    send(holding, tensors := weights(**SERVED))
    assert wrong(holding, tensors) == {"k"}


def test_padding_must_be_cleared_to_the_last_bit():
    def signing(engine, name, tensor):
        second_rank(engine, name, tensor)
        engine["table"][3, 0] = -0.0

    engine, holding, tensors = sharded()
    engine.load = signing
    send(holding, tensors)
    assert wrong(holding, tensors) == {"table"}


def test_what_is_repacked_is_unknown_until_a_reload_ends():
    engine, tensors = Engine(HELD, second_rank, packed=["experts"]), weights(**SERVED)
    engine.load_weights(tensors.items())
    holding = hold(engine, tensors)
    assert [n for n, digest in enumerate(holding.digests()) if digest is None] == [2, 5]
    assert wrong(holding, tensors) == {"experts", "decay"}
    send(holding, tensors)
    assert None not in holding.digests()
    holding.begin()
    holding.abandon()
    assert wrong(holding, tensors) == {"q", "k", "experts", "table", "decay"}


def test_damage_that_no_update_renews_stays_visible():
    engine = Engine({"norm": (4,), "vision": (4,)}, lambda e, name, t: e[name].copy_(t))
    holding = hold(engine, tensors := weights(norm=(4,)))
    send(holding, tensors)
    bits(engine["vision"])[0] ^= 1
    assert wrong(holding, tensors)
    send(holding, tensors)
    assert wrong(holding, tensors)


def random_views(rng, shape):
    """A chain of what loaders do, as a function."""
    steps, probe = [], torch.empty(shape)
    for _ in range(rng.randrange(1, 6)):
        dim, other = rng.randrange(probe.dim()), rng.randrange(probe.dim())
        first = rng.randrange(size := probe.shape[dim])
        options = [
            ("narrow", dim, first, rng.randint(1, size - first)),
            ("transpose", dim, other),
            ("contiguous",),
            ("to", F32),
            ("flatten", min(dim, other), max(dim, other)),
            ("unflatten", dim, (2, -1) if size % 2 == 0 else (1, -1)),
            ("__getitem__", (slice(None),) * dim + (slice(first, None, 2),)),
        ]
        steps.append(rng.choice(options))
        probe = getattr(probe, steps[-1][0])(*steps[-1][1:])

    def apply(tensor):
        for method, *arguments in steps:
            tensor = getattr(tensor, method)(*arguments)
        return tensor

    return apply, probe.shape


def test_any_chain_of_views_is_followed():
    exact = 0
    for seed in range(120):
        shape = tuple(random.Random(seed).choices([1, 2, 4, 6], k=1 + seed % 3))
        views, held = random_views(random.Random(seed), shape)
        print("seed", seed)
        _, holding, _ = assert_follows(
            lambda: Engine({"w": held}, lambda e, n, t: e[n].copy_(views(t))),  # noqa: B023
            lambda: weights(w=shape),  # noqa: B023
        )
        [part], numbers = holding.parts, torch.arange(torch.Size(shape).numel()).view(shape)
        if part.grade == "held":
            taken = torch.cat([cut(numbers, box).flatten() for box in part.boxes])
            assert sorted(taken.tolist()) == sorted(views(numbers).flatten().tolist())
            exact += 1
    assert exact > 90


def test_joined_woven_and_reinterpreted_tensors_are_held():
    def load(engine, name, tensor):
        if name == "first":
            engine.waiting = tensor
        elif name == "second":
            engine["joined"].copy_(torch.cat([engine.waiting, tensor], dim=0)[1:])
        else:
            engine["gate"].view(torch.uint8).copy_(tensor.view(torch.uint8)[:, 4::2])
            engine["up"].copy_(tensor[:, 5::2])

    shapes = {"joined": (6, 4), "gate": (3, 2), "up": (3, 2)}
    _, holding, _ = assert_follows(
        lambda: Engine(shapes, load, FP8),
        lambda: weights(FP8, first=(2, 4), second=(5, 4), woven=(3, 8)),
    )
    boxes = [Box((1, 0), (1, 4)), Box((0, 0), (5, 4)), Box((0, 4), (3, 4))]
    assert list(holding.parts) == [((box,), FP8, "held") for box in boxes]


def test_values_that_the_engine_rounds_are_digested_rounded():
    _, holding, _ = assert_follows(
        lambda: Engine({"w": (3,)}, lambda e, n, t: e[n].copy_(t[3:])), lambda: weights(F32, w=(6,))
    )
    assert holding.parts == [((Box((3,), (3,)),), BF16, "held")]


@pytest.mark.parametrize(
    "load",
    [
        lambda held, t: held.copy_(t.mul_(2)[:2]),
        lambda held, t: held.fill_(t[0].item()),
        lambda held, t: held.copy_(t[0]),
        lambda held, t: held.copy_(t[:2]).add_(1),
        lambda held, t: held.copy_(torch.zeros(4, dtype=BF16).copy_(t)[:2]),
    ],
)
def test_a_tensor_that_the_loader_computes_on_is_taken_whole(load):
    _, holding, _ = assert_follows(
        lambda: Engine({"w": (2,)}, lambda e, n, t: load(e[n], t)), lambda: weights(w=(4,))
    )
    assert holding.parts == [((Box((0,), (4,)),), BF16, "arrived")]


def test_a_loader_that_transposes_one_expert_is_refused():
    def load(engine, name, tensor):
        engine["experts"][int(name[-2])].copy_(tensor.t() if name == "expert.2." else tensor)

    tensors = weights(**{f"expert.{n}.": (4, 4) for n in range(3)})
    with pytest.raises(reloom.Error, match=r"puts expert\.2\. into experts\.weight transposed"):
        hold(Engine({"experts": (3, 4, 4)}, load), tensors)


def test_a_loader_that_transposes_every_square_projection_is_refused():
    engine = Engine({"w": (4, 4)}, lambda engine, _, tensor: engine["w"].copy_(tensor.t()))
    with pytest.raises(reloom.Error, match="transposed, which is wrong for its kernels"):
        hold(engine, weights(**{"attention.o_proj.weight": (4, 4)}))


def test_a_parameter_that_nothing_fills_is_refused_unless_it_is_tied():
    engine = Engine({"table": (4,), "head": (4,)}, lambda e, name, t: e[name].copy_(t))
    with pytest.raises(reloom.Error, match=r"reaches the engine's head\.weight"):
        hold(engine, weights(table=(4,)))
    engine.model["head"].weight = torch.nn.Parameter(engine["table"].data, requires_grad=False)
    hold(engine, weights(table=(4,)))


@pytest.mark.parametrize("dtype", [BF16, F32, FP8, torch.int32])
def test_a_gpus_route_gives_the_same_digests(monkeypatch, dtype):
    tensor = (torch.randn(5, 6, 70) * 9).to(dtype).permute(2, 0, 1)[3:, :, 1:]
    expected = digesting.digest_whole(tensor), digesting.seal(tensor)
    monkeypatch.setattr(_kernels, "on_host", lambda device: False)
    monkeypatch.setattr(_batches, "_passes", lambda *_: False)
    monkeypatch.setattr(digesting, "_BAND_VALUES", 100)
    assert (digesting.digest_whole(tensor), digesting.seal(tensor)) == expected
