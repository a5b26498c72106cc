"""The direct route from an open checkpoint, to workers on threads of this process. What they hold
is judged against slices of the tensors as the safetensors library reads them."""

import contextlib
import functools
import json
import os
import shutil
import socket
import struct
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import reloom
from judges.direct_worker import Shape, StandInEngine
from judges.tensors import read_tensors
from reloom._form import Form
from reloom.distributed._outbox import Outbox
from reloom.sync._direct import chains, snapshot
from reloom.sync._direct.sender import Direct, Peer

Q = "model.layers.2.self_attn.q_proj.weight"
# Not the usual one, which a socket that was bound to nothing would get too.
ADDRESS = "127.0.0.7"
SHAPES = [Shape(tp=2), Shape(tp=3, pp=2, ep=True), Shape(tp=2), Shape()]


@pytest.fixture(scope="module")
def steps(generations, tmp_path_factory):
    """Gives folders in bf16, each of which has 1% of its values a step away from the last."""

    @functools.cache
    def steps(family="qwen3-moe"):
        first = generations(family)[0]
        tensors = {name: each.bfloat16() for name, each in read_tensors(first).items()}
        generator, folders = torch.Generator().manual_seed(0), []
        for _ in range(3):
            folders.append(tmp_path_factory.mktemp("step"))
            shutil.copy(first / "config.json", folders[-1])
            save_file(tensors, folders[-1] / "model.safetensors")
            for each in tensors.values():
                each.view(torch.int16).add_(torch.rand(each.shape, generator=generator) < 0.01)
        return folders

    return steps


class Client:
    def __init__(self, *shapes, dtype=None, timeout=60, deltas=True):
        self.engines = [StandInEngine(f"engine{n}", s, dtype) for n, s in enumerate(shapes)]
        self.peers = [engine.peer for engine in self.engines]
        self.direct = Direct(timeout=timeout, deltas=deltas)
        self.port = 0

    def prepared(self, folder, form=None):
        outbox = Outbox(reloom.open(folder), form or Form("sglang"), bucket_size="96KiB")
        self.direct.prepare(outbox, self.peers, ADDRESS, self.port)
        return outbox

    def update(self, folder):
        report = self.direct.deliver(self.prepared(folder))
        assert all(engine.holds(read_tensors(folder)) for engine in self.engines)
        return report

    def check(self, folder):
        return self.direct.check(self.prepared(folder))


def flip(tensor):
    tensor.view(torch.int16).view(-1)[5] ^= 1


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss-square"])
def test_engines_of_any_shape_follow_by_changes(steps, family):
    first, *later = steps(family)
    client, tensors = Client(*SHAPES), read_tensors(first)
    whole = client.update(first)
    assert (list(whole.whole), whole.changed) == ([peer.url for peer in client.peers], None)
    assert whole.grades == {"held": len(tensors)}
    # Once, whatever the number of engines. The rest is the parcels' heads.
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert size < whole.bytes_sent < 1.25 * size
    for folder in later:
        report = client.update(folder)
        assert (report.whole, report.drifted) == ({}, [])
        assert report.changed == pytest.approx(0.01, rel=0.2)
        assert report.bytes_sent < size / 4
    workers = [worker for engine in client.engines for worker in engine.workers]
    assert {(worker.traces, worker.reloads) for worker in workers} == {(1, 3)}


def test_where_all_values_change_the_parcels_go_whole(generations):
    client = Client(Shape(tp=2))
    first, second = map(client.update, generations("qwen3-moe")[:2])
    assert second.changed > 0.99
    assert second.bytes_sent <= first.bytes_sent


def test_without_deltas_nothing_is_kept(steps):
    client = Client(Shape(tp=2), deltas=False)
    reports = [client.update(folder) for folder in steps()[:2]]
    assert reports[0] == reports[1]
    assert reports[1].whole == {"engine0": "deltas are turned off"}
    assert client.direct._sent is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_engine_may_hold_another_dtype(steps, dtype):
    client = Client(Shape(tp=2), dtype=dtype)
    last = [client.update(folder) for folder in steps()][-1]
    assert last.drifted == []
    assert (last.changed is None) == (dtype == torch.float16)


