"""vLLM's update protocol over gloo, as the source of several releases has it."""

import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from judges.direct_worker import Shape, StandInEngine, boxes_of, layers_in
from judges.engine_stand_in import StandIn
from judges.tensors import read_tensors
from judges.vllm_gloo import GlooCommunicator

KIND = "judges.vllm_stand_in:VLLMStandIn"
WITH_WORKERS = "judges.vllm_stand_in:ExtendedStandIn"
OK = 200, {"message": "done"}


@dataclasses.dataclass
class Rendezvous:
    """What the tests need of vLLM's StatelessProcessGroup."""

    rank: int
    world_size: int
    store: object

    def broadcast_obj(self, value, src):
        if self.rank == src:
            self.store.set("broadcast", json.dumps(value))
        return json.loads(self.store.get("broadcast"))


class VLLMStandIn(StandIn):
    """`release` is the minor version. Other keywords change sections of the launch's config."""

    def __init__(self, folder, release=35, workers=1, environment=None, dev_mode=True, **changes):
        super().__init__(folder)
        self.release, self.workers, self.environment = release, workers, environment or {}
        self.launch = {
            "model_config": {
                "model": folder,
                "quantization": None,
                "hf_overrides": {},
                "dtype": "torch.float32",
            },
            "parallel_config": {"worker_extension_cls": ""},
            "device_config": {"device": "cuda"},
            "load_config": {"load_format": "auto"},
            "weight_transfer_config": {"backend": "nccl"},
        }
        for section, values in changes.items():
            self.launch[section] = values and self.launch.get(section, {}) | values
        self.communicators, self.in_session, self.extended = [], False, False
        self.left_over = False
        self.routes = {
            ("GET", "/version"): lambda _: (200, {"version": f"0.{release}.0"}),
            ("POST", "/v1/completions"): self.complete,
        }
        if not dev_mode:
            return
        info = {"vllm_config": self.launch, "vllm_env": self.environment}
        self.routes |= {
            ("GET", "/server_info"): lambda _: (200, info),
            ("GET", "/get_world_size"): lambda _: (200, {"world_size": workers}),
            ("GET", "/is_paused"): lambda _: (200, {"is_paused": self.paused}),
            ("POST", "/pause"): self.pause,
            ("POST", "/resume"): lambda _: self.set(paused=False),
        }
        if release >= 27:
            self.routes["GET", "/weight_info"] = lambda _: (200, {"weight_version": self.version})
        self.core = threading.Lock()
        for path, since, call in [
            ("/reset_prefix_cache", 0, lambda _: (200, {"success": True} if release > 22 else "")),
            ("/collective_rpc", 0, self.call_workers),
            ("/init_weight_transfer_engine", 0, self.join),
            ("/update_weights", 0, self.receive),
            ("/start_weight_update", 22, self.start),
            ("/finish_weight_update", 22, self.finish),
            ("/update_weight_version", 27, lambda body: self.set(version=body["new_version"])),
            ("/shutdown_weight_transfer_engine", 32, self.leave),
        ]:
            if release >= since:
                self.routes["POST", path] = self.in_turn(call)

    def in_turn(self, call):
        def locked(body):
            with self.core:
                return call(body)

        return locked

    def set(self, **values):
        vars(self).update(values)
        return OK

    def join(self, body):
        def join(worker, master_address, master_port, rank_offset, world_size):
            store = dist.TCPStore(master_address, master_port, world_size, use_libuv=False)
            return GlooCommunicator(Rendezvous(rank_offset + worker, world_size, store), "cpu")

        with ThreadPoolExecutor(self.workers) as pool:
            joined = pool.map(lambda n: join(n, **body["init_info"]), range(self.workers))
            return self.set(communicators=list(joined))

    def leave(self, _):
        assert not self.in_session, "an update is active"
        return self.set(communicators=[])

    def start(self, _):
        assert not self.in_session, "an update is already active"
        return self.set(in_session=True, spoiled=self.left_over)

    def finish(self, _):
        assert self.in_session, "no update is active"
        return self.set(in_session=False, left_over=False)

    def receive(self, body):
        def receive(names, dtype_names, shapes):
            for name, dtype, shape in zip(names, dtype_names, shapes, strict=True):
                self.load(name, self.take(getattr(torch, dtype), shape))

        assert self.in_session and self.paused
        self.in_session, self.left_over = False, True
        receive(**body["update_info"])
        return self.set(in_session=True)

    def take(self, dtype, shape):
        copies = [torch.empty(shape, dtype=dtype) for _ in self.communicators]
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(lambda link, x: link.broadcast(x, 0), self.communicators, copies))
        return copies[-1]

    def load(self, name, tensor):
        whole = self.extended or self.environment.get("VLLM_RELOAD_MODE") == "direct"
        if not whole and name.endswith((".sinks", "_proj", "_proj_bias")):
            return
        # What a broken update left behind makes a layer look complete too early.
        self.model.load(name, 0 * tensor if self.spoiled and "v_proj" in name else tensor)

    def call_workers(self, body):
        answers = {"get_supported_tasks": "('generate',)", "check_health": None}
        if body["method"] in answers:
            return 200, {"results": [answers[body["method"]]] * self.workers}
        if body["method"] in ("reloom_prepare_reload", "reloom_finish_reload"):
            assert self.launch["parallel_config"]["worker_extension_cls"]
            return self.set(extended=True)
        assert body["method"] == "reload_weights" and self.paused
        self.spoiled = self.left_over
        for name, tensor in read_tensors(body["kwargs"]["weights_path"]).items():
            self.load(name, tensor)
        return self.set(left_over=False)

    def complete(self, body):
        assert body["prompt_logprobs"] == 0 and not self.paused
        choices = []
        for index, tokens in enumerate(body["prompt"]):
            pairs = zip(tokens[1:], self.model.log_probs(tokens), strict=True)
            scores = [None] + [{token: {"logprob": score}} for token, score in pairs]
            choices.append({"index": index, "prompt_logprobs": scores})
        return 200, {"choices": choices}


