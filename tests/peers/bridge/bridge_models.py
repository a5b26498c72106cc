"""The models that Megatron-Bridge builds, on ranks that are forked from this process."""

import cpu_stack  # isort: skip  # noqa: F401

import copy
import dataclasses
import math
import re
import types
from unittest import mock

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.models.deepseek.deepseek_v4_bridge import (
    set_deepseek_v4_pipeline_model_parallel_layout,
)
from megatron.bridge.models.minimax_m2 import minimax_m2_bridge
from megatron.bridge.training import checkpointing, model_load_save
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix
from megatron.core import parallel_state
from megatron.core.ssm.gated_delta_net import common as delta_net
from megatron.core.transformer.experimental_attention_variant import csa
from megatron.core.utils import unwrap_model
from megatron.training.models.base import ModelConfig

from judges.megatron_ranks import Parallel, launch

ONE_RANK = Parallel()
# The settings that only choose GPU kernels, at the values that choose none.
_KERNELS = {
    "apply_rope_fusion": False,
    "bias_activation_fusion": False,
    "bias_dropout_fusion": False,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
    "moe_shared_expert_overlap": False,
    "moe_token_dispatcher_type": "allgather",
    "perform_initialization": False,
    "persist_layer_norm": False,
    "use_cpu_initialization": True,
    "use_mamba_mem_eff_path": False,
}
_DELTA_NET = {"deterministic_mode": True, "gdn_kernel_backend": "torch"}
# Or the indexer would round its heads' weights to bf16, and choose other tokens.
_INDEXER = {
    "dsa_indexer_weights_proj_output_dtype": "fp32",
    "dsa_indexer_weights_proj_use_quantization": False,
}
_BY_ATTENTION = {"gdn": _DELTA_NET, "gated_delta_net": _DELTA_NET, "dsa": _INDEXER}


def parallel_of(sharding, has_experts=True):
    sizes = {name: int(size) for name, size in re.findall(r"([a-z]+)(\d+)", sharding)}
    return Parallel(**sizes | ({} if has_experts else {"ep": 1, "etp": 1}))


def stand_in_for_cuda():
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_rng_state = torch.get_rng_state
    delta_net.HAVE_FLA = True  # Its constructor insists, though the torch backend does without.
    minimax_m2_bridge.torch = mock.Mock(
        wraps=torch, bfloat16=torch.bfloat16, device=lambda *_: "cpu"
    )
    csa.rotate_activation = lambda x: x  # A kernel for bf16. It is orthogonal, so no score changes.


def on_ranks(job, parallel=ONE_RANK):
    """What `job()` gives on each rank."""

    def rank_main(_):
        stand_in_for_cuda()
        return job()

    [results] = launch(rank_main, [{}], parallel)
    return results


def kernel_settings(config):
    return _KERNELS | _BY_ATTENTION.get(config.experimental_attention_variant, {})


