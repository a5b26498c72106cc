"""SGLang's update group over NCCL, whichever torch each side has."""

import os
from concurrent import futures
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from reloom._error import Error
from reloom.distributed._nccl import nccl_backend
from reloom.sync._calls import start
from reloom.sync._group import TorchGroup

ADVICE = (
    "The sender needs a GPU that no engine uses, the engines' version of NCCL and, on their host, "
    "their NCCL_CUMEM_ENABLE; NCCL_DEBUG=WARN tells more"
)
_CUMEM = "NCCL_CUMEM_ENABLE"
_POLL_S = 0.005


def sending_device() -> torch.device:
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise Error("NCCL needs a GPU in this process; without one, pass backend='gloo'")
    return torch.device("cuda", torch.cuda.current_device())


def match_cumem(engine_needs_it: bool) -> None:
    """For an engine on this host: their buffers are shared one way with cuMem, and another without.

    NCCL reads the variable once in a process, and turns cuMem on by default. SGLang turns it off,
    unless it needs it or its own environment says otherwise, which it does not tell.
    """
    ours = os.environ.get(_CUMEM)
    if engine_needs_it:
        if ours == "0":
            raise Error(f"it runs on this host with {_CUMEM}=1; launch the sender with that too")
    elif not ours:
        ranks = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
        if int(ranks) > 1:  # Set here, it would come too late or part this rank from the others.
            raise Error(
                f"it runs on this host, where {_CUMEM} must be the same on both sides; launch "
                f"every rank with {_CUMEM}=0, as SGLang sets it, or both sides with {_CUMEM}=1"
            )
        os.environ[_CUMEM] = "0"


class TorchNcclGroup(TorchGroup):
    backend = "nccl"
    advice = ADVICE

    def __init__(self, address: str, port: int, world: int, timeout: float) -> None:
        self.device = sending_device()
        super().__init__(address, port, world, timeout)
        store, members = self._client("cuda"), list(range(world))
        self._group = nccl_backend(store, 0, members, self.name, self.device, self._timeout)

    def join(self) -> None:
        """Workers connect either as they join or at the first broadcast, so this only starts to."""
        self._connected = start(partial(self._connect, self._group))
        # Workers look for NCCL's id under the first key if theirs is torch's legacy backend, as in
        # SGLang 1.0, and otherwise under the second. The sender's torch writes only its own.
        store, keys = self._client("cuda"), ["0", f"{self.name}/nccl_storekey_0"]
        while not (written := [key for key in keys if store.check([key])]):
            if futures.wait([self._connected], _POLL_S).done:
                return self._connected.result()
        for key in keys:
            store.set(key, store.get(written[0]))

    def send(self, tensors: list[torch.Tensor]) -> None:
        self._connected.result()
        torch.cuda.set_device(self.device)
        super().send(tensors)

    def close(self) -> None:
        group, self._group, self._store = self._group, None, None
        if group is not None:
            group.abort()

    def _connect(self, group: Any) -> None:
        torch.cuda.set_device(self.device)
        group.eager_connect_single_device(self.device)
