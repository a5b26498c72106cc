"""What a model is built from: a checkpoint's tensors, tokenizer and generation settings."""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from reloom import _core, _frameworks, _options
from reloom._error import Error
from reloom._weights import Weights

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_OWN_DTYPE = (None, "auto", "keep")
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"}


def choose_dtype(weights: Weights, dtype: Any) -> torch.dtype:
    """From a torch dtype, its name or Reloom's. None is the checkpoint's own."""
    if dtype in _OWN_DTYPE:
        dtype = _core.main_dtype(weights._core)
    for known, name in _DTYPES.items():
        if dtype in (known, name, str(known).removeprefix("torch.")):
            return known
    raise Error(f"{dtype!r} is not a supported dtype; choose bf16, f16 or f32")


def require_update(weights: Weights, dtype: Any, packed: bool) -> None:
    """Only a `dtype` that the caller named may lose much of an adapter's update."""
    if dtype in _OWN_DTYPE:
        remedy = 'Pass dtype="f32" to keep it, or name this dtype to accept the loss'
        weights._require_update_in(_core.main_dtype(weights._core), remedy, packed_experts=packed)


def has_decoded_weights(weights: Weights) -> bool:
    """Those that are not are described by their dtype, such as f8e4m3 or i32."""
    encodings = weights.describe()["encodings"]
    return not all(re.match(r"bf16|bool|[fiuc]\d", name) for name in encodings)


def keeps_packed(weights: Weights, experts: str, device: Any) -> bool:
    if experts not in ("auto", "packed", "decoded"):
        raise Error(f"experts is {experts!r}; choose auto, packed or decoded")
    facts = weights.describe()
    model = _core.model_in(weights._core)
    if experts == "packed" and facts["moe_layers"] > 0:
        model.require_known_maths("packed experts", rope=False)
        if not model.has_known_experts:
            raise Error('this model\'s experts have another activation; use experts="decoded"')
    if experts != "auto":
        return experts == "packed" and facts["moe_layers"] > 0
    on_cpu = device is None or (not isinstance(device, int) and torch.device(device).type == "cpu")
    has_experts = facts["moe_layers"] > 0 and model.has_known_experts
    return has_experts and on_cpu and has_decoded_weights(weights)


def read_tensors(
    weights: Weights, layout: str, dtype: Any, keep: Callable[[str], bool]
) -> Iterator[tuple[str, torch.Tensor]]:
    target = _options.target(layout, _DTYPES[choose_dtype(weights, dtype)], None, None)
    reader, wrap = _core.TensorReader(weights._core, target), _frameworks.wrapper("torch")
    for index, name in enumerate(reader.names()):
        if keep(name):
            _, kind, shape, data = reader.read(index, _options.resources(None, None))
            yield name, wrap(data, kind, shape)
            del data  # Or it would stay on the CPU while the next is read.


def load_tokenizer(weights: Weights) -> Any:
    """None if the checkpoint has none. Its custom code is never run."""
    from transformers import AutoTokenizer

    files = _core.companions(weights._core)
    if not _VOCABULARIES & files.keys():
        return None
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files | {"config.json": weights._core.config().encode()}).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = weights.describe()["path"]
    return tokenizer
