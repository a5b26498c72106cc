"""Tiny models of every family. Each module beside this one lists some in its `CASES`.

A type's first case runs in `make test`, and its variants in `make test-peers`.
"""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model_type: str
    config: dict
    """The keywords of transformers' config class, with dicts for the configs within it."""
    seed: int = 0
    adjust: Callable | None = None
    """`adjust(model, draw)` changes the random model, such as a table of integers."""
    release: Callable | None = None
    """`release(tensors, config, draw)` edits both dicts, from what transformers saves to what the
    makers release: it adds multi-token prediction, and respells. `draw` is a family_models.Draw."""

    megatron_refusal: str | None = None
    """If it cannot go to Megatron, a pattern in the error."""
    needs_config: bool = False
    """A trainer's settings need not describe it, so it may be refused without `--config`."""
    read_as: str | None = None
    """An older family that computes the same, for which it is taken without `--config`."""
    generic_needs_config: bool = False
    """The same, but only for Megatron-LM's and a provider's, which name no family's code."""
    bridge_refusal: str | None = None
    """Why Megatron-Bridge cannot import it rightly itself. It must still load and run Reloom's."""
    cannot_build: str | None = None
    """Why Megatron-Bridge's model cannot even be built here."""
    cannot_run: str | None = None
    """Why that model gives no logits on a CPU, or not transformers'. Its tensors still count."""
    corrections: tuple[str, ...] = ()
    """The fields in which run_config.yaml rightly differs from Megatron-Bridge's own config."""
    shardings: tuple[str, ...] = ("1", "tp2-ep2", "pp2")
    """Any of tp, pp, ep and etp. A model with no experts ignores ep."""

    not_in_vllm: str | None = None
    """Why vLLM's CPU build cannot serve it rightly. Each type's first with no reason is served."""
    not_in_automodel: str | None = None
    """Why NeMo Automodel's own model cannot hold it on a CPU. Likewise."""

    def __str__(self):
        return self.name


@functools.cache
def all_cases():
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    cases = [case for module in modules for case in module.CASES]
    assert len({case.name for case in cases}) == len(cases), "two cases share a name"
    return cases


def first_cases(unless=None):
    """Each type's first, of those that do not set the field `unless`."""
    firsts = {}
    for case in all_cases():
        if not (unless and getattr(case, unless)):
            firsts.setdefault(case.model_type, case)
    return list(firsts.values())


def variants():
    return [case for case in all_cases() if case not in first_cases()]
