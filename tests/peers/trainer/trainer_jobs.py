"""Trains with Trainer, TRL or accelerate on three ranks over gloo: trainer_jobs.py OUTPUT [RUN...].

Each run leaves `run/`, `base/` and `expected/`, the gathered weights as transformers saves them.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import accelerate
import datasets
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from trainer_runs import ADAPTER_RUNS, MODELS, RANKS, RUNS, SIZES, STEPS
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from judges.lora import with_lora
from judges.tokenizer import save_tokenizer

TIME_LIMIT_S = 600


def allow_fsdp_on_a_cpu():
    """accelerate offers FSDP only to accelerators. Its own code then runs on the CPU device."""
    plain = accelerate.PartialState.__init__

    def init(self, *arguments, **keywords):
        plain(self, *arguments, **keywords)
        if self._shared_state.get("distributed_type") == accelerate.DistributedType.MULTI_CPU:
            self.distributed_type = accelerate.DistributedType.MULTI_GPU
            self.device = torch.device("cpu")

    accelerate.PartialState.__init__ = init


def initial_model(run):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SIZES | MODELS[run.model])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.set_experts_implementation("eager")
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.3)
    return model


def model_to_train(run):
    return with_lora(initial_model(run)) if run.lora else initial_model(run)


def rows():
    tokens = torch.randint(SIZES["vocab_size"], (64, 8)).tolist()
    return datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})


def train_with_trainer(run, folder):
    settings = {
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "optim": "adamw_torch",
        "max_steps": STEPS,
        "save_steps": STEPS - 1,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    if run.fsdp is not None:
        settings |= {"fsdp": True, "fsdp_config": dict(run.fsdp)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base", pad_token="<unk>")
    kind, arguments = Trainer, TrainingArguments
    if run.trainer == "trl":
        kind, arguments = SFTTrainer, SFTConfig
        settings |= {"loss_type": "nll"}
    trainer = kind(
        model_to_train(run),
        arguments(str(folder / "run"), **settings),
        train_dataset=rows(),
        processing_class=tokenizer,
    )
    trainer.train()
    if run.final:
        trainer.save_model()
        trainer.save_state()
    return trainer.model


def train_with_accelerate(run, folder):
    plugin = (
        accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, **run.fsdp) if run.fsdp else None
    )
    project = accelerate.utils.ProjectConfiguration(
        folder / "run", automatic_checkpoint_naming=True
    )
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin, project_config=project)
    model = initial_model(run)
    if run.compiled:
        model = torch.compile(model, backend="eager")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    torch.manual_seed(dist.get_rank())
    for _ in range(STEPS):
        tokens = torch.randint(SIZES["vocab_size"], (2, 8))
        with torch.compiler.set_stance("force_eager"):
            accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.save_state()
    return model


def rank_main(run, rank, store, folder):
    signal.alarm(TIME_LIMIT_S)
    for prefix in ("", "LOCAL_"):
        os.environ.update({f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(RANKS)})
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    if run.fsdp is not None:
        allow_fsdp_on_a_cpu()
    train = train_with_accelerate if run.trainer == "accelerate" else train_with_trainer
    live = get_model_state_dict(train(run, folder), options=StateDictOptions(full_state_dict=True))
    if rank == 0:
        model = model_to_train(run)
        model.load_state_dict(live)
        if run.lora:
            model.peft_config["default"].save_pretrained(folder / "lora")
        (model.merge_and_unload() if run.lora else model).save_pretrained(folder / "expected")
    dist.barrier()
    os._exit(0)


def train(run, folder):
    model = initial_model(run)
    model.config.architectures = [type(model).__name__]
    (model if run.lora else model.config).save_pretrained(folder / "base")
    save_tokenizer(folder / "base")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=rank_main, args=(run, rank, f"{scratch}/store", folder)
            )
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return not any(process.exitcode for process in ranks)


def main(output, *names):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", HF_HUB_OFFLINE="1")
    torch.set_num_threads(1)
    runs = RUNS | ADAPTER_RUNS
    failed = [name for name in names or runs if not train(runs[name], Path(output) / name)]
    sys.exit(f"these runs failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
