"""FP8 in compressed-tensors' dialect, each direction judged by llm-compressor and its decoders."""

import compressor_runs as runs
import pytest
import torch

import reloom
from judges.tensors import assert_same_bits, read_config, read_tensors


def weights(**settings):
    return {"weights": {"type": "float", "num_bits": 8} | settings}


# Its preset for whole tensors needs calibration data.
SCHEMES = {
    "fp8-block:compressed-tensors": "FP8_BLOCK",
    "fp8-block:compressed-tensors,block=64x32": weights(strategy="block", block_structure=[64, 32]),
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-tensor": weights(strategy="tensor"),
    "mxfp8": "MXFP8",
}


@pytest.fixture(scope="module", params=list(runs.MODELS))
def source(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module", params=list(SCHEMES))
def quant(request):
    return request.param


@pytest.fixture(scope="module")
def theirs(source, quant, tmp_path_factory):
    return runs.quantize(source, tmp_path_factory.mktemp("theirs"), SCHEMES[quant])


@pytest.fixture(scope="module")
def ours(source, quant, tmp_path_factory):
    return converted(source, tmp_path_factory.mktemp("ours") / "out", quant=quant)


def converted(source, folder, layout="hf", **options):
    return reloom.convert(source, folder, layout, fsync=False, **options).path


def test_theirs_is_decoded_and_kept(theirs, tmp_path):
    assert_same_bits(converted(theirs, tmp_path / "f32", dtype="f32"), runs.decoded(theirs))
    assert_same_bits(converted(theirs, tmp_path / "kept"), theirs)


def test_they_decode_ours(source, ours, theirs, tmp_path):
    assert runs.signature(ours) == runs.signature(theirs)
    found = runs.decoded(ours)
    exact = {name: tensor.float() for name, tensor in read_tensors(source).items()}
    torch.testing.assert_close(found, exact, rtol=1 / 16, atol=1e-5)
    assert_same_bits(converted(ours, tmp_path / "f32", dtype="f32"), found)


def test_transformers_loads_ours(tiny, quant, tmp_path):
    out = converted(tiny("llama"), tmp_path / "out", quant=quant)
    model = runs.load(out, torch.bfloat16)
    model(runs.PROMPT)
    found = model.state_dict()
    for name, expected in runs.decoded(out).items():
        assert torch.equal(found[name], expected.bfloat16()), name


def test_the_error_is_no_larger(source, quant, ours, theirs):
    errors = [runs.squared_errors(folder, source) for folder in (ours, theirs)]
    if quant == "fp8-tensor":
        # Matrices that engines fuse share a scale here, which moves each one's error either way.
        assert sum(errors[0].values()) <= sum(errors[1].values())
        return
    share = 0.95 if quant == "fp8-channel" else 1
    assert [name for name, error in errors[0].items() if error > share * errors[1][name]] == []


def test_theirs_comes_back_from_megatron_byte_for_byte(theirs, tmp_path):
    trained = converted(theirs, tmp_path / "bf16", dtype="bf16")
    out = converted(converted(trained, tmp_path / "run", "megatron"), tmp_path / "out", like=theirs)
    assert_same_bits(out, theirs)
    assert read_config(out)["quantization_config"] == read_config(theirs)["quantization_config"]
