"""Opens a checkpoint for the reload check, and finds what is wrong with how it describes itself."""

from dataclasses import dataclass, field
from pathlib import Path

from reloom import _core, _options
from reloom._error import Error
from reloom._ranks import model_of
from reloom._verify import Finding
from reloom._weights import Weights
from reloom.distributed._load import open_as


@dataclass
class Saved:
    weights: Weights
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runnable: bool = True
    """False if its own config does not fit its weights."""
    consolidated: Path | None = None


def open_saved(path: _options.StrPath, live: _core.Model) -> Saved:
    try:
        saved = Saved(Weights(_options.open_core(path, None, None, tolerant=True)))
        saved.findings = _differences(_core.Model.parse(saved.weights._core.config()), live)
    except Error as error:
        saved = Saved(open_as(path, live, "config", tolerant=True))
        _explain(saved, live, error)
    facts = saved.weights.describe()
    folder = Path(facts["path"])
    saved.notes.insert(0, f"read {folder}")
    if facts["layout"] == "automodel" and "format" not in facts["details"]:
        detail = "transformers would not load Automodel's in-memory names; convert it --to hf"
        saved.findings.append(Finding("names", "layout", detail))
    elif facts["layout"] == "automodel" and any(folder.glob("consolidated/*.safetensors")):
        saved.consolidated = folder / "consolidated"
    return saved


def _differences(saved: _core.Model, live: _core.Model) -> list[Finding]:
    return [
        Finding(setting, "config", f"{theirs} in the checkpoint, but {ours} in the live model")
        for setting, theirs, ours in saved.differences(live)
    ]


def _explain(saved: Saved, live: _core.Model, refusal: Error) -> None:
    """Why the checkpoint opens only with the live model's config."""
    facts = saved.weights.describe()
    files = [Path(facts["path"], place, "config.json") for place in ("", ".hf_metadata", "hf")]
    file = next(filter(Path.exists, files), None)
    if file is None and facts["layout"] != "hf":
        saved.notes.append("it has no config that describes the model, so none was compared")
        return
    try:
        saved.findings = _differences(model_of(file), live) if file else []
    except Error as error:
        refusal = error
    saved.findings = saved.findings or [Finding("config.json", "config", str(refusal))]
    saved.runnable = False
