"""Chooses between TransformerLens's two classes, and imports neither until then."""

from importlib import import_module, metadata
from typing import Any

from reloom import _core
from reloom._error import Error
from reloom._options import Patches, StrPath
from reloom._weights import Weights

# Before 3.7.0 the bridge drops GPT-OSS's sinks, and in 3.7 reset_hooks misses experts' hooks.
_OLDEST_BRIDGE = "3.8.1"


def load(
    source: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    device_map: str | dict[str, Any] | None = None,
    n_layers: int | None = None,
    experts: str = "auto",
    hooked: bool = False,
    config: StrPath | None = None,
    prefer: str | None = None,
    patch: Patches | None = None,
    tokenizer: Any = None,
) -> Any:
    """Returns a `TransformerBridge`, or with `hooked` a `HookedTransformer`.

    `tokenizer` replaces the checkpoint's own. With neither, the model takes token ids alone.
    The other arguments are those of `reloom.torch.load`.
    """
    version = _installed_version()
    if hooked and device_map is not None:
        raise Error("a HookedTransformer takes no device_map; pass device, or leave out hooked")
    if not hooked:
        _require_right_bridge(version)

    from reloom.torch._state import open_source

    weights = open_source(source, config, prefer, patch)
    # Hooked experts, and the attention of both classes, are not transformers' own code.
    model = _core.model_in(weights._core)
    model.require_family("reloom.lens")
    if model.score_head:
        raise Error(f"reloom.lens has no place for the model's score head, {model.score_head}")
    if not model.has_plain_layers:
        raise Error(f"reloom.lens does not know {model.class_name}'s layers; use reloom.torch.load")
    model.require_known_maths("reloom.lens", rope=True)
    options = {
        "dtype": dtype,
        "device": device,
        "n_layers": n_layers,
        "experts": experts,
        "tokenizer": _own_tokenizer(weights) if tokenizer is None else tokenizer,
    }
    if hooked:
        return import_module("reloom.lens._hooked").load(weights, **options)
    return import_module("reloom.lens._bridge").load(weights, device_map=device_map, **options)


def _own_tokenizer(weights: Weights) -> Any:
    from reloom.torch._source import load_tokenizer

    tokenizer = load_tokenizer(weights)
    if tokenizer is not None:
        # Or TransformerLens would load it again, from a folder that may not hold it. It goes on to
        # try the tokenizer, and puts the first token in front itself where that is needed.
        tokenizer.init_kwargs["add_bos_token"] = True
    return tokenizer


def _installed_version() -> str:
    try:
        return metadata.version("transformer-lens")
    except metadata.PackageNotFoundError as error:
        raise Error("reloom.lens needs TransformerLens; pip install transformer-lens") from error


def _require_right_bridge(version: str) -> None:
    from packaging.version import Version

    if version == "0.0.0":  # What an install from git calls itself.
        bridge = import_module("transformer_lens.model_bridge").TransformerBridge
        is_right = hasattr(bridge, "remove_all_hook_fns")  # New in 3.8.
    else:
        is_right = Version(version) >= Version(_OLDEST_BRIDGE)
    if not is_right:
        raise Error(
            f"TransformerLens {version} is too old: its bridge computes GPT-OSS wrongly or leaves "
            f"hooks on experts after a reset; pip install 'transformer-lens>={_OLDEST_BRIDGE}'"
        )
