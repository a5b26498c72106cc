"""Trains with DeepSpeed over gloo: deepspeed_jobs.py OUTPUT [RUN...].

Each run leaves `run/`, with steps 2 and 3, and of the last step `live.pt`, the gathered masters,
and `expected/`, as transformers saves those. `zero_to_fp32.pt` is there if that tool reads it.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import accelerate
import deepspeed
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from deepspeed.utils import safe_get_full_fp32_param, zero_to_fp32
from deepspeed_runs import ADAPTER_RUNS, MODELS, OTHERS, RUNS, SIZES
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from judges.lora import with_lora

STEPS = 3
TIME_LIMIT_S = 600


def model_config(run):
    return AutoConfig.for_model(**SIZES | MODELS[run.model])


def named(model, parts):
    return [p for name, p in model.named_parameters() if any(part in name for part in parts)]


def initial_model(run):
    torch.manual_seed(run.seed)
    model = AutoModelForCausalLM.from_config(model_config(run), attn_implementation="eager")
    model.set_experts_implementation("eager")
    model.config.use_cache = False
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.3)
    for parameter in named(model, run.frozen):
        parameter.requires_grad = False
    return model


def engine_config(run):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": run.stage, "reduce_bucket_size": 2**16} | run.zero,
        "zero_force_ds_cpu_optimizer": False,
    }
    if run.dtype != "fp32":
        config[run.dtype] = {"enabled": True} | ({"loss_scale": 4} if run.dtype == "fp16" else {})
    return config | run.config


def train_alone(run, folder):
    model = initial_model(run)
    if run.checkpointed:
        for layer in model.model.layers:
            layer.self_attn = checkpoint_wrapper(layer.self_attn)
            layer.mlp = checkpoint_wrapper(layer.mlp)
    forgotten = set(named(model, run.forgotten))
    trained = [p for p in reversed(list(model.parameters())) if p not in forgotten]
    groups = [
        {"params": [p for p in trained if p.dim() > 1]},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0},
    ]
    if run.fused:  # FusedAdam is a compiled op. Its class only chooses FP16_Optimizer.
        deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, lr=run.lr), config=engine_config(run)
    )
    torch.manual_seed(dist.get_rank())
    for step in range(1, STEPS + 1):
        tokens = torch.randint(SIZES["vocab_size"], (2, 8))
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        if step > 1:
            engine.save_checkpoint(folder, exclude_frozen_parameters=run.exclude_frozen)
    return engine, folder


def train_under_trainer(run, folder):
    model = initial_model(run)
    # On a CPU, both bf16 and ranks need use_cpu, which turns DeepSpeed off.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    arguments = TrainingArguments(
        folder,
        deepspeed=engine_config(run),
        bf16=True,
        per_device_train_batch_size=2,
        learning_rate=run.lr,
        weight_decay=0.1,
        optim="adamw_torch",
        max_steps=STEPS,
        save_steps=1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    rows = [
        {"input_ids": row, "labels": row} for row in torch.randint(SIZES["vocab_size"], (32, 8))
    ]
    trainer = Trainer(with_lora(model) if run.lora else model, arguments, train_dataset=rows)
    assert arguments.world_size == run.ranks
    trainer.train()
    return trainer.model_wrapped, folder / f"checkpoint-{STEPS}"


def gathered_masters(run, engine):
    optimizer, masters = engine.optimizer, {}
    if run.dtype == "fp32":
        pass  # The parameters are their own masters.
    elif run.stage > 0:
        left_out = set(named(engine.module, run.forgotten))
        trained = [p for p in engine.module.parameters() if p.requires_grad and p not in left_out]
        masters = {p: safe_get_full_fp32_param(p) for p in trained}
    elif run.fused:
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            parts = flat.split([p.numel() for p in group])
            masters |= {p: part.view_as(p) for p, part in zip(group, parts, strict=True)}
    else:
        for group, wide in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            masters |= dict(zip(group, wide, strict=True))
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        state = engine.module.state_dict(keep_vars=True)
        return {name: masters.get(p, p).detach().float().clone() for name, p in state.items()}


def write_judges(run, live, root, folder):
    torch.save(live, folder / "live.pt")
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    if run.lora:
        model = initial_model(run).bfloat16().float()
        model.save_pretrained(folder / "base")
        model = with_lora(model)
        model.load_state_dict(live)
        model.merge_and_unload().save_pretrained(folder / "expected")
        return
    model = AutoModelForCausalLM.from_config(model_config(run))
    model.load_state_dict(live)
    model.save_pretrained(folder / "expected")
    # It refuses a save without ZeRO, and BF16_Optimizer's.
    if run.stage > 0 and "data_types" not in run.config:
        state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(root)
        torch.save(state, folder / "zero_to_fp32.pt")


def rank_main(run, rank, store, folder):
    signal.alarm(TIME_LIMIT_S)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(run.ranks))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=run.ranks)
    deepspeed.init_distributed("gloo")
    engine, root = (train_under_trainer if run.trainer else train_alone)(run, folder / "run")
    live = gathered_masters(run, engine)
    dist.barrier()
    if rank == 0:
        write_judges(run, live, root, folder)
    os._exit(0)


def train(run, folder):
    initial_model(run)  # So that its code is imported once, for all ranks.
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=rank_main, args=(run, rank, f"{scratch}/store", folder)
            )
            for rank in range(run.ranks)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return not any(process.exitcode for process in ranks)


def main(output, *names):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(1)
    # That collective would be compiled first, and gloo does as well.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # It asks for fast kernels, but torch computes fp16 on any CPU.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    runs = RUNS | OTHERS | ADAPTER_RUNS
    failed = [name for name in names or runs if not train(runs[name], Path(output) / name)]
    sys.exit(f"these runs failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
