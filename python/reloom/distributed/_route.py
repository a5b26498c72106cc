"""One rank's part in putting a layout's tensors together: what it copies, sends and receives.

Every rank takes its steps in one global order, and only ever waits for a step that it has posted.
So both ends of the earliest unfinished message always reach it, and there is no deadlock.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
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
_LARGEST_MESSAGE = 8 << 20
# How far above an equal share a rank may write, to spare the network.
_IMBALANCE = 1.2


def message_bytes(bucket_size: int) -> int:
    return max(1, min(_LARGEST_MESSAGE, bucket_size // (4 * STAGED_MESSAGES)))


@dataclass(frozen=True)
class Output:
    number: int
    name: str
    dtype: torch.dtype
    shape: list[int]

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
    peers: list[int]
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


def outputs_of(exchange: _core.Exchange) -> list[Output]:
    return [
        Output(number, name, getattr(torch, _core.torch_name(dtype)), shape)
        for number, (name, dtype, shape) in enumerate(exchange.tensors())
    ]


class Route:
    def __init__(
        self,
        exchange: _core.Exchange,
        shards: Sequence[PlacedShard],
        rank: int,
        receivers_of: Callable[[int], Sequence[int]],
        bucket_size: int,
    ) -> None:
        self.replicated = [(s, t) for s, t in exchange.replicated() if shards[s].holders[0] == rank]
        self.message_bytes = message_bytes(bucket_size)
        # What two buckets may hold, once the staged messages have their share.
        self.room = 2 * bucket_size - STAGED_MESSAGES * self.message_bytes
        self.buckets = [Bucket()]
        for output in outputs_of(exchange):
            receivers, bucket = receivers_of(output.number), self.buckets[-1]
            if rank in receivers:
                if bucket.outputs and bucket.bytes + output.bytes > self.room // 2:
                    self.buckets.append(bucket := Bucket())
                bucket.outputs.append(output)
                bucket.bytes += output.bytes
            messages = exchange.messages(output.number)
            if sum(message.count for message in messages) != output.count:
                raise Error(f"the plan does not fill tensor {output.name}")
            for message in messages:
                _add(bucket, output, message, shards[message.shard].holders, rank, receivers)


def _add(
    bucket: Bucket,
    output: Output,
    message: _core.Message,
    holders: list[int],
    rank: int,
    receivers: Sequence[int],
) -> None:
    if rank in receivers and rank in holders:
        bucket.local.append((output, Gather(message.shard, message.direct)))
    elif rank in receivers:
        receive = Receive(output, holders[0], message.count, message.offset, message.unpack)
        bucket.messages.append(receive)
    if rank == holders[0] and (peers := sorted(set(receivers).difference(holders))):
        pack = Gather(message.shard, message.pack)
        bucket.messages.append(Send(output, peers, message.count, pack, message.as_stored))


def choose_owners(exchange: _core.Exchange, shards: Sequence[PlacedShard], ranks: int) -> list[int]:
    """Who writes each tensor: the rank that holds most of it, unless it has its share already."""
    outputs = outputs_of(exchange)
    limit = _IMBALANCE * sum(output.bytes for output in outputs) / ranks
    owners, loads = [0] * len(outputs), [0] * ranks
    for output in sorted(outputs, key=lambda output: -output.bytes):
        held: Counter[int] = Counter()
        for message in exchange.messages(output.number):
            held.update(dict.fromkeys(shards[message.shard].holders, message.count))
        fitting = [(-n, loads[r], r) for r, n in held.items() if loads[r] + output.bytes <= limit]
        owner = (
            min(fitting)[2] if fitting else min(range(ranks), key=lambda r: (loads[r], -held[r]))
        )
        owners[output.number] = owner
        loads[owner] += output.bytes
    return owners
