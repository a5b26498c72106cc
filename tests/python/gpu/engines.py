"""Stand-ins for SGLang and vLLM that receive on a device, and keep their models on the CPU."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from judges import engine_stand_in, gpu_ranks
from judges.engine_launcher import RunningEngine
from judges.engine_sglang import OK, SGLangStandIn
from judges.vllm_gloo import GlooCommunicator
from judges.vllm_stand_in import Rendezvous, VLLMStandIn


class NcclCommunicator:
    """Like vLLM's, it connects at once, and only queues a broadcast on the stream given."""

    disabled = False

    def __init__(self, group, device):
        store = dist.PrefixStore("nccl", group.store)
        self._group = dist.ProcessGroupNCCL(store, group.rank, group.world_size)
        self.broadcast(torch.zeros(1, device=device), 0)
        torch.cuda.synchronize(device)

    def broadcast(self, tensor, src, stream=None):
        with torch.cuda.stream(stream):
            self._group.broadcast(tensor, src).wait()

    def destroy(self):
        self._group.abort()


COMMUNICATORS = {"cuda": NcclCommunicator, "cpu": GlooCommunicator}


class _Receiver:
    """A group of one worker, which fills CPU tensors by way of the device."""

    def __init__(self, receive, device):
        self._receive, self._device = receive, device

    def broadcast(self, tensor, _source):
        arrived = torch.empty_like(tensor, device=self._device)
        self._receive(arrived)
        tensor.copy_(arrived)
        return types.SimpleNamespace(wait=lambda: None)


class _SGLang(SGLangStandIn):
    def init_group(self, body):
        name, rank, world = body["group_name"], body["rank_offset"], body["world_size"]
        url, device = f"tcp://{body['master_address']}:{body['master_port']}", self.launch["device"]
        assert body["backend"] == {"cuda": "nccl", "cpu": "gloo"}[device]
        store = dist.PrefixStore(name, next(dist.rendezvous(url, rank, world))[0])
        group, _ = c10d._new_process_group_helper(
            world,
            rank,
            [],
            dist.Backend(body["backend"]),
            store,
            name,
            timeout=dist.default_pg_timeout,
        )
        c10d._world.pg_group_ranks[group] = {n: n for n in range(world)}
        self.groups[name] = [_Receiver(lambda x: dist.broadcast(x, 0, group), device)]
        return self.set(group=group)

    def destroy_group(self, _):
        dist.destroy_process_group(self.group)
        return OK


class _VLLM(VLLMStandIn):
    def __init__(self, folder, device):
        super().__init__(folder, environment={"VLLM_RELOAD_MODE": "direct"})
        self.device = device

    def join(self, body):
        info = types.SimpleNamespace(**body["init_info"])
        store = dist.TCPStore(info.master_address, info.master_port)
        group = Rendezvous(info.rank_offset, info.world_size, store)
        link = COMMUNICATORS[self.device](group, self.device)
        return self.set(communicators=[_Receiver(lambda x: link.broadcast(x, 0), self.device)])


@contextlib.contextmanager
def running(folder, device):
    """Gives both engines by name. Their process is not forked, which CUDA would not survive."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__, folder, device],
        cwd=Path(__file__).parents[1],
        env=os.environ | gpu_ranks.environment("engine"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield {name: RunningEngine(**json.loads(process.stdout.readline())) for name in _KINDS}


_KINDS = {"SGLang": _SGLang, "VLLM": _VLLM}


def _serve_until_the_input_ends(folder, device):
    torch.set_num_threads(1)
    for kind in _KINDS.values():
        server = engine_stand_in._http_server(kind(folder, device=device))
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(json.dumps({"pid": os.getpid(), "port": server.server_port}), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # NCCL warns there, and nobody would read it.
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    _serve_until_the_input_ends(*sys.argv[1:])
