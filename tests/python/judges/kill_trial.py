"""Kills parts of running updates at random: python -m judges.kill_trial FOLDER SEED KILLS TIMEOUT.

Two trainer ranks update two engines of two workers each, through the real client. The judge reads
the workers' memory and compares it with the tensors of the version that an engine names, so it
depends on no digest. Prints counts of what happened, as JSON, or fails at the first wrong engine.
"""

import collections
import contextlib
import json
import mmap
import os
import random
import signal
import socket
import sys
import time
import urllib.request
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import reloom
from judges.direct_worker import Shape
from judges.process_engine import ProcessEngine, Share, fork
from judges.tensors import read_config, read_tensors
from reloom.distributed import LiveModel
from reloom.sync import VLLM
from reloom.sync._direct.holding import TracedHolding
from reloom.sync._direct.host import Host
from reloom.sync._direct.protocols import Header

RANKS = 2
SHAPES = [Shape(tp=2), Shape(pp=2)]
VERSIONS = 5
# Stretches a pass, so that most kills fall into one, as they would at scale.
LOAD_S = 0.05
KINDS = {"rank": 3, "job": 2, "worker": 5, "link": 5, "frozen worker": 1, "frozen rank": 1}
ENDS = [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in (0, 3)]
MARK = "reloom-unfinished:running:"
# Bytes that all processes share.
CUT, WRONG = range(2)


def versions_of(folder):
    """Each has 2% of every tensor's values a step away from the last."""
    versions, generator = [read_tensors(folder)], torch.Generator().manual_seed(0)
    while len(versions) < VERSIONS:
        versions.append({name: tensor.clone() for name, tensor in versions[-1].items()})
        for each in versions[-1].values():
            each.view(torch.int16).add_(torch.rand(each.shape, generator=generator) < 0.02)
    return versions


def cut_a_link(flags):
    """Resets one of this process's TCP connections, if it has any."""
    connections = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                connections.append(socket.socket(fileno=os.dup(int(descriptor))))
    random.shuffle(connections)
    for connection in connections:
        with connection, contextlib.suppress(OSError):
            if connection.family == socket.AF_INET and connection.getpeername() and not flags[CUT]:
                connection.shutdown(socket.SHUT_RDWR)
                flags[CUT] = 1


class JudgedEngine(ProcessEngine):
    def __init__(self, folder, versions, shape, listener, flags):
        self._versions, self._flags = versions, flags
        super().__init__(folder, versions[0], shape, listener)

    def starting(self, pipe, rank):
        load = self.share.load_weights

        def slowly(tensors):
            time.sleep(LOAD_S)
            load(tensors)

        self.share.load_weights = slowly

    def is_right(self):
        number = {"default": "0"}.get(self.version, self.version)
        return number.isdecimal() and self.holds(self._versions[int(number) % VERSIONS])

    def is_mixed(self):
        """Whether its first and last tensors are of two versions."""
        ends = [{name: each[name] for name in ENDS} for each in self._versions]
        return self.paused and not any(map(self.holds, ends))

    def route_resume(self):
        self._flags[WRONG] |= not self.is_right()
        super().route_resume()

    def route_collective_rpc(self, method, kwargs=None):
        reply = super().route_collective_rpc(method, kwargs)
        self._flags[WRONG] |= not self.paused and not self.is_right()
        return reply

    def route_audit(self):
        right, mixed = self.is_right(), self.is_mixed()
        return {"paused": self.paused, "version": self.version, "right": right, "mixed": mixed}


