"""What an engine serves, what it is offered, and whether it would load all of that."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reloom._error import Error
from reloom._ranks import model_of
from reloom._weights import Weights

Config = dict[str, Any]

_DTYPES = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}


@dataclass(frozen=True)
class Served:
    """What a server says of itself. None stands for what it does not say."""

    model_path: str | None = None
    workers: int = 1
    """The ranks that it adds to an update group."""
    config: Config | None = None
    """Its Hugging Face config, if it tells. Otherwise that is read from `model_path`."""
    overrides: Config = field(default_factory=dict)
    """Launch-time changes to the config."""
    model_type: str | None = None
    quantization: str | None = None
    """A method named at launch, which wins over the config's."""
    dtype: str | None = None
    """As the server spells it, perhaps "auto"."""
    joins_while_serving: bool = True
    """False if its workers take a request at different steps: one would wait in the group for
    another that waits for it in a forward pass."""
    details: Config = field(default_factory=dict, repr=False)
    """For the engine's own class."""


@dataclass(frozen=True)
class Offer:
    """What is about to be sent."""

    config: Config
    quantization: str | None
    from_disk: bool = False


def read_config(path: str | None) -> Config | None:
    """The config in an engine's folder. A relative path or a hub id may mean another model here."""
    if not path or not Path(path).is_absolute():
        return None
    try:
        return dict(json.loads((Path(path) / "config.json").read_text()))
    except (OSError, ValueError, TypeError):
        return None


def stated_config(config: Any) -> Config:
    """Keeps quantization_config, which a model's description need not."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if isinstance(config, Mapping):
        return dict(config)
    path = Path(config)
    if path.is_file():
        try:
            return dict(json.loads(path.read_text()))
        except (ValueError, TypeError) as error:
            raise Error(f"{path} is not a JSON config: {error}") from None
    return read_config(str(path.absolute())) or dict(json.loads(model_of(config).config()))


def dtype_of(served: Served, config: Config) -> str:
    """What the server casts weights to. Left to choose, SGLang takes f16 in place of f32."""
    if named := _DTYPES.get(str(served.dtype).removeprefix("torch.")):
        return named
    stored = str(config.get("dtype") or config.get("torch_dtype"))
    return "bf16" if stored.endswith("bfloat16") else "f16"


def quantization_of(config: Config) -> str | None:
    settings = config.get("quantization_config")
    return str(settings.get("quant_method", "an unnamed method")) if settings else None


def offer_of(weights: Weights, *, decoded: bool = False, from_disk: bool = False) -> Offer:
    facts, config = weights.describe(), weights.config
    if "fp8-block" in facts["encodings"] and not decoded:
        remedy = "convert the folder with --dtype bf16" if from_disk else "pass dtype='bf16'"
        raise Error(f"FP8 weights cannot be synced; {remedy}, for a server of unquantized ones")
    packed = 0 if decoded else facts["encodings"].get("mxfp4", 0)
    if packed:
        matrices = 3 * facts["moe_layers"] * facts["experts"]
        if packed != matrices * facts["hidden_size"] * config["intermediate_size"]:
            raise Error("only some experts are MXFP4, and no engine loads a mix; decode to bf16")
    return Offer(config, "mxfp4" if packed else None, from_disk)


def require_match(served: Served, config: Config, offer: Offer) -> None:
    """Engines drop what they do not expect, and report success."""
    ours = offer.config.get("model_type")
    for theirs in (served.model_type or ours, config.get("model_type")):
        if theirs != ours and {theirs, ours} != {"kimi_k2", "deepseek_v3"}:  # Two names for one.
            raise Error(f"it serves a {theirs!r} model, but the weights are {ours!r}")
    models = [model_of({k: v for k, v in c.items() if k != "quantization_config"})
              for c in (config, offer.config)]  # fmt: skip
    if differences := models[0].differences(models[1]):
        listed = ", ".join(f"{name} is {a} there and {b} here" for name, a, b in differences)
        raise Error(f"it serves another model: {listed}. Launch it with these weights' config")
    method = served.quantization or quantization_of(config)
    if method == offer.quantization:
        return
    if method == "mxfp4":
        raise Error(
            "it serves MXFP4 experts, and would drop unquantized ones while reporting success. "
            "Launch it on a bf16 copy: reloom convert MODEL COPY --to hf --dtype bf16. Or quantize "
            "what is sent, with quant='mxfp4'"
        )
    if method:
        raise Error(f"it serves weights quantized with {method!r}; launch it on a bf16 copy")
    remedy = "convert the folder with --dtype bf16" if offer.from_disk else "pass dtype='bf16'"
    raise Error(f"it serves unquantized experts, and would drop MXFP4 ones; {remedy}")


def require_engine_names(weights: Weights, folder: Path) -> None:
    """Reloom opens more forms of a Hugging Face folder than engines load."""
    facts = weights.describe()
    remedy = f"write a copy with: reloom convert {folder} COPY --to hf"
    files = sorted(folder.glob("*.safetensors"))
    if facts["layout"] != "hf" or not files:
        raise Error(f"{folder} is not a Hugging Face folder of safetensors files; {remedy}")
    if Path(facts["path"]).resolve() != folder.resolve():
        raise Error(f"engines would not load the weights at {facts['path']}; pass that folder")
    stacked = facts["family"] == "gpt_oss"
    dropped = re.compile(r"\.experts\.\d" if stacked else r"\.experts\.\D")
    # With no index to go by, engines load every file, and the last copy of a tensor wins.
    indexed = (folder / "model.safetensors.index.json").exists()
    seen: set[str] = set()
    for file in files:
        with file.open("rb") as stream:
            names = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        if name := next(filter(dropped.search, names), None):
            raise Error(f"{file} holds {name!r}, a name that engines may drop silently; {remedy}")
        if not indexed and (repeated := seen.intersection(names) - {"__metadata__"}):
            raise Error(f"{file} holds {min(repeated)!r}, and so does another file; {remedy}")
        seen.update(names)
    if "model.embed_tokens.weight" not in seen:
        raise Error(f"{folder} holds its tied embedding only as lm_head.weight; {remedy}")
