"""Point-to-point messages between ranks. Those between two ranks are matched in order."""

import contextlib
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from reloom.distributed._round import in_background

Wait = Callable[[], object]

# A round times its waits and then closes the wire.
NEVER = timedelta(days=7)
_ABORT_S = 10.0


class Wire:
    """This one is for a single rank, which has no peers."""

    closed = False
    exclusive = False
    """Whether a message in flight can deadlock with the caller's collectives."""

    def send(self, data: torch.Tensor, peers: list[int]) -> list[Wait]:
        raise NotImplementedError

    def receive(self, data: torch.Tensor, peer: int) -> list[Wait]:
        raise NotImplementedError

    def close(self) -> None:
        """Wakes any thread that waits for a message."""
        self.closed = True


class GlooWire(Wire):
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        self._peers = [peer for peer in range(size) if peer != rank]

    def send(self, data: torch.Tensor, peers: list[int]) -> list[Wait]:
        return [partial(self._group.send([data], peer, 0).wait, NEVER) for peer in peers]

    def receive(self, data: torch.Tensor, peer: int) -> list[Wait]:
        return [partial(self._group.recv([data], peer, 0).wait, NEVER)]

    def close(self) -> None:
        super().close()
        # Gloo has no abort, but it drops all its connections when a wait times out.
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


class BatchedWire(Wire):
    """For NCCL, where batched messages share one communicator instead of one for each pair."""

    exclusive = True

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group = group
        self._device = device
        # All ranks must take part in a communicator's first operation.
        group.allreduce([torch.zeros(1, device=device)]).wait(NEVER)

    def send(self, data: torch.Tensor, peers: list[int]) -> list[Wait]:
        return self._post(self._group.send, data, peers)

    def receive(self, data: torch.Tensor, peer: int) -> list[Wait]:
        return self._post(self._group.recv, data, [peer])

    def close(self) -> None:
        super().close()
        # An abort waits for a thread that is still connecting to a dead peer.
        futures.wait([in_background(self._group.abort)], _ABORT_S)

    def _post(self, operation: Any, data: torch.Tensor, peers: list[int]) -> list[Wait]:
        """As `batch_isend_irecv` does, which takes only groups in torch's registry."""
        batches = self._group._get_backend(self._device).supports_coalescing
        if batches:
            self._group._start_coalescing(self._device)
        works = [operation([data], peer, 0) for peer in peers]
        if batches:
            works = [self._group._end_coalescing(self._device)]
        return [partial(work.wait, NEVER) for work in works]
