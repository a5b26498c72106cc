"""SGLang's update protocol, as its versions 1.0.1 and (with `old`) 0.5.5 speak it, over gloo."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from judges.engine_stand_in import StandIn

OK = 200, {"success": True, "message": "Success"}
_FOR_USERS = ("/model_info", "/server_info", "/get_model_info", "/get_server_info", "/generate")


class SGLangStandIn(StandIn):
    """Other keywords are launch arguments, which /server_info repeats."""

    def __init__(self, folder, dtype="float32", old=False, api_key=None, admin_key=None, **launch):
        super().__init__(folder, dtype)
        self.old, self.api_key, self.admin_key = old, api_key, admin_key
        sizes = {"tp_size": 1, "dp_size": 1, "pp_size": 1, "ep_size": 1}
        self.launch = {"model_path": folder, "device": "cpu", "api_key": api_key} | sizes | launch
        self.groups, self.in_session = {}, False
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        info = "/get_" if old else "/"
        self.routes = {
            ("GET", f"{info}model_info"): self.model_info,
            ("POST", "/pause_generation"): lambda _: self.set(paused=True),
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
            self.schedule("POST", "/begin_weight_update", lambda _: self.switch_session(True))
            self.schedule("POST", "/end_weight_update", lambda _: self.switch_session(False))

    def schedule(self, method, path, call):
        def in_turn(body):
            with self.scheduler:
                return call(body)

        self.routes[method, path] = in_turn

    def authorize(self, path, key):
        wanted = self.api_key if path in _FOR_USERS else self.admin_key or self.api_key
        return 401 if wanted and key != wanted else None

    def set(self, **values):
        vars(self).update(values)
        return OK

    def model_info(self, _):
        info = {"model_path": self.launch["model_path"], "weight_version": self.version}
        return 200, info | ({} if self.old else {"model_type": self.model.config["model_type"]})

    def switch_session(self, wanted):
        assert self.in_session != wanted, f"a session is {'already' if wanted else 'not'} open"
        return self.set(in_session=wanted)

    def init_group(self, body):
        name, world, timeout = body["group_name"], body["world_size"], dist.default_pg_timeout

        def join(worker):
            rank = body["rank_offset"] + worker
            url = f"tcp://{body['master_address']}:{body['master_port']}"
            store = dist.PrefixStore(name, next(dist.rendezvous(url, rank, world))[0])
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
        dist.destroy_process_group(self.groups.pop(body["group_name"])[0])
        return OK

    def receive(self, body):
        assert self.old or self.in_session, "must run between begin and end"
        groups = self.groups[body["group_name"]]
        for name, dtype, shape in zip(body["names"], body["dtypes"], body["shapes"], strict=True):
            copies = [torch.empty(shape, dtype=getattr(torch, dtype)) for _ in groups]
            for work in [group.broadcast(x, 0) for group, x in zip(groups, copies, strict=True)]:
                work.wait()
            assert all(torch.equal(copy, copies[0]) or copy.isnan().any() for copy in copies)
            self.model.load(name, copies[0])
        return self.set(version=body.get("weight_version") or self.version)

    def read(self, body):
        assert (body.get("load_format") or self.launch.get("load_format")) != "dummy"
        self.model.load_folder(body["model_path"])
        self.launch["model_path"] = body["model_path"]
        return self.set(version=body.get("weight_version") or self.version)

    def generate(self, body):
        assert body["return_logprob"] and body["logprob_start_len"] == 0
        while self.paused:
            time.sleep(0.01)
        replies = []
        for tokens in body["input_ids"]:
            scores = [None] + [x if x == x else None for x in self.model.log_probs(tokens)]
            labels = [token % (self.model.config["vocab_size"] - 1) for token in tokens]
            entries = [[score, label, None] for score, label in zip(scores, labels, strict=True)]
            replies.append({"meta_info": {"input_token_logprobs": entries}})
        return 200, replies
