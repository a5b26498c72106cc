"""A torch.distributed group of the sender and SGLang's workers, apart from the trainer's own."""

import socket
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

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

    def __init__(self, address: str, port: int, world: int, backend: str, timeout: float) -> None:
        if backend == "nccl" and not (torch.cuda.is_available() and dist.is_nccl_available()):
            raise Error("NCCL needs a GPU in this process; without one, pass backend='gloo'")
        self.device = torch.device("cpu")
        if backend == "nccl":
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.address, self.world, self.backend = address, world, backend
        # An engine may still hold the group of a sender that died.
        self.name = f"reloom-{uuid.uuid4().hex}"
        # Longer than the caller's, for when NCCL's own runs out, it ends the process.
        self._timeout = timedelta(seconds=2 * timeout + 60)
        self._store = listening_store(address, port, timeout)
        self.port: int = self._store.port
        self._group: Any = None

    def join(self) -> None:
        # As a client, so that closing the listener ends the wait.
        store: Any = dist.TCPStore(self.address, self.port, timeout=self._timeout)
        # SGLang adds the first prefix, and torch the others.
        for prefix in (self.name, f"{self.name}/", f"{self.device.type}/"):
            store = dist.PrefixStore(prefix, store)
        kind = getattr(dist, "ProcessGroupNCCL" if self.backend == "nccl" else "ProcessGroupGloo")
        if self.backend == "nccl":
            options = kind.Options()
        else:
            options = kind._Options()
            options._devices = [kind.create_device(hostname=self.address)]
        options._timeout = self._timeout
        self._group = kind(store, 0, self.world, options)

    def send(self, tensors: list[torch.Tensor]) -> None:
        group = self._group
        if self.backend == "nccl":
            torch.cuda.set_device(self.device)
        for work in [group.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()
        if self.backend == "nccl":
            torch.cuda.current_stream().synchronize()

    def close(self) -> None:
        group, self._group, self._store = self._group, None, None
        if group is None:
            return
        if self.backend == "nccl":
            group.abort()
            return
        # Gloo cannot abort, but a receive that times out closes every connection.
        for peer in range(1, self.world):
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))
