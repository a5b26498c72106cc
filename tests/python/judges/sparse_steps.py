"""Steps of training that change a few values."""

import torch

from judges import releases
from judges.tensors import read_tensors


def patch_file(folder, version):
    return folder / f"patch-{version:012d}.safetensors"


def stepped(folder, destination, seed, share=0.02):
    """A copy in which that share of each float tensor, and its first and last value, has moved."""
    generator, tensors = torch.Generator().manual_seed(seed), read_tensors(folder)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.element_size() > 1:
            chosen = torch.rand(tensor.shape, generator=generator) < share
            chosen.view(-1)[[0, -1]] = True
            factors = 0.6 + torch.rand(tensor.shape, generator=generator)
            tensors[name] = torch.where(chosen, (tensor * factors).to(tensor.dtype), tensor)
    return releases.changed(folder, destination, tensors)
