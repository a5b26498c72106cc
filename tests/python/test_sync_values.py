"""What an engine would hold after an update: finite, current, and how much of an adapter."""

import math
import random
import shutil

import peft
import pytest
import torch

import reloom
from judges import folders, mxfp4
from judges.hf_models import load_model
from judges.tensors import edit_config, read_tensors
from reloom.sync import SGLang

NORM = "model.norm.weight"


@pytest.fixture
def qwen(generations):
    return generations("qwen3-moe")


def planted(source, folder, name, value, place=-1):
    tensor = read_tensors(source)[name].clone()
    tensor.view(-1)[place % tensor.numel()] = value
    folders.edit_tensors(folders.copy(source, folder), {name: tensor})
    return folder


def assert_refused(engine, source, naming, **options):
    """A folder goes by both routes."""
    client, is_open = SGLang(engine.url, **options), isinstance(source, reloom.Weights)
    with pytest.raises(reloom.Error, match=f"nothing was sent: .*{naming}"):
        client.update(source if is_open else reloom.open(source), "bad")
    if not is_open:
        with pytest.raises(reloom.Error, match=f"nothing was sent: .*{naming}"):
            client.update_from_disk(source, "bad")
    assert "/pause_generation" not in engine.calls
    assert engine.status == ("running", "default")


def adapter_for(model, folder, size):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
    generator = torch.Generator().manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = torch.randn(parameter.shape, generator=generator) * size
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe"])
def test_one_bad_value_anywhere_is_refused(start_engine, generations, name, tmp_path):
    first, second, _ = generations(name)
    engine, draw = start_engine(first), random.Random(0)
    for number, tensor in enumerate(draw.sample(sorted(read_tensors(second)), 9)):
        value = [math.nan, math.inf, -math.inf][number % 3]
        folder = planted(second, tmp_path / str(number), tensor, value, draw.getrandbits(30))
        assert_refused(engine, folder, f"{tensor} holds NaN or infinity")
    assert engine.holds(first)


def test_a_patched_checkpoint_is_sent(start_engine, qwen, tmp_path):
    engine, patch = start_engine(qwen[0]), reloom.diff(qwen[0], qwen[1], tmp_path / "patch").path
    SGLang(engine.url).update(reloom.open(qwen[0], patch=patch), "patched")
    assert engine.holds(qwen[1])


def test_nan_is_found_in_every_kind_of_source(start_engine, qwen, tmp_path):
    engine, model = start_engine(qwen[0]), load_model(qwen[1])
    bad = planted(qwen[1], tmp_path / "bad", NORM, math.nan)
    reloom.convert(bad, tmp_path / "megatron", "megatron")
    assert_refused(engine, reloom.open(tmp_path / "megatron"), NORM, dtype="bf16")
    assert_refused(engine, reloom.open(load_model(bad)), NORM)
    adapter_for(model, tmp_path / "adapter", size=1e20)  # Finite factors, whose product is not.
    assert_refused(engine, reloom.open(qwen[1], lora=tmp_path / "adapter"), "(NaN|finite)")


@pytest.mark.parametrize("scale", [254, 255])
def test_mxfp4_scales_that_decode_to_no_number_are_refused(start_engine, tmp_path, scale):
    packed = mxfp4.save_mxfp4(tmp_path / "packed", "gpt-oss-square")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    engine = start_engine(packed, moe_runner_backend="deep_gemm")
    assert_refused(
        engine, planted(packed, tmp_path / "bad", name, scale), name.removesuffix("_scales")
    )


