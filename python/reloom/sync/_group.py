"""A torch.distributed group of the sender and SGLang's workers, apart from the trainer's own."""

import socket
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from reloom._error import Error


def listening_store(address: str, port: int, timeout: float) -> Any:
    """Left to itself, a TCPStore would listen on every interface."""
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise Error(
            f"cannot listen on {address}, port {port}: {error}; set master_address and master_port"
        ) from None
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class TorchGroup:
    """It needs no default group, and leaves no trace in torch's registry of groups."""

    backend: ClassVar[str]

    def __init__(self, address: str, port: int, world: int, timeout: float) -> None:
        self.address, self.world = address, world
        # An engine may still hold the group of a sender that died.
        self.name = f"reloom-{uuid.uuid4().hex}"
        # Longer than the caller's, whose error names the step.
        self._timeout = timedelta(seconds=2 * timeout + 60)
        self._store = listening_store(address, port, timeout)
        self.port: int = self._store.port
        self._group: Any = None

    def _client(self, device_type: str) -> Any:
        """The store as the workers see it. Closing the listener ends a client's wait."""
        store: Any = dist.TCPStore(self.address, self.port, timeout=self._timeout)
        # SGLang adds the first prefix, and torch the others.
        for prefix in (self.name, f"{self.name}/", f"{device_type}/"):
            store = dist.PrefixStore(prefix, store)
        return store

    def send(self, tensors: list[torch.Tensor]) -> None:
        group = self._group
        for work in [group.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()


class GlooGroup(TorchGroup):
    backend = "gloo"
    device = torch.device("cpu")
    advice = "The engines must reach the sender at master_address"

    def join(self) -> None:
        kind: Any = dist.ProcessGroupGloo
        options = kind._Options()
        options._devices = [kind.create_device(hostname=self.address)]
        options._timeout = self._timeout
        self._group = kind(self._client("cpu"), 0, self.world, options)

    def close(self) -> None:
        group, self._group, self._store = self._group, None, None
        if group is None:
            return
        # Gloo cannot abort, but a receive that times out closes every connection.
        for peer in range(1, self.world):
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
