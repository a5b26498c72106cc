"""Two ranks of a trainer whose model is on a device keep engines up to date."""

import sys
import types

import torch
import torch.distributed as dist

import reloom
import reloom.sync
from gpu.engines import COMMUNICATORS
from gpu.live_model_jobs import sharded
from judges.vllm_stand_in import Rendezvous
from reloom.distributed import LiveModel
from reloom.sync import _vllm_group

_OPTIONS = {"bucket_size": "64KiB", "timeout": 40}


def _stand_in_for_vllm(device):
    modules = {
        "vllm.distributed.utils": {"StatelessProcessGroup": Rendezvous},
        "vllm.distributed.device_communicators.pynccl": {
            "PyNcclCommunicator": COMMUNICATORS[device]
        },
    }
    for name, members in modules.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
    if device == "cpu":
        _vllm_group._sending_device = lambda: torch.device("cpu")


def _update(rank, device, client, engine, model, folder):
    seen = {}
    if rank == 0:
        client.update(reloom.open(folder), "checkpoint")
        seen["checkpoint"] = engine.status, engine.rollout()
    client.update(LiveModel(model), "live")
    logits = model(client.probe().to(device)).logits
    if rank == 0:
        seen["live"] = engine.status, engine.rollout()
        [seen["check"]] = client.check(logits)
    dist.barrier()
    return seen


def _encode(model):
    found = dict(LiveModel(model).tensors("sglang", quant="mxfp4"))
    return {tensor.device.type for tensor in found.values()}, found


@torch.no_grad()
def run(rank, device, engines, checkpoint, live):
    _stand_in_for_vllm(device)
    model = sharded(live, device)
    seen = {"mxfp4": _encode(model)}
    for name, engine in engines.items():
        with getattr(reloom.sync, name)(engine.url, **_OPTIONS) as client:
            seen[name] = _update(rank, device, client, engine, model, checkpoint)
    return seen
