"""Rank 0 is the sender of an update group, and rank 1 joins it as SGLang's worker does."""

import os
import signal

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import reloom
from reloom.sync._calls import run_all
from reloom.sync._group import GlooGroup
from reloom.sync._nccl import TorchNcclGroup

VALUES = 1 << 22
_TIMEOUT_S = 20


def _worker_group(name, port, device, eager):
    store = dist.PrefixStore(name, next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 1, 2))[0])
    on_gpu = device == "cuda"
    group, _ = c10d._new_process_group_helper(
        *(2, 1, [], dist.Backend("nccl" if on_gpu else "gloo"), store, name),
        timeout=dist.default_pg_timeout,
        device_id=torch.device(device, torch.cuda.current_device()) if on_gpu and eager else None,
    )
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group, dist.PrefixStore(f"{device}/", dist.PrefixStore(f"{name}/", store))


def _work(notes, device):
    """Notes whether each group delivered, and then dies."""
    for way in ("lazy", "eager", "dies"):
        name, port = notes.get(way).decode().split()
        group, store = _worker_group(name, port, device, eager=way != "lazy")
        tensor = torch.zeros(VALUES, device=device)
        dist.broadcast(tensor, src=0, group=group)
        sound = torch.equal(tensor.cpu(), torch.arange(VALUES, dtype=torch.float32))
        if device == "cuda":  # A worker with either of torch's backends finds the same id.
            sound &= store.get("0") == store.get(f"{name}/nccl_storekey_0")
        notes.set(f"{way}/received", str(sound))
    os.kill(os.getpid(), signal.SIGKILL)


def _send(notes, device):
    tensor, seen = torch.arange(VALUES, dtype=torch.float32, device=device), {}
    kind, groups = TorchNcclGroup if device == "cuda" else GlooGroup, []

    def step(call):
        run_all({"the sender": call}, "sending", _TIMEOUT_S)

    for way in ("lazy", "eager", "dies"):
        groups.append(group := kind("127.0.0.1", 0, 2, _TIMEOUT_S))
        notes.set(way, f"{group.name} {group.port}")
        step(group.join)
        step(lambda: groups[-1].send([tensor]))
        seen[way] = notes.get(f"{way}/received").decode()
    try:
        step(lambda: group.send([tensor] * 64))
    except reloom.Error as error:
        seen["error"] = str(error)
    step(group.close)
    return seen | {"still computes": tensor[:4].sum().item()}


def send_and_lose_the_worker(rank, device):
    return (_work if rank else _send)(c10d._get_default_store(), device)
