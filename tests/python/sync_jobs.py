"""What the ranks of a Megatron trainer do to keep engines up to date."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import os
import signal

import torch
from megatron.core import parallel_state

import reloom
from judges import megatron_model, megatron_weights
from judges.megatron_ranks import Spec
from judges.tensors import read_config, read_tensors
from reloom.distributed import LiveModel
from reloom.sync import VLLM, SGLang

_SMALL_BUCKETS = "64KiB"


def _trainer(parallel, folder):
    spec = Spec(read_config(folder), vocab_multiple=128)
    chunks = megatron_model.build(spec, parallel)
    megatron_weights.fill(chunks, read_tensors(folder), spec.config)
    return chunks, spec.config


def _error_of(call):
    try:
        call()
    except reloom.Error as error:
        return str(error)
    return None


def step_and_sync(parallel, steps, engines):
    """Takes the weights of each folder in turn, in place, as an optimizer would. Rank 0 returns
    what the engines then did, and the last stage checks them against its own forward pass."""
    chunks, config = _trainer(parallel, steps[0])
    model, seen = LiveModel(chunks, config), []
    with SGLang([engine.url for engine in engines], bucket_size=_SMALL_BUCKETS) as client:
        for version, folder in enumerate(steps, 1):
            megatron_weights.fill(chunks, read_tensors(folder), config)
            client.update(model, version)
            if torch.distributed.get_rank() == 0:
                seen.append([(engine.status, engine.rollout()) for engine in engines])
            logits = megatron_model.forward(chunks, client.probe(), config["vocab_size"])
            if parallel_state.is_pipeline_last_stage():
                client.check(logits, tolerance=1e-3)
            torch.distributed.barrier()
    return seen


def fail_and_resend(parallel, folder, engine, path, how, timeout):
    """Each rank returns its error, and the engine's status after it."""
    model = LiveModel(*_trainer(parallel, folder))
    first = torch.distributed.get_rank() == 0
    with SGLang(engine.url, bucket_size=_SMALL_BUCKETS, timeout=timeout) as client:
        if first:
            engine.fail(path, how, after=2)
        error = _error_of(lambda: client.update(model, "failed"))
        if how == "die":
            return error, None
        status = engine.status
        torch.distributed.barrier()
        if first:
            engine.release()
    with SGLang(engine.url, bucket_size=_SMALL_BUCKETS) as client:
        client.update(model, "resent")
    return error, status


def send_a_bad_value(parallel, folder, engine, value):
    """The last rank alone holds it, in one of its experts. Each rank returns its error."""
    chunks, config = _trainer(parallel, folder)
    model = LiveModel(chunks, config)
    if torch.distributed.get_rank() == parallel.world - 1:
        experts = [p for name, p in chunks[-1].named_parameters() if ".experts." in name]
        next(p for p in experts if p.ndim == 2).data[-1, -1] = value
    with SGLang(engine.url, bucket_size=_SMALL_BUCKETS) as client:
        return _error_of(lambda: client.update(model, "diverged"))


def lose_a_rank(parallel, folder, engine, victim, errors, timeout):
    """Rank `victim` ends abruptly after two buckets. The others write their errors to files."""
    chunks, config = _trainer(parallel, folder)
    # With any other status, the launcher would kill the rest.
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
    pids = [None] * parallel.world
    torch.distributed.all_gather_object(pids, os.getpid())
    model, rank = LiveModel(chunks, config, timeout=timeout), torch.distributed.get_rank()
    buckets = model._buckets

    def two_buckets(all_buckets):
        """Only the sender is given any."""
        for number, bucket in enumerate(all_buckets):
            if number == 2:
                os.kill(pids[victim], signal.SIGUSR1)
            yield bucket

    model._buckets = lambda *args, **options: two_buckets(buckets(*args, **options))
    client = SGLang(engine.url, bucket_size=_SMALL_BUCKETS)
    (errors / str(rank)).write_text(str(_error_of(lambda: client.update(model, "failed"))))
    os._exit(0)


def sync_directly(parallel, steps, engine, options):
    """Each rank returns its reports, and the error of a check after a step that was not sent."""
    chunks, config = _trainer(parallel, steps[0])
    model = LiveModel(chunks, config)
    with VLLM(engine.url, **options) as client:
        reports = [client.update(model, 1), client.update(model, 2), *client.check(model)]
        megatron_weights.fill(chunks, read_tensors(steps[1]), config)
        error = _error_of(lambda: client.check(model))
        client.update(model, 3)
    return reports, error


def check_after_folders(parallel, folder, engine, name):
    """An update fails on every rank, and the first alone heals it. Each returns both checks."""
    model, first = LiveModel(*_trainer(parallel, folder)), torch.distributed.get_rank() == 0
    with VLLM(engine.url) as client:
        if first:
            engine.post("/_skip", name=name)
        assert _error_of(lambda: client.update(model))
        refusal = _error_of(lambda: client.check(model))
        if first:
            engine.post("/_skip", name=None)
            client.update_from_disk(folder)
        return refusal, *client.check(model)
