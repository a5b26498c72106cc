"""What a rank does with a checkpoint, through Megatron's own dist_checkpointing."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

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
        holes = [name for name, value in chunk.named_parameters() if value.isnan().any()]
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
        wrong = [n for n, p in chunk.named_parameters() if not torch.equal(p, expected[n].float())]
        assert not wrong, f"{checkpoint} differs from {twin} in {wrong}"
    return megatron_model.forward(chunks, input_ids, spec.config["vocab_size"])


def fill_run_and_save(parallel, spec, checkpoint, twin, input_ids):
    chunks = megatron_model.build(spec, parallel)
    megatron_weights.fill(chunks, read_tensors(twin), spec.config)
    logits = megatron_model.forward(chunks, input_ids, spec.config["vocab_size"])
    save([chunk.bfloat16() for chunk in chunks], spec, checkpoint)
    return logits
