"""What an engine is sent by default, as its config asks, against what `convert` writes."""

import json

import pytest
import torch

import reloom
from judges import folders
from judges.encodings import WRITTEN, encoded, original  # noqa: F401
from judges.engine_stand_in import summary
from judges.tensors import edit_config, read_config, read_tensors
from judges.vllm_stand_in import KIND
from reloom._core import Offer
from reloom.sync import VLLM, SGLang
from test_sync_group import gloo_for_nccl as gloo_for_torchs_nccl  # noqa: F401
from test_sync_vllm import gloo_for_nccl  # noqa: F401

# ruff: noqa: F811
MORE = [
    "fp8-block:block=64x32,pow2",
    "fp8-block:compressed-tensors",
    "fp8-channel:modelopt",
    "int8:activations",
    "int4:channel",
]
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def trained(original, tmp_path_factory):
    """In f32, as a trainer's master weights are, with one row in three moved."""
    tensors = {name: tensor.float() for name, tensor in read_tensors(original).items()}
    for tensor in tensors.values():
        tensor[::3] *= 1.07
    folder = folders.copy(original, tmp_path_factory.mktemp("trained") / "model")
    folders.edit_tensors(folder, tensors)
    return folder


@pytest.fixture
def serving(start_engine, original):
    def serving(folder, **told):
        told = {"model": str(folder), "dtype": "torch.bfloat16"} | told
        engine = start_engine(original, KIND, model_config=told)
        engine.post("/_record")
        return engine

    return serving


def received(engine, source, **options):
    with VLLM(engine.url, **options) as client:
        report = client.update(reloom.open(source))
    assert report.route == "stock" and report.changed is None and report.bytes_sent > 0
    return engine.post("/_record")


def summaries(folder):
    return {name: summary(tensor) for name, tensor in read_tensors(folder).items()}


def written(source, folder, **options):
    return summaries(reloom.convert(source, folder, "hf", fsync=False, **options).path)


def with_settings(source, folder, **changes):
    settings = read_config(source)["quantization_config"] | changes
    edit_config(folders.copy(source, folder), quantization_config=settings)
    return folder


@pytest.mark.parametrize("encoding", [*WRITTEN, *MORE])
def test_the_bytes_are_those_of_convert(serving, trained, encoded, encoding, tmp_path):
    engine = serving(release := encoded(encoding))
    fresh = written(trained, tmp_path / "fresh", dtype="bf16", quant=encoding)
    assert received(engine, trained) == fresh
    like = written(trained, tmp_path / "like", like=release)
    assert received(engine, trained, serves=release) == like
    assert received(engine, release) == summaries(release)
    VLLM(engine.url).update_from_disk(tmp_path / "fresh")
    assert engine.post("/_record") == fresh


@pytest.mark.parametrize("encoding", ["fp8-block", "int4:group=32", "nvfp4:modelopt"])
@pytest.mark.parametrize("plain", ["experts", "self_attn", "o_proj"])
def test_modules_that_the_config_leaves_out_stay_plain(
    serving, original, trained, encoding, plain, tmp_path
):
    options = {"dtype": "bf16", "quant": encoding, "quant_except": plain}
    written(original, tmp_path / "served", **options)
    engine = serving("org/name")
    found = received(engine, trained, serves=tmp_path / "served" / "config.json")
    assert found == written(trained, tmp_path / "expected", **options)


@pytest.mark.parametrize(
    ("listed", "plain"),
    [
        (["model.layers.0.self_attn.qkv_proj"], ["q_proj", "k_proj", "v_proj"]),
        (["language_model.model.layers.0.self_attn.o_proj"], ["o_proj"]),
        (["model.layers.*.mlp.experts", "mlp.gate"], ["experts"]),
        (["model.layers.0.self_attn"], ["q_proj", "k_proj", "v_proj", "o_proj"]),
        (["mtp.layers.0.self_attn.o_proj", "model.layers.00", "proj"], []),
    ],
)
def test_each_way_to_list_a_module(original, encoded, listed, plain):
    config = read_config(encoded("fp8-block"))
    config["quantization_config"] |= {"modules_to_not_convert": None, "ignored_layers": listed}
    offer = Offer.of_weights(reloom.open(original)._core).to(json.dumps(config))
    assert sorted(name.split(".")[-1] for name in offer.quant_except) == sorted(plain)


def test_an_unquantized_engine_gets_its_own_dtype(serving, original, trained, encoded, tmp_path):
    for number, source in enumerate([trained, encoded("nvfp4"), encoded("awq")]):
        expected = written(source, tmp_path / str(number), dtype="bf16")
        assert received(serving(original), source) == expected
    assert received(serving(original), trained, dtype="f32") == summaries(trained)


