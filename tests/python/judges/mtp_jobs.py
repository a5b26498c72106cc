"""What a rank does with a model that has multi-token prediction."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import torch

from judges import megatron_jobs, megatron_model, megatron_weights
from judges.tensors import read_tensors


def _logits(chunks, spec, input_ids):
    return megatron_model.forward_with_mtp(chunks, input_ids, spec.config["vocab_size"])


def load_and_run(parallel, spec, checkpoint, input_ids):
    chunks = megatron_model.build(spec, parallel)
    megatron_jobs.load(chunks, spec, checkpoint)
    return _logits(chunks, spec, input_ids)


def fill_run_and_save(parallel, spec, checkpoint, twin, input_ids):
    """The logits, and the rank's state dict."""
    [chunk] = megatron_model.build(spec, parallel)
    megatron_weights.fill([chunk], read_tensors(twin), spec.config)
    logits = _logits([chunk], spec, input_ids)
    for parameter in chunk.parameters():
        parameter.data = parameter.data.bfloat16()
    megatron_jobs.save([chunk], spec, checkpoint)
    return logits, {k: v for k, v in chunk.state_dict().items() if isinstance(v, torch.Tensor)}


def run(parallel, job, **case):
    return globals()[job](parallel, **case)
