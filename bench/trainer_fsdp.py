"""Saves a model as accelerate does from 8 ranks of FSDP2: trainer_fsdp.py SOURCE OUTPUT."""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

RANKS = 8


def save_share(rank: int, source: Path, output: Path) -> None:
    dist.init_process_group("gloo", (output / "store").as_uri(), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for file in source.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }
    dcp.save({"model": state}, checkpoint_id=output / "pytorch_model_fsdp_0")
    dist.destroy_process_group()


def main(source: Path, output: Path) -> None:
    output.mkdir()
    shutil.copy(source / "config.json", output)
    torch.multiprocessing.start_processes(
        save_share, (source, output.absolute()), RANKS, start_method="fork"
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
