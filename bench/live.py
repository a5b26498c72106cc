"""Times the way from Megatron's ranks to an engine's tensors: live.py JOB CONFIG.

The ranks are two, with half of the experts each. Prints the seconds of a second pass, as a trainer
makes one at every step. A baseline's first pass checks its expert tensors against Reloom's.
"""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import reloom
from reloom._ranks import model_of
from reloom.distributed import LiveModel

RANKS = 2
PARALLEL = reloom.MegatronParallel(ep=RANKS)
State = dict[str, torch.Tensor]
Stream = Iterator[tuple[str, torch.Tensor]]


def state_of(config: dict[str, Any], rank: int) -> State:
    model = model_of(config)
    [place] = PARALLEL._core().places(model, rank, RANKS)
    shapes = model.megatron_shapes(place)
    # Each tensor is another window on the same noise, which is quicker than drawing it all.
    size = max(math.prod(shape) for _, shape in shapes) + RANKS * len(shapes)
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0)).bfloat16()
    state = {}
    for number, (name, shape) in enumerate(shapes):
        start = RANKS * number + (rank if ".experts." in name else 0)
        state[name] = noise[start : start + math.prod(shape)].view(shape).clone()
    return state


def convert(config: dict[str, Any], copies_of: Callable[[str], list[torch.Tensor]]) -> Stream:
    """The usual hand-written converter. `copies_of` gives each rank's tensor of a name."""
    local = config["num_local_experts"] // RANKS

    def experts(layer: int, name: str) -> list[torch.Tensor]:
        found = [copies_of(f"decoder.layers.{layer}.mlp.experts.{name}{n}") for n in range(local)]
        return [copies[rank] for rank in range(RANKS) for copies in found if copies]

    def interleave(fused: torch.Tensor) -> torch.Tensor:
        return torch.stack(fused.chunk(2), dim=1).flatten(0, 1)

    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.mlp.experts."
        for kind, suffix in [("weight", ""), ("bias", "_bias")]:
            for linear, name in [("linear_fc1", "gate_up_proj"), ("linear_fc2", "down_proj")]:
                if parts := experts(layer, f"{linear}.{kind}"):
                    whole = torch.stack([interleave(p) if "gate" in name else p for p in parts])
                    whole = whole.transpose(1, 2).contiguous() if kind == "weight" else whole
                    yield prefix + name + suffix, whole


def drain(stream: Stream) -> float:
    start = time.perf_counter()
    for _, tensor in stream:
        del tensor
    return time.perf_counter() - start


def second_pass(ours: Callable[[], Stream], baseline: Callable[[], Stream] | None) -> float:
    """Times the baseline, if there is one."""
    if baseline is None:
        drain(ours())
        return drain(ours())
    theirs = dict(baseline())
    for name, tensor in ours():
        if ".experts." in name and not torch.equal(theirs.pop(name), tensor):
            raise SystemExit(f"the baseline's {name} is not Reloom's")
        del tensor
    return drain(baseline())


def arrange(job: str, config: dict[str, Any]) -> float:
    states = [state_of(config, rank) for rank in range(RANKS)]

    def ours() -> Stream:
        yield from reloom.from_megatron_ranks(states, config, PARALLEL).tensors("sglang")

    baseline = partial(convert, config, lambda name: [state[name] for state in states])
    return second_pass(ours, None if job == "arrange" else baseline)


def export(job: str, config: dict[str, Any], rank: int, store: Path) -> float:
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    state = state_of(config, rank)
    live = LiveModel(state, config, parallel=PARALLEL)

    def all_gather(name: str) -> list[torch.Tensor]:
        copies = [torch.empty_like(state[name]) for _ in range(RANKS)]
        dist.all_gather(copies, state[name])
        return copies if rank == 0 else []  # Only the rank that sends to the engine converts.

    baseline = partial(convert, config, all_gather)
    return second_pass(partial(live.tensors, "sglang"), None if job == "export" else baseline)


def main(job: str, file: str) -> None:
    config = json.loads(Path(file).read_text())
    if job in ("arrange", "arrange-torch"):
        print(arrange(job, config))
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        child = os.fork()
        seconds = export(job, config, 0 if child else 1, Path(folder, "store"))
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
        dist.destroy_process_group()
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
