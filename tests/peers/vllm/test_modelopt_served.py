"""Real vLLM on what Reloom writes in ModelOpt's dialect."""

import pytest
from vllm_encoded import IN_TORCH, assert_serves, quantize, save

import reloom
from judges import folders, fp4
from judges.tensors import read_tensors


def test_serves_fp8_by_channel(tmp_path):
    assert_serves(quantize(tmp_path, "llama", "fp8-channel:modelopt"), 8)


def test_loads_a_fine_tune_like_a_calibrated_nvfp4_release(tmp_path):
    plain = save(tmp_path / "plain")
    release = fp4.save_modelopt(plain, tmp_path / "release", kv_cache_quant_algo=None)
    cache = [name for name in read_tensors(release) if name.endswith(("k_scale", "v_scale"))]
    folders.edit_tensors(release, dict.fromkeys(cache))
    trained = save(tmp_path / "trained", seed=1)
    out = reloom.convert(trained, tmp_path / "out", "hf", like=release).path
    assert_serves(out, 16, IN_TORCH, serves=out)


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp8", "fp8-block"])
def test_loads_the_right_weights_where_it_has_no_kernel(tmp_path, quant):
    assert_serves(quantize(tmp_path, "llama", f"{quant}:modelopt"), 16, IN_TORCH)
