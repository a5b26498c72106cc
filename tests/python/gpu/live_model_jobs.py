"""What two ranks do with a LiveModel whose tensors are on a device."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import reloom
from judges.hf_models import load_model
from judges.plain_ranks import random_state
from reloom.distributed import LiveModel

PARALLEL = reloom.MegatronParallel(ep=2)
BUCKET = 100_000


def _on_cpu(tensors, device):
    # Each is copied as it comes, so that its memory can go to a later bucket.
    copies = {}
    for name, tensor in tensors:
        assert tensor.device.type == device, name
        copies[name] = tensor.cpu()
    return copies


def _keep_the_stream_busy(device):
    """What is queued next runs late, so a reader that does not wait for it sees old values."""
    if device == "cuda":
        torch.cuda._sleep(500_000_000)


def _megatron(rank, device, config, out):
    state = {name: t.to(device) for name, t in random_state(config, PARALLEL, rank, 2).items()}
    live = LiveModel(state, config, parallel=PARALLEL)

    def export(**options):
        return _on_cpu(live.tensors(bucket_size=BUCKET, **options), device)

    seen = {"to all": export(dst=None), "to the second, in f32": export(dst=1, dtype="f32")}
    seen["fingerprint"] = live.fingerprint()
    live.save(out, fsync=False, bucket_size=BUCKET)

    _keep_the_stream_busy(device)
    for tensor in state.values():
        tensor.neg_()
    seen["negated"] = export(dst=None)
    live.load(out)
    seen["loaded"] = _on_cpu(state.items(), device)

    try:
        for _ in live.tensors(bucket_size=BUCKET):
            break
    except reloom.Error as error:
        seen["error"] = str(error)
    seen["after the error"] = export(dst=None)
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    return seen | {"the trainer's sum": total.item()}


def sharded(folder, device, **options):
    model, mesh = load_model(folder).to(device), init_device_mesh(device, (2,))
    model.config.use_cache = False
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def _whole(model):
    return {name: tensor.full_tensor().cpu() for name, tensor in model.state_dict().items()}


def _fsdp(rank, device, folder, out):
    model = sharded(folder, device)
    live, optimizer = LiveModel(model), torch.optim.AdamW(model.parameters(), lr=2e-3)
    ids = torch.randint(100, (2, 16), generator=torch.Generator().manual_seed(rank)).to(device)
    for _ in range(2):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        _keep_the_stream_busy(device)
        optimizer.step()
    seen = {"exported": _on_cpu(live.tensors("transformers", bucket_size=BUCKET, dst=None), device)}
    seen["trained"] = _whole(model)
    live.save(out, fsync=False)
    seen |= {"saved": live.verify(out), "stale": live.verify(folder)}

    mixed = sharded(folder, device, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    live = LiveModel(mixed)
    live.load(out)
    return seen | {"loaded": _whole(mixed), "in bf16": live.verify(out)}


def run(rank, device, config, folder, out):
    return {
        "megatron": _megatron(rank, device, config, out / "megatron"),
        "fsdp": _fsdp(rank, device, folder, out / "fsdp"),
    }
