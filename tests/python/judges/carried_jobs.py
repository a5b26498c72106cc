"""What ranks do with a transformers model of a type that has no family."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import reloom
from reloom.distributed import LiveModel


def run(rank, name, case):
    torch.set_num_threads(1)
    try:
        return globals()[name](rank, **case)
    except reloom.Error as error:
        return str(error)


def class_in(folder):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def blank(folder):
    """The same model with other values, as it is built before a load."""
    model = class_in(folder)(transformers.AutoConfig.from_pretrained(folder))
    for name, tensor in model.state_dict().items():
        if name not in (model._keys_to_ignore_on_save or ()):
            tensor.fill_(3)
    return model


def _last_even_axis(parameter):
    """Only the first may be cut unevenly."""
    even = [n for n, size in enumerate(parameter.shape) if size % dist.get_world_size() == 0]
    return Shard(max(even, default=0))


def wrapped(model, how):
    if how == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    options = {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))}
    if how == "inner axes":
        options["shard_placement_fn"] = _last_even_axis
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    for number, block in enumerate(lists[0]):
        lists[0][number] = fully_shard(checkpoint_wrapper(block), **options)
    return fully_shard(model, **options)


def whole_state(model):
    state = get_model_state_dict(model)
    return {n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in state.items()}


def round_trip(rank, folder, how, out):
    model = wrapped(class_in(folder).from_pretrained(folder), how)
    live = LiveModel(model)
    live.save(out / "saved", max_shard_size="100KB", fsync=False)
    dcp.save(get_model_state_dict(model), checkpoint_id=out / "dcp")
    seen = {
        "tensors": dict(live.tensors(dst=None, bucket_size="64KB")),
        "fingerprint": live.fingerprint(),
        "reports": [live.verify(each) for each in (folder, out / "dcp")],
    }
    for name, source in [("loaded", folder), ("resumed", out / "dcp")]:
        other = wrapped(blank(folder), how)
        LiveModel(other).load(source)
        seen[name] = whole_state(other)
    return seen


def train(rank, folder, how, inputs, out):
    """Each rank has its own batch. Rank 0's plain copy of the result is saved by transformers."""
    plain = class_in(folder).from_pretrained(folder)
    model = wrapped(copy.deepcopy(plain), how).train()
    live, optimizer = LiveModel(model), torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(inputs[rank]).logits.square().mean().backward()
        optimizer.step()
    live.save(out / "saved", fsync=False)
    state = whole_state(model)
    if rank == 0:
        plain.load_state_dict(state)
        plain.save_pretrained(out / "expected")
    dist.barrier()
    return {
        "fingerprint": live.fingerprint(),
        "reports": [live.verify(each) for each in (out / "expected", folder)],
        "state": state,
    }


def lack_a_rank(rank, folder, out):
    model = wrapped(class_in(folder).from_pretrained(folder), "fsdp")
    group = dist.new_group([0, 1])
    if rank < 2:
        LiveModel(model, group=group).save(out)