def test_quant_may_choose_the_rounding_but_not_the_encoding(serving, trained, encoded, tmp_path):
    engine, nearest = serving(encoded("nvfp4")), "nvfp4:nearest"
    expected = written(trained, tmp_path / "out", dtype="bf16", quant=nearest)
    assert received(engine, trained, quant=nearest, serves=encoded("nvfp4")) == expected
    for other in ("mxfp4", "nvfp4:modelopt"):
        with pytest.raises(reloom.Error, match=r"nothing was sent.*would drop"):
            received(engine, trained, quant=other)


@pytest.mark.parametrize("declared", [True, False])
def test_calibrated_scales_come_only_from_a_release(serving, trained, encoded, tmp_path, declared):
    scheme = "static" if declared else "dynamic"
    release = with_settings(encoded("fp8-block"), tmp_path / "release", activation_scheme=scheme)
    scale = f"{Q_PROJ}.input_scale" if declared else "model.layers.0.self_attn.k_scale"
    folders.edit_tensors(release, {scale: torch.tensor(0.25)})
    engine = serving(release)
    with pytest.raises(reloom.Error, match=r"nothing was sent.*calibration.*serves="):
        received(engine, trained)
    assert "/pause" not in engine.calls
    like = written(trained, tmp_path / "like", like=release)
    assert received(engine, trained, serves=release) == like and scale in like
    assert received(engine, tmp_path / "like") == like


def test_what_cannot_be_made_is_refused(serving, original, trained, encoded, tmp_path):
    def refused(engine, naming, **options):
        with pytest.raises(reloom.Error, match=f"nothing was sent.*{naming}"):
            received(engine, trained, **options)
        assert "/pause" not in engine.calls

    fp8, int4 = encoded("fp8-block"), encoded("int4:group=32")
    refused(serving(encoded("awq")), "'awq', in a form that Reloom cannot write")
    refused(serving(original, quantization="fp8"), "does not say how")
    refused(serving(fp8, quantization="mxfp8"), "cannot write")
    refused(serving(fp8), "is not what it serves", serves=int4)
    refused(serving(fp8), "differ in quantization", serves=original)
    refused(serving(encoded("fp8-tensor:fp8")), "what its scales are called")
    refused(serving(with_settings(int4, tmp_path / "all", ignore=[])), "its config quantizes")
    cached = with_settings(int4, tmp_path / "cached", kv_cache_scheme={"num_bits": 8})
    refused(serving(cached), "calibration")
    stale = with_settings(fp8, tmp_path / "stale", modules_to_not_convert=["o_proj"])
    refused(serving(stale), "departs from its config")
    with pytest.raises(reloom.Error, match="one client for each"):
        VLLM([serving(fp8).url, serving(int4).url]).update(reloom.open(trained))
    for served, folder in [(fp8, original), (original, fp8), (int4, encoded("int4:channel"))]:
        with pytest.raises(reloom.Error, match=r"nothing was sent.*drop or misread"):
            VLLM(serving(served).url).update_from_disk(folder)


def test_modelopts_own_file_declares_an_encoding(serving, trained, encoded, tmp_path):
    old = folders.copy(encoded("nvfp4:modelopt"), tmp_path / "old")
    edit_config(old, quantization_config=None)
    engine = serving(old, quantization="modelopt_fp4")
    expected = written(trained, tmp_path / "out", dtype="bf16", quant="nvfp4:modelopt")
    assert received(engine, trained) == expected
    assert received(engine, trained, serves=old) == written(trained, tmp_path / "like", like=old)


def test_sglang_gets_both_scales_of_what_it_joins(
    start_engine, generations, tmp_path, gloo_for_torchs_nccl
):
    """Its stand-in holds each half until the other comes in the same request."""
    first, second, _ = generations("deepseek-v3")
    options = {"dtype": "bf16", "quant": "fp8-block:block=16x16"}
    written(first, tmp_path / "served", **options)
    launch = {"old": True, "dtype": "bfloat16", "model_path": str(tmp_path / "served")}
    with pytest.raises(reloom.Error, match=r"nothing was sent.*cannot carry float8_e4m3fn"):
        SGLang(start_engine(first, **launch).url).update(reloom.open(second))  # Over gloo.
    engine = start_engine(first, device="cuda", nccl="LegacyBackend", **launch)
    engine.post("/_record")
    with SGLang(engine.url, bucket_size=1) as client:
        client.update(reloom.open(second))
    found = {name: x for name, x in engine.post("/_record").items() if "inv_freq" not in name}
    assert found == written(second, tmp_path / "expected", **options)
