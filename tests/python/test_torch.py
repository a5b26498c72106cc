"""reloom.torch, judged by transformers and torch autograd on decoded weights."""

import copy
import json
import pickle
import random
import shutil

import pytest
import torch
import transformers

import reloom
import reloom.torch
from judges import folders
from judges.hf_models import MODELS, TOLERANCE, load_model, make_reference, stored_reference
from judges.mxfp4 import save_mxfp4
from judges.tensors import assert_same_bits, read_tensors
from reloom.torch import PackedExperts, PackedTensor
from reloom.torch._experts import add_hook_points
from reloom.torch._source import keeps_packed

# A checkpoint, and the folder of it that transformers can read.
SOURCES = {
    "mxfp4": ("hf/gpt-oss-mxfp4", "hf/gpt-oss-mxfp4"),
    "mxfp4-square": ("hf/gpt-oss-mxfp4-square", "hf/gpt-oss-mxfp4-square"),
    "original": ("hf/gpt-oss-original", "hf/gpt-oss-mxfp4"),
    "bf16": ("hf/gpt-oss-mxfp4/expected", "hf/gpt-oss-mxfp4"),
    "qwen": ("hf/qwen3-moe", "hf/qwen3-moe"),
    "megatron": ("megatron/gptoss_h2i_tp2/megatron", "megatron/gptoss_h2i_tp2/hf"),
    "megatron-etp": (
        "megatron/qwen3moe_tp2_pp2_ep2/megatron",
        "megatron/qwen3moe_tp2_pp2_ep2/hf",
    ),
}
IDS = torch.randint(90, (2, 19), generator=torch.Generator().manual_seed(0))


def load(fixtures, name, **options):
    path, twin = (fixtures / part for part in SOURCES[name])
    config = twin if name.startswith("megatron") else None
    return reloom.torch.load(path, config=config, **{"dtype": torch.float32} | options)


def judge(fixtures, name):
    return load_model(fixtures / SOURCES[name][1])


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def assert_close(found, expected):
    assert expected.abs().max() > 0
    assert (found - expected).abs().max() < TOLERANCE * max(expected.abs().max(), 1)


@pytest.mark.parametrize("experts", ["packed", "decoded"])
@pytest.mark.parametrize("name", SOURCES)
def test_logits_and_gradients_are_transformers(fixtures, name, experts):
    ours, theirs = load(fixtures, name, experts=experts), judge(fixtures, name)
    assert type(ours) is type(theirs) and not ours.training
    assert isinstance(experts_of(ours), PackedExperts) == (experts == "packed")
    results = [model(IDS, labels=IDS) for model in (ours, theirs)]
    assert (results[0].logits - results[1].logits).abs().max() < TOLERANCE
    for result in results:
        result.loss.backward()
    for key, parameter in theirs.named_parameters():
        if experts == "decoded" or ".experts." not in key:
            assert_close(ours.get_parameter(key).grad, parameter.grad)
    assert any(p.requires_grad for p in experts_of(ours).parameters()) == (experts == "decoded")


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "gpt-oss-mxfp4-square", "qwen3-moe"])
def test_the_fixtures_reference_logits(fixtures, name):
    folder = fixtures / "hf" / name
    reference = stored_reference(folder, folder / "logits.safetensors")
    model = reloom.torch.load(folder, dtype="f32", experts="packed")
    assert (model(reference.input_ids).logits - reference.logits).abs().max() < TOLERANCE


@pytest.mark.parametrize("name", ["llama-biased-tied", "qwen2", "qwen3-moe-half"])
def test_dense_and_tied_models(tmp_path, name):
    reference = make_reference(tmp_path, name)
    model = reloom.torch.load(tmp_path, dtype="f32", experts="packed")
    assert (model(reference.input_ids).logits - reference.logits).abs().max() < TOLERANCE
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert tied == MODELS[name]["tie_word_embeddings"]


