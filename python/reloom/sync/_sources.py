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

    def pulse(self) -> None:
        pass

    def buckets(
        self, layout: str, down_proj: Any, size: _options.Size
    ) -> Generator[Bucket, None, None]:
        """Reads the next bucket while the caller sends this one, unless this one is oversized."""
        tensors = self._weights.tensors(layout, dtype=self._dtype, down_proj=down_proj)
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

    def __init__(self, model: Any, dtype: str | None) -> None:
        self._model, self._dtype = model, dtype
        self.sends: bool = model._rank == 0

    def offer(self) -> Offer:
        return Offer(self._model.config, None)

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