def test_a_value_must_fit_the_engines_dtype(start_engine, qwen, tmp_path):
    wide = reloom.convert(qwen[1], tmp_path / "wide", "hf", dtype="f32").path
    large = planted(wide, tmp_path / "large", NORM, -65520.0)
    assert_refused(start_engine(qwen[0], dtype="float16"), large, "65520.*engine's f16")
    huge = planted(wide, tmp_path / "huge", NORM, 3.4e38)
    engine = start_engine(qwen[0], dtype="bfloat16")
    assert_refused(engine, huge, "engine's bf16")
    assert_refused(engine, reloom.open(large), "f16", dtype="f16")
    SGLang(engine.url).update_from_disk(large, "fits")
    assert engine.status == ("running", "fits")

    # Left to choose, SGLang serves an f32 checkpoint in f16.
    assert_refused(start_engine(wide, dtype="auto"), large, "engine's f16")
    edit_config(half := folders.copy(qwen[0], tmp_path / "half"), dtype="bfloat16")
    SGLang(start_engine(half, dtype="auto").url).update_from_disk(large)


def test_an_open_model_is_sent_as_it_is_now(start_engine, qwen):
    engine, model = start_engine(qwen[0]), load_model(qwen[0])
    # Opening copies such a tensor, as it does any on a GPU.
    head = model.lm_head.weight
    head.data = head.data.T.contiguous().T
    weights = reloom.open(model)
    model.load_state_dict(load_model(qwen[1]).state_dict())
    with SGLang(engine.url) as client:
        client.update(weights)
    assert engine.holds(qwen[1])


def test_an_adapter_is_sent_with_the_share_that_survives(start_engine, qwen, tmp_path, caplog):
    base = reloom.convert(qwen[0], tmp_path / "base", "hf", dtype="bf16").path
    before = load_model(base).state_dict()
    merged = adapter_for(load_model(base), tmp_path / "adapter", 0.005).merge_and_unload()
    changes = [(tensor, before[name]) for name, tensor in merged.state_dict().items()]
    along = sum(((new.bfloat16() - old) * (new - old)).sum() for new, old in changes)
    share = (along / sum((new - old).square().sum() for new, old in changes)).item()
    assert 0.1 < share < 0.8
    weights = reloom.open(base, lora=tmp_path / "adapter")
    for served, sent, expected in [
        ("bfloat16", None, share),
        ("bfloat16", "f32", share),
        ("float32", "bf16", share),
        ("float32", None, 1),
    ]:
        caplog.clear()
        engine = start_engine(base, dtype=served)
        with SGLang(engine.url, dtype=sent) as client:
            assert client.update(weights, 1).survived == pytest.approx(expected, abs=0.03)
            assert client.update(reloom.open(base)).survived is None
        assert engine.status == ("running", "1")
        assert len(caplog.records) == (expected < 0.9)


def test_engines_are_not_told_to_load_a_folder_without_its_adapter(start_engine, qwen, tmp_path):
    adapter_for(load_model(qwen[1]), tmp_path / "adapter", 0.1)
    folder = folders.copy(qwen[1], tmp_path / "both")
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    engine = start_engine(qwen[0])
    with pytest.raises(reloom.Error, match="adapter"):
        SGLang(engine.url).update_from_disk(folder)
    assert "/pause_generation" not in engine.calls


def test_a_check_without_digests_verifies_nothing_and_notices_a_lost_update(
    start_engine, qwen, tmp_path, caplog
):
    name = "model.layers.0.self_attn.o_proj.weight"
    stepped = folders.copy(qwen[0], tmp_path / "stepped")
    folders.edit_tensors(stepped, {name: read_tensors(stepped)[name] * 1.05})
    sound, deaf = (start_engine(qwen[0], dtype="bfloat16") for _ in range(2))
    deaf.post("/_drop_updates")
    [report] = SGLang(deaf.url).check(reloom.open(stepped))
    assert report.mean_abs < 0.1 and not report.verified and not report.proved
    assert "cannot tell that from stale" in caplog.text
    with SGLang([sound.url, deaf.url]) as client:
        for _ in range(2):  # The same weights again are no sign of staleness.
            assert client.update(reloom.open(qwen[0])).proved == {}
            client.check(reloom.open(qwen[0]))
        client.update(reloom.open(stepped))
        with pytest.raises(reloom.Error, match=f"weights: {deaf.url} answered bit for bit"):
            client.check(reloom.open(stepped))
