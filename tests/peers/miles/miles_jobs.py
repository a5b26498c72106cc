"""A plain loop under FSDP2, saved by miles' own code, which is also that of slime's backend."""

import importlib.metadata
import runpy
import types

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# By its path, since its package imports Ray.
_SAVING = "miles/backends/experimental/fsdp_utils/checkpoint.py"


def model_of(config):
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def train(rank, config, root):
    """Saves iterations 9 and 10, and gives the gathered weights of the last."""
    torch.set_num_threads(1)
    torch.cuda.synchronize, torch.cuda.get_rng_state_all = lambda: None, list
    save = runpy.run_path(importlib.metadata.distribution("miles-rl").locate_file(_SAVING))["save"]
    torch.manual_seed(0)
    model = model_of(config)
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    layers = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    actor = types.SimpleNamespace(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.ConstantLR(optimizer),
        global_step=0,
        micro_step=0,
        args=types.SimpleNamespace(save=str(root)),
    )
    for rollout in (8, 9):
        tokens = torch.randint(config.vocab_size, (2, 8))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        save(actor, rollout)
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
