"""One rank's part in putting a layout's tensors together: what it copies, sends and receives.

Every rank takes its steps in one global order, and only ever waits for a step that it has posted.
So both ends of the earliest unfinished message always reach it, and there is no deadlock.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from reloom import _core
from reloom._error import Error
from reloom.distributed._batches import Copies
from reloom.distributed._moves import move_of
from reloom.distributed._shards import PlacedShard

# A rank stages at most this many messages, which take a quarter of a bucket between them.
STAGED_MESSAGES = 4
LARGEST_MESSAGE = 8 << 20
# How far above an equal share a rank may write, to spare the network.
_IMBALANCE = 1.2


def message_bytes(bucket_size: int) -> int:
    return max(1, min(LARGEST_MESSAGE, bucket_size // (4 * STAGED_MESSAGES)))


@dataclass(frozen=True)
class Output:
    number: int
    name: str
    dtype: torch.dtype
    shape: list[int]
    padded: bool = False
    """Whether some of it is filled by nobody, and must be zeros."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.count * int(self.dtype.itemsize)


class Gather:
    """Copies out of one shard, renumbered so that a call is handed only the tensors it reads."""

    def __init__(self, shard: int, copies: Sequence[_core.Copy]) -> None:
        numbers: dict[int, int] = {}
        self.shard = shard
        self.copies = [c.out_of(numbers.setdefault(c.tensor, len(numbers))) for c in copies]
        self.tensors = list(numbers)


@dataclass(frozen=True)
class Send:
    output: Output
    peer: int
    count: int
    pack: Gather
    as_stored: bool


@dataclass(frozen=True)
class Receive:
    output: Output
    peer: int
    count: int
    offset: int | None
    unpack: list[_core.Copy]


@dataclass
class Bucket:
    outputs: list[Output] = field(default_factory=list)
    bytes: int = 0
    local: list[tuple[Output, Gather]] = field(default_factory=list)
    messages: list[Send | Receive] = field(default_factory=list)
    broadcasts: list[tuple[Output, int]] = field(default_factory=list)
    """They follow the messages, each from the rank that put its tensor together."""

    def expect(self, output: Output) -> None:
        self.outputs.append(output)
        self.bytes += output.bytes

    @cached_property
    def batch(self) -> tuple[list[tuple[int, int]], Copies]:
        """All of `local` at once, into `outputs`. Each source is a shard, and a tensor there."""
        sources: dict[tuple[int, int], int] = {}
        targets = {output.number: place for place, output in enumerate(self.outputs)}
        moves = [
            move_of(
                sources.setdefault((gather.shard, gather.tensors[copy.tensor]), len(sources)),
                targets[output.number],
                copy,
            )
            for output, gather in self.local
            for copy in gather.copies
        ]
        return list(sources), Copies(moves)


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _core.torch_name(name))
    return dtype


def outputs_of(plan: "_core.Exchange | _core.Delivery") -> list[Output]:
    return [
        Output(number, name, torch_dtype(dtype), shape)
        for number, (name, dtype, shape) in enumerate(plan.tensors())
    ]


