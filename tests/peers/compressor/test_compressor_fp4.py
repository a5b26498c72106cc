"""NVFP4 and MXFP4, against llm-compressor and compressed-tensors' decoders."""

import compressor_runs
import pytest
import torch

import reloom
from judges.tensors import assert_same_bits, read_tensors

PRESETS = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16"}
pytestmark = pytest.mark.parametrize("name", compressor_runs.MODELS)


def converted(source, folder, to="hf", **options):
    reloom.convert(source, folder, to, fsync=False, **options)
    return folder


@pytest.mark.parametrize("preset", [*PRESETS.values(), "MXFP4"])
def test_reloom_decodes_its_output_and_writes_it_again(released, tmp_path, name, preset):
    release = released(name, preset)
    assert_same_bits(
        converted(release, tmp_path / "f32", dtype="f32"), compressor_runs.decoded(release)
    )
    trained = converted(release, tmp_path / "megatron", "megatron", dtype="bf16")
    assert_same_bits(converted(trained, tmp_path / "out", like=release), release)


@pytest.mark.parametrize("quant", PRESETS)
def test_it_decodes_what_reloom_writes_with_less_error(tiny, released, tmp_path, name, quant):
    out, release = (
        converted(tiny(name), tmp_path / "out", quant=quant),
        released(name, PRESETS[quant]),
    )
    assert compressor_runs.signature(out) == compressor_runs.signature(release)
    assert_same_bits(converted(out, tmp_path / "f32", dtype="f32"), compressor_runs.decoded(out))
    ours, theirs = (compressor_runs.squared_errors(each, tiny(name)) for each in (out, release))
    assert len(theirs) >= 14
    for key, error in theirs.items():
        assert ours[key] < error * (0.8 if quant == "nvfp4" else 1), key


def test_the_same_matrices_share_a_global_scale(tiny, released, tmp_path, name):
    def sharing(folder):
        scales = {k: v.item() for k, v in read_tensors(folder).items() if "global_scale" in k}
        return {key: pytest.approx(scale, rel=2**-7) for key, scale in scales.items()}, scales

    _, ours = sharing(converted(tiny(name), tmp_path / "out", quant="nvfp4"))
    about, theirs = sharing(released(name, "NVFP4A16"))
    assert ours == about  # It divides in bf16.
    for first, second in [("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj")]:
        for key in (key for key in theirs if first in key):
            assert ours[key] == ours[key.replace(first, second)]


@pytest.mark.parametrize("quant", PRESETS)
def test_transformers_runs_what_reloom_writes(tiny, tmp_path, name, quant):
    if (name, quant) == ("qwen3-moe", "nvfp4"):
        pytest.skip("transformers drops the global scales of experts, whoever wrote them")
    out = converted(tiny(name), tmp_path / "out", quant=quant)
    # It decodes to bf16.
    expected = compressor_runs.logits(converted(out, tmp_path / "bf16", dtype="bf16", quant="none"))
    torch.testing.assert_close(compressor_runs.logits(out), expected, atol=1e-4, rtol=1e-4)
