"""Rank files of real DTensors, from one process that plays each rank in turn."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def as_rank(rank, shape, names=None):
    """Gives the mesh as that rank sees it. No collective may be called."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(shape))
    try:
        yield init_device_mesh("cpu", shape, mesh_dim_names=names)
    finally:
        dist.destroy_process_group()


def rank_file(folder, world, rank, kind="model"):
    return folder / f"{kind}_world_size_{world}_rank_{rank}.pt"


def cut(tensor, mesh, placements):
    """A rank's DTensor, as torch cuts it. Without placements, the plain tensor."""
    if placements is None:
        return tensor
    if any(placement.is_partial() for placement in placements):
        return DTensor.from_local(tensor, mesh, placements)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def save_ranks(folder, tensors, shape, place, names=None):
    """`place(name, tensor)` gives a tensor's placements on a mesh of that shape."""
    folder.mkdir(parents=True, exist_ok=True)
    placed = {name: place(name, tensor) for name, tensor in tensors.items()}
    for rank in range(math.prod(shape)):
        with as_rank(rank, shape, names) as mesh:
            state = {name: cut(tensor, mesh, placed[name]) for name, tensor in tensors.items()}
            torch.save(state, rank_file(folder, mesh.size(), rank))
    return folder
