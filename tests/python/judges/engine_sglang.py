"""SGLang's update protocol, as its versions 1.0.1 and (with `old`) 0.5.5 speak it, over gloo."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from judges import nccl_over_gloo
from judges.engine_stand_in import StandIn

OK = 200, {"success": True, "message": "Success"}
_FOR_USERS = ("/model_info", "/server_info", "/get_model_info", "/get_server_info", "/generate")


class SGLangStandIn(StandIn):
    """`nccl` names the class in nccl_over_gloo that serves as that backend, which connects on
    joining if `eager`. Other keywords are launch arguments, which /server_info repeats."""

    def __init__(
        self,
        folder,
        dtype="float32",
        old=False,
        api_key=None,
        admin_key=None,
        nccl=None,
        eager=False,
        healthy=True,
        **launch,
    ):
        super().__init__(folder, "float32" if dtype == "auto" else dtype)
        self.old, self.api_key, self.admin_key = old, api_key, admin_key
        sizes = {"tp_size": 1, "dp_size": 1, "pp_size": 1, "ep_size": 1}
        told = {"dtype": dtype, "version": "0.5.5" if old else "1.0.1", "api_key": api_key}
        self.launch = {"model_path": folder, "device": "cpu"} | told | sizes | launch
        self.groups, self.session, self.halves = {}, None, {}
        self.nccl, self.eager, self.healthy = nccl, eager, healthy
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        info = "/get_" if old else "/"
        self.routes = {
            ("GET", f"{info}model_info"): self.model_info,
            ("POST", "/pause_generation"): self.pause,
            ("POST", "/abort_request"): lambda _: self.set(aborts=self.aborts + 1),
            ("POST", "/continue_generation"): lambda _: self.set(paused=False),
            ("POST", "/update_weight_version"): lambda body: self.set(version=body["new_version"]),
            ("POST", "/generate"): self.generate,
        }
        # One thread does all of these, so a broadcast that never comes blocks the rest.
        self.scheduler = threading.Lock()
        self.schedule("GET", f"{info}server_info", lambda _: (200, self.launch))
        self.schedule("GET", "/flush_cache", lambda _: (200, "Cache flushed.\n"))
        self.schedule("POST", "/init_weights_update_group", self.init_group)
        self.schedule("POST", "/destroy_weights_update_group", self.destroy_group)
        self.schedule("POST", "/update_weights_from_distributed", self.receive)
        self.schedule("POST", "/update_weights_from_disk", self.read)
        if not old:
            self.routes["GET", "/ready"] = self.ready
            self.schedule("POST", "/begin_weight_update", lambda x: self.switch(x["selector"]))
            self.routes["POST", "/end_weight_update"] = self.end

    def schedule(self, method, path, call):
        def in_turn(body):
            with self.scheduler:
                return call(body)

        self.routes[method, path] = in_turn

    def authorize(self, path, key):
        if path == "/ready":
            return None
        wanted = self.api_key if path in _FOR_USERS else self.admin_key or self.api_key
        return 401 if wanted and key != wanted else None

    def set(self, **values):
        vars(self).update(values)
        return OK

    def end(self, _):
        if not self.paused:  # It waits for a lock that running requests hold.
            self.wait_for_rollouts()
        with self.scheduler:
            return self.switch(None)

    def ready(self, _):
        return (200 if self.healthy and not self.paused else 503), ""

    def model_info(self, _):
        info = {"model_path": self.launch["model_path"], "weight_version": self.version}
        return 200, info | ({} if self.old else {"model_type": self.model.config["model_type"]})

    def switch(self, session):
        assert bool(self.session) != bool(session), "a session is already open, or none is"
        return self.set(session=session, halves={})

    def init_group(self, body):
        name, world, timeout = body["group_name"], body["world_size"], dist.default_pg_timeout

        def join(worker):
            rank = body["rank_offset"] + worker
            url = f"tcp://{body['master_address']}:{body['master_port']}"
            store = dist.PrefixStore(name, next(dist.rendezvous(url, rank, world))[0])
            if body["backend"] == "nccl":
                kind = getattr(nccl_over_gloo, self.nccl)
                options = kind.Options()
                options.group_name, options.lazy_init = name, not self.eager
                store = dist.PrefixStore("cuda/", dist.PrefixStore(f"{name}/", store))
                group = kind(store, rank, world, options)
                if self.eager:
                    group.eager_connect_single_device(None)
                return group
            if worker:  # Torch lets a process register a name only once.
                store = dist.PrefixStore("cpu/", dist.PrefixStore(f"{name}/", store))
                return dist.ProcessGroupGloo(store, rank, world, timeout)
            group, _ = c10d._new_process_group_helper(
                world, rank, [], dist.Backend(body["backend"]), store, name, timeout=timeout
            )
            c10d._world.pg_group_ranks[group] = {n: n for n in range(world)}
            return group

        with ThreadPoolExecutor(workers := self.launch["tp_size"]) as pool:
            self.groups[name] = list(pool.map(join, range(workers)))
        return OK

    def destroy_group(self, body):
        group = self.groups.pop(body["group_name"])[0]
        if not self.nccl:
            dist.destroy_process_group(group)
        return OK

    def receive(self, body):
        assert self.old or self.session, "must run between begin and end"
        if self.old:
            self.halves = {}
        groups = self.groups[body["group_name"]]
        for name, dtype, shape in zip(body["names"], body["dtypes"], body["shapes"], strict=True):
            copies = [torch.empty(shape, dtype=getattr(torch, dtype)) for _ in groups]
            views = [x.view(torch.uint8) if self.nccl and x.itemsize == 1 else x for x in copies]
            for work in [group.broadcast(x, 0) for group, x in zip(groups, views, strict=True)]:
                work.wait()
            assert all(torch.equal(view, views[0]) or view.isnan().any() for view in views)
            if self.old or self.session == body["selector"] == "target":
                self.load(name, copies[0])
        return self.set(version=body.get("weight_version") or self.version)

    def load(self, name, tensor):
        """DeepSeek's two low-rank projections are one parameter, which needs both."""
        layer, found, rest = name.partition(".self_attn.")
        module, _, leaf = rest.partition(".")
        fused = found and module in ("q_a_proj", "kv_a_proj_with_mqa")
        if not (fused and self.model.config.get("q_lora_rank")):
            return self.model.load(name, tensor)
        self.halves.setdefault((layer, leaf), {})[name] = tensor
        if len(self.halves[layer, leaf]) == 2:
            for half in self.halves.pop((layer, leaf)).items():
                self.model.load(*half)

    def read(self, body):
        assert (body.get("load_format") or self.launch.get("load_format")) != "dummy"
        self.model.load_folder(body["model_path"])
        self.launch["model_path"] = body["model_path"]
        return self.set(version=body.get("weight_version") or self.version)

    def generate(self, body):
        assert body["return_logprob"] and body["logprob_start_len"] == 0
        while self.paused:
            time.sleep(0.01)
        assert body["sampling_params"]["max_new_tokens"] >= 0
        replies = []
        for tokens in body["input_ids"]:
            scores = [None] + [x if x == x else None for x in self.model.log_probs(tokens)]
            labels = [token % (self.model.config["vocab_size"] - 1) for token in tokens]
            entries = [[score, label, None] for score, label in zip(scores, labels, strict=True)]
            replies.append({"meta_info": {"input_token_logprobs": entries}})
        return 200, replies
