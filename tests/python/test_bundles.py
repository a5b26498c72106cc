"""The bundle format, against a reader and a writer made from its specification."""

import math
import random
import struct
import zlib

import pytest
import torch

import reloom
from reloom import _core

DTYPES = [torch.uint8, torch.int16, torch.int32, torch.int64]


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def written(parcels, version=1, count=None, tail=b""):
    body = b"RELOOMBN" + struct.pack("<II", version, len(parcels) if count is None else count)
    for tensor, origin, shape, width, is_delta, payload in parcels:
        body += struct.pack("<IHBBQ", tensor, len(shape), width, is_delta, len(payload))
        body += struct.pack(f"<{2 * len(shape)}q", *origin, *shape) + payload
    return body + tail + struct.pack("<I", zlib.crc32(body + tail))


def tiles(rng, start, size):
    """Random boxes that cover one."""
    axes = [axis for axis, extent in enumerate(size) if extent > 1]
    if not axes or rng.random() < 0.3:
        return [(start, size)]
    axis = rng.choice(axes)
    cut = rng.randrange(1, size[axis])

    def at(values, value):
        return [*values[:axis], value, *values[axis + 1 :]]

    rest = tiles(rng, at(start, start[axis] + cut), at(size, size[axis] - cut))
    return (tiles(rng, start, at(size, cut)) + rest) if rng.random() < 0.8 else [(start, size)]


def cut(tensor, start, size):
    return tensor[tuple(slice(first, first + n) for first, n in zip(start, size, strict=True))]


def test_whole_parcels_are_written_as_specified():
    values = torch.arange(6, dtype=torch.int16)
    parcels = [(7, [1, 2], [2, 3], raw(values), None), (9, [], [], raw(values[:2]), None)]
    bundle, compared, changed = _core.pack_bundle(parcels)
    payload = struct.pack("<6h", *range(6))
    assert bytes(bundle) == written(
        [(7, [1, 2], [2, 3], 2, 0, payload), (9, [], [], 4, 0, payload[:4])]
    )
    assert (compared, changed) == (0, 0)


@pytest.mark.parametrize("seed", range(40))
def test_parcels_of_any_tiling_rebuild_a_box(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    size = [rng.randrange(1, 12) for _ in range(seed % 5)]
    start = [rng.randrange(4) for _ in size]
    shape = [first + extent + 1 for first, extent in zip(start, size, strict=True)]
    old = torch.randint(100, shape, generator=generator).to(rng.choice(DTYPES))
    moved = torch.rand(shape, generator=generator) < rng.choice([0, 0.02, 0.3, 1])
    new = old + (moved * torch.randint(1, 100, shape, generator=generator)).to(old.dtype)

    held = cut(old, start, size).clone(memory_format=torch.contiguous_format)
    assembly, counts = _core.Assembly([(3, start, size, raw(held))], True), []
    boxes = tiles(rng, start, size)
    rng.shuffle(boxes)
    for box in boxes:
        assert not assembly.complete
        bundle, *count = _core.pack_bundle([(3, *box, raw(cut(new, *box)), raw(cut(old, *box)))])
        assert len(bytes(bundle)) <= 36 + 16 * len(size) + raw(cut(new, *box)).numel()
        assembly.take(bytes(bundle))
        counts.append(count)
    assert assembly.complete
    assert torch.equal(held, cut(new, start, size))
    totals = [sum(column) for column in zip(*counts, strict=True)]
    assert totals == [math.prod(size), cut(moved, start, size).sum()]


def test_any_damage_is_refused_and_changes_nothing():
    sound = written([(0, [2], [4], 2, 0, bytes(range(1, 9)))])
    held = torch.zeros(8, dtype=torch.uint8)
    assembly = _core.Assembly([(0, [2], [4], held)], False)
    flipped = [
        (int.from_bytes(sound, "little") ^ 1 << bit).to_bytes(len(sound), "little")
        for bit in range(8 * len(sound))
    ]
    for damaged in flipped + [sound[:length] for length in range(len(sound))]:
        with pytest.raises(reloom.Error, match="bundle"):
            assembly.take(damaged)
    assert not held.any()
    assembly.take(sound)
    assert held.tolist() == list(range(1, 9))


WHOLE = (0, [2], [4], 2, 0, bytes(8))


@pytest.mark.parametrize(
    ("bundle", "cause"),
    [
        (written([WHOLE], version=2), "version 2"),
        (written([WHOLE], count=2), "cut short"),
        (written([WHOLE], tail=b"x"), "goes on"),
        (written([WHOLE, WHOLE]), "twice"),
        (written([(1, *WHOLE[1:])]), "not due"),
        (written([(0, [3], [4], 2, 0, bytes(8))]), "not due"),
        (written([(0, [-(2**63)], [4], 2, 0, bytes(8))]), "not due"),
        (written([(0, [2, 0], [4, 1], 2, 0, bytes(8))]), "not due"),
        (written([(0, [0] * 7, [1] * 7, 2, 0, bytes(2))]), "at most 6 axes"),
        (written([(0, [2], [4], 1, 0, bytes(4))]), "wrong size"),
        (written([(0, [2], [4], 2, 0, bytes(6))]), "wrong size"),
        (written([(0, [2], [4], 2, 1, bytes(1))]), "whole values were due"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bundle_that_does_not_fit_is_refused(bundle, cause):
    assembly = _core.Assembly([(0, [2], [4], torch.zeros(8, dtype=torch.uint8))], False)
    with pytest.raises(reloom.Error, match=cause):
        assembly.take(bundle)
