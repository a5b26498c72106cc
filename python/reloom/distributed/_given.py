"""The model as the user gave it, and whether that still shows what is being trained."""

import time
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from reloom import _core
from reloom._error import Error
from reloom.distributed._process import equal, instances, named, sample, storage_of, values_of
from reloom.distributed._round import Round
from reloom.torch._state import reshard

Named = list[tuple[str, torch.Tensor]]

_ADVICE = "Pass the module, or a function that gives the current dict, as in `model.state_dict`"


class Given:
    """A module or a dict of tensors, a list of those, or a function that gives any of these."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_function = callable(model) and not isinstance(model, torch.nn.Module | Mapping)
        self._watch: _Watch | None = None

    def chunks(self, current: Round) -> list[Any]:
        """A collective. Nothing is kept, since a list may change and a function may copy."""
        model = self._model
        if self._is_function:
            current.barrier()  # It may run the trainer's collectives, which wait for every rank.
            model = model()
        chunks = list(model) if isinstance(model, list | tuple | torch.nn.ModuleList) else [model]
        if not self._is_function and any(isinstance(chunk, Mapping) for chunk in chunks):
            self._watch = self._watch or _Watch()
            self._watch.require_current(named(chunks))
        return chunks

    def note_load(self, chunks: list[Any]) -> None:
        """Or what a load changed would pass for the result of the training after it."""
        if self._watch is not None:
            self._watch.require_current(named(chunks))

    def require_writable(self, states: Sequence[Any], again: Sequence[Any]) -> None:
        """`again` is a second look at the same tensors."""
        lost = self._watch.copies_among_originals if self._watch is not None else []
        pairs = zip(named(states), named(again), strict=True)
        lost = lost or [name for (name, a), (_, b) in pairs if storage_of(a) != storage_of(b)]
        if lost:
            raise Error(
                f"tensor {lost[0]} is a copy, so a load would not reach the model. Pass the "
                "module, or load into a dict of copies and give that to the model's load_state_dict"
            )


class _Steps:
    """When any optimizer in this process last moved a weight. Megatron's wrap torch's."""

    def __init__(self) -> None:
        self.last = 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, optimizer: Any, *_: Any) -> None:
        # A warm-up starts at zero. Reading a rate that is a tensor would stall its GPU.
        rates = (group.get("lr") for group in optimizer.param_groups)
        if not all(isinstance(rate, int | float) and rate == 0 for rate in rates):
            self.last = time.monotonic_ns()


_steps = cache(_Steps)


class _Watch:
    """A dict goes stale in two ways. A tensor that shared its memory with a module is left behind
    when the module's is moved, replaced or sharded. And a copy never follows at all, which shows
    when there has been training in this process and no copy has changed."""

    def __init__(self) -> None:
        modules = [each for each in instances("Module") if _is_module(each)]
        children = {id(child) for module in modules for child in module._modules.values()}
        self._roots = [weakref.ref(module) for module in modules if id(module) not in children]
        self._homes: dict[Any, weakref.ref[torch.nn.Module]] = {}
        self._copies: object = None
        self._step = 0
        self._trainable: list[_Seen] = []
        self.copies_among_originals: list[str] = []

    def require_current(self, tensors: Named) -> None:
        for model in self._models():
            reshard(model)
        shown = {storage_of(t): root for root in self._roots for _, t in _tensors_of(root())}
        homes, copies = {}, []
        for name, tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None and storage in shown:
                homes[storage] = shown[storage]
            elif storage in self._homes and self._homes[storage]() is not None:
                raise Error(
                    f"the dict is stale: the model has moved, replaced or sharded {name} since the "
                    f"dict was made. {_ADVICE}"
                )
            elif storage is not None:
                copies.append((name, tensor))
        self._homes = homes
        self.copies_among_originals = [name for name, _ in copies] if homes else []
        if copies:
            self._require_renewed(copies)

    def _models(self) -> list[torch.nn.Module]:
        """Those with which the dict shares memory."""
        homes = {id(home): home() for home in self._homes.values()}
        return [model for model in homes.values() if model is not None]

    def _require_renewed(self, copies: Named) -> None:
        tensors = [tensor for _, tensor in copies]
        mark = [(storage_of(t), _version(t)) for t in tensors], sample(tensors)
        if mark != self._copies:
            self._copies, self._step = mark, _steps().last
            self._trainable = [
                _Seen(root, name, t)
                for root in self._roots
                for name, t in _tensors_of(root())
                if t.requires_grad and storage_of(t) is not None
            ]
        elif self._was_training(copies) and not self._equal_their_originals(copies):
            raise Error(
                f"the dict is stale: it holds copies, such as {copies[0][0]}, and none has changed "
                f"though a model in this process has. {_ADVICE}. For weights that are meant to "
                "stay as they are, pass `lambda: state`"
            )

    def _was_training(self, copies: Named) -> bool:
        """A model that only took the dict's values has not left it behind."""
        state = {_core.unwrapped_name(name): copy for name, copy in copies}
        changed = (each for each in self._trainable if each.changed())
        return self._step != _steps().last or not all(each.is_in(state) for each in changed)

    def _equal_their_originals(self, copies: Named) -> bool:
        """As those of frozen weights do. The dict's other tensors tell which model it is of."""
        originals = defaultdict(list)
        for model in self._models():
            for name, tensor in _tensors_of(model):
                originals[_core.unwrapped_name(name)].append(tensor)
        pairs = [(copy, originals[_core.unwrapped_name(name)]) for name, copy in copies]
        return all(found and all(equal(copy, each) for each in found) for copy, found in pairs)


class _Seen:
    """A parameter of some model in this process, as it once was."""

    def __init__(
        self, root: weakref.ref[torch.nn.Module], name: str, parameter: torch.Tensor
    ) -> None:
        self._root, self._name, self._parameter = root, name, weakref.ref(parameter)
        self._version, self._sample = _version(parameter), _safe_sample(parameter)

    def changed(self) -> bool:
        parameter = self._parameter()
        if parameter is None:
            return self._root() is not None  # It was replaced.
        samples = {self._sample, _safe_sample(parameter)} - {None}
        return _version(parameter) != self._version or len(samples) > 1

    def is_in(self, state: Mapping[str, torch.Tensor]) -> bool:
        parameter, copy = self._parameter(), state.get(_core.unwrapped_name(self._name))
        if parameter is None or copy is None or _safe_sample(parameter) is None:
            return False
        return equal(copy, parameter)


def _is_module(found: Any) -> bool:
    return issubclass(type(found), torch.nn.Module) and "_modules" in vars(found)


def _tensors_of(root: torch.nn.Module | None) -> Named:
    """With none of a wrapper's hooks."""
    return [
        (f"{prefix}.{name}".lstrip("."), tensor)
        for prefix, module in ([] if root is None else root.named_modules())
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    ]


def _version(tensor: torch.Tensor) -> int:
    """It misses writes through `.data`, which a sample may catch."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _safe_sample(tensor: torch.Tensor) -> bytes | None:
    """Another model's memory on a GPU may be unmapped while its engine sleeps."""
    values = values_of(tensor)
    return (sample([values]) or None) if values.is_cpu else None
