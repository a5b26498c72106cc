"""What a rank does with a checkpoint, through Megatron's own dist_checkpointing."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import argparse

import torch
from megatron.core import dist_checkpointing, parallel_state

from judges import megatron_model, megatron_weights
from judges.tensors import read_tensors


def _sharded_state(chunks, spec, content_metadata):
    metadata = content_metadata | {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)
    }
    if spec.per_layer_keys and not spec.experts:  # With experts, moe_layer_freq has chosen.
        metadata["non_homogeneous_layers"] = True
    return {f"model{n}": c.sharded_state_dict(metadata=metadata) for n, c in enumerate(chunks)}


def load(chunks, spec, checkpoint):
    """Loads at Megatron's default strictness, as its trainer does."""
    content_metadata = dist_checkpointing.load_content_metadata(str(checkpoint)) or {}
    state = dist_checkpointing.load(_sharded_state(chunks, spec, content_metadata), str(checkpoint))
    for number, chunk in enumerate(chunks):
        chunk.load_state_dict(state[f"model{number}"], strict=False)
        holes = [
            name for name, value in megatron_model.weights(chunk).items() if value.isnan().any()
        ]
        assert not holes, f"not filled by {checkpoint}: {holes}"


def save(chunks, spec, checkpoint):
    content_metadata = {"singleton_local_shards": spec.singleton_keys}
    state = _sharded_state(chunks, spec, content_metadata) | {"checkpoint_version": 3.0}
    dist_checkpointing.save(state, str(checkpoint), content_metadata=content_metadata)


def load_and_run(parallel, spec, checkpoint, twin, input_ids):
    chunks = megatron_model.build(spec, parallel)
    load(chunks, spec, checkpoint)
    # One prompt does not reach every embedding row and expert, so look at the weights too.
    tensors = read_tensors(twin)
    for chunk in chunks:
        expected = megatron_weights.local_tensors(chunk, tensors, spec.config, padding=0.0)
        held = megatron_model.weights(chunk)
        wrong = [n for n, p in held.items() if not torch.equal(p, expected[n].float())]
        assert not wrong, f"{checkpoint} differs from {twin} in {wrong}"
    return megatron_model.forward(chunks, input_ids, spec.config["vocab_size"])


def fill_run_and_save(parallel, spec, checkpoint, twin, input_ids):
    chunks = megatron_model.build(spec, parallel)
    megatron_weights.fill(chunks, read_tensors(twin), spec.config)
    logits = megatron_model.forward(chunks, input_ids, spec.config["vocab_size"])
    # Not chunk.bfloat16(), which would round the correction biases too.
    for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
        parameter.data = parameter.data.bfloat16()
    save(chunks, spec, checkpoint)
    return logits


def run_from_flags(parallel, spec, checkpoint, flags, input_ids):
    """Megatron-LM's own parser makes the config. Returns the logits, and the args it would save."""
    from megatron.training import argument_utils, arguments

    args = arguments.add_megatron_arguments(argparse.ArgumentParser()).parse_args(flags)
    saved = argparse.Namespace(**vars(args))
    # What validate_args would derive, and what a CPU needs.
    vars(args).update(params_dtype=torch.float32, bf16=False, transformer_impl="local")
    vars(args).update(use_cpu_initialization=True, no_persist_layer_norm=True)
    vars(args).update(masked_softmax_fusion=False, gradient_accumulation_fusion=False)
    vars(args).update(apply_rope_fusion=False, bias_swiglu_fusion=False)
    args.moe_token_dispatcher_type = "allgather"
    chunks = megatron_model.build(
        spec,
        parallel,
        argument_utils.core_transformer_config_from_args(args),
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
    )
    load(chunks, spec, checkpoint)
    types = int | float | str | list | tuple | None
    plain = {k: v for k, v in vars(saved).items() if isinstance(v, types)}
    return megatron_model.forward(chunks, input_ids, spec.config["vocab_size"]), plain
