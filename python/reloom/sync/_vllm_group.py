"""The sender's end of vLLM's update group, which is vLLM's own NCCL communicator, not torch's."""

import importlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reloom._error import Error
from reloom.sync._group import listening_store
from reloom.sync._nccl import ADVICE


def _sending_device() -> torch.device:
    if not torch.cuda.is_available():
        raise Error("vLLM receives over NCCL, which needs a GPU here; use update_from_disk")
    return torch.device("cuda", torch.cuda.current_device())


def _vllm_classes() -> tuple[Any, Any]:
    try:
        rendezvous = importlib.import_module("vllm.distributed.utils")
        nccl = importlib.import_module("vllm.distributed.device_communicators.pynccl")
    except ImportError as error:
        raise Error(
            f"sending to vLLM needs the server's version of vllm installed here ({error}); "
            "install it, or use update_from_disk"
        ) from None
    return rendezvous.StatelessProcessGroup, nccl.PyNcclCommunicator


class NcclGroup:
    """vLLM's trainer_init is not used: it needs a port in advance, and cannot be broken off."""

    advice = ADVICE

    @staticmethod
    def require_usable() -> None:
        _sending_device()
        _vllm_classes()

    def __init__(self, address: str, port: int, world: int, timeout: float) -> None:
        self.device = _sending_device()
        self.address, self.world, self._timeout = address, world, timedelta(seconds=timeout)
        self._store = listening_store(address, port, timeout)
        self.port: int = self._store.port
        self._communicator: Any = None

    def join(self) -> None:
        rendezvous_class, communicator_class = _vllm_classes()
        # As a client, so that closing the listener ends the wait.
        store = dist.TCPStore(self.address, self.port, timeout=self._timeout)
        rendezvous = rendezvous_class(rank=0, world_size=self.world, store=store)
        communicator = communicator_class(rendezvous, device=self.device)
        if communicator.disabled:
            raise Error(
                "vLLM's communicator is disabled here and would send nothing; "
                "install NCCL, and unset VLLM_DISABLE_PYNCCL"
            )
        self._communicator = communicator

    def send(self, tensors: list[torch.Tensor]) -> None:
        communicator, stream = self._communicator, None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # A broadcast that stalls on the trainer's stream would stall the trainer too.
            stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call, unused-ignore]
        for tensor in tensors:
            communicator.broadcast(tensor, src=0, stream=stream)
        if stream is not None:
            # Broadcasts are only queued, and the caller reuses the tensors' memory.
            stream.synchronize()

    def close(self) -> None:
        communicator, self._communicator, self._store = self._communicator, None, None
        if communicator is not None:
            communicator.destroy()
