"""The copies of a model's weights that optimizers keep, and write back at their next step.

Megatron's `reload_model_params()` will not do: it leaves the precision-aware optimizer's as they
were. Nothing here imports Megatron or Transformer Engine.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from reloom._error import Error
from reloom.distributed._process import instances, is_offloaded, named, storage_of, values_of

# Megatron's lists of groups: of parameters or a rank's shards of them, and of their masters.
_MEGATRON_GROUPS = [
    ("float16_groups", "fp32_from_float16_groups"),
    ("shard_float16_groups", "shard_fp32_from_float16_groups"),
]
# What DeepSpeed and Megatron-FSDP put on a parameter whose master is in buffers of their own.
_OUT_OF_REACH = {"_hp_mapping": "DeepSpeed", "__fsdp_param__": "Megatron-FSDP"}


class Masters:
    """Those of some tensors, in any optimizer of this process. Raises if one cannot be updated."""

    def __init__(self, states: Iterable[Mapping[str, Any]]) -> None:
        tensors = named(states)
        # By storage. A master joins them, since the optimizer within may have a copy of that.
        self._names = {storage_of(tensor): name for name, tensor in tensors}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._scaled: list[tuple[Any, torch.Tensor]] = []
        found = instances("MegatronOptimizer", "Optimizer", "Parameter")
        inner = [each for each in found if issubclass(type(each), torch.optim.Optimizer)]
        for each in found:
            self._add(_megatron_masters(getattr(each, "__dict__", {})))
        for optimizer in inner:
            self._add(_listed_masters(vars(optimizer)))
            self._add_states(optimizer)
        # A state dict's tensors are detached, and lack what trainers put on the parameters.
        for tensor in [*(tensor for _, tensor in tensors), *found]:
            if (name := self._name_of(tensor)) is not None:
                self._require_reached(name, tensor)

    def update(self) -> None:
        """From the parameters as they are now. Moments are left as they were."""
        for parameter, master in self._copies:
            # With store_param_remainders, it has only the bits that the bf16 parameter lacks.
            if master.dtype == torch.int16:
                master.detach().zero_()
            else:
                master.detach().copy_(values_of(parameter).detach())
        for optimizer, parameter in self._scaled:
            # A copy, since it is scaled in place.
            values = values_of(parameter).detach().to(torch.float32, copy=True)
            optimizer.set_scaled_state(parameter, "master_param", values)

    def _add(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        for parameter, master in pairs:
            if master is None or (name := self._name_of(parameter)) is None:
                continue
            master = values_of(master)
            if is_offloaded(master):
                raise Error(f"the master copy of {name} has been offloaded; bring it back first")
            if master.shape != values_of(parameter).shape:
                raise _unknown_master(name)
            self._copies.append((parameter, master))
            self._names[storage_of(master)] = name

    def _add_states(self, optimizer: Any) -> None:
        """Transformer Engine's FusedAdam has its masters among the moments, from its first step."""
        for parameter, state in vars(optimizer).get("state", {}).items():
            if (name := self._name_of(parameter)) is None:
                continue
            for key, master in state.items():
                if "master" not in str(key) or not isinstance(master, torch.Tensor):
                    continue
                if master.dtype == torch.float16 and hasattr(optimizer, "set_scaled_state"):
                    self._scaled.append((optimizer, parameter))
                elif key == "master_param" or master.dtype == torch.float32:
                    self._add([(parameter, master)])
                else:
                    raise _unknown_master(name)

    def _name_of(self, tensor: Any) -> str | None:
        return self._names.get(storage_of(tensor)) if isinstance(tensor, torch.Tensor) else None

    def _require_reached(self, name: str, tensor: torch.Tensor) -> None:
        for sign, owner in _OUT_OF_REACH.items():
            if hasattr(tensor, sign):
                raise Error(
                    f"{owner} has a master copy of {name}, which would undo a load. Load before "
                    "you hand it the model"
                )
        master = getattr(tensor, "main_param", None)
        if master is not None and self._name_of(master) is None:
            raise _unknown_master(name)


def _megatron_masters(fields: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    for parameters, masters in _MEGATRON_GROUPS:
        for groups in zip(fields.get(parameters, ()), fields.get(masters, ()), strict=True):
            yield from zip(*groups, strict=True)


def _listed_masters(fields: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Of Megatron's HybridDeviceOptimizer, which offloads, and of Apex's FusedAdam."""
    yield from fields.get("param_to_inner_param", {}).items()
    for number, masters in enumerate(fields.get("param_groups_master") or ()):
        yield from zip(fields["param_groups"][number]["params"], masters["params"], strict=True)


def _unknown_master(name: str) -> Error:
    return Error(
        f"an optimizer has a master copy of {name} that Reloom cannot update, and its next step "
        "would undo a load. Load before you build the optimizer"
    )
