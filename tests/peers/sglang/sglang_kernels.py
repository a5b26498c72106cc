"""What SGLang lacks on a CPU without AMX. Nothing here loads a weight or answers a request."""

import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

import torch


def _missing(*_, **__):
    raise NotImplementedError("sgl_kernel needs CUDA or AMX")


class _NoKernels(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") or name == "scalar_type":
            raise AttributeError(name)
        return _missing


class _KernelFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        # SGLang has a fallback for that module.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _NoKernels(spec.name)

    def exec_module(self, module):
        pass


def _with_sinks(forward, module):
    """A sink is one more key, with its own score and a value of zero."""

    def attend(self, *arguments, sinks=None, **options):
        def kernel(query, key, value, attn_mask, enable_gqa, scale, is_causal):
            repeats = query.shape[1] // key.shape[1]
            key, value = (one.float().repeat_interleave(repeats, 1) for one in (key, value))
            scores = query.float() @ key.mT * scale
            if is_causal:
                attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
            if attn_mask is not None:
                scores = scores.masked_fill(~attn_mask, -torch.inf)
            sink = sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
            return (torch.cat([scores, sink], -1).softmax(-1)[..., :-1] @ value).to(query.dtype)

        plain = torch.nn.functional.scaled_dot_product_attention
        module.scaled_dot_product_attention = plain if sinks is None else kernel
        return forward(self, *arguments, **options)

    return attend


def _decoded(codes, scales, block=128):
    scales = scales.repeat_interleave(block, -1).repeat_interleave(block, -2)
    return codes.float() * scales[..., : codes.shape[-2], : codes.shape[-1]]


def _multiply_fp8_in_torch():
    """Weights stay as they were loaded, as on Hopper. Activations are not quantized."""
    from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.quantization import fp8

    def linear(self, layer, x, bias=None):
        weight = _decoded(layer.weight, layer.weight_scale_inv)
        return torch.nn.functional.linear(x, weight.to(x.dtype), bias)

    def experts(self, layer, dispatch_output):
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        plain = types.SimpleNamespace(
            num_experts=layer.num_experts,
            w13_weight=_decoded(layer.w13_weight, layer.w13_weight_scale_inv).to(x.dtype),
            w2_weight=_decoded(layer.w2_weight, layer.w2_weight_scale_inv).to(x.dtype),
        )
        found = moe_forward_native(plain, x, routing, self.moe_runner_config)
        return StandardCombineInput(hidden_states=found)

    fp8._is_cpu = False
    fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = linear, experts


def _allow_interleaving():
    """SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED repacks experts, for a kernel that cannot run here."""
    from sglang.srt.layers.quantization import unquant

    method, name = unquant.UnquantizedFusedMoEMethod, "_maybe_interleave_w13_for_fused_swiglu"
    setattr(method, name, mock.patch.object(unquant, "_is_cuda", True)(getattr(method, name)))


def supply():
    sys.meta_path.insert(0, _KernelFinder())
    from sglang.srt.layers.attention import attention_registry, torch_native_backend

    backend = torch_native_backend.TorchNativeAttnBackend
    for name in ("forward_extend", "forward_decode"):
        setattr(backend, name, _with_sinks(getattr(backend, name), torch_native_backend))
    # GPT-OSS is refused with any backend that is known to lack sinks.
    attention_registry.ATTENTION_BACKENDS["triton"] = backend
    _multiply_fp8_in_torch()
    _allow_interleaving()
