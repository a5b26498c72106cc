"""Wraps Reloom's transformers model in a TransformerBridge."""

import copy
from typing import Any

from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module

import reloom.torch
from reloom._error import Error
from reloom._weights import Weights
from reloom.lens._experts import expose_experts
from reloom.torch._experts import add_hook_points


class _BridgeWithSinks(TransformerBridge):  # type: ignore[misc]
    """Keeps value biases where they are, which TransformerLens knows to do only since 4.5.

    A sink takes a share of each row of attention, so the bias does not reach the output whole.
    """

    def process_weights(
        self,
        verbose: bool = False,
        fold_ln: bool = True,
        center_writing_weights: bool = True,
        center_unembed: bool = True,
        fold_value_biases: bool = True,
        refactor_factored_attn_matrices: bool = False,
    ) -> None:
        super().process_weights(
            verbose=verbose,
            fold_ln=fold_ln,
            center_writing_weights=center_writing_weights,
            center_unembed=center_unembed,
            fold_value_biases=False,
            refactor_factored_attn_matrices=refactor_factored_attn_matrices,
        )


def load(weights: Weights, *, tokenizer: Any, **options: Any) -> Any:
    # Only eager attention makes the masks and the patterns that the bridge works with.
    model = reloom.torch.load(weights, attn_implementation="eager", **options)
    devices = {parameter.device for parameter in model.parameters()}
    if any(device.type == "meta" for device in devices):
        raise Error(
            "this device_map offloads weights from a GPU to the CPU, which a TransformerBridge "
            'cannot run; use GPUs alone, fewer n_layers, or device="cpu"'
        )
    if len(devices) == 1:
        # Compatibility mode would take the "cpu" in it for offloading, and refuse.
        vars(model).pop("hf_device_map", None)
    add_hook_points(model)
    has_sinks = hasattr(model.model.layers[0].self_attn, "sinks")
    bridge = build_bridge_from_module(
        model,
        type(model).__name__,
        hf_config=copy.deepcopy(model.config),
        tokenizer=tokenizer,
        model_name=model.name_or_path or model.config.model_type,
        post_adapter_hook=expose_experts,
    )
    # With several devices, the bridge must know not to move the model as a whole.
    bridge.cfg.n_devices = len(devices)
    if has_sinks and getattr(bridge.adapter, "supports_fold_value_biases", True):
        bridge.__class__ = _BridgeWithSinks
    for block in bridge.blocks:
        block.attn.register_forward_pre_hook(_repeat_cache_under_old_name, with_kwargs=True)
    return bridge


def _repeat_cache_under_old_name(attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """transformers renamed it. Bridges before 4.5 miss it then, and generate with no context."""
    if kwargs.get("cache") is None:
        return None
    return args, kwargs | {"past_key_values": kwargs["cache"]}
