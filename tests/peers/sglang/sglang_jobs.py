"""What the ranks of a Megatron trainer do to keep SGLang up to date."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import torch
from sglang_probes import nudged, raw_checksums

from judges import megatron_model, megatron_weights
from judges.megatron_ranks import Spec
from judges.tensors import read_config, read_tensors
from reloom.distributed import LiveModel


def follow(parallel, running, order):
    """Takes the weights of each reference in turn, in place, as an optimizer would."""
    config = read_config(running.references[0].folder)
    chunks = megatron_model.build(Spec(config, vocab_multiple=128), parallel)
    model = LiveModel(chunks, config)
    # Buckets this small part every layer's q from its k and v.
    with running.client(bucket_size="16KiB") as client:
        for step, index in enumerate(order):
            megatron_weights.fill(chunks, read_tensors(running.references[index].folder), config)
            assert client.update(model, step).route == running.route
            if torch.distributed.get_rank() == 0:
                running.assert_holds(index, step)
            torch.distributed.barrier()


def train(parallel, running, steps):
    """Moves 1% of the values by one step of bf16 each time, and at last moves them all back."""
    reference = running.references[0]
    config, first = read_config(reference.folder), read_tensors(reference.folder)
    chunks = megatron_model.build(Spec(config, vocab_multiple=128), parallel)
    model, tensors, reports = LiveModel(chunks, config), first, []
    with running.client(bucket_size="16KiB") as client:
        for step in range(steps + 1):
            megatron_weights.fill(chunks, first if step == steps else tensors, config)
            reports.append(client.update(model, step))
            if torch.distributed.get_rank() == 0:
                assert (raw_checksums(running.server) == running.fresh) == (step in (0, steps))
            torch.distributed.barrier()
            tensors = nudged(tensors, seed=step)
    return reports
