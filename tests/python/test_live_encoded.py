"""Live models encoded on their own ranks, held to the bytes that converting their files gives."""

import json
import math

import pytest
import torch

import reloom
from judges import folders, megatron_ranks, plain_ranks
from judges.hf_models import MODELS, random_model
from judges.megatron_ranks import Parallel, Spec
from judges.tensors import assert_same_bits, read_config, read_tensors
from reloom import _core
from reloom._form import Form
from reloom._ranks import bytes_of, model_of
from reloom.distributed._outbox import Outbox
from reloom.distributed._route import route_to_all
from reloom.distributed._shards import PlacedShard

# Two ranks hold 48 of attention's 96 columns each, and three hold 54, 54 and 52 of 160 rows. So
# blocks of 32 and of 128, and whole rows, all span ranks.
CONFIG = MODELS["qwen3-moe"] | {
    "hidden_size": 160,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
}
FORMS = [Form("vllm", "bf16"), Form("vllm", "bf16", "fp8-block"), Form("sglang", "bf16", "nvfp4")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`tuned` began as either release. Some of its values moved, and one outgrew its scale."""
    home = tmp_path_factory.mktemp("encoded")
    random_model(CONFIG).save_pretrained(home / "plain")
    for quant in ("fp8-block", "nvfp4"):
        reloom.convert(home / "plain", home / quant, "hf", quant=quant)
        (home / quant / "tokenizer_config.json").write_text('{"pad_token": "x"}')
    reloom.convert(home / "fp8-block", home / "tuned", "hf", quant="none", dtype="bf16")
    (home / "tuned/tokenizer_config.json").unlink()
    tensors = read_tensors(home / "tuned")
    for tensor in tensors.values():
        tensor.view(-1)[:40] *= 1.25
    tensors["model.layers.1.self_attn.k_proj.weight"][-1, -1] = 9
    folders.edit_tensors(home / "tuned", tensors)
    return home


def targets_in(home, trainer):
    some = {"quant": "int8:channel", "quant_only": "*.self_attn.*", "quant_except": ["*.o_proj"]}
    if trainer == "megatron":
        quants, like = ["fp8-block", "fp8-tensor", "int4:group=32,asymmetric"], home / "nvfp4"
    else:
        quants, like = ["fp8-block", "nvfp4"], home / "fp8-block"
    return {q: {"quant": q, "dtype": "bf16"} for q in quants} | {
        "like": {"like": like},
        "some": some,
    }


@pytest.fixture(scope="module", params=["megatron", "fsdp"])
def run(request, home):
    """The ranks' results, the folder that they saved in, and their weights as a checkpoint."""
    (out := home / request.param).mkdir()
    case = {"targets": targets_in(home, request.param), "forms": FORMS, "out": out}
    if request.param == "fsdp":
        ranks = plain_ranks.launch("judges.outbox_jobs:from_fsdp", 3, folder=home / "tuned", **case)
        return (
            ranks,
            out,
            reloom.open(reloom.convert(home / "tuned", out / "f32", "hf", dtype="f32").path),
        )
    case |= {"spec": Spec(CONFIG, per_layer_keys=True, vocab_multiple=128), "twin": home / "tuned"}
    parallel = Parallel(tp=2, pp=2, ep=2)
    [ranks] = megatron_ranks.launch("judges.outbox_jobs:from_megatron", [case], parallel)
    return ranks, out, reloom.open(home / "tuned")


def test_exports_and_saves_have_the_bytes_of_a_conversion(run, home, tmp_path):
    ranks, out, weights = run
    for name, options in targets_in(home, out.name).items():
        expected = weights.save(tmp_path / name, "hf", **options, fsync=False).path
        assert_same_bits(out / name, expected)
        ours, theirs = read_config(out / name), read_config(expected)
        assert ours["quantization_config"] == theirs["quantization_config"]
        for number, rank in enumerate(ranks):
            dst, tensors = rank["encoded"][name]
            assert_same_bits(tensors, expected if dst in (None, number) else {})
    assert json.loads((out / "like/tokenizer_config.json").read_text()) == {"pad_token": "x"}
    assert len(list((out / "fp8-block").glob("*.safetensors"))) == len(ranks)


def assert_parcels_make(parcels, weights, form):
    """Each element is sent once, with the right bytes and digests."""
    expected = dict(weights.tensors(form.layout, dtype=form.dtype, quant=form.quant))
    counts = {name: torch.zeros(tensor.shape) for name, tensor in expected.items()}
    for name, origin, shape, data, digests in parcels:
        box = tuple(slice(at, at + size) for at, size in zip(origin, shape, strict=True))
        whole = expected[name]
        right = bytes_of(whole[box].contiguous())
        assert data.equal(right), name
        dtype = str(whole.dtype).removeprefix("torch.")
        assert set(digests.values()) == {_core.digest_box(right, dtype, whole.shape, origin, shape)}
        counts[name][box] += 1
    assert all(count.eq(1).all() for count in counts.values())


def test_the_outboxes_hold_each_value_once_and_share_the_work(run):
    ranks, _, weights = run
    for number, form in enumerate(FORMS):
        sent = [rank["sent"][number] for rank in ranks]
        assert_parcels_make([parcel for own in sent for parcel in own], weights, form)
        sizes = [sum(len(data) for _, _, _, data, _ in own) for own in sent]
        assert max(sizes) < 0.6 * sum(sizes)


@pytest.mark.parametrize("run", ["fsdp"], indirect=True)
def test_every_rank_gets_the_same_error(run, home):
    first, *others = run[0]
    assert all(rank["errors"] == first["errors"] for rank in others)
    for name, words in {
        "NaN": "layers.0.attention.q holds NaN",
        "NaN, exported": "layers.0.attention.q holds NaN",
        "too large": "layers.0.attention.q holds values too large for f16",
        "step": "rank 1: the model changed during the export",
        "consumer": "rank 2: OSError: the link is down",
        "forms": "but rank 1 called tensors('hf', None, 'mxfp4'",
    }.items():
        assert words in first["errors"][name]
    assert str(home / "fp8-block") in first["release"]


def test_a_checkpoint_has_an_outbox_too(home):
    weights = reloom.open(home / "fp8-block")
    for form in [Form("vllm", quant="keep"), *FORMS]:
        outbox = Outbox(weights, form, 30_000)
        bundles = [bundle for step in outbox.steps(outbox.plan([], [])) for bundle in step]
        parcels = [
            (outbox.tensors[p.plan.tensor][0], p.plan.origin, p.plan.shape, p.data, p.digests)
            for bundle in bundles
            for p in bundle.parcels
        ]
        assert_parcels_make(parcels, weights, form)


@pytest.mark.parametrize(
    ("scale", "words"), [(math.nan, "NaN or infinity"), (1e3, "infinite in the engine's f16")]
)
def test_a_checkpoints_scales_are_checked_by_what_they_decode_to(home, tmp_path, scale, words):
    name = "model.layers.1.self_attn.q_proj.weight"
    scales = read_tensors(home / "fp8-block")[name + "_scale_inv"]
    scales[0, 1] = scale
    folders.edit_tensors(
        folders.copy(home / "fp8-block", tmp_path / "bad"), {name + "_scale_inv": scales}
    )
    outbox = Outbox(reloom.open(tmp_path / "bad"), Form("vllm", quant="keep"), held_in=["f16"])
    with pytest.raises(reloom.Error, match=f"{name}.*{words}"):
        outbox.check()


def test_the_plan_of_a_broadcast_does_not_grow_with_the_ranks():
    config = MODELS["gpt-oss"] | {"num_local_experts": 8}
    model, parallel = model_of(config), reloom.MegatronParallel(pp=2, ep=4)
    counts = set()
    for world in (8, 64, 512):
        shards = {}
        for rank in range(world):
            [place] = parallel._core().places(model, rank, world)
            if (key := (place.layers[0], rank % 4)) not in shards:
                headers = [(name, "bf16", shape) for name, shape in model.megatron_shapes(place)]
                shards[key] = PlacedShard(str(key), model.megatron_shard(place, headers))
            shards[key].holders.append(rank)
        placed = list(shards.values())
        exchange = _core.Exchange(
            model, [(s.label, s.core) for s in placed], Form("hf").target(), 1 << 20
        )
        size = sum(2 * math.prod(shape) for _, _, shape in exchange.tensors())
        for rank in range(0, world, world // 8):
            route = route_to_all(world, exchange, placed, rank, 1 << 20)
            assert all(0.7 * size < each < 1.3 * size for each in route.traffic())
            counts.add(sum(len(bucket.broadcasts) for bucket in route.buckets))
    assert counts == {len(exchange.tensors())}


def test_replicas_share_a_broadcast_and_the_encoding():
    config = MODELS["gpt-oss"] | {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 6,
    }
    ranks = plain_ranks.launch("judges.outbox_jobs:broadcast", 6, config=config)
    parallel = reloom.MegatronParallel(ep=2)
    states = [plain_ranks.random_state(config, parallel, rank, 2) for rank in range(2)]
    expected = dict(reloom.from_megatron_ranks(states, config, parallel).tensors())
    size, encoded = sum(t.nbytes for t in expected.values()), sum(r["encoded"] for r in ranks)
    for rank in ranks:
        assert_same_bits(rank["tensors"], expected)
        # Sent to each in turn, the holder of the first experts would write twice the model.
        assert 0.3 * size < rank["written"] < 1.4 * size
        assert 0.1 * encoded < rank["encoded"] < 0.25 * encoded
