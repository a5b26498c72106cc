"""The rendezvous of torch's two NCCL backends, with gloo on the wire."""

import types
import uuid
from datetime import timedelta

import torch.distributed as dist


class Backend:
    """Like torch 2.16's, it connects as it is made, or with `lazy_init` at the first broadcast."""

    legacy = False

    @staticmethod
    def Options():
        return types.SimpleNamespace(group_name="", lazy_init=False)

    def __init__(self, store, rank, world, options, device=None):
        self._place, self._gloo, self.options = (store, rank, world), None, options
        self._key = "0" if self.legacy else f"{options.group_name or 'nccl2'}/nccl_storekey_0"
        if not self.legacy:
            self.eager_connect_single_device(device)

    def eager_connect_single_device(self, device):
        if not self.options.lazy_init:
            self._connect()

    def _connect(self):
        if self._gloo is not None:
            return
        store, rank, world = self._place
        if rank == 0:
            store.set(self._key, uuid.uuid4().hex)
        store = dist.PrefixStore(store.get(self._key).decode(), store)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        self._gloo = dist.ProcessGroupGloo(store, rank, world, options)

    def broadcast(self, tensor, root):
        self._connect()
        return self._gloo.broadcast(tensor, root)

    def abort(self):
        self._gloo = None


class LegacyBackend(Backend):
    """It connects on request or at the first broadcast."""

    legacy = True


class MismatchedBackend(LegacyBackend):
    def _connect(self):
        raise RuntimeError("Mismatched NCCL version detected")
