"""Importing this lets NeMo Automodel run on a CPU. These are all the changes made to it."""

from unittest import mock

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.nn.attention import flex_attention

# The Triton that comes with this torch rejects the tuning keys of a LoRA kernel, which no CPU runs.
with mock.patch("triton.autotune", lambda *args, **options: lambda kernel: kernel):
    import nemo_automodel.components._peft.lora_kernel  # noqa: F401

from nemo_automodel._transformers import auto_model
from nemo_automodel.components.attention.flex_attention import FlexAttention

CPU = torch.device("cpu")

torch.compiler.set_stance("force_eager")

# Its loader and its models ask for the current GPU, and put weights and RoPE tables there.
torch.cuda.current_device = lambda: 0
_apply = auto_model.apply_model_infrastructure
auto_model.apply_model_infrastructure = lambda **options: _apply(**options | {"device": CPU})


class _NoGpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device and args == ("cuda:0",):
            return CPU
        return function(*args, **kwargs or {})


def _without_gpu(build):
    def built(*arguments, **options):
        with _NoGpu():
            return build(*arguments, **options)

    return classmethod(built)


_loader = auto_model._BaseNeMoAutoModelClass
_loader.from_pretrained = _without_gpu(_loader.from_pretrained.__func__)

# It wraps this private method of FSDP2, which this torch has dropped and so never calls.
FSDPParam.to_accumulated_grad_if_needed = None


def _attend(query, key, value, block_mask, **options):
    """torch's unfused flex attention. That has no backward pass on a CPU, so training is dense."""
    if not query.requires_grad:
        return flex_attention.flex_attention(query, key, value, block_mask=block_mask, **options)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    positions = torch.arange(query.shape[2])
    seen = block_mask.mask_mod(None, None, positions[:, None], positions)
    scores = (query @ key.mT).float().div(query.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


FlexAttention.flex_attn = _attend