@pytest.mark.parametrize("encoding", ["mxfp4", "bf16", "f16", "f32"])
def test_gradients_of_inputs_and_routing_weights_over_several_bands(tmp_path, encoding):
    sizes = {"hidden_size": 288, "intermediate_size": 544, "num_hidden_layers": 1}
    source = folder = save_mxfp4(tmp_path / "packed", "gpt-oss", **sizes)
    if encoding != "mxfp4":
        source = reloom.convert(folder, tmp_path / "plain", "hf", dtype=encoding).path
    ours = experts_of(reloom.torch.load(source, dtype="f32", experts="packed"))
    theirs = experts_of(load_model(folder))
    generator = torch.Generator().manual_seed(0)
    states = (torch.randn(23, 288, generator=generator) / 8).requires_grad_()
    shares = torch.rand(23, 2, generator=generator).requires_grad_()
    chosen = torch.rand(23, 4, generator=generator).topk(2).indices
    probe = torch.randn(23, 288, generator=generator)

    def derivatives(experts):
        out = experts(states, chosen, shares)
        first = torch.autograd.grad(out, (states, shares), probe, create_graph=True)
        return out, *first, *torch.autograd.grad(first[0].square().sum(), states)

    for found, expected in zip(derivatives(ours), derivatives(theirs), strict=True):
        assert_close(found, expected)
    assert_close(
        experts_of(reloom.torch.load(source, experts="packed")).down_proj[3], theirs.down_proj[3]
    )
    assert torch.equal(ours.gate_up_proj.decode(), theirs.gate_up_proj)


def test_the_default_follows_the_encoding(fixtures):
    assert isinstance(experts_of(load(fixtures, "mxfp4")), PackedExperts)
    assert experts_of(load(fixtures, "qwen")).down_proj.requires_grad
    model = load(fixtures, "mxfp4", dtype=None)
    assert model.dtype == experts_of(model).down_proj[0].dtype == torch.bfloat16
    assert model(IDS).logits.dtype == torch.bfloat16
    assert experts_of(model.float()).down_proj[0].dtype == torch.float32


def random_index(chance, size):
    def bound():
        return chance.choice([None, chance.randrange(-size - 2, size + 3)])

    return chance.choice(
        [
            chance.randrange(-size, size),
            torch.tensor(chance.randrange(size)),
            slice(None),
            slice(bound(), bound(), chance.choice([None, 1, 2, 2, 3, 33])),
            slice(chance.randrange(2), None, 2),
            [chance.randrange(-size, size) for _ in range(3)],
            torch.randperm(size, generator=torch.Generator().manual_seed(size)) < 3,
        ]
    )


@pytest.mark.parametrize("name", ["mxfp4", "bf16", "qwen", "megatron-etp"])
def test_slices_equal_the_decoded_tensors(fixtures, name):
    ours = experts_of(load(fixtures, name, experts="packed"))
    theirs, chance = experts_of(judge(fixtures, name)), random.Random(name)
    for _ in range(150):
        matrix = chance.choice(["gate_up_proj", "down_proj"])
        packed, plain = getattr(ours, matrix), getattr(theirs, matrix)
        key = [random_index(chance, size) for size in plain.shape]
        start = chance.randrange(4)
        key[start : chance.randrange(start, 4)] = chance.choice([[...], [..., None]])
        found, expected = packed[tuple(key)], plain[tuple(key)]
        assert found.shape == expected.shape and torch.equal(found, expected), key


def test_a_packed_tensor_acts_as_a_frozen_tensor(fixtures):
    packed = experts_of(load(fixtures, "mxfp4")).gate_up_proj
    plain = experts_of(judge(fixtures, "mxfp4")).gate_up_proj
    assert isinstance(packed, PackedTensor)
    assert (packed.shape, packed.size(-1), len(packed)) == (plain.shape, 192, 4)
    assert torch.equal(torch.stack(list(packed)), plain)
    assert torch.equal(packed[plain[..., 0] > 0], plain[plain[..., 0] > 0])
    assert torch.equal(torch.ones(64) @ packed, torch.ones(64) @ plain)
    for key in [4, (0, 0, 0, 0), (0, -65), [1, 9], 0.5]:
        with pytest.raises(IndexError):
            packed[key]
    with pytest.raises(reloom.Error, match="frozen"):
        packed[0] = 0
    for edit in [
        lambda: torch.nn.init.normal_(packed),
        lambda: packed[0].zero_(),
        lambda: packed[0].data.T.__imul__(0),
        lambda: packed[0][:, 3].__setitem__(..., 0),
    ]:
        with pytest.raises(reloom.Error, match="frozen"):
            edit()
    assert not packed[0].clone().zero_().any() and type(packed[0] * 2) is torch.Tensor
    assert not keeps_packed(reloom.open(fixtures / "hf/gpt-oss-mxfp4"), "auto", 0)


