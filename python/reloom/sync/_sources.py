"""An open checkpoint and a live model, behind one interface."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from reloom import _options
from reloom._error import Error
from reloom._weights import Weights
from reloom.sync._calls import start
from reloom.sync._served import Offer, offer_of

Bucket = list[tuple[str, Any]]


class Checkpoint:
    sends = True

    def __init__(self, weights: Weights, dtype: str | None) -> None:
        self._weights, self._dtype = weights, dtype

    def offer(self) -> Offer:
        return offer_of(self._weights, decoded=self._dtype is not None)

    def together(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def buckets(
        self, layout: str, down_proj: Any, size: _options.Size
    ) -> Generator[Bucket, None, None]:
        """Reads the next bucket while the caller sends this one."""
        tensors = self._weights.tensors(layout, dtype=self._dtype, down_proj=down_proj)
        limit = _options.size(size)
        coming = start(lambda: _fill(tensors, limit))
        while bucket := coming.result():
            coming = start(lambda: _fill(tensors, limit))
            yield bucket


def _fill(tensors: Iterator[tuple[str, Any]], limit: int) -> Bucket:
    bucket = []
    for name, tensor in tensors:
        bucket.append((name, tensor))
        limit -= tensor.nbytes
        if limit <= 0:
            break
    return bucket


class Live:
    """Every rank gathers, and the first one talks to the engines."""

    def __init__(self, model: Any, dtype: str | None) -> None:
        self._model, self._dtype = model, dtype
        self.sends: bool = model._rank == 0

    def offer(self) -> Offer:
        return Offer(self._model.config, None)

    def together(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._model._together()
        return context

    def buckets(
        self, layout: str, down_proj: Any, size: _options.Size
    ) -> Generator[Bucket, None, None]:
        yield from self._model._buckets(layout, self._dtype, down_proj, size, 0)


Source = Checkpoint | Live


def source_of(source: object, dtype: str | None) -> Source:
    if isinstance(source, Weights):
        return Checkpoint(source, dtype)
    if hasattr(source, "_buckets"):
        return Live(source, dtype)
    raise Error(
        "the source should come from reloom.open or reloom.distributed.LiveModel, "
        f"but is a {type(source).__name__}"
    )