def train(pipe, rank, listener, config, versions, urls, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    port = listener.getsockname()[1]
    hosting = {"is_master": True, "master_listen_fd": listener.detach()} if rank == 0 else {}
    listener.close()
    store = dist.TCPStore("127.0.0.1", port, RANKS, **hosting)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    state = {name: tensor.clone() for name, tensor in versions[0].items()}
    model = LiveModel(state, config, timeout=1.5 * timeout)
    client = VLLM(urls, bucket_size="48KiB", timeout=timeout)
    pipe.send("ready")
    while True:
        version = pipe.recv()
        for name, tensor in versions[version % VERSIONS].items():
            state[name].copy_(tensor)
        try:
            pipe.send(client.update(model, version))
        except reloom.Error as error:
            pipe.send(str(error))


def warm_up(folder, tensors):
    """torch imports much at its first use, which each restarted process would repeat."""
    headers = [Header(name, each.dtype, tuple(each.shape)) for name, each in tensors.items()]
    TracedHolding(Host(Share(tensors, SHAPES[0], 0)), headers).digests()
    LiveModel(tensors, read_config(folder))


def post(engine, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(engine.url + path, b"{}", timeout=60) as reply:
        return json.load(reply)


class Trial:
    def __init__(self, folder, seed, timeout):
        self.folder, self.timeout, self.rng = folder, timeout, random.Random(seed)
        self.versions, self.flags = versions_of(folder), mmap.mmap(-1, 2)
        self.counts, self.version, self.seconds = collections.Counter(), 0, []
        signal.signal(signal.SIGUSR1, lambda *_: cut_a_link(self.flags))
        warm_up(folder, self.versions[0])
        self.engines = [self.start_engine(shape, 0) for shape in SHAPES]
        self.ranks = []
        self.start_trainer()

    def start_engine(self, shape, port):
        with socket.create_server(("127.0.0.1", port)) as listener:

            class Engine(JudgedEngine):
                def starting(self, pipe, rank):
                    listener.close()  # Or the port would still take calls once the server is dead.
                    super().starting(pipe, rank)

            return Engine(self.folder, self.versions, shape, listener, self.flags)

    def start_trainer(self):
        for process, _ in self.ranks:
            process.kill()
            process.join()
        told = read_config(self.folder), self.versions, [e.url for e in self.engines], self.timeout
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.ranks = [fork(train, rank, listener, *told) for rank in range(RANKS)]
        assert self.outcomes() == ["ready"] * RANKS

    def begin(self):
        self.version += 1
        for _, pipe in self.ranks:
            pipe.send(self.version)

    def outcomes(self):
        """Of the ranks that live."""
        found = []
        for _, pipe in self.ranks:
            assert pipe.poll(8 * self.timeout + 20), "a rank hangs"
            with contextlib.suppress(EOFError, ConnectionError):
                found.append(pipe.recv())
        return found

    def audit(self):
        states = [post(engine, "/audit") for engine in self.engines]
        assert not self.flags[WRONG], "an engine was resumed, or loaded as it ran, and was wrong"
        assert all(state["paused"] or state["right"] for state in states), states
        return states

    def update(self):
        """It must succeed. Gives its report."""
        start = time.monotonic()
        self.begin()
        first, *others = self.outcomes()
        self.seconds.append(time.monotonic() - start)
        assert not isinstance(first, str), first
        assert others == [first] * (RANKS - 1)
        for engine in self.engines:
            # A sender that died between pausing and marking: the documented case.
            if engine.url in first.paused:
                self.counts["taken for the user's pause"] += 1
                post(engine, "/resume")
        for state in self.audit():
            assert (state["paused"], state["version"]) == (False, str(self.version)), state
        return first

    def strike(self, kind):
        """Gives whether it hit, and the ranks' outcomes."""
        rng, ranks = self.rng, [process for process, _ in self.ranks]
        engine = rng.choice(self.engines)
        worker, rank = rng.choice(engine.workers), rng.choice(ranks)
        # Half of the time, one engine needs whole tensors after the other has had changes.
        if rng.random() < 0.5:
            post(engine, "/pause?mode=keep")
            next(engine.shares[0].parameters()).data.view(torch.int16).view(-1)[0] ^= 1
            post(engine, f"/update_weight_version?new_version={MARK}{self.version}")
        self.flags[CUT] = 0
        self.begin()
        if wait([pipe for _, pipe in self.ranks], rng.uniform(0, min(self.seconds[-3:]))):
            return False, self.outcomes()
        if kind == "link":
            os.kill(rng.choice([worker] * 4 + [engine.server]).pid, signal.SIGUSR1)
            outcomes = self.outcomes()
            return bool(self.flags[CUT]), outcomes
        if kind.startswith("frozen"):
            frozen = worker if kind == "frozen worker" else rank
            os.kill(frozen.pid, signal.SIGSTOP)
            wait([pipe for _, pipe in self.ranks], 2 * self.timeout)
            os.kill(frozen.pid, signal.SIGCONT)
            return True, self.outcomes()
        for victim in {"worker": [worker], "rank": [rank], "job": ranks}[kind]:
            victim.kill()
        outcomes = self.outcomes()
        if kind == "worker":
            engine.stop()
            number, port = self.engines.index(engine), int(engine.url.rpartition(":")[2])
            self.engines[number] = self.start_engine(SHAPES[number], port)
        return True, outcomes

    def run(self, kills):
        self.update()
        assert not self.update().whole
        kinds = [kind for kind, weight in KINDS.items() for _ in range(weight)]
        turn = 0
        while turn < kills:
            kind = kinds[7 * turn % len(kinds)]
            hit, outcomes = self.strike(kind)
            errors = {each for each in outcomes if isinstance(each, str)}
            states = self.audit()
            print(turn, kind, hit, f"{self.seconds[-1]:.2f} s", errors, file=sys.stderr)
            if kind != "frozen rank":  # The store freezes with rank 0, and each rank says so.
                assert all(each == outcomes[0] for each in outcomes), outcomes
            if hit:
                turn += 1
                self.counts[kind] += 1
                self.counts["left paused"] += any(state["paused"] for state in states)
                self.counts["left mixed"] += any(state["mixed"] for state in states)
            if hit and kind in ("rank", "job", "frozen rank"):
                self.start_trainer()
            self.update()
            self.counts["healed"] += hit
        assert not self.update().whole
        return self.counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, seed, kills, timeout = sys.argv[1:]
    print(json.dumps(Trial(folder, int(seed), float(timeout)).run(int(kills))))
