"""Gives vLLM's CPU build products for the encodings that it has no kernel for.

vLLM's own code reads the config, and loads and joins the planes. This only multiplies by them,
and leaves activations as they are.
"""

import os

import torch
from torch.nn import functional

from judges import fp4

SWITCH = "TEST_PRODUCTS_IN_TORCH"


class _Dense:
    """A kernel that decodes its layer once, with `weights`."""

    @classmethod
    def is_supported(cls, *_, **__):
        return True, None

    can_implement = is_supported

    def process_weights_after_loading(self, layer):
        layer.decoded = self.weights(layer)

    def apply_weights(self, layer, x, bias=None):
        return functional.linear(x, layer.decoded.to(x.dtype), bias)


def _round_to_fp8(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def multiply_in_torch():
    """A vLLM plug-in."""
    if SWITCH not in os.environ:
        return
    from vllm import _custom_ops
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils, quant_utils
    from vllm.platforms import PlatformEnum

    class Integers(_Dense, linear.CPUWNA16LinearKernel):
        def weights(self, layer):
            kind, unpack = self.config.weight_type, quant_utils.unpack_quantized_values_into_int32
            words, scales, zeros = self._get_weight_params(layer)
            zeros = unpack(zeros.data, kind, 0)[..., None] if self.config.zero_points else kind.bias
            codes = unpack(words.data, kind, 1).view(*scales.shape, -1)
            return ((codes - zeros) * scales.float()[..., None]).flatten(1)

    class Nvfp4(_Dense, linear.EmulationNvFp4LinearKernel):
        def weights(self, layer):
            planes = layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data
            return nvfp4_emulation_utils.dequantize_to_dtype(*planes, torch.float32, swizzle=False)

    class Mxfp4(_Dense, linear.EmulationMxfp4LinearKernel):
        def weights(self, layer):
            return fp4.unpack(layer.weight.data) * fp4.factors(layer.weight_scale.data, None, None)

    class Fp8Blocks(_Dense, linear.CPUFp8BlockScaledMMKernel):
        def weights(self, layer):
            scales = getattr(layer, "weight_scale_inv", None)
            scales = layer.weight_scale if scales is None else scales
            return layer.weight.float() * torch.kron(scales.float(), torch.ones(128, 128))

    linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = [Integers]
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [Nvfp4]
    linear._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CPU] = [Mxfp4]
    linear._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CPU] = [linear.EmulationMxfp8LinearKernel]
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [Fp8Blocks]
    linear.MarlinNvFp4LinearKernel = Nvfp4  # Its choice for weights alone, on any platform.
    _custom_ops.scaled_fp8_quant = _round_to_fp8  # It rounds the matrices that it joins again.
