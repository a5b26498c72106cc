"""What an engine says that it serves."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reloom import _options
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
    """Those that take part in an update."""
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
    direct: bool = False
    """Whether its workers run Reloom's part of the direct route."""
    details: Config = field(default_factory=dict, repr=False)
    """For the engine's own class."""


def read_config(path: str | None) -> Config | None:
    """The config in an engine's folder. A relative path or a hub id may mean another model here."""
    if not path or not Path(path).is_absolute():
        return None
    try:
        return _with_modelopts(Path(path) / "config.json")
    except (OSError, ValueError, TypeError):
        return None


def _with_modelopts(file: Path) -> Config:
    """Its older releases say nothing in config.json, and engines look beside that."""
    config, beside = dict(json.loads(file.read_text())), file.with_name("hf_quant_config.json")
    if not is_quantized(config) and beside.is_file():
        config["quantization_config"] = json.loads(beside.read_text())
    return config


def is_quantized(config: Config) -> bool:
    return any(each.get("quantization_config") for each in (config, text_config(config)))


def opened(folder: object) -> Weights | None:
    """None unless it is a folder with weights."""
    if not isinstance(folder, str | os.PathLike) or not any(Path(folder).glob("*.safetensors")):
        return None
    return Weights(_options.open_core(folder))


def stated_config(config: Any) -> Config:
    """Keeps quantization_config, which a model's description need not."""
    if isinstance(config, Weights):
        return config.config
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if isinstance(config, Mapping):
        return dict(config)
    path = Path(config)
    if path.is_file():
        try:
            return _with_modelopts(path)
        except (ValueError, TypeError) as error:
            raise Error(f"{path} is not a JSON config: {error}") from None
    return read_config(str(path.absolute())) or dict(json.loads(model_of(config).config()))


def text_config(config: Config) -> Config:
    return config.get("text_config") or config


def overridden(config: Config, overrides: Config) -> Config:
    """An override of a config within this one changes only the keys that it names."""
    inner = {
        key: overridden(config[key], value)
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return config | overrides | inner


def dtype_of(served: Served, config: Config) -> str:
    """What the server casts weights to. Left to choose, SGLang takes f16 in place of f32."""
    return _known_dtype(served, config) or "f16"


def dtype_to_send(served: Served, config: Config) -> str:
    """A server that has chosen, and does not tell, must do the rounding itself."""
    return _known_dtype(served, config) or "f32"


def _known_dtype(served: Served, config: Config) -> str | None:
    if named := _DTYPES.get(str(served.dtype).removeprefix("torch.")):
        return named
    stated = [c.get(key) for c in (config, text_config(config)) for key in ("dtype", "torch_dtype")]
    stored = _DTYPES.get(str(next(filter(None, stated), None)).removeprefix("torch."))
    return None if stored == "f32" else stored
