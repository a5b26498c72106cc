"""What a rank does with reloom.slime and the examples. For a rank's process only."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import argparse
import dataclasses
import importlib
import re
import runpy
import sys
import types
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig

import reloom
import reloom.slime
from judges import megatron_jobs, megatron_model, megatron_weights
from judges.megatron_ranks import Spec
from judges.slime_stand_in import Slime
from judges.tensors import read_config, read_tensors


def filled_model(parallel, folder):
    config = read_config(folder)
    chunks = megatron_model.build(Spec(config, per_layer_keys=True), parallel)
    megatron_weights.fill(chunks, read_tensors(folder), config)
    return chunks


def whole_tensors(parallel, folder, input_ids):
    """A one-rank model's tensors under Transformer Engine's names, and its logits."""
    [chunk] = filled_model(parallel, folder)
    tensors = {}
    for name, parameter in megatron_model.weights(chunk).items():
        name = name.replace("mtp_model_layer.", "transformer_layer.")
        if chunk.config.multi_latent_attention:
            name = re.sub(r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_", name)
        else:
            name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        if name.startswith("decoder.layers.0.") and not hasattr(
            chunk.decoder.layers[0].mlp, "router"
        ):
            name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        name = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
        tensors[name] = parameter.detach() if name.endswith("expert_bias") else parameter.bfloat16()
    return tensors, megatron_model.forward([chunk], input_ids, chunk.vocab_size)


def broadcast(parallel, folder, streams):
    """The tensors that this rank sends from its own stream, or the error."""
    slime = Slime()
    with mock.patch.dict(sys.modules, slime.modules):
        reloom.slime.init(argparse.Namespace(hf_checkpoint=folder, params_dtype=torch.bfloat16))
    try:
        chunks = slime.broadcast(streams[torch.distributed.get_rank()])
        return {name: tensor for chunk in chunks for name, tensor in chunk}
    except reloom.Error as error:
        return str(error)


def _parsed_args(parallel, flags):
    """By Megatron-LM's parser. The rest is what its validation, which needs a GPU, would add."""
    with mock.patch.object(sys, "argv", ["train.py", *flags]):
        arguments = importlib.import_module("megatron.training.arguments")
        args = arguments.parse_args(ignore_unknown_args=True)
    vars(args).update(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        expert_model_parallel_size=parallel.ep,
        params_dtype=torch.float32,
        padded_vocab_size=args.vocab_size,
        moe_router_load_balancing_type=args.moe_router_load_balancing_type[0],
        # What runs on a CPU.
        transformer_impl="local",
        use_cpu_initialization=True,
        perform_initialization=False,
        moe_grouped_gemm=False,
        moe_token_dispatcher_type="allgather",
        no_persist_layer_norm=True,
        masked_softmax_fusion=False,
        gradient_accumulation_fusion=False,
        overlap_p2p_comm=False,
    )
    return args, {}


def _args_without_megatron_lm(parallel, folder):
    """Older wheels of megatron-core lack the trainer, so a working model's fields stand in, with
    no YaRN and the window one too wide."""
    config = read_config(folder)
    working = megatron_model.build(Spec(config), parallel)[0].config
    names = [field.name for field in dataclasses.fields(TransformerConfig)]
    args = argparse.Namespace(
        **{name: getattr(working, name) for name in names},
        padded_vocab_size=config["vocab_size"],
        untie_embeddings_and_output_weights=True,
        max_position_embeddings=config["max_position_embeddings"],
        rotary_percent=1.0,
        fp16_lm_cross_entropy=False,
    )
    args.window_size = (config["sliding_window"], 0)
    arguments = types.SimpleNamespace(
        core_transformer_config_from_args=lambda args: TransformerConfig(
            **{name: getattr(args, name) for name in names}
        )
    )
    return args, {"megatron.training": mock.Mock(), "megatron.training.arguments": arguments}


def _provide(parallel, folder, flags):
    if flags is None:
        args, modules = _args_without_megatron_lm(parallel, folder)
    else:
        args, modules = _parsed_args(parallel, flags)
    args.hf_checkpoint = str(folder)
    sys.modules.update(modules)
    stage, chunks = parallel_state.get_pipeline_model_parallel_rank(), []
    with mock.patch.object(sys.modules["megatron.training"], "get_args", lambda: args):
        for index in range(parallel.vpp):
            place = index * parallel.pp + stage
            chunk = reloom.slime.model_provider(
                pre_process=place == 0,
                post_process=place == parallel.vpp * parallel.pp - 1,
                vp_stage=index if parallel.vpp > 1 else None,
            )
            chunks.append(chunk.eval())
    return args, chunks


