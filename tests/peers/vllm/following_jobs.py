"""Real Megatron and FSDP2 ranks that an engine follows."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import torch
import torch.distributed as dist
from following_loop import follow
from megatron.core import parallel_state

from judges import fsdp_jobs, live_jobs
from judges.hf_models import load_model
from reloom.distributed import LiveModel


def _through_the_pipeline(chunk, ids):
    stages = parallel_state.get_pipeline_model_parallel_group()
    [other] = set(dist.get_process_group_ranks(stages)) - {dist.get_rank()}
    hidden = torch.empty(ids.shape[1], len(ids), chunk.config.hidden_size)
    if not chunk.pre_process:
        dist.recv(hidden, other)
        chunk.set_input_tensor(hidden.requires_grad_())
    output = chunk(ids, torch.arange(ids.shape[1]).repeat(len(ids), 1), attention_mask=None)
    if chunk.post_process:
        torch.nn.functional.cross_entropy(output[:, :-1].mT, ids[:, 1:]).backward()
        dist.send(hidden.grad.contiguous(), other)
    else:
        dist.send(output.detach().contiguous(), other)
        dist.recv(hidden, other)
        output.backward(hidden)
    # As Megatron's finalize_model_grads does for what every tensor-parallel rank holds.
    for name, parameter in chunk.named_parameters():
        if not getattr(parameter, "tensor_model_parallel", False) and ".experts." not in name:
            dist.all_reduce(parameter.grad, group=parallel_state.get_tensor_model_parallel_group())


def megatron(parallel, spec, start, end, **job):
    """For two pipeline stages."""
    [chunk] = live_jobs._filled(parallel, spec, start)
    live = LiveModel(chunk, start)
    reports = follow(live, chunk.parameters(), lambda ids: _through_the_pipeline(chunk, ids), **job)
    live.save(end, fsync=False)
    return reports


def fsdp(rank, start, end, **job):
    model = fsdp_jobs.sharded(load_model(start))
    live = LiveModel(model)

    def backward(ids):
        model(ids + rank, labels=ids + rank).loss.backward()

    reports = follow(live, model.parameters(), backward, **job)
    live.save(end, fsync=False)
    return reports