class ExtendedStandIn(VLLMStandIn):
    """With workers for the direct route, which hold the weights, and no transfer backend."""

    def __init__(self, folder, workers=2, **changes):
        extension = {"worker_extension_cls": "reloom.sync.VLLMWorker"}
        changes = {"parallel_config": extension, "weight_transfer_config": None} | changes
        super().__init__(folder, workers=workers, **changes)
        self.engine, self.extended = StandInEngine("", Shape(tp=workers)), True
        self.whole, self.skipped = {}, None
        self.deal(read_tensors(self.launch["model_config"]["model"]))

    def parts(self):
        """Each worker, with a name and its boxes of that tensor."""
        layers = layers_in(self.whole)
        for worker in self.engine.workers:
            for name, tensor in self.whole.items():
                if boxes := boxes_of(name, tensor.shape, worker.engine, worker.rank, layers):
                    yield worker, name, boxes

    def deal(self, tensors):
        self.whole |= {name: x.clone() for name, x in tensors.items() if name != self.skipped}
        for worker, name, boxes in self.parts():
            worker.values[name] = [self.whole[name][box] for box in boxes]

    def call_workers(self, body):
        if body["method"] == "reloom_direct":
            replies = self.engine.call(body["kwargs"]["request"])
            for name, tensor in self.whole.items():
                self.model.load(name, tensor)
            return 200, {"results": replies}
        if body["method"] == "reload_weights":
            self.deal(read_tensors(body["kwargs"]["weights_path"]))
        return super().call_workers(body)

    def control_flip_a_bit(self, name):
        self.whole[name].view(-1).view(torch.uint8)[0] ^= 1

    def control_skip(self, name):
        """Its loader drops that tensor, without a word."""
        self.skipped = name
        for worker in self.engine.workers:
            worker.before_load = lambda step: step.pop(name, None)
