"""Times quantizing experts that are in memory: encode.py reloom|torch mxfp4|fp8-block FOLDER.

Prints the median seconds of a pass over the first layer, on all cores.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import reloom
import reloom.torch

# The midpoints between MXFP4's magnitudes. Those that round up to an even code are one step lower.
_MIDDLES = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
_BOUNDS = _MIDDLES.where(torch.arange(7) % 2 == 0, _MIDDLES.nextafter(torch.zeros(7)))


def torch_mxfp4(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = matrix.T.contiguous().float().unflatten(-1, (-1, 32))
    magnitudes = blocks.abs()
    exponents = (magnitudes.amax(-1, keepdim=True) / 3.5).log2().floor().clamp(min=-127)
    codes = torch.bucketize(magnitudes * (-exponents).exp2(), _BOUNDS, out_int32=True).byte()
    codes |= blocks.signbit().byte() << 3
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).byte()


def torch_fp8(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = matrix.float().view(len(matrix) // 128, 128, -1, 128)
    largest = blocks.abs().amax((1, 3), keepdim=True)
    scales = (largest / 448).clamp(min=2.0**-126).where(largest != 0, 1)
    codes = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(matrix.shape), scales[:, 0, :, 0]


def prepare(stack: str, quant: str, folder: str) -> Callable[[], object]:
    weights = reloom.open(reloom.torch.load(folder, n_layers=1, experts="decoded"))
    if stack == "reloom":
        return lambda: sum(1 for _ in weights.tensors(quant=quant))
    tensors = dict(weights.tensors())
    if quant == "mxfp4":
        matrices = [m for name, t in tensors.items() if name.endswith("_proj") for m in t]
    else:
        matrices = [t for name, t in tensors.items() if name.endswith("_proj.weight")]
    encode = torch_mxfp4 if quant == "mxfp4" else torch_fp8
    return lambda: sum(1 for _ in map(encode, matrices))


def main(stack: str, quant: str, folder: str) -> None:
    job, seconds = prepare(stack, quant, folder), []
    for _ in range(3 if stack == "reloom" else 1):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
