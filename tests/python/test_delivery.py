"""Plans for sending shards straight to an engine's workers, against the bytes of converting."""

import collections
import json
from random import Random

import pytest
import torch

import reloom
from judges import deliveries, encodings, releases
from judges.deliveries import RESOURCES, assert_delivers, cut_at_random, in_megatron
from judges.tensors import read_tensors
from reloom import _core
from reloom._form import Form
from reloom._weights import core_of


@pytest.fixture(scope="module")
def plain(run, tmp_path_factory):
    return releases.sampled(run, tmp_path_factory.mktemp("delivery"))


def check(folder, trainer, random, **options):
    """Without a trainer, from the checkpoint itself."""
    weights, target = reloom.open(folder), Form("vllm", **options).target()
    if trainer is None:
        delivery = _core.Delivery.of_checkpoint(core_of(weights), target, RESOURCES)
    else:
        delivery = trainer.delivery(target)
    return assert_delivers(delivery, dict(weights.tensors("vllm", **options)), random, trainer)


def whole_plan(trainer, bucket_size=1 << 20, **options):
    delivery = trainer.delivery(Form("vllm", **options).target())
    return delivery, _core.DeliveryPlan(delivery, trainer.holders, [], [], bucket_size)


@pytest.mark.parametrize("quant", ["none", *encodings.WRITTEN])
def test_random_shards_give_random_shares_the_converted_bytes(plain, quant):
    random = Random(quant)
    check(plain, cut_at_random(plain, random), random, quant=quant)


@pytest.mark.parametrize("quant", ["none", "fp8-block", "fp8-channel", "nvfp4"])
def test_megatron_ranks_do_too(plain, quant):
    trainer = in_megatron(plain, 4, tp=2, pp=2, ep=2, etp=1)
    check(plain, trainer, Random(quant), quant=quant, dtype="f16")


@pytest.mark.parametrize("quant", ["fp8-block", "fp8-tensor", "int4:group=64,asymmetric", "nvfp4"])
def test_a_release_is_followed(plain, quant, tmp_path):
    release = releases.quantized(plain, tmp_path / "release", quant)
    tensors = read_tensors(releases.decoded(release, tmp_path / "start"))
    # Some blocks change, and one value outgrows the scale that q, k and v may share.
    for tensor in tensors.values():
        tensor.view(-1)[::997] *= 1.5
    tensors["model.layers.0.self_attn.k_proj.weight"][-1, -1] = 4096
    trained = releases.changed(tmp_path / "start", tmp_path / "trained", tensors)
    random = Random(quant)
    for trainer in (cut_at_random(trained, random), None):
        check(trained, trainer, random, like=reloom.open(release))


def test_what_a_trainer_only_rounded_is_the_release_again(plain, tmp_path):
    tensors = {n: t.float() * 1.001 for n, t in read_tensors(plain).items() if "gate" in n}
    release = releases.changed(plain, tmp_path / "release", tensors)
    trained = releases.changed(plain, tmp_path / "a", {n: t.bfloat16() for n, t in tensors.items()})
    random = Random(0)
    check(trained, cut_at_random(trained, random), random, like=reloom.open(release))


@pytest.mark.parametrize("encoding", ["fp8-block", "nvfp4", "int4:group=32", "gptq"])
def test_a_checkpoint_is_sent_as_it_is_or_encoded(plain, encoding, tmp_path):
    folder = encodings.encode(plain, tmp_path / "model", encoding)
    check(folder, None, Random(encoding), quant="keep")
    check(folder, None, Random(encoding), quant="fp8-tensor")


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("tiny-gpt-oss", {"quant": "none"}),
        ("tiny-gpt-oss", {"quant": "none", "down_proj": "out-in"}),
        ("tiny-gpt-oss", {"quant": "mxfp4"}),
        ("tiny-qwen3.5-moe", {"dtype": "f32"}),
        ("tiny-granite-moe", {"quant": "fp8-channel"}),
        ("tiny-deepseek-v4", {"quant": "none"}),
    ],
)
def test_stacked_interleaved_and_folded_tensors(run, preset, options, tmp_path):
    run("sample", tmp_path / "sample", "--model", preset, "--no-fsync")
    folder = encodings.decode(tmp_path / "sample", tmp_path / "model", "bf16")
    random = Random(preset)
    check(folder, cut_at_random(folder, random), random, **options)


