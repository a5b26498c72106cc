"""Ranks that talk over NCCL, even if they share one GPU, or over gloo on the CPU."""

import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from judges.megatron_ranks import PRELOADED, RankError

TIME_LIMIT_S = 150
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_CUMEM_ENABLE": "0",  # As SGLang has it, and so a trainer on its host must.
}


def environment(host):
    """NCCL refuses two ranks on one GPU of one host, so each is told that it has its own."""
    return _SETTINGS | {"NCCL_HOSTID": host}


def _join(rank, world, device, store):
    shares_a_gpu = device == "cuda" and torch.cuda.device_count() < world
    os.environ.update(environment(f"rank{rank}") if shares_a_gpu else _SETTINGS)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=store.as_uri(), rank=rank, world_size=world)


def _rank_main(job, case, rank, world, scratch):
    # Shows where a rank hangs, and ends one whose parent is gone.
    faulthandler.dump_traceback_later(TIME_LIMIT_S, exit=True)
    warnings.filterwarnings("error", "Reloom's Triton kernels")
    try:
        function = pkgutil.resolve_name(job)
        _join(rank, world, case["device"], scratch / "store")
        torch.save(function(rank, **case), scratch / f"partial-{rank}")
    except BaseException:
        (scratch / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    (scratch / f"partial-{rank}").rename(scratch / f"result-{rank}")
    while True:
        signal.pause()  # The others may still need its connections.


def _collect(ranks, scratch):
    results = {}
    while len(results) < len(ranks):
        time.sleep(0.05)
        for rank, process in enumerate(ranks):
            if rank in results:
                continue
            if (file := scratch / f"result-{rank}").exists():
                results[rank] = torch.load(file, "cpu", weights_only=False)
            elif process.exitcode == -signal.SIGKILL:
                results[rank] = process.exitcode
            elif process.exitcode is not None:
                errors = "\n".join(file.read_text() for file in scratch.glob("error-*"))
                raise RankError(errors or f"rank {rank} hung or ended with {process.exitcode}")
    return [results[rank] for rank in range(len(ranks))]


def launch(job, world, **case):
    """Returns what `job(rank, **case)` gave on each rank, or -SIGKILL for one that was killed.

    `job` is a "module:function" name, and `case` includes the `device`.
    """
    # The fork server is the one that Megatron's ranks use, and it hides any GPU.
    multiprocessing.set_forkserver_preload(PRELOADED)
    context = multiprocessing.get_context("spawn" if case["device"] == "cuda" else "forkserver")
    with tempfile.TemporaryDirectory() as name:
        scratch, ranks = Path(name), []
        try:
            for rank in range(world):
                process = context.Process(target=_rank_main, args=(job, case, rank, world, scratch))
                process.start()
                ranks.append(process)
            return _collect(ranks, scratch)
        finally:
            for process in ranks:
                process.kill()
                process.join()
