"""What ranks do to show that a LiveModel's connections leave the trainer's alone."""

import math
import os
import signal
from unittest import mock

import torch
import torch.distributed as dist

import reloom
from judges.plain_jobs import BUCKET, PARALLEL, error_of, take_the_path_of_a_gpu
from judges.plain_ranks import random_state
from reloom.distributed import LiveModel, _wire

EXPERT = "decoder.layers.1.mlp.experts.linear_fc2.weight1"


def _sum_of_ones(device, group=None):
    total = torch.ones(1, device=device)
    dist.all_reduce(total, group=group)
    return total.item()


def _export_between_collectives(live, pair, device):
    """Gives the tensors, and for each how many messages were in flight while it was ours."""
    unfinished, seen = set(), []

    def watched(post):
        def posting(*arguments):
            unfinished.add(wait := post(*arguments))
            return lambda: (wait(), unfinished.remove(wait))

        return posting

    posts = {name: watched(getattr(_wire.BatchedWire, name)) for name in ("_post", "broadcast")}
    with mock.patch.multiple(_wire.BatchedWire, **posts):
        tensors = {}
        for name, tensor in live.tensors(bucket_size=BUCKET, dst=None):
            assert tensor.device.type == device and _sum_of_ones(device, pair) == 2
            seen.append(len(unfinished))
            tensors[name] = tensor.cpu()
    return tensors, seen


def _unfit_values(live, state, rank, out):
    calls = [lambda: next(live.tensors(dtype="f16"), None), lambda: live.save(out, dtype="f16")]
    errors = {}
    for value in (math.nan, -math.inf, 1e5):
        changed = state[EXPERT].clone()
        changed[3, 5] = value
        with mock.patch.dict(state, {EXPERT: changed} if rank == 1 else {}):
            errors[str(value)] = [error_of(call) for call in calls]
    return errors


def run(rank, device, config, out):
    """Ranks 0 and 1 hold the model, and at the end rank 1 is killed."""
    if device == "cpu":
        take_the_path_of_a_gpu()
    pair, found = dist.new_group([0, 1]), {}
    if rank < 2:
        state = {n: t.to(device) for n, t in random_state(config, PARALLEL, rank, 2).items()}
        live = LiveModel(state, config, parallel=PARALLEL, group=pair)
        found["errors"] = _unfit_values(live, state, rank, out)
        before = dict(os.environ)
        found["tensors"], found["in flight"] = _export_between_collectives(live, pair, device)
        found["same environment"] = dict(os.environ) == before
        found["fingerprint"] = live.fingerprint()
    found["next group"] = _sum_of_ones(device, dist.new_group())
    if rank == 2:
        return found

    live = LiveModel(state, config, parallel=PARALLEL, group=pair, timeout=15)
    try:
        for number, _ in enumerate(live.tensors(bucket_size=BUCKET // 4, dst=None)):
            if (rank, number) == (1, 3):
                os.kill(os.getpid(), signal.SIGKILL)
    except reloom.Error as error:
        found["death"] = str(error)
    return found | {"device works": torch.ones(2, device=device).sum().item() == 2}
