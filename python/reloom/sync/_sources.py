"""An open checkpoint and a live model, behind one interface."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch

from reloom import _core, _options
from reloom._error import Error
from reloom._ranks import bytes_of
from reloom._weights import Weights
from reloom.sync._calls import start
from reloom.sync._served import Offer, offer_of

Bucket = list[tuple[str, Any]]


class Checkpoint:
    sends = True

    def __init__(self, weights: Weights, dtype: str | None, quant: str | None) -> None:
        self._weights, self._dtype, self._quant = weights, dtype, quant

    def offer(self) -> Offer:
        if self._quant:
            return _mxfp4_offer(self._weights.config)
        return offer_of(self._weights, decoded=self._dtype is not None)

    def together(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def pulse(self) -> None:
        pass

    def buckets(
        self, layout: str, down_proj: Any, size: _options.Size
    ) -> Generator[Bucket, None, None]:
        """Reads the next bucket while the caller sends this one, unless this one is oversized."""
        tensors = self._weights.tensors(
            layout, dtype=self._dtype, quant=self._quant, down_proj=down_proj
        )
        limit = _options.size(size)
        buckets = _grouped(tensors, limit)

        def read() -> Bucket:
            return next(buckets, [])

        bucket = read()
        while bucket:
            oversized = bucket[0][1].nbytes > limit
            following = read if oversized else start(read).result
            yield bucket
            del bucket
            bucket = following()


def _grouped(tensors: Iterator[tuple[str, Any]], limit: int) -> Iterator[Bucket]:
    """Within the limit, or a single tensor."""
    buckets: list[Bucket] = [[]]
    room = limit
    for name, tensor in tensors:
        if buckets[0] and tensor.nbytes > room:
            yield buckets.pop()
            buckets, room = [[]], limit
        buckets[0].append((name, tensor))
        room -= tensor.nbytes
        del tensor
        if room <= 0:
            yield buckets.pop()
            buckets, room = [[]], limit
    yield buckets.pop()


class Live:
    """Every rank gathers, and the first one talks to the engines."""

    def __init__(self, model: Any, dtype: str | None, quant: str | None) -> None:
        self._model, self._dtype, self._quant = model, dtype, quant
        self.sends: bool = model._rank == 0

    def offer(self) -> Offer:
        return _mxfp4_offer(self._model.config) if self._quant else Offer(self._model.config, None)

    def together(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._model._together()
        return context

    def pulse(self) -> None:
        """Inside `together`: restarts the other ranks' timeout, and raises if one has given up."""
        with self._model._together() as current:
            current.pulse()

    def buckets(
        self, layout: str, down_proj: Any, size: _options.Size
    ) -> Generator[Bucket, None, None]:
        if not self._quant:
            yield from self._model._buckets(layout, self._dtype, down_proj, size, 0)
            return
        if down_proj == "in-out":
            raise Error("quantized blocks cannot be transposed")
        with closing(self._model._buckets(layout, self._dtype, None, size, 0)) as buckets:
            for bucket in buckets:
                bucket[:] = [entry for each in bucket for entry in _in_mxfp4(*each)]
                yield bucket
                del bucket


def _mxfp4_offer(config: Any) -> Offer:
    sizes = config["hidden_size"], config.get("intermediate_size", 0)
    if config["model_type"] != "gpt_oss" or any(size % 32 for size in sizes):
        raise Error("quant='mxfp4' is for GPT-OSS, with widths that are multiples of 32")
    return Offer(config, "mxfp4")


def _in_mxfp4(name: str, tensor: torch.Tensor) -> Bucket:
    """Experts are encoded on the CPU."""
    if not name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
        return [(name, tensor)]
    experts, inputs, outputs = tensor.shape
    scales = torch.empty(experts, outputs, inputs // 32, dtype=torch.uint8, device="cpu")
    codes = scales.new_empty(*scales.shape, 16)
    dtype, resources = str(tensor.dtype).removeprefix("torch."), _options.resources(None, None)
    try:
        _core.encode_mxfp4(
            bytes_of(tensor), dtype, list(tensor.shape), codes.view(-1), scales.view(-1), resources
        )
    except Error as error:
        raise Error(f"{name}: {error}") from None
    return [
        (f"{name}_blocks", codes.to(tensor.device)),
        (f"{name}_scales", scales.to(tensor.device)),
    ]


Source = Checkpoint | Live


def source_of(source: object, dtype: str | None, quant: str | None) -> Source:
    if isinstance(source, Weights):
        return Checkpoint(source, dtype, quant)
    if hasattr(source, "_buckets"):
        return Live(source, dtype, quant)
    raise Error(
        "the source should come from reloom.open or reloom.distributed.LiveModel, "
        f"but is a {type(source).__name__}"
    )
