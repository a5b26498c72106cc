"""Computes experts with LoRA in torch, for which vLLM has only Triton kernels.

vLLM's own loader reads the adapter and fills the buffers. This only multiplies by them.
"""

import torch
from torch.nn import functional


def _activate(both, activation):
    if activation == "swigluoai":
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation == "relu2_no_mul":
        return both.relu().square()
    gate, up = both.chunk(2, -1)
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation]) * up


def _project(inputs, weight, bias, factors, slot, expert):
    """`factors` has a stack of A and of B for each slice of the outputs."""
    outputs = inputs @ weight[expert].float().T + (0 if bias is None else bias[expert].float())
    if slot < 0:
        return outputs
    updates = [inputs @ a[slot, expert].float().T @ b[slot, expert].float().T for a, b in factors]
    return outputs + torch.cat(updates, -1)


def compute_in_torch():
    """A vLLM plug-in."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    class TorchExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
        def process_weights_after_loading(self, layer):
            """They stay as they were loaded."""

        def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **_):
            lora = self._lora_context
            first = list(zip(lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, strict=True))
            second = list(zip(lora.w2_lora_a_stacked, lora.w2_lora_b_stacked, strict=True))
            slots = lora.punica_wrapper.token_lora_indices[: len(hidden_states)]
            total = torch.zeros(output.shape)
            for slot in slots.unique().tolist():
                used = slot if slot >= 0 and lora.adapter_enabled[slot] else -1
                for expert in topk_ids.unique().tolist():
                    tokens, places = torch.where((topk_ids == expert) & (slots == slot)[:, None])
                    inputs = hidden_states[tokens].float()
                    both = _project(inputs, w1, self.w1_bias, first, used, expert)
                    inner = _activate(both, activation.value)
                    outputs = _project(inner, w2, self.w2_bias, second, used, expert)
                    total.index_add_(0, tokens, outputs * topk_weights[tokens, places, None])
            output.copy_(total)

    select = method.select_unquantized_moe_backend
    method.select_unquantized_moe_backend = lambda moe_config: (
        (UnquantizedMoeBackend.CPU, TorchExperts)
        if moe_config.is_lora_enabled
        else select(moe_config)
    )
