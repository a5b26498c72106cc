"""A LiveModel gives the weights as they are now, and only if they are finite and plain."""

import math
import random

import pytest
import torch

import reloom
from judges.fsdp_jobs import train
from judges.hf_models import MODELS, load_model, make_reference
from judges.plain_ranks import launch, random_state
from judges.tensors import assert_same_bits
from reloom.distributed import LiveModel
from test_survival import Adapter

CONFIG = MODELS["gpt-oss"]
ONE_RANK = reloom.MegatronParallel()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("guards")
    return make_reference(home / "model", "gpt-oss", num_hidden_layers=2).folder


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def partly_copied(model):
    return model.state_dict() | {"lm_head.weight": model.lm_head.weight.detach().clone()}


@torch.no_grad()
def negate(model):
    for parameter in model.parameters():
        parameter.neg_()


def negate_data(model):
    for parameter in model.parameters():
        parameter.data.neg_()


def move(model):
    for parameter in model.parameters():
        parameter.data = -parameter.data


def replace(model):
    model.load_state_dict({name: -t for name, t in model.state_dict().items()}, assign=True)


def replace_a_module(model):
    model.lm_head = torch.nn.Linear(*reversed(model.lm_head.weight.shape), bias=False)


def step(model):
    train(model, 0, steps=1)


CHANGES = [step, negate, negate_data, move, replace, replace_a_module]
# How each is made, and the changes that it follows. It must refuse after the others.
FORMS = {
    "module": (lambda model: model, CHANGES),
    "function": (lambda model: lambda: copy_of(model), CHANGES),
    "parameters": (lambda model: dict(model.named_parameters()), CHANGES[:4]),
    "state dict": (lambda model: model.state_dict(), CHANGES[:3]),
    "copies": (copy_of, []),
    "list of copies": (lambda model: [copy_of(model)], []),
    "some copies": (partly_copied, []),
}


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
@pytest.mark.parametrize("form", FORMS)
def test_an_export_is_current_or_refused(folder, tmp_path, form, change):
    model, (make, followed) = load_model(folder), FORMS[form]
    live = LiveModel(make(model), model.config)
    for _ in range(2):  # With no training, nothing is stale.
        assert_same_bits(dict(live.tensors()), model.state_dict())
    change(model)
    if change in followed:
        assert_same_bits(dict(live.tensors()), model.state_dict())
        return
    for call in (lambda: next(live.tensors()), lambda: live.save(tmp_path / "x"), live.fingerprint):
        with pytest.raises(reloom.Error, match=r"the dict is stale.*a function"):
            call()
    assert not any(tmp_path.iterdir())


def test_a_dict_or_a_list_may_be_renewed(folder):
    model = load_model(folder)
    state, chunks = copy_of(model), [model.state_dict()]
    both = LiveModel(state, model.config), LiveModel(chunks, model.config)
    for change in (step, move, step):
        change(model)
        chunks[0] = model.state_dict()
        for name, tensor in state.items():
            tensor.copy_(chunks[0][name])
        for live in both:
            assert_same_bits(dict(live.tensors()), model.state_dict())


def test_copies_that_are_still_right_are_not_stale(folder):
    model, receiver = load_model(folder), load_model(folder)
    negate(receiver)
    live = LiveModel(copy_of(model), model.config)
    receiver.load_state_dict(dict(live.tensors()))
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.0).step()
    assert_same_bits(dict(live.tensors(dtype="keep")), model.state_dict())

    model.zero_grad()
    model.lm_head.requires_grad_(False)
    live = LiveModel(partly_copied(model), model.config)
    step(model)
    assert_same_bits(dict(live.tensors()), model.state_dict())
    model.lm_head.weight[7, 7] += 1
    with pytest.raises(reloom.Error, match="stale"):
        live.fingerprint()


def test_a_load_is_not_lost_in_copies_nor_taken_for_training(folder):
    model = load_model(folder)
    negate(model)
    for given in (lambda: copy_of(model), partly_copied(model)):
        with pytest.raises(reloom.Error, match="a load would not reach the model"):
            LiveModel(given, model.config).load(folder)
    live = LiveModel(copy_of(model), model.config)
    live.load(folder)
    step(model)
    with pytest.raises(reloom.Error, match="stale"):
        live.fingerprint()
    LiveModel(model.state_dict, model.config).load(folder)
    assert_same_bits(model.state_dict(), load_model(folder).state_dict())


def test_a_step_during_an_export_is_an_error(folder):
    model = load_model(folder)
    tensors = LiveModel(model).tensors(bucket_size=100_000)
    next(tensors)
    negate_data(model)
    with pytest.raises(reloom.Error, match="changed during the export"):
        list(tensors)


