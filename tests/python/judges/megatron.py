"""What tests ask of real megatron-core. It runs in other processes, one for each rank."""

import dataclasses
from pathlib import Path

from judges.hf_models import TOLERANCE
from judges.megatron_ranks import Parallel, Spec, launch

ONE_RANK = Parallel()


def spread(reference):
    """TP2 PP2, and EP2 if the model has experts: four ranks."""
    return Parallel(tp=2, pp=2, ep=2 if Spec(reference.config).experts else 1)


def _check(rank_logits, reference, subject):
    last_stages = [logits for logits in rank_logits if logits is not None]
    assert last_stages
    for logits in last_stages:
        error = (logits - reference.logits).abs().max()
        assert error < TOLERANCE, f"Megatron's logits for {subject} are off by {error:.3g}"


def iteration_folder(root):
    """The folder that Megatron's tracker file selects."""
    name = (Path(root) / "latest_checkpointed_iteration.txt").read_text().strip()
    return Path(root) / (name if name == "release" else f"iter_{int(name):07d}")


@dataclasses.dataclass(frozen=True)
class Load:
    """A checkpoint root that should hold `reference`'s model. `options` are fields of Spec."""

    root: Path
    reference: object
    options: dict = dataclasses.field(default_factory=dict)


def assert_megatron_agrees(loads, parallel=ONE_RANK):
    """Megatron loads each checkpoint, finds the reference's weights, and gives its logits."""
    cases = [
        {
            "spec": Spec(load.reference.config, **load.options),
            "checkpoint": iteration_folder(load.root),
            "twin": load.reference.folder,
            "input_ids": load.reference.input_ids,
        }
        for load in loads
    ]
    results = launch("judges.megatron_jobs:load_and_run", cases, parallel)
    for load, rank_logits in zip(loads, results, strict=True):
        _check(rank_logits, load.reference, load.root)


def save_with_megatron(root, reference, parallel=ONE_RANK, iteration=7, **options):
    """Has Megatron save the reference's weights, once its logits show that it holds them rightly.

    The checkpoint states no settings. `options` are fields of Spec.
    """
    Path(root).mkdir(parents=True, exist_ok=True)
    (Path(root) / "latest_checkpointed_iteration.txt").write_text(str(iteration))
    iteration_folder(root).mkdir()
    case = {
        "spec": Spec(reference.config, **options),
        "checkpoint": iteration_folder(root),
        "twin": reference.folder,
        "input_ids": reference.input_ids,
    }
    [rank_logits] = launch("judges.megatron_jobs:fill_run_and_save", [case], parallel)
    _check(rank_logits, reference, reference.folder)
    return Path(root)
