"""Which positions of a DTensor a rank holds."""

import functools
import json
from typing import Any

import torch

from reloom._error import Error

# For each axis, the begin and the size of each run of positions, in their local order.
Runs = list[list[tuple[int, int]]]


def cuts_of(name: str, tensor: Any) -> str:
    """As JSON: each cut's axis, stride factor, number of parts and this rank's part, in order.
    Null if the rank is outside the tensor's mesh."""
    if not hasattr(tensor, "placements"):
        return "[]"
    mesh, cuts = tensor.device_mesh, []
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return "null"
    for placement, size, part in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            factor = getattr(placement, "split_factor", None)
            cuts.append([placement.dim % tensor.ndim, factor, size, part])
        elif not placement.is_replicate():
            raise Error(f"tensor {name} is placed as {placement}, not as shards or replicas")
    return json.dumps(cuts)


@functools.lru_cache(maxsize=4096)
def runs_of(shape: tuple[int, ...], cuts: str) -> Runs:
    steps = json.loads(cuts)
    if steps is None:
        return [[] for _ in shape]
    return [
        _runs(size, [step[1:] for step in steps if step[0] == axis])
        for axis, size in enumerate(shape)
    ]


def _runs(size: int, cuts: list[Any]) -> list[tuple[int, int]]:
    if not cuts:
        return [(0, size)]
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    # torch's own rule cuts the positions, as it did the values.
    positions = torch.arange(size, device="cpu")
    for factor, parts, part in cuts:
        placement = Shard(0) if factor is None else _StridedShard(0, split_factor=factor)
        positions = placement._split_tensor(positions, parts, with_padding=False)[0][part]
    runs = positions.tensor_split((positions.diff() != 1).nonzero()[:, 0] + 1)
    return [(int(run[0]), len(run)) for run in runs if len(run)]
