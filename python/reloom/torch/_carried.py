"""A transformers model with no family. Its parameters are what `save_pretrained` would write."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from reloom import _core
from reloom._core import Trace
from reloom._error import Error
from reloom._ranks import model_of
from reloom.torch._blueprint import Blueprint, Traces

# A tensor, the cause and a description.
Fault = tuple[str, str, str]

# A number after a layer's, as an expert's is.
_STACKED = re.compile(r"(.*\.\d+\..*\.)\d+(\..*)")


class Carried:
    def __init__(
        self,
        blueprint: Blueprint,
        shapes: Mapping[str, list[int]],
        shared: Iterable[Sequence[str]],
    ) -> None:
        """`shapes` has the model's tensors, and `shared` groups those that are one in memory. Their
        names are unwrapped."""
        self._blueprint = blueprint
        if blueprint.settings.get("quantization_config"):
            raise Error(
                f"this {blueprint.name} is quantized, and has no family that tells how; load it "
                "dequantized, or give its checkpoint's path"
            )
        own = {_core.unwrapped_name(name): name for name in blueprint.tensors}
        if len(own) < len(blueprint.tensors):
            raise Error(f"{blueprint.name} has modules whose names are those of wrappers")
        held = {own.get(name, name): shape for name, shape in shapes.items()}
        self._memories = self._with_ties(held, [[own.get(n, n) for n in each] for each in shared])
        self._kept = blueprint.without_ties(self._memories)
        strays = [name for name in held if name not in blueprint.tensors]
        missing = [name for name in self._kept if name not in held]
        for _, _, fault in self._faults(held, missing, strays):
            raise Error(f"{fault}, so transformers would not load what was saved")

        self._saved = blueprint.saved(_sources({name: held[name] for name in self._kept}))
        self._require_reversible()
        self._tensors = [(_core.unwrapped_name(name), held[name]) for name in self._kept]
        self.buffers = {_core.unwrapped_name(name) for name in blueprint.buffers()}
        batch_norms = torch.nn.modules.batchnorm._NormBase
        self.statistics = {_core.unwrapped_name(name) for name in blueprint.buffers(batch_norms)}
        """Those that each rank of a data-parallel job counts by itself."""

    def describe(self, settings: dict[str, Any], origin: Any = None) -> _core.Model:
        """With that config, and the companions of a `_core.Model` or `_core.Weights`."""
        code = self._blueprint.custom_code(settings)
        exact = [number for number, n in enumerate(self._kept) if self._blueprint.keeps_f32(n)]
        model = _core.traced_model(model_of(settings, carry=True), self._saved, exact)
        if origin is not None:
            model.take_companions(origin)
        for name, text in code.items():
            model.add_companion(name, text)
        return model

    def layout(self, model: _core.Model) -> _core.TracedModule:
        return _core.TracedModule(model, self._saved, self._tensors)

    def differences(self, settings: Mapping[str, Any]) -> list[list[str]]:
        """Each key, with its value there and here."""
        ours, theirs = self._blueprint, self._blueprint.under(settings)
        return model_of(theirs.settings, carry=True).differences(
            model_of(ours.settings, carry=True)
        )

    def read_as(
        self, weights: _core.Weights, model: _core.Model
    ) -> tuple[_core.Weights | None, list[Fault]]:
        """A checkpoint as `from_pretrained` would load it, under this model's saved names."""
        stored = dict(_core.carried_shapes(weights))
        if gaps := self._gaps_in(stored):
            return None, self._faults({}, gaps, [])
        state, strays = self._blueprint.loaded(_sources(stored))
        kept = {}
        for name in self._kept:
            if found := [each for each in (name, *self._blueprint.ties[name]) if each in state]:
                kept[name] = state[found[0]]
        shapes = {name: trace.shape for name, trace in state.items()}
        missing = [name for name in self._kept if name not in kept]
        if faults := self._faults(shapes, missing, strays):
            return None, faults
        # What is one tensor in memory can take only one value.
        names: dict[Hashable, list[str]] = {}
        for name, memory in self._memories.items():
            names.setdefault(memory, []).append(name)
        copies = [
            self._blueprint.saved({name: state[twin]})
            for name, trace in kept.items()
            for twin in names[self._memories[name]]
            if state.get(twin, trace) is not trace
        ]
        return _core.retraced(weights, model, [self._blueprint.saved(kept), *copies]), []

    def _gaps_in(self, stored: Mapping[str, list[int]]) -> list[str]:
        """transformers stacks whichever experts are there, so a gap would shift the later ones."""
        stacks = {found.groups() for name in stored if (found := _STACKED.fullmatch(name))}
        return [
            name
            for name in self._saved
            if name not in stored and name not in self._blueprint.tensors
            if (found := _STACKED.fullmatch(name)) and found.groups() in stacks
        ]

    def _with_ties(self, held: Iterable[str], shared: list[list[str]]) -> dict[str, Hashable]:
        """Each name's memory. `named_parameters()` gives one name of a tied tensor."""
        memories = {name: name for name in held} | {n: each[0] for each in shared for n in each}
        return {
            name: next((memories[each] for each in (name, *ties) if each in memories), name)
            for name, ties in self._blueprint.ties.items()
        }

    def _faults(
        self, shapes: Mapping[str, list[int]], missing: list[str], strays: list[str]
    ) -> list[Fault]:
        kind, tensors = self._blueprint.name, self._blueprint.tensors
        faults = [(n, "missing", f"there is no tensor {n}, which {kind} has") for n in missing]
        faults += [(n, "unexpected", f"{kind} has no tensor {n}") for n in strays]
        for name, shape in shapes.items():
            if name in tensors and shape != (expected := list(tensors[name].shape)):
                fault = f"tensor {name} has shape {shape}, but the config implies {expected}"
                faults.append((name, "shape", fault))
        return faults

    def _require_reversible(self) -> None:
        state, _ = self._blueprint.loaded(self._saved)
        for number, name in enumerate(self._kept):
            trace, shape = state.get(name), list(self._blueprint.tensors[name].shape)
            if trace is None or trace.shape != shape or not trace.is_unmoved(number):
                raise Error(
                    f"transformers would not load {name} back from what it saves for this "
                    f"{self._blueprint.name}"
                )


def shared_memories(state: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The groups of names that are one tensor. The tensors are plain."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in state.items():
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        groups.setdefault((tensor.untyped_storage()._cdata, *view), []).append(name)
    return [sorted(map(_core.unwrapped_name, names)) for names in groups.values() if names[1:]]


def _sources(shapes: Mapping[str, list[int]]) -> Traces:
    return {name: Trace(number, shape) for number, (name, shape) in enumerate(shapes.items())}