def _run_settings(config):
    sizes = {
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    # Bridge's dense Gemma 4 with towers would scatter the sequence twice.
    scatters = hasattr(config, "global_kv_channels") and hasattr(config, "vision_config")
    shares = {"sequence_parallel": sizes["tensor_model_parallel_size"] > 1 and not scatters}
    if config.experimental_attention_variant == "dsv4_hybrid":  # Its stages must be spelled out.
        staged = copy.deepcopy(config)
        change(staged, sizes)
        set_deepseek_v4_pipeline_model_parallel_layout(staged)
        for name in ("hybrid_layer_pattern", "pipeline_model_parallel_layout"):
            shares[name] = getattr(staged, name)
    return kernel_settings(config) | sizes | shares | {"pipeline_dtype": config.params_dtype}


def change(config, settings):
    """A builder's config passes to its transformer's what that has."""
    for name, value in settings.items():
        if hasattr(config, name):
            setattr(config, name, value)


def tensors_of(model):
    state = unwrap_model(model).state_dict().items()
    return {k: v for k, v in state if "_extra_state" not in k and v is not None}


def emptied(model):
    """So that a weight which nothing fills shows."""
    biases = [each for name, each in model.named_buffers() if name.endswith("expert_bias")]
    for tensor in [*model.parameters(), *biases]:
        tensor.data.fill_(math.nan if tensor.is_floating_point() else -1)
    return model.eval()


def filled(model):
    holes = [name for name, tensor in tensors_of(model).items() if tensor.isnan().any()]
    assert not holes, f"never filled: {holes}"
    return model


def own_config(folder, builder=None):
    """Bridge's config for a builder, or its older provider. By default, whichever it imports by."""
    bridge = AutoBridge.from_hf_pretrained(folder)
    if builder is None:
        builder = bridge._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION
    config = (
        bridge.get_model_config() if builder else bridge.to_megatron_provider(load_weights=False)
    )
    if config.experimental_attention_variant == "dsa":  # It has the mapping, but leaves this off.
        config.mtp_num_layers = getattr(bridge.hf_pretrained.config, "num_nextn_predict_layers", 0)
    return config


def own_model(folder, dtype=torch.float32, builder=None, **settings):
    """Built from a Hugging Face config, and not filled."""
    config = own_config(folder, builder)
    change(config, {"params_dtype": dtype, "autocast_dtype": dtype})
    change(config, {"bf16": dtype == torch.bfloat16, "fp16": False})
    change(config, _run_settings(config) | settings)
    bare = {"wrap_with_ddp": False, "mixed_precision_wrapper": None}
    if isinstance(config, ModelConfig):
        [model] = AutoBridge.from_hf_pretrained(folder).get_model(
            config, load_weights=False, **bare
        )
    else:
        config.finalize()
        [model] = config.provide_distributed_model(**bare)
    return model


def imported(folder, dtype=torch.float32, builder=None, **settings):
    """Filled by Bridge's own mapping."""
    model = emptied(own_model(folder, dtype, builder, **settings))
    AutoBridge.from_hf_pretrained(folder).load_hf_weights([model])
    return filled(model)


def load_into(model, iteration):
    checkpointing._load_model_weights_from_checkpoint(str(iteration), [emptied(model)])
    return filled(model)


def saved_config(iteration):
    register_allowed_target_prefix("reloom.megatron.")
    return model_load_save.load_model_config(str(iteration))[0]


def loaded(iteration, **settings):
    """Built from its run_config.yaml."""
    load = checkpointing._load_model_weights_from_checkpoint
    with mock.patch.object(
        checkpointing,
        load.__name__,
        lambda path, chunks, **options: load(path, list(map(emptied, chunks)), **options),
    ):
        overrides = _run_settings(saved_config(iteration)) | settings
        [model] = model_load_save.load_megatron_model(
            str(iteration), use_cpu_init=True, mp_overrides=overrides
        )
    return filled(model)


def save(model, root):
    model_load_save.save_megatron_model([model], root)


def logits_of(model, input_ids):
    """Passes the prompt down the pipeline. None but on the last stage."""
    model = unwrap_model(model)
    if not model.pre_process:
        before, shape = parallel_state.get_pipeline_model_parallel_prev_rank(), [None]
        dist.recv_object_list(shape, before)
        dist.recv(hidden := torch.empty(shape[0]), before)
        model.set_input_tensor(hidden)
    positions = torch.arange(input_ids.shape[1]).repeat(len(input_ids), 1)
    if getattr(getattr(model, "language_model", None), "position_embedding_type", "") == "mrope":
        positions = None  # It works out all three axes.
    mask = None
    if getattr(model.config, "dsa_indexer_topk_freq", 1) > 1:  # Shared choices travel on the mask.
        batch, length = input_ids.shape
        mask = torch.ones(batch, 1, length, length, dtype=torch.bool).triu(1)
    output = model(
        input_ids=input_ids, position_ids=positions, attention_mask=mask, runtime_gather_output=True
    )
    output = output[0] if isinstance(output, tuple) else output
    if model.post_process:
        return output
    after = parallel_state.get_pipeline_model_parallel_next_rank()
    dist.send_object_list([output.shape], after)
    dist.send(output.contiguous(), after)
    return None


def assert_runs(model, built):
    if not built.case.cannot_run and (logits := logits_of(model, built.input_ids)) is not None:
        built.assert_logits(logits[..., : built.logits.shape[-1]])


def _comparable(value):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # transformers refuses a plain look at a size that differs by layer.
        names = [field.name for field in dataclasses.fields(value)]
        return {name: _comparable(object.__getattribute__(value, name)) for name in names}
    if hasattr(value, "func"):
        return [value.func, _comparable(value.args), _comparable(value.keywords)]
    if hasattr(value, "to_dict"):  # A tower's config, from transformers.
        return {k: _comparable(v) for k, v in value.to_dict().items() if not k.startswith("_")}
    if isinstance(value, dict | types.MappingProxyType):
        return {key: _comparable(each) for key, each in value.items()}
    return list(map(_comparable, value)) if isinstance(value, list | tuple) else value


def fields_of(config):
    """With those that finalize() derives, which insists on the kernels that are chosen."""
    kernels = kernel_settings(config)
    chosen = {name: getattr(config, name) for name in kernels if hasattr(config, name)}
    change(config, kernels | {"perform_initialization": True})
    config.finalize()
    change(config, chosen)
    fields = _comparable(config)
    return fields.pop("transformer", {}) | fields
