"""Trains with torchtitan's own engine, on ranks that are forked from this process."""

import titan_cpu  # isort: skip

import dataclasses
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import traceback
import zlib

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from titan_models import LENGTH, VOCAB
from torch.distributed.tensor import DTensor
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import Optim
from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.deepseek_v3.mtp import MTPLoss
from torchtitan.training_engine import TrainingEngine

STEPS = 2
TIME_LIMIT_S = 600
PROMPT = torch.randint(VOCAB, (LENGTH,), generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(frozen=True)
class Ranks:
    shard: int = 1
    replicate: int = 1
    tp: int = 1
    ep: int = 1

    def __str__(self):
        return "-".join(f"{k}{v}" for k, v in dataclasses.asdict(self).items() if v > 1)


def _engine(tiny, ranks, folder, saving, ema):
    parallelism = ParallelismConfig(
        data_parallel_shard_degree=ranks.shard,
        data_parallel_replicate_degree=ranks.replicate,
        tensor_parallel_degree=ranks.tp,
        expert_parallel_degree=ranks.ep,
    )
    model = tiny.build(parallelism)
    loss = MTPLoss if getattr(model, "mtp_layers", None) else CrossEntropyLoss
    optimizer = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", fused=False)])
    config = TrainingEngine.Config(
        optim=Optim.Config(optimizer=optimizer, ema=ema),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            max_context_length=LENGTH,
            steps=STEPS,
            disable_cuda_graphs=True,
            mixed_precision_param="float32",
        ),
        parallelism=parallelism,
        checkpointer=CheckpointManager.Config(interval=1, keep_latest_k=0, **saving),
        debug=DebugConfig(seed=0),
        loss=loss.Config(global_vocab_size=model.vocab_size),
    )
    return TrainingEngine(config, model_config=model, max_num_documents=None, output_dir=folder)


@torch.no_grad()
def _randomize(model):
    """Norms and biases too, at a scale that keeps activations near 1."""
    for name, tensor in model.named_parameters():
        # Replicas draw alike, and shards do not.
        places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
        shard = [index for index, placement in places if not placement.is_replicate()]
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {shard}".encode()))
        values = torch.randn(tensor.to_local().shape, generator=generator)
        if sum(size > 1 for size in tensor.shape) > 1 and not name.endswith("bias"):
            values /= tensor.shape[-1] ** 0.5
        else:
            values = values / 8 + (-2 if name.endswith("A_log") else name.endswith("norm.weight"))
        tensor.to_local().copy_(values)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # Each rank has drawn its own.
            dist.broadcast(table.to_local() if isinstance(table, DTensor) else table, 0)


def _batch(tokens, counts):
    return TokenizedTrainingMicrobatch(
        input=tokens,
        labels=tokens.roll(-1),
        positions=torch.arange(LENGTH),
        padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
        loss_token_counts=counts,
        routing_token_counts=counts,
    )


@torch.no_grad()
def _logits(engine, counts):
    [model] = engine.model_parts
    inputs, _, options, _ = engine._preprocess_microbatch_group(
        [_batch(PROMPT, counts)], global_routing_token_counts=counts
    )
    with engine.parallelism_context.activate_spmd():
        logits = model.eval()(inputs, **options)
    return logits[0] if isinstance(logits, tuple) else logits


def _gathered(engine):
    state = engine.model_parts[0].state_dict()
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    return {k: v.contiguous().clone() for k, v in engine.state_dict_adapter.to_hf(whole).items()}


def _train(tiny, ranks, home, saving, ema):
    engine = _engine(tiny, ranks, str(home / "run"), saving, ema)
    engine.initialize(hf_assets_path=str(home / "base"))
    _randomize(engine.model_parts[0])
    depths = 1 + len(getattr(engine.model_config, "mtp_layers", None) or [])
    if depths > 1 and tiny.package == "deepseek_v4":  # It gives each depth no labels of its own.
        loss = engine.loss_fn
        engine.loss_fn = lambda out, labels, **more: loss(out, (labels, labels.roll(-1)), **more)
    counts = torch.full([depths], LENGTH * ranks.shard * ranks.replicate)
    generator = torch.Generator().manual_seed(dist.get_rank() // ranks.tp)
    for step in range(1, STEPS + 1):
        batch = _batch(torch.randint(VOCAB, (LENGTH,), generator=generator), counts)
        engine.forward_backward(
            microbatch_groups=[[batch]],
            global_loss_token_counts=counts if depths > 1 else counts[0],
            global_routing_token_counts=counts,
        )
        engine.optim_step()
        engine.save_checkpoint(last_step=step == STEPS)
        weights = _gathered(engine)
        if dist.get_rank() == 0:
            (home / f"gathered-{step}").mkdir()
            save_file(weights, home / f"gathered-{step}/model.safetensors")
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, _logits(engine, counts))
    if dist.get_rank() == 0:
        torch.save(torch.cat(shares[: ranks.tp], dim=-1), home / "logits.pt")


def _rank_main(rank, world, home, job):
    signal.alarm(TIME_LIMIT_S)
    try:
        titan_cpu.keep_full_precision()
        dist.init_process_group("gloo", f"file://{home}/store", rank=rank, world_size=world)
        job()
        dist.barrier()
    except BaseException:
        (home / f"error-{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def train(tiny, ranks, home, ema=None, **saving):
    """Leaves `run`, `base`, `logits.pt` and, through torchtitan's adapter, `gathered-STEP`."""
    (home / "base").mkdir(parents=True, exist_ok=True)
    (home / "base/config.json").write_text(json.dumps(tiny.config))
    world = ranks.shard * ranks.replicate * ranks.tp
    processes = [
        multiprocessing.get_context("fork").Process(
            target=_rank_main,
            args=(rank, world, home, lambda: _train(tiny, ranks, home, saving, ema)),
        )
        for rank in range(world)
    ]
    for process in processes:
        process.start()
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            break
        multiprocessing.connection.wait(running)
    failed = any(process.exitcode for process in processes)
    for process in processes:
        process.kill()
        process.join()
    errors = sorted(home.glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
    assert not failed, errors[0].read_text() if errors else "a rank was killed"
    return home
