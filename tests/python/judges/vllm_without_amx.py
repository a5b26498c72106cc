"""Lets vLLM's own MXFP4 and FP8 kernels run on a CPU that has AVX-512 BF16 but no AMX."""

import torch


def allow_quantized_kernels():
    """A vLLM plug-in. vLLM asks for AMX, but oneDNN does these kernels' products without it."""
    if torch.cpu._is_amx_tile_supported() or not torch.cpu._is_avx512_bf16_supported():
        return
    from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    for experts in (cpu_moe.CPUExpertsMxfp4, cpu_moe.CPUExpertsFp8):
        experts._supports_current_device = staticmethod(lambda: True)
    CPUFp8BlockScaledMMKernel.is_supported = staticmethod(lambda *_, **__: (True, None))
