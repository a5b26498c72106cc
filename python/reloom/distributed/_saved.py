"""Opens a checkpoint for the reload check, and finds what is wrong with how it describes itself."""

from dataclasses import dataclass, field
from pathlib import Path

from reloom import _core, _hub, _options
from reloom._error import Error
from reloom._ranks import model_of
from reloom._verify import Finding
from reloom._weights import Weights
from reloom.torch._carried import Carried


@dataclass
class Saved:
    weights: Weights | None
    """None if its tensors are not the model's."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runnable: bool = True
    """False if its own config does not fit its weights."""
    consolidated: Path | None = None


def open_saved(path: _options.StrPath, live: _core.Model, carried: Carried | None) -> Saved:
    if carried is not None:
        weights = Weights(_core.open_for(live, path, _hub.download, "checkpoint", tolerant=True))
        core, faults = carried.read_as(weights._core, live)
        findings = _findings(carried.differences(weights.config))
        findings += [Finding(*fault) for fault in faults]
        facts = weights.describe()
        if facts["layout"] == "hf" and not Path(facts["path"], "config.json").exists():
            findings.append(Finding("config.json", "config", "the folder has none"))
        saved = Saved(None if core is None else Weights(core), findings)
    else:
        weights, saved = _open_with_family(path, live)
    facts = weights.describe()
    folder = Path(facts["path"])
    saved.notes.insert(0, f"read {folder}")
    if carried is None and facts["layout"] == "automodel" and "format" not in facts["details"]:
        detail = "transformers would not load Automodel's in-memory names; convert it --to hf"
        saved.findings.append(Finding("names", "layout", detail))
    elif facts["layout"] == "automodel" and any(folder.glob("consolidated/*.safetensors")):
        saved.consolidated = folder / "consolidated"
    return saved


def _open_with_family(path: _options.StrPath, live: _core.Model) -> tuple[Weights, Saved]:
    """Why it does not open by itself is a finding."""
    try:
        weights = Weights(_options.open_core(path, tolerant=True))
        own = _core.Model.parse(weights._core.config())
        return weights, Saved(weights, _findings(own.differences(live)))
    except Error as error:
        weights = Weights(_core.open_for(live, path, _hub.download, "config", tolerant=True))
        return weights, _explained(weights, live, error)


def _findings(differences: list[list[str]]) -> list[Finding]:
    return [
        Finding(setting, "config", f"{theirs} in the checkpoint, but {ours} in the live model")
        for setting, theirs, ours in differences
    ]


def _explained(weights: Weights, live: _core.Model, refusal: Error) -> Saved:
    """Why the checkpoint opens only with the live model's config."""
    facts = weights.describe()
    files = [Path(facts["path"], place, "config.json") for place in ("", ".hf_metadata", "hf")]
    file = next(filter(Path.exists, files), None)
    if file is None and facts["layout"] != "hf":
        note = "it has no config that describes the model, so none was compared"
        return Saved(weights, notes=[note])
    findings = []
    try:
        findings = _findings(model_of(file).differences(live)) if file else []
    except Error as error:
        refusal = error
    findings = findings or [Finding("config.json", "config", str(refusal))]
    return Saved(weights, findings, runnable=False)
