"""Point-to-point messages between ranks. Those between two ranks are matched in order."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

Wait = Callable[[], object]

# A round times its waits and then closes the wire. NCCL's own timeout would end the process.
_NEVER = timedelta(days=7)


class Wire:
    """This one is for a single rank, which has no peers."""

    closed = False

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
        return [partial(self._group.send([data], peer, 0).wait, _NEVER) for peer in peers]

    def receive(self, data: torch.Tensor, peer: int) -> list[Wait]:
        return [partial(self._group.recv([data], peer, 0).wait, _NEVER)]

    def close(self) -> None:
        super().close()
        # Gloo has no abort, but it drops all its connections when a wait times out.
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


class BatchedWire(Wire):
    """For NCCL, where batched messages share one communicator instead of one for each pair."""

    def __init__(self, members: list[int], device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        self._members = members
        self._group = dist.new_group(
            members,
            timeout=_NEVER,
            backend="nccl" if on_gpu else "gloo",
            use_local_synchronization=len(members) < dist.get_world_size(),
        )
        # All ranks must take part in a communicator's first operation.
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)

    def send(self, data: torch.Tensor, peers: list[int]) -> list[Wait]:
        return self._post(dist.isend, data, peers)

    def receive(self, data: torch.Tensor, peer: int) -> list[Wait]:
        return self._post(dist.irecv, data, [peer])

    def close(self) -> None:
        super().close()
        with contextlib.suppress(RuntimeError, ValueError):
            dist.distributed_c10d._abort_process_group(self._group)

    def _post(self, operation: Any, data: torch.Tensor, peers: list[int]) -> list[Wait]:
        batch = [dist.P2POp(operation, data, self._members[peer], self._group) for peer in peers]
        return [work.wait for work in dist.batch_isend_irecv(batch)]