def test_a_hook_may_not_change_the_rows(fixtures):
    model = load(fixtures, "mxfp4")
    experts_of(model)[0].hook_post.register_forward_hook(lambda _, __, out: out[1:])
    experts_of(model)[1].hook_post.register_forward_hook(
        lambda _, __, out: torch.cat([out, out[:1]])
    )
    with pytest.raises(reloom.Error, match="hook_post of expert 0"):
        model(IDS)


def test_moved_layers_are_not_saved_with_other_experts(fixtures, opaque):
    for model in (load(fixtures, "mxfp4"), opaque):
        first, second = model.model.layers[:2]
        first.mlp, second.mlp = second.mlp, first.mlp
        with pytest.raises(reloom.Error, match=r"layers\.0\.mlp\.experts"):
            reloom.open(model)


@pytest.mark.parametrize("experts", ["packed", "decoded"])
@pytest.mark.parametrize("name", ["mxfp4", "qwen"])
def test_hooks_read_and_replace_one_experts_activations(fixtures, name, experts):
    ours, theirs = load(fixtures, name, experts=experts), judge(fixtures, name)
    add_hook_points(ours)
    expert, plain, seen = experts_of(ours)[1], experts_of(theirs), {}
    plain.register_forward_pre_hook(lambda _, args: seen.update(states=args[0], chosen=args[1]))
    for hook in ("hook_gate", "hook_pre", "hook_post", "hook_out"):
        getattr(expert, hook).register_forward_hook(
            lambda _, __, out, hook=hook: seen.update({hook: out.clone()})
        )
    ours(IDS), theirs(IDS)
    tokens = torch.where(seen["chosen"].T == 1)[1]
    assert len(tokens) and torch.equal(expert.tokens, tokens)
    if name == "qwen":
        gate, up = (seen["states"][tokens] @ plain.gate_up_proj[1].T).chunk(2, -1)
        out = seen["hook_post"] @ plain.down_proj[1].T
    else:
        both = seen["states"][tokens] @ plain.gate_up_proj[1] + plain.gate_up_proj_bias[1]
        gate, up = both[:, ::2], both[:, 1::2]
        out = seen["hook_post"] @ plain.down_proj[1] + plain.down_proj_bias[1]
    for hook, expected in [("hook_gate", gate), ("hook_pre", up), ("hook_out", out)]:
        assert_close(seen[hook], expected)

    before = theirs(IDS).logits
    expert.hook_post.register_forward_hook(lambda _, __, out: out.mul_(3))
    plain.down_proj.data[1] *= 3
    after = theirs(IDS).logits
    assert (after - before).abs().max() > 100 * TOLERANCE
    assert_close(ours(IDS).logits, after)


def test_generation_layers_and_device_map(fixtures, tmp_path):
    folder = folders.copy(fixtures / "hf/gpt-oss-mxfp4", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 5}))
    ours, theirs = reloom.torch.load(folder, dtype="f32", device_map="auto"), load_model(folder)
    assert ours.generate(IDS).shape == (2, 24)
    assert torch.equal(ours.generate(IDS), theirs.generate(IDS))
    del theirs.model.layers[3:]
    places = {"model": "cpu", "lm_head": "cpu"}
    short = reloom.torch.load(folder, dtype="f32", n_layers=3, device_map=places)
    assert_close(short(IDS).logits, theirs(IDS).logits)
    assert_close(reloom.open(short).logits(IDS), theirs(IDS).logits)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"experts": "lazy"}, "auto, packed or decoded"),
        ({"dtype": torch.int8}, "bf16, f16 or f32"),
        ({"n_layers": 5}, "the model has 4"),
        ({"device_map": {"model": "cpu"}}, "no device for lm_head"),
        ({"device_map": {"": "disk"}}, "packed"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
    ],
)
def test_bad_options(fixtures, options, words):
    with pytest.raises(reloom.Error, match=words):
        load(fixtures, "mxfp4", **options)


