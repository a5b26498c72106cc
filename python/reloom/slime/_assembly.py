"""Makes an engine's tensors from Megatron's, which arrive one at a time and in any order."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from reloom import _core, _options
from reloom._error import Error
from reloom.distributed import _kernels
from reloom.slime import _names

Chunk = list[tuple[str, torch.Tensor]]

# The SGLang that slime pins joins these two as it loads, and drops one that comes alone.
_PAIR = ("q_a_proj.weight", "kv_a_proj_with_mqa.weight")
_UNCUT = 1 << 60  # Nothing is sent between ranks, so no message needs a limit.


def is_first_of_pair(name: str) -> bool:
    return name.endswith("." + _PAIR[0])


@dataclass
class _Source:
    shape: list[int]
    copies: dict[str, list[_core.Copy]] = field(default_factory=lambda: defaultdict(list))
    """By the name of their target."""


@dataclass
class _Target:
    shape: list[int]
    sources: set[str] = field(default_factory=set)


class Plan:
    """An exchange from one rank that holds everything, regrouped by what arrives."""

    def __init__(self, model: _core.Model) -> None:
        self.model = model
        # Copies count values, so they serve for any dtype.
        shard = _names.whole_shard(model, "bf16")
        # What SGLang's model loads, and the MTP layers for its draft model and for --save-hf.
        target = _options.target("hf", None, None, None)
        exchange = _core.Exchange(model, [("slime", shard)], target, _UNCUT)
        self.sources = {name: _Source(shape) for name, _, shape in shard.tensors()}
        self.targets = {name: _Target(shape) for name, _, shape in exchange.tensors()}
        source_names = list(self.sources)
        for index, name in enumerate(self.targets):
            for message in exchange.messages(index):
                for copy in message.direct:
                    source = source_names[copy.tensor]
                    self.sources[source].copies[name].append(copy.out_of(0))
                    self.targets[name].sources.add(source)


@dataclass(frozen=True)
class Report:
    """How a sync went on one rank."""

    fault: str | None
    arrived: set[str]
    awaited: set[str]
    """What the tensors that it began still lack."""


class Assembly:
    """One sync on one rank."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._fault: str | None = None
        self._arrived: set[str] = set()
        self._extremes: dict[str, torch.Tensor] = {}  # Read at the end, since that waits for a GPU.
        self._unpaired: dict[str, torch.Tensor] = {}
        self._begun: dict[
            str, tuple[torch.Tensor, set[str]]
        ] = {}  # With the sources that each lacks.

    def add(self, name: str, tensor: torch.Tensor) -> Chunk:
        """Copies the tensor, and returns those that it completes, in memory of their own.

        A fault is kept for the report, since the other ranks would wait for this one if it raised.
        Nothing is returned after one.
        """
        name = _names.unwrapped(name)
        if _names.is_tied_head(self._plan.model, name):
            return []
        self._fault = self._fault or self._fault_in(name, tensor)
        if self._fault:
            return []
        self._arrived.add(name)
        source, finished = tensor.detach().contiguous().view(-1), []
        self._extremes[name] = torch.stack(source.aminmax()).float()
        for target_name, copies in self._plan.sources[name].copies.items():
            target = self._plan.targets[target_name]
            if target_name not in self._begun:
                output = _kernels.allocate(math.prod(target.shape), source.dtype, source.device)
                self._begun[target_name] = output, set(target.sources)
            output, lacking = self._begun[target_name]
            _kernels.copy(copies, [source], output)
            lacking.remove(name)
            if not lacking:
                del self._begun[target_name]
                finished += self._paired(target_name, output.view(target.shape))
        return finished

    def _paired(self, name: str, tensor: torch.Tensor) -> Chunk:
        """Holds back one of a pair until the other is finished too."""
        module = name.rsplit(".", 2)[0]
        pair = [f"{module}.{each}" for each in _PAIR]
        if name not in pair or pair[0] not in self._plan.targets:
            return [(name, tensor)]
        self._unpaired[name] = tensor
        if not all(each in self._unpaired for each in pair):
            return []
        return [(each, self._unpaired.pop(each)) for each in pair]

    def _non_finite(self) -> str | None:
        if not self._extremes:
            return None
        finite = torch.stack(list(self._extremes.values())).isfinite().all(1).tolist()
        spoiled = (name for name, fine in zip(self._extremes, finite, strict=True) if not fine)
        return next((f"{name} holds NaN or infinity" for name in spoiled), None)

    def _fault_in(self, name: str, tensor: torch.Tensor) -> str | None:
        source = self._plan.sources.get(name)
        if source is None:
            return _names.unknown_name(name)
        if name in self._arrived:
            return f"{name} came twice"
        if list(tensor.shape) != source.shape:
            return (
                f"{name} has shape {list(tensor.shape)}, but the config implies {source.shape}; "
                "check --vocab-size and the other flags, and use reloom.slime.model_provider"
            )
        if tensor.dtype not in _kernels.DTYPES.values():
            return f"{name} is {tensor.dtype}; weights must be bf16, f16 or f32"
        for target in source.copies.keys() & self._begun.keys():
            if (others := self._begun[target][0].dtype) != tensor.dtype:
                return f"{name} is {tensor.dtype}, but the rest of {target} is {others}"
        return None

    def report(self) -> Report:
        awaited = {name for _, lacking in self._begun.values() for name in lacking}
        return Report(self._fault or self._non_finite(), self._arrived, awaited)


def check_reports(plan: Plan, reports: Sequence[Report], experts: bool | None) -> None:
    """Each rank must finish what it began, and together they must bring the whole model, or only
    its experts, or only the rest."""
    for rank, report in enumerate(reports):
        if report.fault:
            raise Error(f"the weights cannot be exported: on rank {rank}, {report.fault}")
    missing = {name for name in plan.sources if experts in (None, ".experts." in name)}
    missing.difference_update(*(report.arrived for report in reports))
    missing.update(*(report.awaited for report in reports))
    if missing:
        first = next(name for name in plan.sources if name in missing)
        others = f", nor did {len(missing) - 1} more" if len(missing) > 1 else ""
        raise Error(
            f"the exported weights are incomplete: {' and '.join(plan.sources[first].copies)} "
            f"needs {first}, which did not come{others}. Check the model's flags"
        )
