"""Gives slime's loader each Megatron tensor of a Hugging Face folder. slime pads and shards it."""

from typing import Any

import torch

from reloom import _core, _options
from reloom._error import Error
from reloom.slime import _names


class Importer:
    """An entry of slime's table of loaders."""

    def __init__(self, model: _core.Model, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self._shard = _names.whole_shard(model, str(dtype).removeprefix("torch."))
        self._tensors = {
            name: (index, shape) for index, (name, _, shape) in enumerate(self._shard.tensors())
        }

    def __call__(self, name: str, reader: Any, config: Any) -> torch.Tensor:
        # slime makes a reader for each load, so the open checkpoint lasts as long as the load.
        if not hasattr(reader, "reloom_loader"):
            reader.reloom_loader = self._open(reader.path)
        name = _names.unwrapped(name)
        if _names.is_tied_head(self._model, name):
            name = "embedding.word_embeddings.weight"
        if name not in self._tensors:
            raise Error(f"loading {reader.path}: {_names.unknown_name(name)}")
        index, shape = self._tensors[name]
        dtype = torch.float32 if _names.is_correction(name) else self._dtype
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        data = tensor.view(-1).view(torch.uint8)
        reader.reloom_loader.read(index, data, _options.resources(None, None))
        return tensor

    def _open(self, path: _options.StrPath) -> _core.ShardLoader:
        return _core.ShardLoader(_options.open_core(path, None, None), self._model, self._shard)
