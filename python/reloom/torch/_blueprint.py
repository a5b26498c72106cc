"""What transformers builds from a config, and how it saves and loads that.

A module's tensors are often not the saved ones: towers are renamed, and experts are fused. Here
transformers' own conversions run on traced tensors, so Reloom states none of them.
"""

import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from reloom import _frameworks
from reloom._core import Trace
from reloom._error import Error
from reloom.torch._tracing import Traced

Traces = dict[str, Trace]


def transformers_5(module: str = "") -> Any:
    package = _frameworks.require("transformers", "this needs transformers 5; install it")
    if int(package.__version__.partition(".")[0]) < 5:
        raise Error(f"this needs transformers 5, but {package.__version__} is here")
    return import_module(f"transformers.{module}") if module else package


def class_named_by(settings: Mapping[str, Any]) -> Any:
    """No custom code is run."""
    names = settings.get("architectures") or [None]
    kind = getattr(transformers_5(), str(names[0]), None)
    if not hasattr(kind, "config_class"):
        raise Error(
            f"the config's 'architectures' is {settings.get('architectures')}, which names no "
            "model class of transformers"
        )
    return kind


def config_from(kind: Any, settings: Mapping[str, Any]) -> Any:
    """As `from_pretrained` reads it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(dict(settings)))
        return kind.from_pretrained(folder)


def saved_config(module: Any) -> dict[str, Any]:
    """The config.json that `save_pretrained` would write."""
    settings = dict(json.loads(module.config.to_json_string(use_diff=True)))
    settings.pop("transformers_weights", None)
    kind, dtype = _class_of(module), str(module.dtype).removeprefix("torch.")
    return settings | {"architectures": [kind.__name__], "dtype": dtype}


class Blueprint:
    """A model on the meta device, with no wrapper, no sharding and none of a trainer's edits."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        kind: Any = None,
        config_kind: Any = None,
        conversions: Any = None,
    ) -> None:
        """From a config.json. `conversions` are those that a model was loaded with, which saving
        undoes."""
        self._loading = transformers_5("core_model_loading")
        kind = kind or class_named_by(settings)
        self.name: str = kind.__name__
        with _refusing(f"build {self.name} from the config"), torch.random.fork_rng(devices=[]):
            config = config_from(config_kind or kind.config_class, settings)
            with torch.device("meta"):
                self.model = kind(config)
        self.settings = dict(json.loads(self.model.config.to_json_string(use_diff=False)))
        """With this version's defaults and spellings."""
        self.model._weight_conversions = conversions
        self.tensors: dict[str, Any] = self.model.state_dict(keep_vars=True)
        self.unsaved = set(self.model._keys_to_ignore_on_save or ())
        groups: dict[int, list[str]] = {}
        followers = getattr(self.model, "all_tied_weights_keys", {})
        for name in sorted(self.tensors, key=followers.__contains__):
            groups.setdefault(id(self.tensors[name]), []).append(name)
        self.ties = {name: groups[id(tensor)] for name, tensor in self.tensors.items()}
        """For each name, all those of its tensor, with the one that the others follow first."""

    @staticmethod
    def of(module: Any) -> "Blueprint":
        conversions = getattr(module, "_weight_conversions", None)
        return Blueprint(saved_config(module), _class_of(module), type(module.config), conversions)

    def under(self, settings: Mapping[str, Any]) -> "Blueprint":
        """The same class with another config."""
        return Blueprint(settings, type(self.model), type(self.model.config))

    def without_ties(self, memories: Mapping[str, Hashable]) -> list[str]:
        """The names to save, given which share their memory. A tie counts only if loading would
        make it again."""
        stand_ins: dict[Hashable, torch.Tensor] = {}
        state = {
            name: stand_ins.setdefault((memory, self.ties[name][0]), torch.empty(1, device="cpu"))
            for name, memory in memories.items()
            if name not in self.unsaved
        }
        untie = transformers_5("modeling_utils").remove_tied_weights_from_state_dict
        with _refusing(f"save {self.name}"):
            return list(untie(state, self.model))

    def keeps_f32(self, name: str) -> bool:
        patterns = self.model._keep_in_fp32_modules_strict or ()
        return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)

    def buffers(self, owners: type = torch.nn.Module) -> list[str]:
        return [
            name
            for name, _ in self.model.named_buffers(remove_duplicate=False)
            if isinstance(self.model.get_submodule(name.rpartition(".")[0]), owners)
        ]

    def custom_code(self, settings: dict[str, Any]) -> dict[str, str]:
        """The files that `save_pretrained` adds for classes from the hub. It names them in
        `settings`."""
        save = transformers_5("dynamic_module_utils").custom_object_save
        with tempfile.TemporaryDirectory() as folder:
            for each in (self.model, self.model.config):
                if each._auto_class is not None:
                    save(each, folder, config=settings)
            return {file.name: file.read_text("utf-8") for file in Path(folder).iterdir()}

    def saved(self, state: Traces) -> Traces:
        """What `save_pretrained` makes of a module's tensors."""
        tensors = {name: Traced(trace) for name, trace in state.items()}
        with _refusing(f"save {self.name}"):
            tensors = self._loading.revert_weight_conversion(self.model, tensors)
        return {name: tensor.origin for name, tensor in tensors.items()}

    def loaded(self, stored: Traces) -> tuple[Traces, list[str]]:
        """What `from_pretrained` makes of a checkpoint's tensors, before it ties any, and the names
        that it would report as unexpected."""
        loading, model = self._loading, self.model
        rules = transformers_5("conversion_mapping").get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        known = model.base_model_prefix, self.tensors
        state: Traces = {}
        pending: dict[str, Any] = {}
        unexpected: dict[str, str] = {}
        for name in sorted(stored, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, renamings, converters, *known)
            if target not in self.tensors and name in self.tensors:
                target, pattern = loading.rename_source_key(name, [], [], *known)
            if target not in self.tensors:
                unexpected[target] = name
            elif pattern is None:
                _put(state, target, stored[name])
            else:
                if target not in pending:
                    pending[target] = copy.deepcopy(by_pattern[pattern])
                pending[target].add_tensor(target, name, pattern, Traced(stored[name]))
        for first, converter in pending.items():
            with _refusing(f"load {first}"):
                made = converter.convert(first, model=model, config=model.config)
            for name, tensor in made.items():
                _put(state, name, (tensor[0] if isinstance(tensor, list) else tensor).origin)
        report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unexpected))
        model._adjust_missing_and_unexpected_keys(report)
        return state, sorted(unexpected[name] for name in report.unexpected_keys)


def _class_of(module: Any) -> Any:
    # FSDP2 gives the module a class of its own, for which transformers has no conversions.
    kind = next(each for each in type(module).__mro__ if not hasattr(each, "reshard"))
    if not issubclass(kind, transformers_5().PreTrainedModel):
        raise Error(
            f"{kind.__name__} has no family, and is no transformers model, so the names to save "
            "it under are unknown"
        )
    return kind


def _put(state: Traces, name: str, trace: Trace) -> None:
    if state.setdefault(name, trace) is not trace:
        raise Error(f"two stored tensors would both be loaded as {name}")


@contextlib.contextmanager
def _refusing(purpose: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"Reloom cannot follow transformers' way to {purpose}: {error}") from None
    except Exception as error:
        raise Error(f"transformers cannot {purpose}: {type(error).__name__}: {error}") from error
