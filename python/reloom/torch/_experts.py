"""Replacements for transformers' experts modules, which show each expert's activations."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom._weights import Weights
from reloom.torch._packed import Counts, ExpertStore, Frozen, PackedTensor


class Expert(torch.nn.Module):  # type: ignore[misc]
    """Where one expert's activations pass, a row for each token that chose it."""

    def __init__(self) -> None:
        super().__init__()
        self.hook_gate = torch.nn.Identity()
        self.hook_pre = torch.nn.Identity()
        self.hook_post = torch.nn.Identity()
        self.hook_out = torch.nn.Identity()
        self.tokens = torch.empty(0, dtype=torch.long, device="cpu")
        """The flat positions of the rows, in the latest call."""


class HookedExperts(torch.nn.Module):  # type: ignore[misc]
    """Routing, biases and the activation. A subclass has the matrices."""

    def _adopt(self, original: Any, clamped: bool) -> None:
        """GPT-OSS alone is `clamped`, and has biases and interleaved [in, out] matrices."""
        self.num_experts = original.num_experts
        self._clamped = clamped
        if clamped:
            self.alpha, self.limit = original.alpha, original.limit
            self.gate_up_proj_bias = original.gate_up_proj_bias
            self.down_proj_bias = original.down_proj_bias
        for number in range(self.num_experts):
            self.add_module(str(number), Expert())

    def __len__(self) -> int:
        return int(self.num_experts)

    def __getitem__(self, number: int) -> Any:
        return self._modules[str(range(self.num_experts)[number])]

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(self.num_experts))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_experts} experts)"

    def _project(self, name: str, counts: Counts, vectors: torch.Tensor) -> Any:
        """For "gate_up", the gates and the ups. For "down", the outputs alone."""
        raise NotImplementedError

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        # By expert, then top-k slot, then token: the order of transformers and TransformerLens.
        chosen, order = top_k_index.T.flatten().sort(stable=True)
        tokens = order % max(len(hidden_states), 1)
        numbers, sizes = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
        counts = list(zip(numbers, sizes, strict=True))
        positions = dict(zip(numbers, tokens.split(sizes), strict=True))
        for number, expert in enumerate(self):
            expert.tokens = positions.get(number, tokens[:0])
        if not counts:
            return hidden_states * 0

        def show(hook: str, rows: torch.Tensor) -> torch.Tensor:
            parts = zip(numbers, rows.split(sizes), strict=True)
            return torch.cat([self._show(number, hook, part) for number, part in parts])

        gate, up = self._project("gate_up", counts, hidden_states[tokens])
        if self._clamped:
            bias = self.gate_up_proj_bias[chosen]
            gate, up = gate + bias[:, ::2], up + bias[:, 1::2]
        inner = self._activate(show("hook_gate", gate), show("hook_pre", up))
        (out,) = self._project("down", counts, show("hook_post", inner))
        if self._clamped:
            out = out + self.down_proj_bias[chosen]
        out = show("hook_out", out) * top_k_weights.T.flatten()[order, None]
        return torch.zeros_like(hidden_states).index_add(0, tokens, out.to(hidden_states.dtype))

    def _show(self, number: int, hook: str, rows: torch.Tensor) -> torch.Tensor:
        # A copy, since a hook may edit in place, which autograd forbids for split's views.
        result = getattr(self[number], hook)(rows.clone())
        if result.shape != rows.shape:
            raise Error(
                f"{hook} of expert {number} was given the shape {list(rows.shape)}, a row for each "
                f"token that chose it, but returned {list(result.shape)}"
            )
        return result

    def _activate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if not self._clamped:
            return torch.nn.functional.silu(gate) * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + 1) * (gate * torch.sigmoid(gate * self.alpha))


class PackedExperts(HookedExperts, Frozen):
    """A layer's experts, frozen and in their stored encoding. `experts[e]` has the hooks."""

    def __init__(
        self, original: Any, clamped: bool, store: ExpertStore, layer: int, dtype: torch.dtype
    ) -> None:
        super().__init__(store, layer, dtype)
        self._adopt(original, clamped)

    @property
    def gate_up_proj(self) -> PackedTensor:
        return self._tensor("gate_up")

    @property
    def down_proj(self) -> PackedTensor:
        return self._tensor("down")

    def _tensor(self, name: str) -> PackedTensor:
        form = {"interleaved": self._clamped, "transposed": self._clamped}
        experts = range(self.num_experts)
        return PackedTensor(self._store, self._layer, name, experts, self._like.dtype, **form)

    def _project(self, name: str, counts: Counts, vectors: torch.Tensor) -> Any:
        return self._store.project(self._layer, name, counts, vectors)


class DecodedExperts(HookedExperts):
    """The same hooks, over another module's parameters."""

    def __init__(self, original: Any, clamped: bool) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = original.gate_up_proj, original.down_proj
        self.is_transposed = clamped  # Or TransformerLens would go by the shape.
        self._adopt(original, clamped)

    def _project(self, name: str, counts: Counts, vectors: torch.Tensor) -> Any:
        # Indexing would make a whole layer's gradient for each expert.
        matrices = getattr(self, f"{name}_proj").unbind()
        parts = zip(counts, vectors.split([count for _, count in counts]), strict=True)
        out = torch.cat(
            [part @ (matrices[e] if self._clamped else matrices[e].T) for (e, _), part in parts]
        )
        if name == "down":
            return [out]
        return (out[:, ::2], out[:, 1::2]) if self._clamped else out.chunk(2, dim=-1)


def layer_of_experts(name: str) -> int | None:
    """If this is the name of a module of experts."""
    found = re.search(r"\blayers\.(\d+)\.(?:\w+\.)?experts$", _core.unwrapped_name(name))
    return int(found[1]) if found else None


def expert_blocks(model: Any) -> dict[str, tuple[int, Any]]:
    """For each module of experts, its layer's number and the module that holds it."""
    return {
        name: (layer, model.get_submodule(name.rpartition(".")[0]))
        for name, _ in model.named_modules()
        if (layer := layer_of_experts(name)) is not None
    }


def is_clamped(weights: Weights) -> bool:
    return _core.model_in(weights._core).is_clamped


def add_hook_points(model: Any) -> None:
    """Gives the plain experts of a model from `load` the hooks that packed ones have."""
    weights = model._reloom_weights.weights
    for layer in model.model.layers:
        experts = getattr(layer.mlp, "experts", None)
        if experts is not None and not isinstance(experts, HookedExperts):
            layer.mlp.experts = DecodedExperts(experts, is_clamped(weights)).train(experts.training)
