"""Runs a live model once, and notes what its own runtime did."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom._verify import Finding
from reloom.torch._state import reshard, whole

_NARROW = (torch.bfloat16, torch.float16)


@dataclass
class Trace:
    logits: torch.Tensor | None = None
    rounded: bool = False
    """Whether anything was computed in fewer than 32 bits."""
    experts: dict[int, list[int]] = field(default_factory=dict)
    """What each layer's router chose."""


def trace(
    model: _core.Model,
    modules: list[Any],
    forward: Callable[[torch.Tensor], Any],
    ids: torch.Tensor,
) -> Trace:
    seen = Trace(rounded=ids.is_cuda and torch.get_float32_matmul_precision() != "highest")

    def watch(layer: int | None) -> Callable[..., None]:
        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            for tensor in output if isinstance(output, tuple) else (output,):
                if isinstance(tensor, torch.Tensor):
                    seen.rounded |= tensor.dtype in _NARROW
                    if layer is not None and tensor.dtype in (torch.int32, torch.int64):
                        seen.experts[layer] = whole(tensor).flatten().tolist()

        return hook

    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        # Compiled code would not see the new hooks.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            # Or FSDP2's root would stay gathered, and miss the optimizer's next step.
            undo.callback(reshard, module)
        routers = model.router_modules()
        for name, module in _named(modules):
            layer = routers.get(_core.unwrapped_name(name))
            undo.enter_context(module.register_forward_hook(watch(layer)))
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        output = forward(ids)
    logits = getattr(output, "logits", output)
    if isinstance(logits, torch.Tensor):
        seen.rounded |= logits.dtype in _NARROW
        seen.logits = whole(logits).detach().to("cpu", torch.float32).contiguous()
    elif logits is not None:
        raise Error(f"the model gave a {type(output).__name__}; pass a forward= that gives logits")
    return seen


def rotary_findings(modules: list[Any]) -> list[Finding]:
    """Frequencies are computed once and not saved, so they can drift from the config."""
    findings = []
    for name, module in _named(modules):
        used = module._buffers.get("inv_freq")
        if used is None or not type(module).__module__.startswith("transformers."):
            continue
        with torch.device("cpu"):
            stated = type(module)(module.config)
        used = whole(used).to("cpu", torch.float32)
        same_scale = module.attention_scaling == stated.attention_scaling
        if same_scale and torch.allclose(used, stated.inv_freq, rtol=1e-5, atol=0):
            continue
        if same_scale and torch.allclose(used, stated.inv_freq, rtol=2**-7, atol=2**-24):
            cause, fault = "rounded", "were rounded to 16 bits, as by model.to(dtype)"
        else:
            cause, fault = "config", "are not those that its config states"
        findings.append(Finding("rope", cause, f"the RoPE frequencies in {name} {fault}"))
    return findings


def _named(modules: list[Any]) -> Iterator[tuple[str, Any]]:
    return (entry for module in modules for entry in module.named_modules())