def test_an_engine_at_another_version_gets_whole_tensors(steps):
    first, second, third = steps()
    client = Client(*SHAPES[:3])
    client.update(second)
    other = Client()
    other.engines, other.peers = client.engines[:1], client.peers[:1]
    other.update(first)
    flip(client.engines[1].workers[4].values[Q][0])
    report = client.update(third)
    assert list(report.whole) == ["engine0", "engine1"]
    assert report.drifted[1].endswith(f"worker 4 of engine1 differs in {Q}")
    assert [engine.workers[0].reloads for engine in client.engines] == [3, 2, 2]


def test_a_restarted_or_reshaped_engine_gets_whole_tensors(steps):
    client = Client(Shape(tp=2), Shape(tp=2))
    folders = steps()
    client.update(folders[0])
    for folder, shape, whole in zip(folders[1:], [Shape(tp=2), Shape(pp=2)], [1, 2], strict=True):
        client.engines[0] = StandInEngine("engine0", shape)
        client.peers[0] = client.engines[0].peer
        assert len(client.update(folder).whole) == whole


def test_a_worker_that_restarts_after_it_was_asked_refuses(steps):
    client = Client(Shape(tp=2))
    outbox = client.prepared(steps()[0])
    client.engines[0].workers[1] = StandInEngine("engine0", Shape(tp=2)).workers[1]
    with pytest.raises(reloom.Error, match="worker 1 of engine0: it was restarted"):
        client.direct.deliver(outbox)


def test_a_fault_in_loading_is_healed_once_and_else_named(steps):
    first, second, third = steps()
    client = Client(Shape(tp=2), Shape(tp=2))
    client.update(first)
    worker = client.engines[1].workers[1]
    worker.before_load = lambda step: Q in step and worker.reloads == 2 and flip(step[Q][0])
    [fault] = client.update(second).drifted
    assert fault == f"it failed the proof after changes: worker 1 of engine1 differs in {Q}"

    worker.before_load = lambda step: step.pop(Q, None)
    with pytest.raises(reloom.Error, match=f"proof failed .* worker 1 of engine1 differs in {Q}$"):
        client.update(third)
    worker.before_load = None
    client.update(third)


def test_check_is_exact_and_keeps_the_snapshot(steps):
    first, second, _ = steps()
    client = Client(Shape(tp=2))
    client.update(first)
    count = len(read_tensors(first))
    assert client.check(first) == {"engine0": {"held": count}}
    with pytest.raises(reloom.Error, match=r"worker 0 of engine0 differs in \S+ and \d+ more"):
        client.check(second)
    assert client.update(second).whole == {}

    worker = client.engines[0].workers[1]
    digests = worker.digests
    worker.digests = lambda: [None, *digests()[1:]]
    assert client.check(second) == {"engine0": {"held": count - 1, "unknown": 1}}
    with pytest.raises(reloom.Error, match=r"proof failed .*\(unknown\)"):
        client.update(second)


def test_a_damaged_bundle_fails_the_update(steps, monkeypatch):
    folder, client = steps()[0], Client(Shape(tp=2))
    bundles = snapshot.Snapshot.bundles

    def damaged(*arguments):
        return (bytes(each)[:-5] + b"?" + bytes(each)[-4:] for each in bundles(*arguments))

    with monkeypatch.context() as patch, pytest.raises(reloom.Error, match="checksum is wrong"):
        patch.setattr(snapshot.Snapshot, "bundles", damaged)
        client.update(folder)
    client.update(folder)


