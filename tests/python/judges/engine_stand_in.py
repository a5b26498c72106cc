"""A loopback process that stands in for an inference engine, whatever its protocol.

It runs a real transformers model, loads tensors by the engines' rules, and fails on request. A
subclass of StandIn adds a protocol's routes; engine_launcher starts one.
"""

import collections
import hashlib
import json
import os
import pkgutil
import re
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from judges.hf_models import load_model
from judges.tensors import read_config, read_tensors

_PER_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def summary(tensor):
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(data).hexdigest()]


class Model:
    """Like an engine's, it drops the tensors that it does not expect without a word."""

    def __init__(self, folder, dtype):
        self.config = read_config(folder)
        self.module = load_model(folder).requires_grad_(False)
        for parameter in self.module.parameters():  # Not the buffers: rotary angles stay fp32.
            parameter.data = parameter.data.to(getattr(torch, dtype), copy=True)
        self.parameters = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        self.packed = {
            name: tensor.clone()
            for name, tensor in read_tensors(folder).items()
            if name.endswith(("_blocks", "_scales"))
        }

    def load(self, name, tensor):
        stacked = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        if name in self.packed:
            self.packed[name].copy_(tensor)
            stem = name.rpartition("_")[0]
            halves = self.packed[f"{stem}_blocks"], self.packed[f"{stem}_scales"]
            self.parameters[stem].copy_(convert_moe_packed_tensors(*halves))
        elif stacked and (self.packed or self.config["model_type"] != "gpt_oss"):
            pass
        elif name in self.parameters:
            self.parameters[name].copy_(tensor)
        elif (match := _PER_EXPERT.fullmatch(name)) and self.config["model_type"] != "gpt_oss":
            stem, expert, kind = match[1], int(match[2]), match[3]
            if kind == "down":
                self.parameters[f"{stem}.down_proj"][expert].copy_(tensor)
            else:
                self.parameters[f"{stem}.gate_up_proj"][expert].chunk(2)[kind == "up"].copy_(tensor)

    def load_folder(self, folder):
        for name, tensor in read_tensors(folder).items():
            self.load(name, tensor)

    def log_probs(self, tokens):
        """Of each token but the first."""
        ids = torch.tensor(tokens)
        scores = self.module(ids[None]).logits[0, :-1].float().log_softmax(-1)
        return scores.gather(1, ids[1:, None])[:, 0].tolist()


@torch.no_grad()
def rollout(module, ids, steps=6):
    """The greedy continuation, and the logits for all of it."""
    for _ in range(steps):
        ids = torch.cat([ids, module(ids).logits[:, -1:].argmax(-1)], dim=1)
    return ids, module(ids).logits


class StandIn:
    """`routes` maps (method, path) to a function from a body to (status, reply)."""

    def __init__(self, folder, dtype="float32"):
        self.folder, self.model = folder, Model(folder, dtype)
        self.routes, self.calls = {}, []
        self.paused, self.version, self.aborts = False, "default", 0
        self.faults = collections.defaultdict(collections.deque)
        self.released = threading.Event()
        self.received, self.rollouts = {}, []

    def authorize(self, path, key):
        """An HTTP status that refuses the request, or None."""

    def answer(self, method, path, body, key):
        if path.startswith("/_"):
            return 200, getattr(self, f"control{path[1:]}")(**body)
        if status := self.authorize(path, key):
            return status, {"error": f"Unauthorized: {key}"}
        if (method, path) not in self.routes:
            known = any(path == other for _, other in self.routes)
            return (405 if known else 404), {"detail": "no such route"}
        self.calls.append(path)
        fault = self.faults[path].popleft() if self.faults[path] else None
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "stall":
            self.released.wait()
        if fault in ("stall", "reject"):
            return 400, {"success": False, "message": f"told to fail, for key {key}"}
        if fault and fault.startswith("http"):
            return 307, fault
        status, reply = self.routes[method, path](body)
        if fault in ("fail-late", "deny"):
            return (200 if fault == "deny" else 400), {"success": False, "message": "told to fail"}
        return status, reply

    def control_fail(self, path, how, after):
        self.faults[path].extend([None] * after + [how])

    def control_release(self):
        self.released.set()

    def control_record(self):
        """From now on it only notes what comes, and so takes any encoding. Gives the notes."""
        self.model.load = lambda name, tensor: self.received.update({name: summary(tensor)})
        received, self.received = self.received, {}
        return received

    def control_drop_updates(self):
        self.model.load = lambda name, tensor: None

    def control_start_rollout(self, seconds, preempted=False):
        """It ends that long after a wait for it begins, unless it is `preempted`."""
        self.rollouts.append({"seconds": seconds, "preempted": preempted, "state": "running"})

    def end_rollouts(self, state, which=None):
        for rollout in self.rollouts if which is None else which:
            if rollout["state"] == "running":
                rollout["state"] = f"{state} at {self.version}"

    def wait_for_rollouts(self):
        began = time.monotonic()
        while running := [
            x for x in self.rollouts if x["state"] == "running" and not x["preempted"]
        ]:
            time.sleep(0.01)
            due = [x for x in running if time.monotonic() > began + x["seconds"]]
            self.end_rollouts("finished", due)

    def pause(self, body):
        self.paused = True
        if (mode := body.get("mode", "abort")) == "abort":
            self.aborts += 1
            self.end_rollouts("aborted")
        elif mode == "wait":
            self.wait_for_rollouts()
        return 200, {"success": True}

    def control_state(self):
        return {
            "paused": self.paused,
            "version": self.version,
            "calls": self.calls,
            "aborts": self.aborts,
            "rollouts": [rollout["state"] for rollout in self.rollouts],
        }

    def control_rollout(self, ids):
        return [part.tolist() for part in rollout(self.model.module, torch.tensor(ids))]


def _http_server(engine):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            path, _, query = self.path.partition("?")
            body |= dict(parse_qsl(query))
            key = self.headers.get("Authorization", "").removeprefix("Bearer ")
            try:
                status, reply = engine.answer(self.command, path, body, key)
            except Exception as error:
                status, reply = 400, {"success": False, "message": repr(error)}
            data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            if status == 307:
                self.send_header("Location", reply + self.path)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.handle_error = lambda *args: None  # Clients that gave up.
    return server


def _serve(kind, port, options):
    server = _http_server(kind(**options))
    server.server_address = ("127.0.0.1", port)
    server.server_bind()
    server.server_activate()
    print(json.dumps({"pid": os.getpid(), "port": server.server_port}), flush=True)
    server.serve_forever()


def fork_on_request():
    """Imports once, and forks an engine for each line of input. All end when the input does."""
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    families = set()
    for line in sys.stdin:
        kind, port, options = json.loads(line)
        kind = pkgutil.resolve_name(kind)
        if (family := read_config(options["folder"])["model_type"]) not in families:
            families.add(family)
            Model(options["folder"], "float32").log_probs([0, 1])  # For its lazy imports.
        if os.fork() == 0:
            torch.set_num_threads(1)  # Renews the thread pool, or loading threads race to do so.
            try:
                _serve(kind, port, options)
            except Exception as error:
                print(json.dumps({"error": repr(error)}), flush=True)
            os._exit(1)
    os.killpg(0, signal.SIGKILL)  # The launcher gave this process a group of its own.
