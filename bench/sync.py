"""Times updates from 4 ranks to an engine's 4 workers over slow links: sync.py FOLDER MBITS.

Run it under `unshare --map-root-user --net`. Each rank and worker gets a network namespace, joined
to a bridge by a link that `tc tbf` limits in both directions. Prints the seconds of each kind of
update, as JSON. The workers' digests must then be those of the trainer, whatever the route.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python"))

import torch
import torch.distributed as dist

import reloom
from judges.direct_worker import Shape
from judges.plain_ranks import random_state
from judges.process_engine import ProcessEngine, fork
from judges.tensors import bits, read_config, read_tensors
from reloom.distributed import LiveModel
from reloom.sync import VLLM, _vllm_group

RANKS = WORKERS = 4
PARALLEL = reloom.MegatronParallel(ep=RANKS)
CHANGED = 0.002
# Small, as the model is, so that both routes work in many steps as they do at scale.
BUCKET_SIZE = "4MiB"
CLONE_NEWNET = 0x40000000
PORT = 29500


def address(node: int) -> str:
    """Node 0 is the bridge, where the engine's server is. The ranks follow, then the workers."""
    return f"10.17.0.{node + 1}"


def shell(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def limited(device: str, mbits: int) -> str:
    return f"tc qdisc add dev {device} root tbf rate {mbits}mbit burst 32kb limit 16mb"


def enter_node(pipe: Any, node: int, mbits: int) -> None:
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        raise SystemExit("cannot make a network namespace")
    pipe.send(None)
    pipe.recv()
    shell("ip link set lo up", f"ip address add {address(node)}/24 dev eth0", "ip link set eth0 up")
    shell(limited("eth0", mbits))
    pipe.send(None)


def plug_in(process: Any, pipe: Any, node: int, mbits: int) -> None:
    pipe.recv()
    shell(f"ip link add name node{node} type veth peer name eth0 netns {process.pid}")
    shell(f"ip link set node{node} master switch up", limited(f"node{node}", mbits))
    pipe.send(None)
    pipe.recv()


class Chain:
    """In place of NCCL, and as good on these links: each member passes a broadcast on as it comes,
    so it crosses every link once. gloo's tree would send it over rank 0's three times."""

    disabled = False

    def __init__(self, group: Any, device: object = None) -> None:
        self._from, self._to = None, None
        if group.rank > 0:
            with socket.create_server((address(RANKS + group.rank), PORT)) as listener:
                group.store.set(str(group.rank), "listening")
                self._from = listener.accept()[0]
        if group.rank < WORKERS:
            group.store.get(str(group.rank + 1))
            self._to = socket.create_connection((address(RANKS + group.rank + 1), PORT))
            self._to.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def broadcast(self, tensor: torch.Tensor, src: int = 0, stream: object = None) -> None:
        rest = memoryview(bits(tensor).numpy())
        while rest:
            count = self._from.recv_into(rest) if self._from else len(rest)
            if count == 0:
                raise SystemExit("a broadcast broke off")
            if self._to:
                self._to.sendall(rest[:count])
            rest = rest[count:]

    def destroy(self) -> None:
        pass


class Engine(ProcessEngine):
    """It takes the stock route too."""

    def __init__(self, folder: str, mbits: int) -> None:
        self.mbits, listener = mbits, socket.create_server((address(0), 0))
        super().__init__(folder, read_tensors(folder), Shape(tp=WORKERS), listener)

    def starting(self, pipe: Any, rank: int) -> None:
        enter_node(pipe, 1 + RANKS + rank, self.mbits)

    def started(self, process: Any, pipe: Any, rank: int) -> None:
        plug_in(process, pipe, 1 + RANKS + rank, self.mbits)

    def route_start_weight_update(self) -> None:
        pass

    route_finish_weight_update = route_start_weight_update

    def route_init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.route_collective_rpc("join", init_info)

    def route_update_weights(self, update_info: dict[str, Any]) -> None:
        self.route_collective_rpc("receive", update_info)

    def work_join(self, master_address: str, master_port: int, **_: int) -> None:
        store = dist.TCPStore(master_address, master_port)
        self.chain = Chain(SimpleNamespace(rank=1 + self.rank, store=store))

    def work_receive(self, names: list[str], dtype_names: list[str], shapes: list[Any]) -> None:
        for name, dtype, shape in zip(names, dtype_names, shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            self.chain.broadcast(tensor)
            self.share.load_weights([(name, tensor)])


def train(pipe: Any, rank: int, folder: str, url: str, mbits: int) -> None:
    enter_node(pipe, 1 + rank, mbits)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    store = dist.TCPStore(address(1), PORT, RANKS, is_master=rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    _vllm_group._sending_device = lambda: torch.device("cpu")
    _vllm_group._vllm_classes = lambda: (SimpleNamespace, Chain)
    config = read_config(folder)
    state = random_state(config, PARALLEL, rank, RANKS)
    model = LiveModel(state, config, parallel=PARALLEL)
    generator = torch.Generator().manual_seed(0)
    stock = VLLM(url, route="stock", bucket_size=BUCKET_SIZE)

    def timed(update: Callable[[], Any]) -> tuple[float, Any]:
        for tensor in state.values():
            count = round(CHANGED * tensor.numel())
            moved = torch.randint(tensor.numel(), [count], generator=generator)
            tensor.view(torch.int16).view(-1)[moved] += 1
        dist.barrier()
        start = time.perf_counter()
        report = update()
        return time.perf_counter() - start, report

    direct = VLLM(url, bucket_size=BUCKET_SIZE)
    direct.update(model)  # Tracing and planning are done once in a run.
    seconds = {}
    seconds["delta"], report = timed(partial(direct.update, model))
    if report.whole:
        raise SystemExit(f"whole tensors were sent: {report.whole}")
    direct.close()
    seconds["whole"], _ = timed(partial(direct.update, model))
    seconds["stock"], _ = timed(partial(stock.update, model))
    direct.check(model)
    pipe.send(seconds)


def main(folder: str, mbits: int) -> None:
    torch.set_num_threads(1)
    shell("ip link set lo up", "ip link add name switch type bridge")
    shell(f"ip address add {address(0)}/24 dev switch", "ip link set switch up")
    engine = Engine(folder, mbits)
    ranks = [fork(train, rank, folder, engine.url, mbits) for rank in range(RANKS)]
    for rank, (process, pipe) in enumerate(ranks):
        plug_in(process, pipe, 1 + rank, mbits)
    seconds = [pipe.recv() for _, pipe in ranks]
    print(json.dumps({kind: max(each[kind] for each in seconds) for kind in seconds[0]}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
