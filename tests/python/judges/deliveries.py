"""Follows a delivery's plan in one process, from shards cut at random to shares cut at random."""

import collections
import json
import math

import numpy as np
import torch

import reloom
from judges.tensors import bits
from reloom import _core, _options
from reloom._ranks import model_of
from reloom._weights import core_of

RESOURCES = _options.resources(1, None)
FLOATS = ("bf16", "f16", "f32")


def dtype_of(name):
    return getattr(torch, _core.torch_name(name))


def room(count, dtype="u8", fill=0xA5):
    return np.full(count * dtype_of(dtype).itemsize, fill, np.uint8)


def slices(origin, shape):
    return tuple(slice(begin, begin + size) for begin, size in zip(origin, shape, strict=True))


def random_tiling(shape, random, cuts):
    """Boxes as lists of (begin, size), by cutting one box in two at a time."""
    boxes = [[(0, size) for size in shape]]
    for _ in range(cuts if shape else 0):
        box, axis = random.choice(boxes), random.randrange(len(shape))
        begin, size = box[axis]
        if size > 1:
            first = random.choice([size // 2, random.randrange(1, size)])
            boxes.append([*box[:axis], (begin + first, size - first), *box[axis + 1 :]])
            box[axis] = (begin, first)
    return boxes


class Trainer:
    """Shards with their ranks, filled from a checkpoint."""

    def __init__(self, folder, shards_of):
        self.model = model_of(folder)
        weights = core_of(reloom.open(folder))
        self.shards, self.holders = shards_of(self.model)
        self.data = []
        for shard in self.shards:
            loader = _core.ShardLoader(weights, self.model, shard)
            self.data.append([(room(math.prod(s), d), d) for _, d, s in shard.tensors()])
            for number, (data, _) in enumerate(self.data[-1]):
                loader.read(number, data, RESOURCES)

    def delivery(self, target):
        labelled = [(f"shard {number}", shard) for number, shard in enumerate(self.shards)]
        return _core.Delivery(_core.Exchange(self.model, labelled, target, 1 << 20))

    def packed(self, rank, message, dtype):
        assert rank in self.holders[message.shard]
        data = room(message.count, dtype)
        _core.copy(message.pack, self.data[message.shard], data, dtype)
        return data

    def peaks(self, plan):
        peaks = [0.0] * plan.peak_count
        for rank in ranks_in(self.holders):
            for slot, dtype, message in plan.peak_supplies(rank):
                found = _core.largest_magnitude(self.packed(rank, message, dtype), dtype)
                peaks[slot] = max(peaks[slot], math.inf if math.isnan(found) else found)
        return peaks

    def values(self, plan, job, shared):
        if job.count == 0:
            return None
        values = room(job.count, job.dtype, 0 if job.padded else 0xA5)
        supplies = plan.supplies(job.number)
        assert any(rank != job.rank for rank, _ in supplies) == (job.number in shared)
        for rank, message in supplies:
            if rank == job.rank:
                assert rank in self.holders[message.shard]
                _core.copy(message.direct, self.data[message.shard], values, job.dtype)
                continue
            data = self.packed(rank, message, job.dtype)
            if message.offset is None:
                _core.copy(message.unpack, [(data, job.dtype)], values, job.dtype)
            else:
                values[message.offset * dtype_of(job.dtype).itemsize :][: len(data)] = data
        return values


def ranks_in(holders):
    return sorted({rank for ranks in holders for rank in ranks})


def cut_at_random(folder, random, ranks=4):
    """Along any axes. Some parts are in two shards, and some shards on two ranks."""

    def shards_of(model):
        parts = [[] for _ in range(ranks + 1)]
        for name, tensor in reloom.open(folder).tensors("transformers"):
            shape, dtype = list(tensor.shape), str(tensor.dtype).removeprefix("torch.")
            boxes = random_tiling(shape, random, random.randrange(ranks))
            places = random.sample(parts, len(boxes) + 1)
            for own, box in zip(places, [*boxes, boxes[0]], strict=True):
                own.append((name, dtype, shape, [[side] for side in box]))
        holders = [random.sample(range(2 * ranks), random.choice([1, 2])) for _ in parts]
        return [model.module_shard(own, True) for own in parts], holders

    return Trainer(folder, shards_of)


def in_megatron(folder, world, replicas=1, **sizes):
    def shards_of(model):
        parallel, shards = reloom.MegatronParallel(**sizes)._core(), []
        for rank in range(world):
            [place] = parallel.places(model, rank, world)
            headers = [(name, "bf16", shape) for name, shape in model.megatron_shapes(place)]
            shards.append(model.megatron_shard(place, headers))
        return shards, [list(range(rank, world * replicas, world)) for rank in range(world)]

    return Trainer(folder, shards_of)


def random_shares(tensors, random, classes=3):
    shares = [{} for _ in range(classes)]
    for name, dtype, shape in tensors:
        for share in shares:
            boxes = random_tiling(shape, random, random.randrange(3))
            boxes = [box for box in boxes if random.random() < 0.7]
            if boxes:
                share[name] = {
                    "dtype": random.choice(FLOATS) if dtype in FLOATS else dtype,
                    "boxes": [[[b for b, _ in box], [s for _, s in box]] for box in boxes],
                }
    return shares


def parcels_of(plan, holders, trainer=None):
    """Yields each bundle with each of its parcels and that one's bytes."""
    packer = _core.Packer(plan, trainer.peaks(plan) if trainer else [])
    for step in range(plan.steps):
        shared = {job.number for job in plan.shared_jobs(step)}
        tensors = set(plan.tensors(step))
        for rank in ranks_in(holders):
            made = {}
            for job in plan.jobs(step, rank):
                outs = [room(parcel.bytes) for parcel in job.parcels]
                packer.pack(job.number, trainer and trainer.values(plan, job, shared), outs)
                made |= {p.number: (job, out) for p, out in zip(job.parcels, outs, strict=True)}
            for bundle in plan.bundles(step, rank):
                end = 0
                for parcel in bundle.parcels:
                    job, data = made.pop(parcel.number)
                    assert job.batch == bundle.batch and parcel.tensor in tensors
                    assert parcel.offset >= end
                    end = parcel.offset + parcel.bytes
                    yield bundle, parcel, data
                assert end == bundle.bytes
            assert not made
    packer.finish()


def hashes_of(tensor):
    """Each element's, as docs/fingerprint.md defines it."""
    if tensor.dtype in map(dtype_of, FLOATS):
        tensor = tensor.float() + 0.0
    values = bits(tensor).numpy().view(f"u{tensor.element_size()}").astype(np.uint64)
    x = np.arange(1, len(values) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 32)) * np.uint64(0xD6E8FEB86659FD93) ^ values
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> 31)).reshape(tuple(tensor.shape))


