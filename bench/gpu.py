"""Times the CUDA paths beside plain torch, or the same on the CPU: gpu.py SCRATCH_FOLDER.

Prints each row of a Markdown table once it is measured. It needs tests/python on its path.
"""

import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import reloom
import reloom.torch
from judges.gpu_ranks import launch
from reloom._ranks import model_of
from reloom.distributed import LiveModel

REPEATS = 3
# The layers of gpt-oss-20b, with half of the experts.
CONFIG = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "vocab_size": 8192,
}
LAYERS = {"cuda": 4, "cpu": 1}

State = dict[str, torch.Tensor]
Call = Callable[[], object]


def state_of(config: dict[str, Any], rank: int, ranks: int, device: str) -> State:
    """A Megatron rank with its share of the experts. The other tensors are the same on all."""
    parallel = reloom.MegatronParallel(ep=ranks)
    [place] = parallel._core().places(config["num_hidden_layers"], rank, ranks)
    torch.manual_seed(0)
    return {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.05, 0.05)
        for name, shape in model_of(config).megatron_shapes(place)
    }


def drain(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def seconds(call: Call, device: str) -> float:
    """The median, after a pass that warms up."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def print_row(title: str, size: int, ours: float, baseline: str, theirs: float) -> None:
    gigabytes = size / 1e9
    print(
        f"| {title} | {gigabytes:.2f} | {ours * 1e3:.1f} | {gigabytes / ours:.1f} "
        f"| {baseline} | {theirs * 1e3:.1f} |",
        flush=True,
    )


def one_process(folder: Path, device: str) -> None:
    from transformers import AutoModelForCausalLM

    config = CONFIG | {"num_hidden_layers": LAYERS[device]}
    state = state_of(config, 0, 1, device)
    live, size = LiveModel(state, config), sum(tensor.nbytes for tensor in state.values())
    saved, plain = folder / "saved", folder / "plain.safetensors"

    def row(title: str, ours: Call, baseline: str, theirs: Call) -> None:
        print_row(title, size, seconds(ours, device), baseline, seconds(theirs, device))

    def load_plain() -> None:
        for name, tensor in load_file(plain).items():
            state[name].copy_(tensor)

    def load_with_transformers() -> object:
        model = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16, device_map=device)
        # On the CPU it only maps the file.
        return [parameter.sum() for parameter in model.parameters()]

    row(
        "Arrange Megatron's tensors for an engine",
        lambda: drain(live.tensors("sglang")),
        "`clone`",
        lambda: drain(tensor.clone() for tensor in state.values()),
    )
    row(
        "Fingerprint",
        live.fingerprint,
        "`sum`",
        lambda: drain(tensor.sum() for tensor in state.values()),
    )
    row(
        "Save",
        partial(live.save, saved, overwrite=True, fsync=False),
        "safetensors, unarranged",
        partial(save_file, state, plain),
    )
    row("Load", partial(live.load, saved), "safetensors, unarranged", load_plain)
    row(
        "Build a transformers model",
        partial(reloom.torch.load, saved, device=device),
        "`from_pretrained`",
        load_with_transformers,
    )


def export(rank: int, device: str) -> tuple[int, float, float]:
    config = CONFIG | {"num_hidden_layers": 1}
    state = state_of(config, rank, 2, device)
    live = LiveModel(state, config, parallel=reloom.MegatronParallel(ep=2))
    experts = [tensor for name, tensor in state.items() if ".experts." in name]
    size = sum(tensor.nbytes for tensor in [*state.values(), *experts])

    def all_gather() -> None:
        for tensor in experts:
            dist.all_gather([torch.empty_like(tensor) for _ in range(2)], tensor)

    return size, seconds(lambda: drain(live.tensors("sglang")), device), seconds(all_gather, device)


def main(scratch: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"| On {device}, median of {REPEATS} | GB | ms | GB/s | Baseline | Its ms |")
    print("| --- " * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        one_process(Path(folder), device)
    (size, ours, theirs), _ = launch("__main__:export", 2, device=device)
    print_row("Export from two ranks", size, ours, "`all_gather` of the experts", theirs)


if __name__ == "__main__":
    main(*sys.argv[1:])