def test_a_model_outlives_its_files_but_not_a_rewrite_of_them(fixtures, tmp_path):
    kept, rewritten = (folders.copy(fixtures / "hf/gpt-oss-mxfp4", tmp_path / n) for n in "ab")
    first, second = reloom.torch.load(kept), reloom.torch.load(rewritten)
    expected = first(IDS).logits
    shutil.rmtree(kept)
    assert torch.equal(copy.deepcopy(first)(IDS).logits, expected)
    for file in rewritten.glob("*.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(reloom.Error, match="overwritten"):
        second(IDS)
    with pytest.raises(reloom.Error, match="pickled"):
        pickle.dumps(experts_of(first))


def test_a_damaged_record_stops_the_forward_pass(fixtures, tmp_path):
    source = fixtures / "hf/qwen3-moe"
    folder = reloom.convert(source, tmp_path / "ckpt", "megatron").path
    row = read_tensors(source)["model.layers.3.mlp.experts.1.down_proj.weight"][0]
    wanted = row.view(torch.uint8).numpy().tobytes()
    (file,) = [file for file in folder.rglob("*.distcp") if wanted in file.read_bytes()]
    file.write_bytes(file.read_bytes().replace(wanted, wanted[::-1]))
    model = reloom.torch.load(folder, experts="packed")
    for _ in range(2):
        with pytest.raises(reloom.Error, match="CRC"):
            model(IDS)


def test_save_pretrained_keeps_packed_experts(fixtures, tmp_path):
    model = copy.deepcopy(load(fixtures, "mxfp4", dtype=None))
    model.model.norm.weight.data += 1
    model.generation_config.eos_token_id = [7, 9]
    model.save_pretrained(tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [7, 9]
    expected = read_tensors(fixtures / "hf/gpt-oss-mxfp4")
    expected["model.norm.weight"] += 1
    assert_same_bits(tmp_path / "out", expected)


@pytest.mark.parametrize("name", ["gpt-oss-square", "qwen3-moe-mixed", "qwen3-tied"])
def test_a_plain_model_opens_like_its_checkpoint(tmp_path, name):
    make_reference(tmp_path / "saved", name)
    reloom.convert(load_model(tmp_path / "saved"), tmp_path / "out", "hf", dtype="bf16")
    assert_same_bits(tmp_path / "out", tmp_path / "saved")


class Swizzled:
    """As triton's tensors are: no torch tensor, and not subscriptable."""


@pytest.fixture(params=["bytes", "objects"])
def opaque(request, fixtures):
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    model = judge(fixtures, "mxfp4")
    model.config.quantization_config = transformers.Mxfp4Config()
    for layer in model.model.layers:
        experts = Mxfp4GptOssExperts(model.config)
        experts.gate_up_proj_bias = layer.mlp.experts.gate_up_proj_bias
        experts.down_proj_bias = layer.mlp.experts.down_proj_bias
        if request.param == "objects":
            del experts.gate_up_proj, experts.down_proj
            experts.gate_up_proj = experts.down_proj = Swizzled()
        layer.mlp.experts = experts
    return model


def test_opaque_experts_are_read_from_the_checkpoint_and_edits_are_kept(fixtures, opaque, tmp_path):
    theirs = judge(fixtures, "mxfp4")
    for model in (opaque, theirs):
        model.lm_head.weight.data *= 2
    assert_close(reloom.torch.load(opaque)(IDS).logits, theirs(IDS).logits)
    reloom.convert(opaque, tmp_path / "out", "hf")
    assert_close(load_model(tmp_path / "out")(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("path", ["", "absent", "hf/gpt-oss-mxfp4-square", "hf/qwen3-moe"])
def test_opaque_experts_without_their_checkpoint_name_mxfp4(fixtures, opaque, path):
    opaque.config.name_or_path = path and str(fixtures / path)
    for call in (reloom.open, reloom.torch.load, reloom.verify):
        with pytest.raises(reloom.Error, match=r"MXFP4.*dequantize=True"):
            call(opaque)
