"""Real vLLM on what Reloom writes in compressed-tensors."""

import pytest
from vllm_encoded import IN_TORCH, assert_serves, quantize

ATTENTION = {"quant_except": ["*.experts.*"]}


@pytest.mark.parametrize(
    ("name", "quant", "options"),
    [
        ("llama", "int8:activations", {"quant_except": ["layers.1.self_attn", "0.mlp.down_proj"]}),
        ("qwen3-moe", "int8:activations", ATTENTION),
        ("llama", "fp8-channel", {}),
    ],
)
def test_serves_with_its_own_kernels(tmp_path, name, quant, options):
    assert_serves(quantize(tmp_path, name, quant, **options), 8)


@pytest.mark.parametrize(
    ("name", "quant", "options"),
    [
        ("llama", "int4", {"quant_except": ["layers.1.self_attn"]}),
        ("llama", "int4:group=32,asymmetric", {}),
        ("qwen3-moe", "int4:channel", ATTENTION),
        ("llama", "int8", {}),
        ("llama", "nvfp4", {}),
        ("llama", "mxfp4", {}),
        ("llama", "mxfp8", {}),
        ("llama", "fp8-block:compressed-tensors", {}),
    ],
)
def test_loads_the_right_weights_where_it_has_no_kernel(tmp_path, name, quant, options):
    assert_serves(quantize(tmp_path, name, quant, **options), 16, IN_TORCH)


def test_loads_fp8_with_a_scale_for_each_matrix(tmp_path):
    assert_serves(quantize(tmp_path, "llama", "fp8-tensor"), 8, IN_TORCH)
