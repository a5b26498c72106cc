"""Adapters as Megatron-Bridge applies, runs and saves them."""

import bridge_models as bridge  # isort: skip

import functools
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from megatron.bridge.peft import utils as peft_utils
from megatron.bridge.training import model_load_save
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

import reloom

USUAL_LAYERS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
# Those of latent attention, DeltaNet, Mamba, latent experts and multi-token prediction.
OTHER_LAYERS = [
    *(f"linear_{name}_proj" for name in ("q", "q_down", "q_up", "kv", "kv_down", "kv_up")),
    *(f"{name}_proj" for name in ("in", "out", "fc1_latent", "fc2_latent", "eh")),
]


def _randomize(model):
    """Copies agree, but for those that a rank's experts share, which can drift apart."""
    for name, weight in model.named_parameters():
        if name.endswith("weight_magnitude"):
            weight.data *= 1 + weight.data.mul(1000).sin() / 4
        if not name.endswith(("linear_in.weight", "linear_out.weight")):
            continue
        adapter = model.get_submodule(name.rsplit(".", 2)[0])
        place = [name, parallel_state.get_pipeline_model_parallel_rank()]
        expert = getattr(adapter, "is_expert", False)
        if getattr(weight, "tensor_model_parallel", False):
            ranks = parallel_state.get_expert_tensor_parallel_rank
            place.append(ranks() if expert else parallel_state.get_tensor_model_parallel_rank())
        if expert and (weight.ndim == 3 or isinstance(adapter, peft_utils.ParallelLinearAdapter)):
            place.append(parallel_state.get_expert_model_parallel_rank())
        generator = torch.Generator().manual_seed(zlib.crc32(repr(place).encode()))
        weight.data.copy_(torch.randn(weight.shape, generator=generator) / 16)
    # Load balancing moves these even while the routers are frozen.
    for name, bias in model.named_buffers():
        if name.endswith("expert_bias"):
            bias += torch.arange(len(bias)).cos() / 16


def _stand_in_for_streams():
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = mock.MagicMock()
    torch.Tensor.record_stream = lambda *_: None


def _mend_shared_outer():
    """Megatron-Bridge 0.8.0 leaves this argument out, and so cannot save that form."""
    groups = ProcessGroupCollection.use_mpu_process_groups()
    shard = peft_utils._make_grouped_expert_sharded_tensor
    peft_utils._make_grouped_expert_sharded_tensor = functools.partial(shard, pg_collection=groups)


def save_without_expert_axis(model):
    """As earlier versions did."""
    for module in model.modules():
        if isinstance(module, peft_utils.ParallelLinearAdapter):
            module.use_legacy_shared_expert_adapter_checkpoint = True


def _save_as_skyrl(model, folder):
    """Its Megatron strategy puts all but the adapter into a distributed checkpoint."""
    folder.mkdir(exist_ok=True)
    dist.barrier()
    state = dist_checkpointing.ShardedTensor.from_rank_offsets(
        "optimizer.state", torch.zeros(1), (0, dist.get_rank(), dist.get_world_size())
    )
    strategy = model_load_save._CpuTorchDistSaveShardedStrategy("torch_dist", 1)
    dist_checkpointing.save({"optimizer": state}, str(folder), strategy)
    ranks = {
        "tp": parallel_state.get_tensor_model_parallel_rank(),
        "pp": parallel_state.get_pipeline_model_parallel_rank(),
        "cp": parallel_state.get_context_parallel_rank(),
        "dp": parallel_state.get_data_parallel_rank(),
        "ep": parallel_state.get_expert_model_parallel_rank(),
        "etp": parallel_state.get_expert_tensor_parallel_rank(),
    }
    name = "_".join(["adapter", *(f"{kind}{rank}" for kind, rank in ranks.items())])
    tensors = {key: each.data for key, each in model.named_parameters() if ".adapter" in key}
    torch.save({"model_state_dict": tensors}, folder / f"{name}.pt")


def train(built, parallel, peft, root, prepare=None, **settings):
    """Saves a random adapter as a run in `root`, and in `skyrl` beside it. Gives its logits."""
    ours = None
    if built.case.bridge_refusal:
        ours = root.with_name("base-for-megatron")
        reloom.convert(built.folder, ours, "megatron-bridge", fsync=False, overwrite=True)

    def job():
        peft_utils.version = lambda _: "2.12.0"  # Of Transformer Engine.
        if getattr(peft, "experts_shared_outer_loras", False):
            _mend_shared_outer()
        if settings.get("moe_shared_expert_overlap"):
            _stand_in_for_streams()
        if ours:
            model = bridge.loaded(ours / "iter_0000000", **settings)
        else:
            model = bridge.imported(built.folder, **settings)
        [model] = peft([model])
        peft.set_params_to_save([model])
        _randomize(model.eval())
        if prepare:
            prepare(model)
        logits = None if built.case.cannot_run else bridge.logits_of(model, built.input_ids)
        with_peft = functools.partial(model_load_save.ConfigContainer, peft=peft)
        with mock.patch.object(model_load_save, "ConfigContainer", with_peft):
            bridge.save(model, root)
        _save_as_skyrl(model, root.with_name("skyrl"))
        return logits

    logits = bridge.on_ranks(job, parallel)[-1]
    return None if logits is None else logits[..., : built.logits.shape[-1]]
