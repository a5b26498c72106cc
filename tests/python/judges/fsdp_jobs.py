"""What each rank does with a transformers model under FSDP2 and other wrappers."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import reloom
import reloom.torch
from judges.hf_models import load_model
from judges.plain_jobs import error_of
from reloom.distributed import LiveModel
from reloom.sync import SGLang

STEPS = 50


def run(rank, cases):
    torch.set_num_threads(1)
    return {name: globals()[job](rank, **case) for name, (job, case) in cases.items()}


def checkpointed(model, wrap):
    model.config.use_cache = False
    layers = model.model.layers
    for number, layer in enumerate(layers):
        if wrap == "mlp":
            layer.mlp = checkpoint_wrapper(layer.mlp)
        elif wrap == "block":
            layers[number] = checkpoint_wrapper(layer)
    return model


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, seed, steps=STEPS):
    ids = torch.randint(100, (2, 16), generator=torch.Generator().manual_seed(seed))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    losses = []
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    return losses, optimizer


def train_and_export(rank, folder, wrap, ids, out):
    model = sharded(checkpointed(load_model(folder), wrap))
    live = LiveModel(model)
    losses, optimizer = train(model, rank)
    with torch.no_grad():
        logits = model(ids).logits  # This leaves the root's parameters gathered.
    live.save(out / "live", fsync=False)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=out / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(out / "pieces"), save_distributed=True)
    dcp.save(weights, storage_writer=writer)
    return {
        "losses": losses,
        "logits": logits,
        "engine": dict(live.tensors("sglang")),
        "fingerprint": live.fingerprint(),
        "report": live.verify(out / "dcp"),
        "left sharded": hasattr(model.lm_head.weight, "placements"),
    }


def load_wrapped(rank, folder, source, ids, order):
    model = load_model(folder)
    for parameter in model.parameters():
        parameter.data.zero_()
    checkpointed(model, "mlp")
    model.model.layers[0] = torch.compile(
        checkpoint_wrapper(model.model.layers[0]), backend="eager"
    )
    wrappers = {
        "fsdp": sharded,
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "compile": lambda inner: torch.compile(inner, backend="eager"),
        "checkpoint": checkpoint_wrapper,
    }
    for name in order:
        model = wrappers[name](model)
    live = LiveModel(model)
    live.load(source)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        logits = model(ids).logits
    return {"logits": logits, "hf": dict(live.tensors(dtype="bf16")), "report": live.verify(source)}


def placed_at_random(rank, folder, seed):
    """Any placement of any tensor on a mesh of two axes."""
    mesh, generator = init_device_mesh("cpu", (2, 2)), torch.Generator().manual_seed(seed)
    model, state = load_model(folder), {}
    for name, tensor in model.state_dict().items():
        options = [Replicate(), *map(Shard, range(tensor.ndim))]
        placements = [options[n] for n in torch.randint(len(options), (2,), generator=generator)]
        if name.endswith("gate_up_proj"):
            placements = [Shard(0), _StridedShard(1, split_factor=2)]
        elif name.endswith("q_proj.weight"):
            placements = [_StridedShard(0, split_factor=2), Shard(0)]  # FSDP2 over TP.
        state[name] = distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)
    live = LiveModel(state, model.config)
    result = {"hf": dict(live.tensors(dtype="bf16")), "fingerprint": live.fingerprint()}
    for tensor in state.values():
        tensor.to_local().zero_()
    live.load(folder)
    return result | {"loaded": {name: tensor.full_tensor() for name, tensor in state.items()}}


def check_mixed_precision(rank, folder, out, others):
    """fp32 weights that compute in bf16, and are saved in bf16."""
    model = sharded(load_model(folder), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    live = LiveModel(model)
    reports = {name: live.verify(path) for name, path in others.items()}
    train(model, rank, steps=3)
    live.save(out, dtype="bf16", fsync=False)
    return reports | {"clean": live.verify(out), "stale": live.verify(folder)}


def flatten_and_train(rank, folder):
    """Gives the error or the export of each way to hand over a sharded model."""
    plain = load_model(folder)
    early = LiveModel(plain.state_dict(), plain.config)
    found = {"sharded later": error_of(lambda: sharded(plain) and early.fingerprint())}
    late = LiveModel(plain.state_dict(), plain.config)
    train(plain, rank, steps=1)
    with torch.no_grad():
        plain(torch.arange(8)[None])  # This leaves the root's parameters gathered.
    found["sharded first"] = error_of(late.fingerprint)

    model = FullyShardedDataParallel(load_model(folder), device_id=torch.device("cpu"))

    def gather():
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    snapshot, live = LiveModel(gather(), plain.config), LiveModel(gather, plain.config)
    train(model, rank, steps=1)
    return found | {
        "module": error_of(lambda: LiveModel(model)),
        "snapshot": error_of(lambda: list(snapshot.tensors())),
        "exported": dict(live.tensors(dst=None)),
        "trained": gather(),
    }


def sync(rank, folder, url):
    live = LiveModel(sharded(checkpointed(load_model(folder), "block")))
    with SGLang(url, dtype="bf16") as engine:
        engine.update(live, version=1)


def train_packed(rank, folder, ids, out):
    model = sharded(checkpointed(reloom.torch.load(folder, dtype="f32"), "block"))
    losses, _ = train(model, rank, steps=5)
    with torch.no_grad():
        logits = model(ids).logits
    model.save_pretrained(out)
    return {"losses": losses, "logits": logits}