class Route:
    """It starts with one empty bucket."""

    def __init__(self, shards: Sequence[PlacedShard], rank: int, bucket_size: int) -> None:
        self._shards = shards
        self._rank = rank
        self.message_bytes = message_bytes(bucket_size)
        # What two buckets may hold, once the staged messages have their share.
        self.room = 2 * bucket_size - STAGED_MESSAGES * self.message_bytes
        self.buckets = [Bucket()]

    def make_room(self, output: Output) -> None:
        """For a tensor that this rank gets: in the last bucket, or else in a new one."""
        if self.buckets[-1].outputs and self.buckets[-1].bytes + output.bytes > self.room // 2:
            self.buckets.append(Bucket())
        self.buckets[-1].expect(output)

    def gather(self, output: Output, messages: Iterable[_core.Message], receiver: int) -> None:
        for message in messages:
            holders = self._shards[message.shard].holders
            sender = receiver if receiver in holders else holders[output.number % len(holders)]
            self.add(output, message, sender, receiver)

    def add(self, output: Output, message: _core.Message, sender: int, receiver: int) -> None:
        """This rank's part in that, if any, goes in the last bucket."""
        bucket = self.buckets[-1]
        if self._rank == sender == receiver:
            bucket.local.append((output, Gather(message.shard, message.direct)))
        elif self._rank == receiver:
            receive = Receive(output, sender, message.count, message.offset, message.unpack)
            bucket.messages.append(receive)
        elif self._rank == sender:
            pack = Gather(message.shard, message.pack)
            bucket.messages.append(Send(output, receiver, message.count, pack, message.as_stored))

    def traffic(self) -> tuple[int, int]:
        """The bytes that this rank sends, and that it receives. A broadcast counts as it does in a
        ring, where every rank passes it on once."""
        sent = received = 0
        for bucket in self.buckets:
            for message in bucket.messages:
                size = message.count * message.output.dtype.itemsize
                sent += size * isinstance(message, Send)
                received += size * isinstance(message, Receive)
            for output, root in bucket.broadcasts:
                sent += output.bytes
                received += output.bytes * (root != self._rank)
        return sent, received


def route_to(
    receivers: Sequence[int],
    exchange: _core.Exchange,
    shards: Sequence[PlacedShard],
    rank: int,
    bucket_size: int,
) -> Route:
    """`receivers` has a rank for each tensor."""
    route = Route(shards, rank, bucket_size)
    for output, receiver in zip(outputs_of(exchange), receivers, strict=True):
        if receiver == rank:
            route.make_room(output)
        route.gather(output, _messages(exchange, output), receiver)
    return route


def route_to_all(
    ranks: int, exchange: _core.Exchange, shards: Sequence[PlacedShard], rank: int, bucket_size: int
) -> Route:
    """Each tensor is put together on the least loaded of the ranks that hold most of it, and
    broadcast from there. So neither a rank's bytes nor its broadcasts grow with the ranks."""
    route, loads = Route(shards, rank, bucket_size), [0] * ranks
    for output in outputs_of(exchange):
        route.make_room(output)
        messages = _messages(exchange, output)
        if all(len(shards[message.shard].holders) == ranks for message in messages):
            route.gather(output, messages, rank)
            continue
        held = _held_by_rank(messages, shards)
        _, _, root = min((-count, loads[holder], holder) for holder, count in held.items())
        loads[root] += output.bytes
        route.gather(output, messages, root)
        route.buckets[-1].broadcasts.append((output, root))
    return route


def _messages(exchange: _core.Exchange, output: Output) -> list[_core.Message]:
    messages = exchange.messages(output.number)
    if sum(message.count for message in messages) != output.count:
        raise Error(f"the plan does not fill tensor {output.name}")
    return messages


def _held_by_rank(messages: Iterable[_core.Message], shards: Sequence[PlacedShard]) -> Counter[int]:
    held: Counter[int] = Counter()
    for message in messages:
        held.update(dict.fromkeys(shards[message.shard].holders, message.count))
    return held


def choose_owners(exchange: _core.Exchange, shards: Sequence[PlacedShard], ranks: int) -> list[int]:
    """Who writes each tensor: the rank that holds most of it, unless it has its share already."""
    outputs = outputs_of(exchange)
    limit = _IMBALANCE * sum(output.bytes for output in outputs) / ranks
    owners, loads = [0] * len(outputs), [0] * ranks
    for output in sorted(outputs, key=lambda output: -output.bytes):
        held = _held_by_rank(exchange.messages(output.number), shards)
        fitting = [(-n, loads[r], r) for r, n in held.items() if loads[r] + output.bytes <= limit]
        owner = (
            min(fitting)[2] if fitting else min(range(ranks), key=lambda r: (loads[r], -held[r]))
        )
        owners[output.number] = owner
        loads[owner] += output.bytes
    return owners