def test_a_load_that_would_round_an_adapter_away_is_refused(folder, tmp_path):
    merged = reloom.open(folder, lora=Adapter(folder, 1e-3).save(tmp_path / "adapter"))
    live = LiveModel(load_model(folder).bfloat16())
    with pytest.raises(reloom.Error, match="Load it into an f32 model"):
        live.load(merged)
    assert live.fingerprint() == reloom.open(folder).fingerprint()
    model = load_model(folder)
    LiveModel(model).load(merged)
    assert_same_bits(model.state_dict(), dict(merged.tensors(dtype="f32")))


def test_fsdp1_and_sharding_after_the_dict_was_made(folder):
    ranks = launch("judges.fsdp_jobs:run", 2, cases={"": ("flatten_and_train", {"folder": folder})})
    for rank in ranks:
        found = rank[""]
        assert "lambda: get_model_state_dict" in found["module"]
        assert "is stale" in found["snapshot"] and "is stale" in found["sharded later"]
        assert found["sharded first"] is None
        assert_same_bits(found["exported"], found["trained"])
        assert not torch.equal(
            found["trained"]["lm_head.weight"], load_model(folder).lm_head.weight
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_one_non_finite_value_anywhere(tmp_path, dtype):
    state = {name: t.to(dtype) for name, t in random_state(CONFIG, ONE_RANK, 0, 1).items()}
    live, chance = LiveModel(state, CONFIG), random.Random(0)
    for name in chance.sample(sorted(state), 20):
        flat = state[name].view(-1)
        index = chance.choice([0, -1, chance.randrange(len(flat))])
        flat[index] = chance.choice([math.nan, math.inf, -math.inf])
        for call in (lambda: next(live.tensors("sglang")), lambda: live.save(tmp_path / "out")):
            with pytest.raises(reloom.Error, match=rf"NaN or infinite values \(in {name} on"):
                call()
        assert live.fingerprint() == reloom.from_megatron_ranks([state], CONFIG).fingerprint()
        flat[index] = 0
    assert not any(tmp_path.iterdir())


def test_padding_may_hold_anything_and_the_largest_values_pass():
    state = {name: t.float() for name, t in random_state(CONFIG, ONE_RANK, 0, 1).items()}
    head = state["output_layer.weight"]
    state["output_layer.weight"] = torch.cat([head, torch.full_like(head[:24], math.nan)])
    live = LiveModel(state, CONFIG)
    for name, dtype in [("f16", torch.float16), ("bf16", torch.bfloat16)]:
        largest = torch.tensor(torch.finfo(dtype).max)
        below = largest.to(dtype).nextafter(torch.zeros((), dtype=dtype)).float()
        tie = largest + (largest - below) / 2
        state["output_layer.weight"][0, 0] = -tie.nextafter(largest)
        assert dict(live.tensors(dtype=name))["lm_head.weight"][0, 0] == -largest
        state["output_layer.weight"][0, 0] = -tie
        with pytest.raises(reloom.Error, match=f"head holds values too large for {name}"):
            next(live.tensors(dtype=name))


def test_rows_that_padding_does_not_explain_may_be_tokens():
    state = random_state(CONFIG | {"vocab_size": 110}, ONE_RANK, 0, 1)
    for make in (LiveModel, lambda one, config: reloom.from_megatron_ranks([one], config)):
        with pytest.raises(reloom.Error, match="has 110 rows, but vocab_size is 104"):
            make(state, CONFIG)
        head = dict(make(state, CONFIG | {"padded_vocab_size": 110}).tensors())["lm_head.weight"]
        assert torch.equal(head, state["output_layer.weight"][:104])


class GroupedTensor(torch.Tensor):
    """Like Transformer Engine's, it states a dtype and keeps its bytes in another tensor."""

    @staticmethod
    def __new__(cls, values, quantizer):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        self.quantizer = quantizer
        self.rowwise_data = values.view(-1).to(torch.uint8 if quantizer else values.dtype)
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return args[0].rowwise_data if func is torch.ops.aten.view.default else args[0]


def test_grouped_experts_are_taken_only_if_they_are_not_quantized():
    state = random_state(CONFIG, ONE_RANK, 0, 1)
    expected = reloom.from_megatron_ranks([dict(state)], CONFIG)
    name = "decoder.layers.0.mlp.experts.linear_fc1.weight"
    experts = torch.stack([state.pop(f"{name}{n}") for n in range(CONFIG["num_local_experts"])])
    live = LiveModel(state | {name: GroupedTensor(experts, None)}, CONFIG)
    assert_same_bits(dict(live.tensors()), dict(expected.tensors()))
    state[name] = GroupedTensor(experts, "mxfp8")
    for make in (LiveModel, lambda one, config: reloom.from_megatron_ranks([one], config)):
        with pytest.raises(reloom.Error, match="is a quantized GroupedTensor"):
            make(state, CONFIG)
