"""What ranks with dicts of tensors do with a LiveModel: count, and go wrong."""

import os
import signal
import time
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import reloom
from judges.plain_ranks import random_state
from reloom._form import Form
from reloom.distributed import LiveModel, _batches, _kernels, _team, _wire

BUCKET = 200_000
TIMEOUT_S = 3
PARALLEL = reloom.MegatronParallel(ep=2)


def _live(rank, config, **options):
    state = random_state(config, PARALLEL, rank, dist.get_world_size())
    dist.barrier()  # The timeout may be short, and the ranks start at different times.
    return state, LiveModel(state, config, parallel=PARALLEL, **options)


def error_of(call):
    try:
        call()
    except reloom.Error as error:
        return str(error)
    return None


def take_the_path_of_a_gpu():
    """As far as gloo can."""

    def wire(store, rank, size, _):
        group, device = dist.ProcessGroup(store, rank, size), torch.device("cpu")
        kind = dist.ProcessGroup.BackendType.GLOO
        group._register_backend(device, kind, dist.ProcessGroupGloo(store, rank, size))
        return _wire.BatchedWire(group, device)

    _team.GlooWire = wire
    _kernels.on_host = lambda _: False
    _batches._passes = lambda *_: False


def measure(rank, config):
    _, live = _live(rank, config)
    sent, alive, peaks = [], {}, [0]
    send, allocate = _wire.GlooWire.send, _kernels.allocate

    def counted_send(wire, data, peer):
        sent.append(data.nbytes)
        return send(wire, data, peer)

    def counted_allocate(*args):
        tensor = allocate(*args)
        alive[len(peaks)] = tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), alive.pop, len(peaks))
        peaks.append(sum(alive.copy().values()))
        return tensor

    results = {}
    with (
        mock.patch.object(_wire.GlooWire, "send", counted_send),
        mock.patch.object(_kernels, "allocate", counted_allocate),
    ):
        for bucket_size in (BUCKET, BUCKET // 20):
            sent.clear()
            start = len(peaks)
            for _, tensor in live.tensors(bucket_size=bucket_size):
                time.sleep(0.002)  # A slow consumer lets the transfer run as far ahead as it will.
                del tensor
            results[bucket_size] = {"sent": sum(sent), "peak": max(peaks[start:], default=0)}
    store = dist.distributed_c10d._get_default_store()
    dist.barrier()
    return results | {"keys": store.num_keys(), "later keys": _keys_after_more_calls(live, store)}


def _keys_after_more_calls(live, store):
    dist.barrier()
    for _ in range(3):
        live.fingerprint()
    dist.barrier()
    count = store.num_keys()
    dist.barrier()
    return count


def load_in_pairs(rank, config, folders):
    """Two groups hold a model each. Gives the bytes read, and the export on the second rank."""
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    state = random_state(config, PARALLEL, rank // 2, 2)
    live = LiveModel(state, config, parallel=PARALLEL, group=pairs[rank % 2])
    weights, before = reloom.open(folders[rank % 2]), _bytes_read()
    live.load(weights)
    result = _bytes_read() - before, dict(live.tensors(dst=1))
    dist.barrier()  # The other pair needs rank 0's store until it is done.
    return result


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def mishaps(rank, config, folder):
    """Gives what each mishap raised here. After each, the model and the trainer's group work."""
    state, live = _live(rank, config, timeout=TIMEOUT_S)
    expected, kept = live.fingerprint(), []

    def export(**options):
        return live.tensors(bucket_size=BUCKET // 4, **options)

    def consumer_raises():
        with live._together():
            for _ in live._buckets(Form("hf"), BUCKET, 0):
                raise ValueError("HTTP 400")

    def consumer_raises_last():
        with live._together():
            if list(export()):
                raise ValueError("no commit")

    def consumer_breaks():
        for _ in export():
            break

    def consumer_moves_on():
        kept.append(export())
        next(kept[0], None)

    def consumer_takes_no_more_than_there_is():
        kept.append(export())
        list(zip(live._plans.exchange(Form("hf"), BUCKET).tensors(), kept[-1], strict=False))

    def stall():
        for number, _ in enumerate(export(dst=1)):
            time.sleep(TIMEOUT_S + 1.5 if number == 1 else 0)

    def model_changes():
        with mock.patch.dict(state, {"extra": torch.ones(1)} if rank == 2 else {}):
            list(export())

    def copies_drift(call=live.fingerprint):
        name = "decoder.layers.1.mlp.experts.linear_fc2.weight0"
        with mock.patch.dict(state, {name: -state[name]} if rank == 2 else {}):
            call()

    def a_duplicate_is_stale():
        copies_drift(lambda: list(export()))

    def disk_fills():
        failing = mock.Mock(side_effect=OSError("no space"))
        write = failing if rank == 3 else reloom._core.SharedSave.write
        with mock.patch.object(reloom._core.SharedSave, "write", write):
            live.save(folder / "out")

    calls = {
        "arguments differ": lambda: list(export(dtype="f32" if rank == 1 else None)),
        "one rank lacks the checkpoint": lambda: live.load(folder / ("base" if rank else "none")),
    }
    for call in [
        consumer_raises,
        consumer_raises_last,
        consumer_breaks,
        consumer_moves_on,
        consumer_takes_no_more_than_there_is,
        stall,
        model_changes,
        copies_drift,
        a_duplicate_is_stale,
        disk_fills,
    ]:
        calls[call.__name__.replace("_", " ")] = call
    outcomes = {}
    for name, call in calls.items():
        outcomes[name] = error_of(call)
        if name == "stall":
            dist.barrier()
        assert live.fingerprint() == expected
        dist.barrier()
    return outcomes, dict(export())


def die(rank, config, victim):
    _, live = _live(rank, config, timeout=TIMEOUT_S)
    start = time.monotonic()

    def export():
        for number, _ in enumerate(live.tensors(bucket_size=BUCKET // 4, dst=None)):
            if (rank, number) == (victim, 3):
                os.kill(os.getpid(), signal.SIGKILL)

    return error_of(export), time.monotonic() - start
