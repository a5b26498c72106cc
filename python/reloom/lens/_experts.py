"""Gives a bridge the hooks that HookedTransformer has on routing and inside each expert."""

from typing import Any

import torch
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge.generalized_components import MoEBridge

from reloom.torch._experts import HookedExperts

_EXPERT_HOOKS = ("hook_gate", "hook_pre", "hook_post", "hook_out")


def expose_experts(adapter: Any) -> None:
    """Edits the template that the bridge copies for each layer, before it looks for hooks."""
    mlp = adapter.component_mapping["blocks"].submodules["mlp"]
    if isinstance(mlp, MoEBridge):
        mlp.__class__ = _MoEBridgeWithExperts


class _MoEBridgeWithExperts(MoEBridge):  # type: ignore[misc]
    def set_original_component(self, component: torch.nn.Module) -> None:
        super().set_original_component(component)
        experts = getattr(component, "experts", None)
        if not isinstance(experts, HookedExperts):
            return  # A dense layer.
        for number in range(len(experts)):
            for name in _EXPERT_HOOKS:
                setattr(experts[number], name, self._new_hook(f"experts.{number}.{name}"))
        if "hook_expert_weights" not in self.hook_aliases:  # TransformerLens 3.
            self.hook_expert_weights = HookPoint()
            self.hook_expert_indices = HookPoint()
            experts.register_forward_pre_hook(self._route)

    def _new_hook(self, name: str) -> HookPoint:
        point = HookPoint()
        point.tokens_flattened = True  # Or pos_slice would take neurons for positions.
        self._register_hook(name, point)
        return point

    def _route(self, experts: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """Runs the routing hooks, with the shapes and the meaning they have in version 4."""
        hidden, chosen, weights = inputs
        spread = weights.new_zeros(len(weights), len(experts)).scatter(1, chosen, weights)
        edited = self.hook_expert_weights(spread.clone())  # A hook may edit in place.
        if not torch.equal(edited, spread):
            chosen = edited.topk(chosen.shape[1]).indices
        chosen = self.hook_expert_indices(chosen)
        return hidden, chosen, edited.gather(1, chosen)
