"""Stands in for vLLM's PyNcclCommunicator, at both ends, where there is no GPU."""

import contextlib
from datetime import timedelta

import torch
import torch.distributed as dist


class GlooCommunicator:
    disabled = False

    def __init__(self, group, device):
        # NCCL's id travels like this, so vLLM's own rendezvous is at work.
        name = group.broadcast_obj("an id" if group.rank == 0 else None, src=0)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        store = dist.PrefixStore(name, group.store)
        self._peers = [rank for rank in range(group.world_size) if rank != group.rank]
        self._group = dist.ProcessGroupGloo(store, group.rank, group.world_size, options)

    def broadcast(self, tensor, src, stream=None):
        if tensor.dtype == torch.float8_e4m3fn:  # The one of its kind that vLLM gives to NCCL.
            tensor = tensor.view(torch.uint8)
        self._group.broadcast(tensor, src).wait()

    def destroy(self):
        # Gloo cannot abort, but a receive that times out closes every connection.
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))


def replace_nccl():
    """A vLLM plug-in. Its own NCCL weight transfer engine then runs, with gloo on the wire."""
    from vllm.distributed.device_communicators import pynccl

    pynccl.PyNcclCommunicator = GlooCommunicator
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = torch.cuda.current_stream = lambda *_: None
