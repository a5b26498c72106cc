"""Ranks that hold dicts of tensors, any of which may die while the others carry on."""

import multiprocessing
import os
import pkgutil
import signal
import socket
import tempfile
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

from judges.megatron_ranks import PRELOADED, TIME_LIMIT_S
from reloom._ranks import model_of


def random_state(config, parallel, rank, world):
    """A rank's tensors under Transformer Engine's names. Replicas are equal."""
    model = model_of(config)
    [place] = parallel._core().places(model, rank, world)
    state = {}
    for name, shape in model.megatron_shapes(place):
        owner = rank % parallel.ep if ".experts." in name else 0
        seed = zlib.crc32(f"{name} {place.layers} {owner}".encode())
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        state[name] = values.bfloat16()
    return state


def _rank_main(job, case, rank, world, listener, scratch):
    signal.alarm(TIME_LIMIT_S)
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    # As in most jobs, the store lives and dies with rank 0.
    port = listener.getsockname()[1]
    hosting = {"is_master": True, "master_listen_fd": listener.detach()} if rank == 0 else {}
    listener.close()
    store = dist.TCPStore("127.0.0.1", port, world, **hosting)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    torch.save(pkgutil.resolve_name(job)(rank, **case), scratch / str(rank))
    os._exit(0)


def launch(job, world, **case):
    """Returns what `job(rank, **case)` gave on each rank, or the exit code of one that died."""
    # The fork server is the one that Megatron's ranks use.
    multiprocessing.set_forkserver_preload(PRELOADED)
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ranks = [
                context.Process(target=_rank_main, args=(job, case, rank, world, listener, scratch))
                for rank in range(world)
            ]
            for process in ranks:
                process.start()
        try:
            for process in ranks:
                process.join(TIME_LIMIT_S / 2)
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in ranks:
                process.kill()
        return [
            process.exitcode or torch.load(scratch / str(rank), weights_only=False)
            for rank, process in enumerate(ranks)
        ]
