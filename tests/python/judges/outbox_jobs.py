"""What ranks do to encode a live model: export it, save it, and fill an outbox."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import json
import math
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from judges import fsdp_jobs, live_jobs
from judges.hf_models import load_model
from judges.plain_jobs import PARALLEL, error_of, take_the_path_of_a_gpu
from judges.plain_ranks import random_state
from reloom import _core
from reloom._form import Form
from reloom.distributed import LiveModel
from reloom.distributed._outbox import Outbox

BUCKET = 80_000


def shares_of(tensors):
    """Two workers split each matrix unevenly, by rows or by columns. Both hold the rest."""
    shares = [{}, {}]
    for name, dtype, shape in tensors:
        axis = len(shape) - (1 if "o_proj" in name or "down_proj" in name else 2)
        for number, share in enumerate(shares):
            origin, size = [0] * len(shape), list(shape)
            if len(shape) > 1 and (cut := shape[axis] // 3):
                origin[axis], size[axis] = [(0, cut), (cut, shape[axis] - cut)][number]
            share[name] = {"dtype": dtype, "boxes": [[origin, size]]}
    return [json.dumps(share) for share in shares]


def sent_by(source, form):
    """Each of this rank's parcels: its tensor's name, its box, its bytes and its digests."""
    outbox = Outbox(source, form, BUCKET)
    plan = outbox.plan(shares_of(outbox.tensors), [0, 1, 0, 1])
    with outbox.together():
        outbox.check()
        parcels = [p for step in outbox.steps(plan) for bundle in step for p in bundle.parcels]
    return [
        (outbox.tensors[p.plan.tensor][0], p.plan.origin, p.plan.shape, p.data.clone(), p.digests)
        for p in parcels
    ]


def _encode(live, targets, out):
    found, last = {}, dist.get_world_size() - 1
    for number, (name, options) in enumerate(targets.items()):
        live.save(out / name, **options, bucket_size=BUCKET, fsync=False)
        dst = [None, 0, last][number % 3]
        found[name] = dst, dict(live.tensors(**options, bucket_size=BUCKET, dst=dst))
    return found


def _mishaps(live, parameter, rank):
    """`parameter` is this rank's part of a matrix."""
    form, kept = Form("vllm", quant="fp8-block"), parameter.clone()

    def with_value(value, call):
        parameter[0, 0] += value if rank == 1 else 0
        error = error_of(call)
        parameter.copy_(kept)
        return error

    def step_midway():
        outbox = Outbox(live, form, BUCKET)
        with outbox.together():
            for number, _ in enumerate(outbox.steps(outbox.plan([], []))):
                if (number, rank) == (1, 1):
                    parameter.add_(1)

    def held_in_f16():
        outbox = Outbox(live, Form("vllm"), BUCKET)
        shares = [share.replace('"f32"', '"float16"') for share in shares_of(outbox.tensors)]
        with outbox.together():
            outbox.check()
            next(outbox.steps(outbox.plan(shares, [0, 1])))

    def consumer_raises():
        outbox = Outbox(live, form, BUCKET)
        with outbox.together():
            for _ in outbox.steps(outbox.plan([], [])):
                if rank == 2:
                    raise OSError("the link is down")

    return {
        "NaN": with_value(math.nan, Outbox(live, form).check),
        "NaN, exported": with_value(math.nan, lambda: next(live.tensors(quant="fp8-block"), None)),
        "too large": with_value(1e5, held_in_f16),
        "step": with_value(0, step_midway),
        "consumer": error_of(consumer_raises),
        "forms": error_of(lambda: list(live.tensors(quant="mxfp4" if rank else "fp8-block"))),
    }


def from_megatron(parallel, spec, twin, targets, forms, out):
    chunks = live_jobs._filled(parallel, spec, twin)
    for parameter in chunks[0].parameters():
        parameter.data = parameter.data.bfloat16()
    live = LiveModel(chunks, twin)
    return {
        "encoded": _encode(live, targets, out),
        "sent": [sent_by(live, form) for form in forms],
    }


@torch.no_grad()
def from_fsdp(rank, folder, targets, forms, out):
    model = fsdp_jobs.sharded(load_model(folder))
    live = LiveModel(model, timeout=60)
    found = {
        "errors": _mishaps(live, model.model.layers[0].self_attn.q_proj.weight.to_local(), rank)
    }
    found["sent"] = [sent_by(live, form) for form in forms]
    found["release"] = error_of(
        lambda: live.save(targets["like"]["like"], like=targets["like"]["like"], overwrite=True)
    )
    take_the_path_of_a_gpu()
    return found | {"encoded": _encode(LiveModel(model), targets, out)}


def _bytes_written():
    return int(Path("/proc/self/io").read_text().split()[3])


def broadcast(rank, config):
    """Gives the bytes that this rank wrote to its sockets in one export, and that it encoded."""
    state = random_state(config, PARALLEL, rank, dist.get_world_size())
    live = LiveModel(state, config, parallel=PARALLEL)
    list(live.tensors(dst=None))
    before = _bytes_written()
    tensors = dict(live.tensors(dst=None))
    written, pack, encoded = _bytes_written() - before, _core.Packer.pack, []

    def counted(packer, job, values, outs):
        encoded.append(sum(out.nbytes for out in outs))
        pack(packer, job, values, outs)

    with mock.patch.object(_core.Packer, "pack", counted):
        list(live.tensors(quant="mxfp4"))
    return {"tensors": tensors, "written": written, "encoded": sum(encoded)}
