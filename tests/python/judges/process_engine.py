"""An engine that speaks vLLM's protocol and has a process for each worker, with Reloom's real
holding. It computes nothing, and its weights lie in memory that its parent can read too.

All are forked, which takes milliseconds, so the parent must have no threads.
"""

import ctypes
import mmap
import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import wait

import torch

from judges.direct_worker import boxes_of, layers_in
from judges.engine_stand_in import _http_server
from judges.tensors import bits
from reloom.sync._direct.holding import TracedHolding
from reloom.sync._direct.host import Host
from reloom.sync._direct.worker import Worker

_PR_SET_PDEATHSIG = 1


def fork(run, *arguments):
    """Gives the child's id, and a pipe to it, of which `run` gets the other end first."""
    ours, theirs = multiprocessing.Pipe()

    def main():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        torch.set_num_threads(1)
        run(theirs, *arguments)

    process = multiprocessing.get_context("fork").Process(target=main, daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _shared(tensor):
    memory = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype)
    return memory.view(tensor.shape).copy_(tensor)


class Share(torch.nn.Module):
    """One worker's model, with a parameter for each box."""

    def __init__(self, tensors, shape, rank):
        super().__init__()
        self.boxes, layers = {}, layers_in(tensors)
        for name, tensor in tensors.items():
            for number, box in enumerate(boxes_of(name, tensor.shape, shape, rank, layers)):
                own = f"{name}.{number}".replace(".", "_")
                self.register_parameter(own, torch.nn.Parameter(_shared(tensor[box]), False))
                self.boxes.setdefault(name, []).append((own, box))

    def load_weights(self, tensors):
        for name, tensor in tensors:
            for own, box in self.boxes.get(name, ()):
                getattr(self, own).data.copy_(tensor[box])

    def holds(self, tensors):
        return all(
            torch.equal(bits(getattr(self, own)), bits(tensors[name][box]))
            for name in tensors
            for own, box in self.boxes.get(name, ())
        )


class ProcessEngine:
    """A subclass may add `route_*` methods, for the server, and `work_*` ones, for workers."""

    def __init__(self, folder, tensors, shape, listener):
        self.url = "http://{}:{}".format(*listener.getsockname())
        self.shares = [Share(tensors, shape, rank) for rank in range(shape.workers)]
        self._folder, self.paused, self.version = str(folder), False, "default"
        self.workers, self._pipes = zip(
            *(fork(self._work, rank) for rank in range(shape.workers)), strict=True
        )
        for rank, (process, pipe) in enumerate(zip(self.workers, self._pipes, strict=True)):
            self.started(process, pipe, rank)
        self.server, _ = fork(self._serve, listener)
        for pipe in self._pipes:
            pipe.close()

    def started(self, process, pipe, rank):
        """In the parent, for each worker."""

    def starting(self, pipe, rank):
        """In each worker."""

    def holds(self, tensors):
        return all(share.holds(tensors) for share in self.shares)

    def stop(self):
        for process in (self.server, *self.workers):
            process.kill()
            process.join()

    def _work(self, pipe, rank):
        self.rank, self.share = rank, self.shares[rank]
        self.worker = Worker(rank, lambda headers: TracedHolding(Host(self.share), headers))
        self.starting(pipe, rank)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(self, f"work_{method}")(**arguments))

    def work_reloom_direct(self, request):
        return self.worker.handle(request)

    def work_get_supported_tasks(self):
        return "generate"

    def work_check_health(self):
        pass

    work_reloom_prepare_reload = work_reloom_finish_reload = work_check_health

    def _serve(self, _, listener):
        # As in vLLM, one loop takes all requests that change anything.
        self._core = threading.Lock()
        server = _http_server(self)
        server.socket = listener
        server.serve_forever()

    def answer(self, method, path, body, _key):
        if (route := getattr(self, f"route_{path[1:]}", None)) is None:
            return 404, {}
        if path[1:] in ("server_info", "version", "get_world_size", "is_paused", "weight_info"):
            return 200, route(**body)
        if method == "GET":
            return 405, {}
        with self._core:
            return 200, route(**body) or {}

    def route_server_info(self, **_):
        return {
            "vllm_config": {
                "model_config": {"model": self._folder, "dtype": "torch.bfloat16"},
                "parallel_config": {"worker_extension_cls": "reloom.sync.VLLMWorker"},
                "device_config": {"device": "cuda"},
                "weight_transfer_config": {"backend": "nccl"},
            }
        }

    def route_version(self):
        return {"version": "0.35.0"}

    def route_get_world_size(self):
        return {"world_size": len(self.shares)}

    def route_is_paused(self):
        return {"is_paused": self.paused}

    def route_weight_info(self):
        return {"weight_version": self.version}

    def route_pause(self, mode):
        self.paused = True

    def route_resume(self):
        self.paused = False

    def route_update_weight_version(self, new_version):
        self.version = new_version

    def route_reset_prefix_cache(self, **_):
        pass

    def route_collective_rpc(self, method, kwargs=None):
        """As in vLLM, the server ends if a worker does."""
        results = {}
        try:
            for pipe in self._pipes:
                pipe.send((method, kwargs or {}))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                results |= {pipe: pipe.recv() for pipe in wait(waiting)}
        except (EOFError, OSError):
            os._exit(1)
        return {"results": [results[pipe] for pipe in self._pipes]}
