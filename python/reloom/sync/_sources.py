"""An open checkpoint and a live model, behind one interface."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch

from reloom import _core, _options
from reloom._core import Offer
from reloom._error import Error
from reloom._form import Form
from reloom._ranks import bytes_of
from reloom._weights import Weights
from reloom.sync._calls import start
from reloom.sync._values import require_finite

Bucket = list[tuple[str, Any]]
Buckets = Generator[Bucket, None, None]
# The name and the shape of a tensor's codes, and of its scales.
Planes = Sequence[tuple[str, list[int]]]


class Checkpoint:
    sends = True

    def __init__(self, weights: Weights, dtype: str | None, quant: str | None) -> None:
        self._weights, self._dtype, self._quant = weights, dtype, quant

    def offer(self) -> Offer:
        return Offer.of_weights(self._weights._core, self._dtype is not None, self._quant or "")

    def together(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def pulse(self) -> None:
        pass

    def share(self, value: Any) -> Any:
        return value

    def survival(self, layout: str, held_in: Sequence[str]) -> float | None:
        """Of a merged adapter's update, after the coarsest rounding on its way."""
        quant = self.offer().quantization or None
        shares = [self._weights._survival(layout, d, quant) for d in {self._dtype, *held_in}]
        return min((share for share in shares if share is not None), default=None)

    def checked_buckets(
        self, layout: str, down_proj: Any, size: _options.Size, held_in: Sequence[str]
    ) -> Buckets:
        """Reads the weights once more than sending needs, but while the engines still serve."""
        stream = layout, self._dtype, self._quant, down_proj
        require_finite(self._weights._served_tensors(*stream), held_in, self.offer())
        return _read_ahead(self._weights._served_tensors(*stream), _options.size(size))


def _read_ahead(tensors: Iterator[tuple[str, Any]], limit: int) -> Buckets:
    """Reads the next bucket while the caller sends this one, unless this one is oversized."""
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


def kept_together(buckets: Buckets, groups: Sequence[Sequence[str]]) -> Iterator[Bucket]:
    """Holds a group's tensors back for the bucket that has the last of them."""
    group_of = {name: tuple(group) for group in groups for name in group}
    held: Bucket = []
    for bucket in buckets:
        bucket[:0] = held
        names = {name for name, _ in bucket}
        early = {name for name in names if not names.issuperset(group_of.get(name, ()))}
        # Copies, since a bucket's memory may be used again.
        held = [(name, tensor.clone()) for name, tensor in bucket if name in early]
        bucket[:] = [entry for entry in bucket if entry[0] not in early]
        if bucket:
            yield bucket
        del bucket
    assert not held


class Live:
    """Every rank gathers, and the first one talks to the engines."""

    def __init__(self, model: Any, dtype: str | None, quant: str | None) -> None:
        self._model, self._dtype, self._quant = model, dtype, quant
        self.sends: bool = model._rank == 0

    def offer(self) -> Offer:
        return Offer(self._model._model, self._quant or "")

    def together(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._model._together()
        return context

    def pulse(self) -> None:
        """Inside `together`: restarts the other ranks' timeout, and raises if one has given up."""
        with self._model._together() as current:
            current.pulse()

    def share(self, value: Any) -> Any:
        """A collective: gives every rank the sender's value."""
        with self._model._together() as current:
            return current.gather(value)[0]

    def survival(self, layout: str, held_in: Sequence[str]) -> None:
        pass

    def checked_buckets(
        self, layout: str, down_proj: Any, size: _options.Size, held_in: Sequence[str]
    ) -> Buckets:
        """A collective, in which the model checks its values and their copies."""
        if self._quant and down_proj == "in-out":
            raise Error("quantized blocks cannot be transposed")
        order = None if self._quant else down_proj
        buckets: Buckets = self._model._buckets(
            Form(layout, self._dtype, down_proj=order), size, 0, held_in
        )
        return _encoded(buckets, self.offer().packed_tensors()) if self._quant else buckets


def _encoded(buckets: Buckets, packed: Mapping[str, Planes]) -> Buckets:
    with closing(buckets):
        for bucket in buckets:
            bucket[:] = [
                entry
                for name, tensor in bucket
                for entry in (
                    _in_mxfp4(name, tensor, packed[name]) if name in packed else [(name, tensor)]
                )
            ]
            yield bucket
            del bucket


def _in_mxfp4(name: str, tensor: torch.Tensor, planes: Planes) -> Bucket:
    """Experts are encoded on the CPU."""
    encoded = {key: torch.empty(shape, dtype=torch.uint8, device="cpu") for key, shape in planes}
    codes, scales = encoded.values()
    dtype, resources = str(tensor.dtype).removeprefix("torch."), _options.resources(None, None)
    try:
        _core.encode_mxfp4(
            bytes_of(tensor), dtype, list(tensor.shape), codes.view(-1), scales.view(-1), resources
        )
    except Error as error:
        raise Error(f"{name}: {error}") from None
    return [(key, plane.to(tensor.device)) for key, plane in encoded.items()]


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
