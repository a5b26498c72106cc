"""An open checkpoint and a live model, behind one interface."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from reloom import _core, _frameworks, _options, _weights
from reloom._core import Offer
from reloom._error import Error
from reloom._form import Form
from reloom._weights import Weights
from reloom.distributed._outbox import Outbox
from reloom.sync._calls import start

Bucket = list[tuple[str, Any]]
Buckets = Generator[Bucket, None, None]


class Checkpoint:
    sends = True

    def __init__(self, weights: Weights) -> None:
        self.source = weights

    def offer(self) -> Offer:
        return Offer.of_weights(self.source._core)

    def together(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def pulse(self) -> None:
        pass

    def share(self, value: Any) -> Any:
        return value

    def survival(self, form: Form, held_in: Sequence[str]) -> float | None:
        """Of a merged adapter's update, after the coarsest rounding on its way."""
        forms = {form, *(replace(form, dtype=dtype) for dtype in held_in if not form.like)}
        resources = _options.resources(None, None)
        shares = [_core.survival(self.source._core, each.target(), resources) for each in forms]
        return min((share for share in shares if share is not None), default=None)

    def checked_buckets(self, form: Form, size: int, held_in: Sequence[str]) -> Buckets:
        """Reads the weights once more than sending needs, but while the engines still serve."""
        Outbox(self.source, form, size, held_in).check()
        resources = _options.resources(None, None)
        stream = self.source._current().tensors(form.target(), resources)
        return _read_ahead(_weights._read(stream, resources, _frameworks.wrapper("torch")), size)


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
    """Holds a group's tensors back for the bucket that has the last of them. So too with the
    scales beside them, each with its like."""
    modules = [[name.rpartition(".")[0] for name in group] for group in groups]
    group_of = {module: group for group in modules for module in group}

    def partners(name: str) -> list[str]:
        module, _, leaf = name.rpartition(".")
        return [f"{other}.{leaf}" for other in group_of.get(module, ())]

    held: Bucket = []
    for bucket in buckets:
        bucket[:0] = held
        names = {name for name, _ in bucket}
        early = {name for name in names if not names.issuperset(partners(name))}
        # Copies, since a bucket's memory may be used again.
        held = [(name, tensor.clone()) for name, tensor in bucket if name in early]
        bucket[:] = [entry for entry in bucket if entry[0] not in early]
        if bucket:
            yield bucket
        del bucket
    if held:  # These have no like.
        yield held


class Live:
    """Every rank has a part of it, and the first one talks to the engines."""

    def __init__(self, model: Any) -> None:
        self.source = model
        self.sends: bool = model._rank == 0

    def offer(self) -> Offer:
        return Offer(self.source._model)

    def together(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self.source._together()
        return context

    def pulse(self) -> None:
        """Inside `together`: restarts the other ranks' timeout, and raises if one has given up."""
        with self.source._together() as current:
            current.pulse()

    def share(self, value: Any) -> Any:
        """A collective: gives every rank the sender's value."""
        with self.source._together() as current:
            return current.gather(value if self.sends else None)[0]

    def survival(self, form: Form, held_in: Sequence[str]) -> None:
        pass

    def checked_buckets(self, form: Form, size: int, held_in: Sequence[str]) -> Buckets:
        """A collective, in which the model checks its values and their copies."""
        buckets: Buckets = self.source._buckets(form, size, 0, held_in)
        return buckets


Source = Checkpoint | Live


def is_source(source: object) -> bool:
    return isinstance(source, Weights) or hasattr(source, "_buckets")


def source_of(source: object) -> Source:
    if not is_source(source):
        raise Error(
            "the source should come from reloom.open or reloom.distributed.LiveModel, "
            f"but is a {type(source).__name__}"
        )
    return Checkpoint(source) if isinstance(source, Weights) else Live(source)
