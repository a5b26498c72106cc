"""Megatron-FSDP on a CPU. The patches replace streams and the device, and none of the sharding."""

import cpu_stack  # isort: skip  # noqa: F401

import contextlib
import dataclasses
import types
from unittest import mock

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp import mcore_adapter_v1
from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp
from megatron.core.transformer import module
from torch.distributed import DeviceMesh

from judges.megatron_ranks import Parallel


@dataclasses.dataclass(frozen=True)
class Sharded(Parallel):
    dp: int = 1

    @property
    def world(self):
        return self.dp * super().world


class _TorchWithOneDevice:
    def __getattr__(self, name):
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _gather(outputs, tensor, group=None, **_):
    """gloo's takes only tensors of one size."""
    outputs[torch.distributed.get_rank(group)].copy_(tensor)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)


def _stand_in_for_streams():
    stream = mock.Mock()
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = lambda *_, **__: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.Tensor.record_stream = lambda *_: None
    torch.distributed.all_gather = _gather
    megatron_fsdp.torch = _TorchWithOneDevice()
    mcore_adapter_v1.DeviceMesh = types.SimpleNamespace(
        from_group=lambda *args, **options: DeviceMesh.from_group(
            *args, **options | {"device_type": "cpu"}
        )
    )
    mcore_adapter_v1.FullyShardedDataParallelV1.sync_rng_states_across_tp_group = lambda _: None


def _in_precision_wrapper(model):
    """Saving counts on its level of names. The model stays in f32."""
    uncast = mock.patch.object(
        module, "convert_module_to_dtype_except_fp32_marked", lambda model, dtype: model
    )
    with mock.patch.object(model.config, "bf16", True), uncast:
        wrapper = module.Float16Module(model.config, model)
    wrapper.float16_convertor = lambda tensor: tensor
    return wrapper


def sharded(model):
    """Call it in a rank's process."""
    _stand_in_for_streams()
    config = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        data_parallel_sharding_strategy="optim_grads_params",
        gradient_reduce_div_fusion=False,  # That is NCCL's.
    )
    wrapped = mcore_adapter_v1.FullyShardedDataParallelV1(
        model.config, config, _in_precision_wrapper(model), device=torch.device("cpu")
    )
    wrapped.model_config = getattr(model, "model_config", None)
    return wrapped


def output_of(model, input_ids):
    positions = torch.arange(input_ids.shape[1]).repeat(len(input_ids), 1)
    return model(
        input_ids=input_ids, position_ids=positions, attention_mask=None, runtime_gather_output=True
    )


def take_steps(model, input_ids, count=2):
    for _ in range(count):
        model.zero_grad_buffer()
        with torch.enable_grad():
            logits = output_of(model, input_ids).flatten(0, 1)
            torch.nn.functional.cross_entropy(logits, input_ids.roll(-1).flatten()).backward()
        model.finish_grad_sync()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.to_local().sub_(parameter.grad.to_local(), alpha=0.05)
        model.module.install_optimized_model_weights()
