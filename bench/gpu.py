"""Times the CUDA paths beside a baseline and the hardware's limit: gpu.py SCRATCH_FOLDER.

Prints each row of a Markdown table once it is measured. With no GPU it runs on the CPU. It needs
tests/python on its path.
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
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import reloom
import reloom.torch
from judges.gpu_ranks import launch
from reloom._ranks import model_of
from reloom.distributed import LiveModel, _batches, _kernels

REPEATS = 3
CHUNKS = 16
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
Timed = tuple[str, float]


def state_of(config: dict[str, Any], rank: int, ranks: int, device: str) -> State:
    """A Megatron rank with its share of the experts. The other tensors are the same on all."""
    parallel = reloom.MegatronParallel(ep=ranks)
    [place] = parallel._core().places(model_of(config), rank, ranks)
    torch.manual_seed(0)
    return {
        name: torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.05, 0.05)
        for name, shape in model_of(config).megatron_shapes(place)
    }


def drain(items: Iterable[object]) -> None:
    deque(items, maxlen=0)


def seconds(call: Call, device: str) -> float:
    """The median, after a pass that warms up. Quick calls are repeated more often."""
    times: list[float] = []
    while len(times) <= REPEATS or (sum(times[1:]) < 0.3 and not dist.is_initialized()):
        start = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def print_row(title: str, size: int, ours: float, baseline: Timed, limit: Timed) -> None:
    others = [f"{name} | {taken / ours:.2f}" for name, taken in (baseline, limit)]
    cells = [title, f"{size / 1e9:.2f}", f"{ours * 1e3:.1f}", f"{size / 1e9 / ours:.1f}", *others]
    print(f"| {' | '.join(cells)} |", flush=True)


def in_torch(call: Call) -> Call:
    """For a LiveModel of its own, which keeps the kernels that it first ran."""
    call = mock.patch.object(_kernels, "on_host", lambda _: False)(call)
    return mock.patch.object(_batches, "_passes", lambda *_: False)(call)


def copies_of(live: LiveModel, state: State) -> Call:
    """The copies of an export alone, with none of its checks and allocations."""
    drain(live.tensors("sglang"))
    [route], [names] = live._plans._routes.values(), live._shards.names.values()
    sources = [state[name].view(-1) for name in names]
    runs = []
    for bucket in route.buckets:
        places, copies = bucket.batch
        targets = [sources[0].new_empty(output.count) for output in bucket.outputs]
        runs.append(partial(copies.run, [sources[number] for _, number in places], targets))
    return lambda: drain(run() for run in runs)


def on_the_device(config: dict[str, Any], state: State, device: str) -> None:
    live, plain = LiveModel(state, config), LiveModel(state, config)
    size = sum(tensor.nbytes for tensor in state.values())
    flat, other = (torch.rand(size // 4, device=device) for _ in range(2))
    copy = "One plain copy", seconds(lambda: other.copy_(flat), device)
    read = "One plain read", seconds(flat.sum, device)

    def row(title: str, ours: Call, theirs: Call, limit: Timed) -> None:
        baseline = "torch's operations", seconds(in_torch(theirs), device)
        print_row(title, size, seconds(ours, device), baseline, limit)

    if device == "cuda":
        slower = in_torch(partial(copies_of, plain, state))()
        row("Arrange: the kernels alone", copies_of(live, state), slower, copy)
    exports = (lambda each=each: drain(each.tensors("sglang")) for each in (live, plain))
    row("Arrange: all of `tensors`", *exports, copy)
    row("`fingerprint`", live.fingerprint, plain.fingerprint, read)


def through_files(config: dict[str, Any], state: State, device: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    live, size = LiveModel(state, config), sum(tensor.nbytes for tensor in state.values())
    saved, plain = folder / "saved", folder / "plain"
    host = torch.empty(size // CHUNKS, dtype=torch.uint8, pin_memory=device == "cuda").random_()
    there = torch.empty_like(host, device=device)

    def row(title: str, ours: Call, baseline: str, theirs: Call, limit: Timed) -> None:
        print_row(title, size, seconds(ours, device), (baseline, seconds(theirs, device)), limit)

    def write() -> None:
        plain.unlink(missing_ok=True)
        with plain.open("wb", buffering=0) as file:
            drain(file.write(host.numpy()) for _ in range(CHUNKS))

    def save_plain() -> None:
        plain.unlink()
        save_file(state, plain)

    def load_plain() -> None:
        for name, tensor in load_file(plain).items():
            state[name].copy_(tensor)

    def load_with_transformers() -> object:
        model = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16, device_map=device)
        # On the CPU it only maps the file.
        return [parameter.sum() for parameter in model.parameters()]

    written = "One plain write", seconds(write, device)
    bus = "Pinned upload", seconds(lambda: drain(there.copy_(host) for _ in range(CHUNKS)), device)
    save = partial(live.save, saved, overwrite=True, fsync=False)
    build = partial(reloom.torch.load, saved, device=device)
    row("`save`", save, "safetensors, unarranged", save_plain, written)
    row("`load`", partial(live.load, saved), "safetensors, unarranged", load_plain, bus)
    row("`reloom.torch.load`", build, "`from_pretrained`", load_with_transformers, bus)


def export(rank: int, device: str) -> tuple[int, float, Timed, Timed]:
    config = CONFIG | {"num_hidden_layers": 1}
    state = state_of(config, rank, 2, device)
    live = LiveModel(state, config, parallel=reloom.MegatronParallel(ep=2))
    experts = [tensor for name, tensor in state.items() if ".experts." in name]
    size = sum(tensor.nbytes for tensor in [*state.values(), *experts])
    joined = torch.cat([tensor.flatten() for tensor in experts])

    def all_gather() -> None:
        for tensor in experts:
            dist.all_gather([torch.empty_like(tensor) for _ in range(2)], tensor)

    send = partial(dist.send, joined, 0) if rank else partial(dist.recv, joined, 1)
    return (
        size,
        seconds(lambda: drain(live.tensors("sglang")), device),
        ("`all_gather` of the experts", seconds(all_gather, device)),
        ("One send of them", seconds(send, device)),
    )


def main(scratch: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"| On {device} | GB | ms | GB/s | Baseline | Times as fast | Limit | Share of it |")
    print("| --- " * 8 + "|", flush=True)
    config = CONFIG | {"num_hidden_layers": LAYERS[device]}
    state = state_of(config, 0, 1, device)
    on_the_device(config, state, device)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        through_files(config, state, device, Path(folder))
    del state
    print_row("Export from two ranks", *launch("__main__:export", 2, device=device)[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