def assert_delivers(delivery, expected, random, trainer=None):
    """Each worker gets each element of its share once and nothing else, with `expected`'s bytes."""
    tensors = delivery.tensors()
    assert [(n, dtype_of(d), s) for n, d, s in tensors] == [
        (name, tensor.dtype, list(tensor.shape)) for name, tensor in expected.items()
    ]
    shares = random_shares(tensors, random)
    workers = [*range(len(shares)), *random.choices(range(len(shares)), k=2)]
    holders = trainer.holders if trainer else [[0, 1]]
    texts = [json.dumps(share) for share in shares]
    plan = _core.DeliveryPlan(delivery, holders, texts, workers, random.choice([1 << 17, 1 << 22]))

    elements = [
        bits(tensor).numpy().view(f"u{tensor.element_size()}").reshape(tuple(tensor.shape))
        for tensor in expected.values()
    ]
    times = [[np.zeros(shape, np.int8) for _, _, shape in tensors] for _ in workers]
    digests = collections.Counter()
    for bundle, parcel, data in parcels_of(plan, holders, trainer):
        box = slices(parcel.origin, parcel.shape)
        assert data.tobytes() == elements[parcel.tensor][box].tobytes(), tensors[parcel.tensor]
        for worker in bundle.chain:
            times[worker][parcel.tensor][box] += 1
        for share, digest in plan.digests(parcel.number, data):
            digests[share, parcel.tensor] += digest

    unheld = []
    for number, (name, _, shape) in enumerate(tensors):
        for worker, share in enumerate(workers):
            held = np.zeros(shape, np.int8)
            for box in shares[share].get(name, {"boxes": []})["boxes"]:
                held[slices(*box)] = 1
            assert np.array_equal(times[worker][number], held), name
            if worker == share and held.any():
                hashes = hashes_of(expected[name].to(dtype_of(shares[share][name]["dtype"])))
                assert digests[share, number] % 2**64 == int(hashes[held == 1].sum()), name
        if not np.all(sum(own[number] for own in times)):
            unheld.append(number)
    assert plan.unheld() == unheld
    return plan