def test_replicas_share_the_sending_and_nothing_moves_between_ranks(plain):
    trainer = in_megatron(plain, 4, replicas=2, tp=2, ep=2)
    _, plan = whole_plan(trainer, 1 << 17)
    sent = collections.Counter()
    for step in range(plan.steps):
        assert not plan.shared_jobs(step)
        for bundle in plan.bundles(step):
            sent[bundle.sender] += bundle.bytes
    assert len(sent) == 8 and max(sent.values()) < 1.1 * sent.total() / 8


def test_a_step_is_whole_layers_with_their_calibrated_scales(plain, tmp_path):
    release = tmp_path / "release"
    reloom.convert(plain, release, "hf", quant="fp8-tensor", fsync=False)
    names = [name for name in read_tensors(release) if name.endswith("weight_scale")]
    scales = {name.replace("weight_scale", "input_scale"): torch.ones(1) for name in names}
    release = releases.changed(release, tmp_path / "calibrated", scales)
    trainer, like = in_megatron(plain, 1), reloom.open(release)
    check(plain, trainer, Random(0), like=like)
    delivery, plan = whole_plan(trainer, 1 << 14, like=like)
    served = [name for name, _, _ in delivery.tensors()]
    assert scales and scales.keys() < set(served)
    steps = [[served[tensor] for tensor in plan.tensors(step)] for step in range(plan.steps)]
    for layer in ("model.layers.0.", "model.layers.1."):
        assert [name for name in served if name.startswith(layer)] in steps
    assert whole_plan(trainer, 1 << 30)[1].steps == 1


@pytest.mark.parametrize("quant", ["fp8-block", "nvfp4"])
def test_a_value_that_cannot_be_encoded_is_named(plain, quant, tmp_path):
    name = "model.layers.1.mlp.experts.1.down_proj.weight"
    tensor = read_tensors(plain)[name]
    tensor[-1, -1] = torch.nan
    trainer = in_megatron(releases.changed(plain, tmp_path / "nan", {name: tensor}), 2, tp=2)
    _, plan = whole_plan(trainer, quant=quant)
    with pytest.raises(reloom.Error, match=r"layers\.1\.experts\.down, expert 1, holds NaN"):
        list(deliveries.parcels_of(plan, trainer.holders, trainer))


def _norm(*boxes, dtype="bf16"):
    return {"model.norm.weight": {"dtype": dtype, "boxes": boxes}}


@pytest.mark.parametrize(
    ("share", "workers", "message"),
    [
        ({"nothing": {}}, [0], "nothing, which is not served"),
        (
            _norm([[0], [64]], [[63], [2]]),
            [0],
            r"model.norm.weight has boxes that overlap at \[63\]",
        ),
        (_norm([[1], [128]]), [0], "does not lie in its shape"),
        (_norm([[-1], [2]]), [0], "does not lie in its shape"),
        (_norm([[0, 0], [1, 1]]), [0], "does not lie in its shape"),
        (_norm([[0]]), [0], "an origin and a shape"),
        (_norm([[0], [1]], dtype="f7"), [0], "f7 is not a supported dtype"),
        ([], [0], "must be a JSON object"),
        (_norm(), [1], "a worker has share 1 of 1"),
        (_norm(), [], "no worker has share 0"),
    ],
)
def test_a_bad_share_is_refused(plain, share, workers, message):
    weights, target = core_of(reloom.open(plain)), Form("vllm").target()
    delivery = _core.Delivery.of_checkpoint(weights, target, RESOURCES)
    with pytest.raises(reloom.Error, match=message):
        _core.DeliveryPlan(delivery, [[0]], [json.dumps(share)], workers, 1 << 20)


def test_buffers_of_other_sizes_are_refused(plain):
    _, plan = whole_plan(in_megatron(plain, 1))
    job, packer = plan.jobs(0, 0)[0], _core.Packer(plan, [])
    values = deliveries.room(job.count, job.dtype)
    [out] = [deliveries.room(parcel.bytes) for parcel in job.parcels]
    for given, outs in [(values[2:], [out]), (None, [out]), (values, [out[2:]]), (values, [])]:
        with pytest.raises(reloom.Error, match="do not have the sizes"):
            packer.pack(job.number, given, outs)
