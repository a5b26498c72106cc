"""Saves rank files with whatever torch runs this: torch_versions.py FOLDER.

It needs nothing else, so it runs on old versions. tests/fixtures/rank-files.tar.xz is its output.
"""

import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORLD = 4


def make_model():
    torch.manual_seed(0)
    model = nn.Module()
    model.up, model.down, model.score = nn.Linear(6, 8), nn.Linear(8, 6), nn.Linear(6, 1)
    model.table = nn.Embedding(7, 6)
    model.score.register_buffer("count", torch.tensor(3))
    return model


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fsdp1(**options):
    model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"), **options)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        return model.state_dict()


def fsdp2(mesh):
    model = make_model()
    if "tp" in mesh.mesh_dim_names:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        mesh = mesh["fsdp"]
    fully_shard(model, mesh=mesh)
    return model.state_dict()


def save_all(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    states = {
        "sharded-tensors": fsdp1,
        "fsdp1": lambda: fsdp1(device_mesh=mesh_of(fsdp=4)),
        "fsdp1-hybrid": lambda: fsdp1(
            device_mesh=mesh_of(ddp=2, fsdp=2), sharding_strategy=ShardingStrategy.HYBRID_SHARD
        ),
        "fsdp2": lambda: fsdp2(mesh_of(fsdp=4)),
        "fsdp2-hybrid": lambda: fsdp2(mesh_of(ddp=2, fsdp=2)),
        "fsdp2-tp": lambda: fsdp2(mesh_of(fsdp=2, tp=2)),
    }
    for name, make in states.items():
        try:
            state = make()
        except Exception as error:
            print(f"torch {torch.__version__} cannot save {name} on a CPU: {error!r}")
            continue
        (folder / name).mkdir(exist_ok=True)
        torch.save(state, folder / name / f"model_world_size_{WORLD}_rank_{rank}.pt")
    dist.barrier()


def main(folder):
    folder.mkdir(parents=True)
    torch.save(make_model().state_dict(), folder / "whole.pt")
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=save_all, args=(folder, rank)) for rank in range(WORLD)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    (folder / "store").unlink(missing_ok=True)
    return any(process.exitcode for process in ranks)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
