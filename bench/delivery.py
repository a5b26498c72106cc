"""Plans an update of 16 engines of 8 GPUs from 512 trainer GPUs: delivery.py TRAINER ENGINE CONFIG.

No weight moves. It prints, as JSON, what one rank takes to plan, and a projection from that plan:
each GPU sends and receives at 50 GB/s, and each step lasts as long as its busiest link needs.
"""

import json
import math
import resource
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import reloom
from reloom import _core
from reloom._form import Form
from reloom._ranks import model_of

RANKS = 512
ENGINES = 16
WORKERS = 8
LINK = 50e9  # Bytes a second, each way.
BUCKET = 512 << 20
# Whether experts are whole on a worker, and the encoding. FP8's blocks do not fit an eighth of one.
ENGINE_KINDS = {"tp": (False, "none"), "ep": (True, "none"), "ep-fp8": (True, "fp8-block")}
SIZES = {"bf16": 2, "f32": 4}

Config = dict[str, Any]
Placed = tuple[list[_core.Shard], list[list[int]]]


def megatron(model: _core.Model, config: Config) -> Placed:
    """TP4, PP8 and EP8, which leaves 16 replicas of attention and 8 of each expert."""
    layers = config["num_hidden_layers"]
    stages = [(layers + stage) // 8 for stage in range(8)]
    parallel = reloom.MegatronParallel(tp=4, pp=8, ep=8, etp=1, stage_layers=stages)._core()
    holders: dict[tuple[int, int], list[int]] = {}
    for rank in range(RANKS):
        holders.setdefault((rank // (RANKS // 8), rank % 8), []).append(rank)
    shards = []
    for ranks in holders.values():
        [place] = parallel.places(model, ranks[0], RANKS)
        headers = [(name, "bf16", shape) for name, shape in model.megatron_shapes(place)]
        shards.append(model.megatron_shard(place, headers))
    return shards, list(holders.values())


def held_tensors(config: Config) -> list[tuple[str, str, list[int]]]:
    """As transformers holds them, with each layer's experts in two tensors."""
    hidden, head, experts = config["hidden_size"], config["head_dim"], config["num_experts"]
    q, kv = (head * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    width, table = config["moe_intermediate_size"], [config["vocab_size"], hidden]
    layer = {
        "input_layernorm.weight": [hidden],
        "self_attn.q_proj.weight": [q, hidden],
        "self_attn.k_proj.weight": [kv, hidden],
        "self_attn.v_proj.weight": [kv, hidden],
        "self_attn.o_proj.weight": [hidden, q],
        "self_attn.q_norm.weight": [head],
        "self_attn.k_norm.weight": [head],
        "post_attention_layernorm.weight": [hidden],
        "mlp.gate.weight": [experts, hidden],
        "mlp.experts.gate_up_proj": [experts, 2 * width, hidden],
        "mlp.experts.down_proj": [experts, hidden, width],
    }
    shapes = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    shapes["model.norm.weight"] = [hidden]
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return [(name, "bf16", shape) for name, shape in shapes.items()]


def runs_of(shape: tuple[int, ...], rank: int) -> list[list[tuple[int, int]]]:
    step = -(-shape[0] // RANKS)
    rows = min(step, shape[0] - rank * step)
    return [[(rank * step, rows)] if rows > 0 else [], *([(0, size)] for size in shape[1:])]


def fsdp(model: _core.Model, config: Config) -> Placed:
    """Each of transformers' tensors is cut along its first axis, over all the ranks."""
    tensors = held_tensors(config)
    shapes = {tuple(shape) for _, _, shape in tensors}
    shards = []
    for rank in range(RANKS):
        runs = {shape: runs_of(shape, rank) for shape in shapes}
        parts = [(name, dtype, shape, runs[tuple(shape)]) for name, dtype, shape in tensors]
        shards.append(model.module_shard(parts, True))
    return shards, [[rank] for rank in range(RANKS)]


def box_of(name: str, shape: list[int], worker: int, config: Config, whole: bool) -> Any:
    """What vLLM's worker holds of a tensor, or None."""
    origin, size = [0] * len(shape), list(shape)
    if whole and ".experts." in name:
        expert = int(name.partition(".experts.")[2].partition(".")[0])
        return [origin, size] if expert * WORKERS // config["num_experts"] == worker else None
    if len(shape) == 2 and not name.endswith("mlp.gate.weight"):
        axis = int(".o_proj." in name or ".down_proj." in name)
        is_kv = ".k_proj." in name or ".v_proj." in name
        parts = min(config["num_key_value_heads"] if is_kv else WORKERS, shape[axis])
        size[axis] //= parts
        origin[axis] = worker * parts // WORKERS * size[axis]
    return [origin, size]


def share_of(tensors: list[Any], worker: int, config: Config, whole: bool) -> tuple[str, int]:
    """With its bytes."""
    share, size = {}, 0
    for name, dtype, shape in tensors:
        if box := box_of(name, shape, worker, config, whole):
            share[name] = {"dtype": dtype, "boxes": [box]}
            size += math.prod(box[1]) * SIZES.get(dtype, 1)
    return json.dumps(share), size


def project(plan: _core.DeliveryPlan) -> dict[str, float]:
    in_turn = 0
    in_all: Counter[tuple[str, int]] = Counter()
    for step in range(plan.steps):
        links: Counter[tuple[str, int]] = Counter()
        chains: Counter[tuple[int, ...]] = Counter()
        for bundle in plan.bundles(step):
            links["rank out", bundle.sender] += bundle.bytes
            chains[tuple(bundle.chain)] += bundle.bytes
        for chain, size in chains.items():
            links.update({("worker in", worker): size for worker in chain})
            links.update({("worker out", worker): size for worker in chain[:-1]})
        for job in plan.shared_jobs(step):
            for rank, message in plan.supplies(job.number):
                if rank != job.rank:
                    size = message.count * SIZES[job.dtype]
                    links.update({("rank out", rank): size, ("rank in", job.rank): size})
        in_turn += max(links.values())
        in_all += links
    sender = max(size for (kind, _), size in in_all.items() if kind == "rank out")
    return {"update": in_turn / LINK, "sender": sender / LINK}


def main(trainer: str, engine: str, file: str) -> None:
    config = json.loads(Path(file).read_text())
    whole_experts, quant = ENGINE_KINDS[engine]
    model = model_of(config)
    start = time.perf_counter()
    shards, holders = {"megatron": megatron, "fsdp": fsdp}[trainer](model, config)
    labelled = [(f"rank {ranks[0]}", shard) for shard, ranks in zip(shards, holders, strict=True)]
    target = Form("vllm", quant=quant).target()
    delivery = _core.Delivery(_core.Exchange(model, labelled, target, 8 << 20))
    tensors = delivery.tensors()
    seconds = time.perf_counter() - start
    # Each worker works out its own.
    shares = [share_of(tensors, worker, config, whole_experts) for worker in range(WORKERS)]

    start = time.perf_counter()
    workers = list(range(WORKERS)) * ENGINES
    plan = _core.DeliveryPlan(delivery, holders, [text for text, _ in shares], workers, BUCKET)
    own = [plan.bundles(step, 0) for step in range(plan.steps)]
    for step in range(plan.steps):
        for job in [*plan.jobs(step, 0), *plan.shared_jobs(step)]:
            plan.supplies(job.number)
    seconds += time.perf_counter() - start
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if plan.unheld() or not any(own):
        raise SystemExit("the workers do not hold the whole model, or rank 0 sends nothing")
    figures = {"seconds": seconds, "rss": rss}
    print(json.dumps(figures | project(plan) | {"receiving": max(n for _, n in shares) / LINK}))


if __name__ == "__main__":
    main(*sys.argv[1:])
