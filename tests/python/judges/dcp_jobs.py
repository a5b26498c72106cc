"""Ranks that save models with torch's distributed checkpoint, as trainers do."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from judges import any_model


def odd_tensors():
    generator = torch.Generator().manual_seed(0)
    return {
        "conv.weight": torch.randn(6, 5, 4, 7, generator=generator),
        "tall.weight": torch.randn(1030, 5, 3, generator=generator).bfloat16(),
        "routes.table": torch.randint(1 << 40, (5, 9, 10), generator=generator),
        "mask.bits": torch.rand(7, 3, 2, 5, generator=generator) > 0.5,
    }


def save_all(rank, home, models):
    """Each model under FSDP2, in torch's own format and as safetensors, and tensors cut oddly."""
    for name, folder in models.items():
        model = any_model.load(folder)
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        weights, state = get_state_dict(model, torch.optim.AdamW(model.parameters(), lr=0))
        app = {"model": weights, "optim": state, "step": torch.tensor(7), "note": "text"}
        dcp.save({"app": app}, checkpoint_id=home / name / "dcp")
        weights = {key: tensor.clone() for key, tensor in weights.items()}  # None may be shared.
        files = {key: 1 + ("layers.0." in key) for key in weights}
        writer = dcp.HuggingFaceStorageWriter(home / name / "ranks", files, save_distributed=True)
        dcp.save(weights, storage_writer=writer)

    mesh = init_device_mesh("cpu", (2, 2))
    cuts = [[Shard(0), Shard(1)], [Shard(2), Replicate()], [Shard(1), Shard(-1)]]
    state = {
        f"{number}.{name}": distribute_tensor(tensor, mesh, cut)
        for number, cut in enumerate(cuts)
        for name, tensor in odd_tensors().items()
    }
    dcp.save(state, checkpoint_id=home / "cut")
