"""Trains on gloo ranks, wrapped and saved by verl's and SkyRL's own code.

Their engines need a GPU, so the loop is a plain one, on a mesh of CPUs.
"""

import sys
from unittest import mock

import peft
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from verl.utils import fsdp_utils
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
from verl.workers.engine.fsdp.utils import get_sharding_strategy

from judges import hf_models

# SkyRL imports it for packing sequences, which no save uses.
sys.modules["flash_attn.bert_padding"] = mock.Mock()
from skyrl.backends.skyrl_train.distributed import fsdp_strategy  # noqa: E402
from skyrl.train.config import FSDPConfig, ModelConfig  # noqa: E402

SIZES = {"num_hidden_layers": 2, "vocab_size": 101}
MODELS = {
    "llama": hf_models.MODELS["llama-biased-tied"],
    # With two experts, one of three ranks has none.
    "moe": hf_models.MODELS["qwen3-moe"] | {"num_experts": 2, "num_experts_per_tok": 2},
    "oss": hf_models.MODELS["gpt-oss-square"],
    "carried": {
        "model_type": "starcoder2",
        "hidden_size": 32,
        "intermediate_size": 50,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}


def make_model(name, adapted):
    model = hf_models.random_model(MODELS[name] | SIZES).float()
    model.config.architectures = [type(model).__name__]
    if not adapted:
        return model
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "o_proj"]
    lora = peft.LoraConfig(
        task_type=peft.TaskType.CAUSAL_LM, r=2, lora_alpha=6, target_modules=targets
    )
    return peft.get_peft_model(model, lora)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def wrap(model, way, adapted):
    world = dist.get_world_size()
    mesh = mesh_of(ddp=2, fsdp=world // 2) if way.startswith("hybrid") else mesh_of(fsdp=world)
    if way in ("fsdp1", "hybrid1", "meshless"):
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp_utils.get_fsdp_wrap_policy(model, is_lora=adapted),
            device_id=torch.device("cpu"),
            sharding_strategy=get_sharding_strategy(mesh),
            device_mesh=None if way == "meshless" else mesh,
        )
    if way == "skyrl":
        fsdp_strategy.apply_fsdp2(model, {"mesh": mesh}, FSDPConfig())
        return model
    if way == "tp":
        both = mesh_of(fsdp=world // 2, tp=2)
        for layer in model.model.layers:
            plan = {f"mlp.{part}_proj": ColwiseParallel() for part in ("gate", "up")}
            plan |= {f"self_attn.{part}_proj": ColwiseParallel() for part in "qkv"}
            plan |= {name: RowwiseParallel() for name in ("mlp.down_proj", "self_attn.o_proj")}
            parallelize_module(layer, both["tp"], plan)
        mesh = both["fsdp"]
    options = {"mesh": mesh}
    if way == "anyaxis":
        options["shard_placement_fn"] = fsdp_utils.get_shard_placement_fn(world)
    fsdp_utils.apply_fsdp2(model, options, {})
    return model


def save_with_skyrl(model, optimizer, scheduler, folder, adapted):
    settings = ModelConfig()
    settings.lora.rank = 2 * adapted
    strategy = fsdp_strategy.FSDPStrategy(FSDPConfig(), model_config=settings)
    strategy.world_size = dist.get_world_size()
    with mock.patch("torch.cuda.synchronize"):
        strategy.save_checkpoint(model, str(folder), dist.get_rank(), optimizer, scheduler)


def save_expected(gathered, name, adapted, home):
    make_model(name, adapted=False).save_pretrained(home / "base")
    model = make_model(name, adapted)
    model.load_state_dict(gathered)
    (model.merge_and_unload() if adapted else model).save_pretrained(home / "expected")


def train(home, way, name, adapter=""):
    adapted = bool(adapter)
    model = wrap(make_model(name, adapted), way, adapted)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    # The ranks of one tensor-parallel group see the same tokens.
    tokens = torch.Generator().manual_seed(dist.get_rank() // 2)
    for step in (1, 2):
        ids = torch.randint(3, SIZES["vocab_size"], (2, 12), generator=tokens)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        folder = home / "run" / f"global_step_{step}"
        if way == "skyrl":
            save_with_skyrl(model, optimizer, scheduler, folder / "policy", adapted)
            continue
        contents = {"save_lora_only": adapter == "loraonly"}
        manager = FSDPCheckpointManager(model, optimizer, scheduler, checkpoint_config=contents)
        manager.save_checkpoint(str(folder / "actor"), global_step=step)
    gathered = fsdp_utils.get_fsdp_full_state_dict(model, offload_to_cpu=False, rank0_only=False)
    return gathered, name, adapted, home


def train_all(rank, home, cases):
    results = [train(home / case, *case.split("-")) for case in cases]
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        for result in results:
            save_expected(*result)
