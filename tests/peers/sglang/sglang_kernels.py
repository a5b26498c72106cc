"""What SGLang lacks on a CPU without AMX. Nothing here loads a weight or answers a request."""

import importlib.abc
import importlib.machinery
import sys
import types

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


def supply():
    sys.meta_path.insert(0, _KernelFinder())
    from sglang.srt.layers.attention import attention_registry, torch_native_backend

    backend = torch_native_backend.TorchNativeAttnBackend
    for name in ("forward_extend", "forward_decode"):
        setattr(backend, name, _with_sinks(getattr(backend, name), torch_native_backend))
    # GPT-OSS is refused with any backend that is known to lack sinks.
    attention_registry.ATTENTION_BACKENDS["triton"] = backend
