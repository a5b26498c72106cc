"""Follows a route. If the wire allows, the next bucket fills while the consumer has this one."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache

import torch

from reloom._error import Error
from reloom.distributed import _kernels
from reloom.distributed._round import Round, in_background
from reloom.distributed._route import STAGED_MESSAGES, Bucket, Gather, Output, Receive, Route, Send
from reloom.distributed._shards import Held, device_of
from reloom.distributed._wire import Wait, Wire

Filled = list[tuple[Output, torch.Tensor]]

# Messages that need no staging cost little while they wait, but not nothing.
POSTED_MESSAGES = 256


@dataclass
class _Posted:
    message: Send | Receive
    wait: Wait
    data: torch.Tensor
    stage: torch.Tensor | None


@cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since torch keeps freed memory for the stream that it was made on."""
    return torch.cuda.Stream(device)


class Transfer:
    def __init__(self, route: Route, held: Held, wire: Wire, current: Round) -> None:
        self._route = route
        self._held = held
        self._wire = wire
        self._round = current
        self.device = device_of(held)
        self._stream = _stream_on(self.device) if self.device.type == "cuda" else None
        self._stages = [torch.empty(0, dtype=torch.uint8)] * STAGED_MESSAGES
        self._posted: deque[_Posted] = deque()
        self._targets: dict[int, torch.Tensor] = {}
        self._filled: Filled = []
        self._awaited: list[int] = []

    def buckets(self, ahead: bool = True) -> Iterator[Filled]:
        """Yields one list for each of the route's buckets, and keeps no tensor of it. Without
        `ahead`, the wire is the consumer's while it has one."""
        started = None
        for bucket, following in itertools.pairwise([*self._route.buckets, None]):
            assert bucket is not None
            filled = [self._finish(started or self._start(bucket))]
            fits = following is not None and bucket.bytes + following.bytes <= self._route.room
            early = ahead and fits and not self._wire.exclusive
            started = self._start(following) if following is not None and early else None
            yield filled.pop()

    def _start(self, bucket: Bucket) -> Future[None]:
        return in_background(lambda: self._fill(bucket))

    def _finish(self, future: Future[None]) -> Filled:
        self._round.result(future, lambda: self._awaited)
        self._round.pulse()
        filled, self._filled = self._filled, []
        if self._stream is not None:
            for _, tensor in filled:
                tensor.record_stream(torch.cuda.current_stream(self.device))
        return filled

    def _fill(self, bucket: Bucket) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self.device)
            # Two communicators must not be at work at once, and the caller may have left one so.
            torch.cuda.synchronize(self.device)
            torch.cuda.set_stream(self._stream)
        for output in bucket.outputs:
            target = _kernels.allocate(output.count, output.dtype, self.device)
            self._targets[output.number] = target.zero_() if output.padded else target
        # Local copies are made while messages are on their way.
        local: deque[tuple[Output, Gather]] = deque()
        if _kernels.on_host(self.device):
            local.extend(bucket.local)
        else:
            self._copy_batch(bucket)
        for message in bucket.messages:
            while not self._stages or len(self._posted) >= POSTED_MESSAGES:
                if local:
                    self._copy_local(*local.popleft())
                self._complete(self._posted.popleft())
            self._post(message)
        while local:
            self._copy_local(*local.popleft())
        while self._posted:
            self._complete(self._posted.popleft())
        self._awaited = []
        broadcast_all(bucket.broadcasts, self._targets, self._wire, self._round)
        if self._stream is not None:
            self._stream.synchronize()
        self._filled = [(o, self._targets.pop(o.number).view(o.shape)) for o in bucket.outputs]

    def _copy_local(self, output: Output, gather: Gather) -> None:
        self._gather(gather, self._targets[output.number])
        self._round.advance()

    def _copy_batch(self, bucket: Bucket) -> None:
        self._require_open()
        places, copies = bucket.batch
        sources = [self._held[shard][tensor] for shard, tensor in places]
        copies.run(sources, [self._targets[output.number] for output in bucket.outputs])
        self._round.advance()

    def _require_open(self) -> None:
        if self._wire.closed:
            raise Error("the transfer was given up")

    def _gather(self, gather: Gather, target: torch.Tensor) -> None:
        self._require_open()
        tensors = self._held[gather.shard]
        _kernels.copy(gather.copies, [tensors[number] for number in gather.tensors], target)

    def _post(self, message: Send | Receive) -> None:
        stage = None
        if isinstance(message, Receive) and message.offset is not None:
            data = self._targets[message.output.number].narrow(0, message.offset, message.count)
        elif isinstance(message, Send) and message.as_stored:
            stored = self._held[message.pack.shard][message.pack.tensors[0]]
            data = stored.narrow(0, message.pack.copies[0].stride.source, message.count)
        else:
            stage, size = self._stages.pop(), message.count * message.output.dtype.itemsize
            if len(stage) < size:
                room = max(size, self._route.message_bytes)
                stage = _kernels.allocate(room, torch.uint8, self.device)
            data = stage[:size].view(message.output.dtype)
            if isinstance(message, Send):
                self._gather(message.pack, data)
        post = self._wire.send if isinstance(message, Send) else self._wire.receive
        with self._in_contact([message.peer], message.output):
            wait = post(data.view(torch.uint8), message.peer)
        self._posted.append(_Posted(message, wait, data, stage))

    def _complete(self, posted: _Posted) -> None:
        message = posted.message
        with self._in_contact([message.peer], message.output):
            posted.wait()
        if posted.stage is not None:
            if isinstance(message, Receive):
                _kernels.copy(message.unpack, [posted.data], self._targets[message.output.number])
            self._stages.append(posted.stage)
        self._round.advance()

    def _in_contact(
        self, peers: list[int], output: Output
    ) -> contextlib.AbstractContextManager[None]:
        self._awaited = peers
        return self._wire.in_contact(peers, output.name)


def broadcast_all(
    roots: Sequence[tuple[Output, int]],
    targets: Mapping[int, torch.Tensor],
    wire: Wire,
    current: Round,
) -> None:
    """In place. `targets` are flat, and go by their outputs' numbers."""
    for first in range(0, len(roots), POSTED_MESSAGES):
        waits = []
        for output, root in roots[first : first + POSTED_MESSAGES]:
            with wire.in_contact([], output.name):
                data = targets[output.number].view(torch.uint8)
                waits.append((output, wire.broadcast(data, root)))
        for output, wait in waits:
            with wire.in_contact([], output.name):
                wait()
            current.advance()