def provide_and_run(parallel, folder, input_ids, flags=None):
    """The provider's logits on the last stage, and what else slime relies on."""
    args, chunks = _provide(parallel, folder, flags)
    config = read_config(folder)
    megatron_weights.fill(chunks, read_tensors(folder), config)
    if chunks[-1].post_process:
        chunks[-1].output_layer.gather_output = True
    sinks = [p for chunk in chunks for name, p in chunk.named_parameters() if "softmax_off" in name]
    return {
        "logits": megatron_model.forward(chunks, input_ids, config["vocab_size"]),
        "fused_rope": chunks[0].config.apply_rope_fusion,
        "sink_axes": {p.partition_dim for p in sinks if p.tensor_model_parallel},
        "window": args.window_size,
    }


def provide_and_load(parallel, folder, checkpoint, input_ids, flags):
    """The provider's logits from a checkpoint, its args, and the corrections' dtypes after the cast
    that Float16Module does."""
    real = gpt_layer_specs.get_gpt_decoder_block_spec

    def on_cpu(config, **options):
        return megatron_model.on_cpu(real(config, **options), config)

    with mock.patch.object(gpt_layer_specs, real.__name__, on_cpu):
        args, [chunk] = _provide(parallel, folder, flags)
    spec = Spec(read_config(folder))
    for parameter in megatron_model.weights(chunk).values():
        parameter.data.fill_(torch.nan)
    megatron_jobs.load([chunk], spec, checkpoint)
    forward = megatron_model.forward_with_mtp if args.mtp_num_layers else megatron_model.forward
    logits = forward([chunk], input_ids, spec.config["vocab_size"])
    dtypes = {b.dtype for n, b in chunk.bfloat16().named_buffers() if n.endswith(".expert_bias")}
    plain = {k: v for k, v in vars(args).items() if isinstance(v, int | float | str | list | None)}
    return logits, plain, dtypes


def provider_error(parallel, folder, flags):
    """Builds the model with no memory behind it."""
    with torch.device("meta"):
        try:
            _provide(parallel, folder, flags)
        except reloom.Error as error:
            return str(error)
    return None


def _example(path, modules):
    """Runs an example with these modules in place of a trainer's, and gives its names."""
    with mock.patch.dict(sys.modules, modules):
        return runpy.run_path(str(path))


def verl_example(parallel, path, folder):
    """What two steps of verl would send, with the weights negated in between."""

    class MegatronEngine:
        module = filled_model(parallel, folder)
        model_config = types.SimpleNamespace(hf_config=read_config(folder))
        peft_cls, _qat_enabled = None, False

    modules = {
        "verl.utils.megatron_utils": mock.Mock(),
        "verl.workers.engine.megatron.transformer_impl": mock.Mock(MegatronEngine=MegatronEngine),
    }
    _example(path, modules)
    engine, steps = MegatronEngine(), []
    for _ in range(2):
        tensors, lora = engine.get_per_tensor_param(layered_summon=False, base_sync_done=True)
        assert lora is None
        steps.append(dict(tensors))
        for parameter in engine.module[0].parameters():
            parameter.neg_()
    return steps


def nemo_rl_example(parallel, path, folder):
    """What the worker yields when set to transpose down_proj, and then when not."""

    class Worker:
        [model] = filled_model(parallel, folder)
        cfg = types.MappingProxyType({"model_name": str(folder)})

    workers = "nemo_rl.models.policy.workers.megatron_policy_worker"
    modules = {
        "ray": mock.Mock(remote=lambda **options: lambda actor: actor),
        "nemo_rl.distributed.ray_actor_environment_registry": mock.MagicMock(),
        "nemo_rl.distributed.virtual_cluster": mock.Mock(),
        "nemo_rl.models.policy.utils": mock.Mock(),
        workers: mock.Mock(MegatronPolicyWorkerImpl=Worker),
    }
    worker, results = _example(path, modules)["ReloomPolicyWorker"](), []
    for order in ("out-in", None):
        worker.down_proj = order
        results.append(dict(worker._iter_params_with_optional_kv_scales(kv_scales=None)))
    return results
