"""Messages between ranks. Those between two ranks are matched in order, and so are broadcasts."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent import futures
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from reloom._error import Error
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

    def send(self, data: torch.Tensor, peer: int) -> Wait:
        raise NotImplementedError

    def receive(self, data: torch.Tensor, peer: int) -> Wait:
        raise NotImplementedError

    def broadcast(self, data: torch.Tensor, root: int) -> Wait:
        return lambda: None

    def close(self) -> None:
        """Wakes any thread that waits for a message."""
        self.closed = True

    @contextlib.contextmanager
    def in_contact(self, peers: list[int], during: str) -> Iterator[None]:
        """Explains a broken connection. A broadcast has no `peers`."""
        try:
            yield
        except RuntimeError as error:
            who = " or ".join(f"rank {peer}" for peer in peers or self._lost()) or "another rank"
            raise Error(
                f"it lost contact with {who} during {during}; that rank has probably died"
            ) from error

    def _lost(self) -> list[int]:
        return []


class GlooWire(Wire):
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._group = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        self._peers = [peer for peer in range(size) if peer != rank]

    def send(self, data: torch.Tensor, peer: int) -> Wait:
        return partial(self._group.send([data], peer, 0).wait, NEVER)

    def receive(self, data: torch.Tensor, peer: int) -> Wait:
        return partial(self._group.recv([data], peer, 0).wait, NEVER)

    def broadcast(self, data: torch.Tensor, root: int) -> Wait:
        return partial(self._group.broadcast([data], _broadcast_from(root)).wait, NEVER)

    def close(self) -> None:
        super().close()
        # Gloo has no abort, but it drops all its connections when a wait times out.
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))

    def _lost(self) -> list[int]:
        lost = []
        for peer in self._peers:
            try:
                self._group.recv([torch.empty(1)], peer, 2)  # Refused on a broken connection.
            except RuntimeError:
                lost.append(peer)
        return lost[:8]


class BatchedWire(Wire):
    """For NCCL, where batched messages share one communicator instead of one for each pair."""

    exclusive = True

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group = group
        self._device = device
        # All ranks must take part in a communicator's first operation.
        group.allreduce([torch.zeros(1, device=device)]).wait(NEVER)

    def send(self, data: torch.Tensor, peer: int) -> Wait:
        return self._post(self._group.send, data, peer)

    def receive(self, data: torch.Tensor, peer: int) -> Wait:
        return self._post(self._group.recv, data, peer)

    def broadcast(self, data: torch.Tensor, root: int) -> Wait:
        return partial(self._group.broadcast([data], _broadcast_from(root)).wait, NEVER)

    def close(self) -> None:
        super().close()
        # An abort waits for a thread that is still connecting to a dead peer.
        futures.wait([in_background(self._group.abort)], _ABORT_S)

    def _post(self, operation: Any, data: torch.Tensor, peer: int) -> Wait:
        """As `batch_isend_irecv` does, which takes only groups in torch's registry."""
        batches = self._group._get_backend(self._device).supports_coalescing
        if batches:
            self._group._start_coalescing(self._device)
        work = operation([data], peer, 0)
        if batches:
            work = self._group._end_coalescing(self._device)
        return partial(work.wait, NEVER)


def _broadcast_from(root: int) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank, options.timeout = root, NEVER
    return options