@pytest.mark.parametrize("how", ["raises", "stalls"])
def test_one_workers_failure_frees_the_others_and_sending_again_heals(steps, how):
    first, second, _ = steps()
    client = Client(Shape(tp=2), Shape(tp=2), timeout=60)
    client.update(first)
    released, worker = threading.Event(), client.engines[0].workers[1]

    def fail(step):
        if Q in step:
            released.wait(60) if how == "stalls" else 1 / 0

    worker.before_load = fail
    outbox = client.prepared(second)
    client.direct._timeout = 1 if how == "stalls" else 60
    cause = "nothing moved for 1 s .*" if how == "stalls" else ""
    with pytest.raises(reloom.Error, match=f"{cause}worker 1 of engine0"):
        client.direct.deliver(outbox)
    assert client.engines[1].is_free(30)
    worker.before_load, client.direct._timeout = None, 60
    released.set()
    assert len(client.update(second).whole) == 2


def test_a_worker_gives_up_on_a_silent_sender():
    engine = StandInEngine("engine0", Shape())
    with socket.create_server((ADDRESS, 0)) as silent:
        request = {"protocol": 1, "address": silent.getsockname(), "token": "", "timeout": 0.2}
        [reply] = engine.call(json.dumps(request | {"url": "", "do": "describe", "headers": ""}))
    assert "silent" in reply


@pytest.mark.parametrize("request_", ["", "[]", '{"protocol": 1}', '{"protocol": 2}'])
def test_a_bad_request_is_answered_and_never_raises(request_):
    [reply] = StandInEngine("engine0", Shape()).call(request_)
    assert reply.startswith("worker 0: ")
    assert ("the same Reloom" in reply) == ("2" in request_)


def test_an_engine_whose_workers_never_come_is_named_at_once(steps):
    client = Client()
    client.peers = [Peer("engine0", 2, lambda _: "no such method")]
    with pytest.raises(reloom.Error, match=r"engine0: none of its workers came.*no such method"):
        client.prepared(steps()[0])


def listening():
    """The addresses on which this process listens."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(os.readlink(descriptor))
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return {
        (socket.inet_ntoa(bytes.fromhex(host)[::-1]) if len(host) == 8 else host, int(port, 16))
        for host, port in found
    }


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
def test_sockets_listen_where_stated_for_one_call_and_ignore_strangers(steps):
    client, before, seen = Client(Shape(tp=2)), listening(), set()
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((ADDRESS, 1))  # Sends nothing.
        workers_own = probe.getsockname()[0]
    wrong = json.dumps({"token": "0" * 32, "url": "engine0", "rank": 0}).encode()

    def intrude(step):
        seen.update(listening() - before if Q in step else ())
        for address in seen if Q in step else ():
            for data in (b"GET / HTTP/1.1\r\n\r\n", struct.pack("<IQ", len(wrong), 0) + wrong):
                with socket.create_connection(address, 30) as stranger:
                    stranger.sendall(data)
                    with contextlib.suppress(ConnectionError):
                        assert stranger.recv(1) == b""

    client.engines[0].workers[0].before_load = intrude
    client.update(steps()[0])
    assert sorted(host for host, _ in seen) == sorted([ADDRESS, workers_own, workers_own])
    deadline = time.monotonic() + 30
    while listening() != before:
        assert time.monotonic() < deadline


def test_a_worker_reads_no_further_ahead_than_its_window(steps, monkeypatch):
    take, seen = chains.Inlets.take, []

    def late(self, step):
        if not seen:
            self._watch.wait(lambda: chains.WINDOW - 1 in self._arrived)
            time.sleep(0.2)
            seen.extend(self._arrived)
        return take(self, step)

    monkeypatch.setattr(chains.Inlets, "take", late)
    Client(Shape()).update(steps()[0])
    assert seen == list(range(chains.WINDOW))


def test_a_stated_port_serves_every_call_and_a_taken_one_is_refused(steps):
    folder, client = steps()[0], Client(Shape())
    with socket.create_server((ADDRESS, 0)) as taken:
        client.port = taken.getsockname()[1]
        with pytest.raises(reloom.Error, match=f"cannot listen on {ADDRESS}, port {client.port}"):
            client.update(folder)
    client.update(folder)
    client.update(folder)
