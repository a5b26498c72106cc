"""Runs a function on every rank of a Megatron job, on the CPU over loopback gloo.

Ranks are forked from a server that has imported Megatron once, so a launch is quick, and the
calling process never sees Megatron or the patches that it needs.
"""

import dataclasses
import math
import multiprocessing
import multiprocessing.connection
import pkgutil
import signal
import tempfile
import traceback
from pathlib import Path

import torch

TIME_LIMIT_S = 600
# What the fork server imports, once for all ranks.
PRELOADED = ["judges.megatron_jobs", "judges.fsdp_jobs", "transformers.modeling_layers"]


@dataclasses.dataclass(frozen=True)
class Parallel:
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int = 1
    first_stage_layers: int | None = None

    @property
    def world(self):
        # Attention and the experts divide the same ranks of a stage, each in its own way.
        return self.pp * math.lcm(self.tp, self.ep * self.etp)

    def __str__(self):
        sizes = dataclasses.asdict(self).items()
        return "-".join(f"{name}{size}" for name, size in sizes if size not in (1, None)) or "1"


@dataclasses.dataclass(frozen=True)
class Spec:
    """A model as a trainer would set it up. Nothing here is ever read from a checkpoint."""

    config: dict  # Hugging Face's, in either spelling.
    per_layer_keys: bool = False
    singleton_keys: bool = False  # For saving; a loader follows the checkpoint's flag.
    te_norm_keys: bool = True  # Key an MoE layer's norm as Transformer Engine's spec does.
    vocab_multiple: int = 1  # Times TP, as --make-vocab-size-divisible-by.

    @property
    def experts(self):
        keys = ("num_experts", "num_local_experts", "n_routed_experts")
        return next(filter(None, map(self.config.get, keys)), None)


class RankError(Exception):
    """A rank failed. The message is its traceback."""


def _rank_main(rank, job, parallel, scratch):
    signal.alarm(TIME_LIMIT_S)  # Also ends a rank whose parent is gone.
    try:
        pkgutil.resolve_name("judges.megatron_cpu:join")(rank, parallel, scratch / "store")
        cases = torch.load(scratch / "cases", weights_only=False)
        with torch.no_grad():
            function = job if callable(job) else pkgutil.resolve_name(job)
            results = [function(parallel, **case) for case in cases]
        torch.save(results, scratch / f"result-{rank}")
        torch.distributed.barrier()
    except BaseException:
        (scratch / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise SystemExit(1) from None


def _wait_for_all_or_first_failure(ranks):
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        for sentinel in multiprocessing.connection.wait(running):
            ended = running.pop(sentinel)
            ended.join()
            if ended.exitcode:
                return ended
    return None


def launch(job, cases, parallel):
    """Calls `job(parallel, **case)` for each case on each rank, and returns results[case][rank].

    `job` is a "module:function" name, since importing it here would import Megatron. A process
    that has done so already gives the function, and is forked itself.
    """
    context = multiprocessing.get_context("fork" if callable(job) else "forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        torch.save(cases, scratch / "cases")
        ranks = []
        try:
            for rank in range(parallel.world):
                process = context.Process(target=_rank_main, args=(rank, job, parallel, scratch))
                process.start()
                ranks.append(process)
            failed = _wait_for_all_or_first_failure(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if failed:
            errors = sorted(scratch.glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
            raise RankError(errors[0].read_text() if errors else f"exit status {failed.exitcode}")
        results = [
            torch.load(scratch / f"result-{rank}", weights_only=False) for rank in range(len(ranks))
        ]
    return list(zip(*results, strict=True))
