"""The delta functions as Python calls them. The codec itself is tested in C++."""

import numpy as np
import pytest

import reloom
from reloom import _core


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_a_snapshot_and_a_copy_follow_the_changes(width):
    random = np.random.default_rng(width)
    before = random.integers(0, 256, 80_000, np.uint8)
    after = before.copy()
    after[random.choice(after.size, 900)] += 1
    snapshot, out = before.copy(), np.empty_like(before)
    size, changed = _core.advance_snapshot(snapshot, after, width, out)
    assert changed == (before != after).reshape(-1, width).any(1).sum()
    assert _core.find_delta(before, after, width, out) == (size, changed)
    assert _core.find_delta(before, after, width, np.empty(size - 1, np.uint8)) is None
    with pytest.raises(reloom.Error, match="cut short"):
        _core.apply_delta(out[: size - 1], width, before)
    assert _core.apply_delta(out[:size].tobytes(), width, before) == changed
    assert before.tobytes() == snapshot.tobytes() == after.tobytes()


def test_nothing_is_converted():
    data = np.zeros(64, np.uint8)
    for other in (np.zeros(128, np.uint8)[::2], np.zeros(64, np.float32)):
        with pytest.raises(TypeError):
            _core.apply_delta(b"\0", 1, other)
        with pytest.raises(TypeError):
            _core.advance_snapshot(other, data, 1, data.copy())
        with pytest.raises(TypeError):
            _core.find_delta(data, other, 1, data.copy())
