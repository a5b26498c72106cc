"""Reads token ids from lists, NumPy or torch, and imports neither."""

import sys
from collections.abc import Sequence
from typing import Any

from reloom._error import Error


def framework_of(input_ids: object) -> str:
    torch = sys.modules.get("torch")
    return "torch" if torch is not None and isinstance(input_ids, torch.Tensor) else "numpy"


def flatten(input_ids: object) -> tuple[list[int], list[int]]:
    """Returns the ids in row-major order, and their shape, which is [T] or [B, T]."""
    rows = _plain(input_ids)
    if not isinstance(rows, list) or not rows:
        raise Error("input_ids must hold at least one token, in the shape [T] or [B, T]")
    if isinstance(rows[0], list):
        shape = [len(rows), len(rows[0])]
        if any(not isinstance(row, list) or len(row) != shape[1] for row in rows):
            raise Error("the sequences of input_ids must have one length; run the others apart")
        ids = [token for row in rows for token in row]
    else:
        ids, shape = rows, [len(rows)]
    for token in ids:
        if type(token) is not int or abs(token) >= 2**63:
            raise Error(f"input_ids must be integers in the shape [T] or [B, T], but has {token!r}")
    return ids, shape


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value
