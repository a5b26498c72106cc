"""Served tensors, shares and fingerprints, as they travel between rank 0 and the workers."""

import hashlib
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from reloom import _core
from reloom.sync._direct.protocols import Header, Holding

GRADES = ("held", "repacked", "arrived", "unknown")
"""From the strongest proof to the weakest."""


def packed(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def text_of(data: bytes) -> str:
    return zlib.decompress(data).decode()


def key_of(data: bytes) -> str:
    """Of packed JSON. Two versions of zlib may pack it differently."""
    return hashlib.sha256(zlib.decompress(data)).hexdigest()


def headers_of(tensors: Sequence[Sequence[Any]]) -> list[Header]:
    return [
        Header(name, getattr(torch, _core.torch_name(dtype)), tuple(shape))
        for name, dtype, shape in tensors
    ]


def packed_share(headers: Sequence[Header], holding: Holding) -> bytes:
    """As the planner takes it."""
    return packed(
        {
            header.name: {
                "dtype": str(part.dtype).removeprefix("torch."),
                "boxes": part.boxes,
                "grade": part.grade,
            }
            | ({"beside_gap": True} if n in holding.beside_gaps else {})
            for n, (header, part) in enumerate(zip(headers, holding.parts, strict=True))
            if part.boxes
        }
    )


class Share:
    """What rank 0 and the other ranks know of a class of workers."""

    def __init__(self, data: bytes, headers: Sequence[Header]) -> None:
        self.text = text_of(data)
        parts = json.loads(self.text)
        held = [(n, h.dtype, parts[h.name]) for n, h in enumerate(headers) if h.name in parts]
        self.grades: dict[int, str] = {tensor: part["grade"] for tensor, _, part in held}
        self.beside_gaps = {tensor for tensor, _, part in held if "beside_gap" in part}
        self.rounded = {
            tensor
            for tensor, served, part in held
            if getattr(torch, part["dtype"]) not in (served, torch.float32, torch.float64)
        }
        """These do not read back as they were sent, so changes have nothing to start from."""


def packed_digests(digests: Sequence[int | None]) -> bytes:
    """A fingerprint: each tensor's digest, then the numbers of those whose digest is unknown."""
    numbers = [(digest or 0) % 2**64 for digest in digests]
    numbers += [tensor for tensor, digest in enumerate(digests) if digest is None]
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def unknown_in(fingerprint: bytes, headers: Sequence[Header]) -> set[int]:
    return {tensor for (tensor,) in struct.iter_unpack("<Q", fingerprint[8 * len(headers) :])}


def difference(
    found: bytes, expected: bytes, headers: Sequence[Header], excuse_unknown: bool
) -> str | None:
    """Names the tensors in which two fingerprints differ, if they do."""
    if found == expected:
        return None
    unknown = unknown_in(found, headers)
    names = [
        f"{header.name} (unknown)" if n in unknown else header.name
        for n, header in enumerate(headers)
        if (not excuse_unknown if n in unknown else _digest(found, n) != _digest(expected, n))
    ]
    if len(names) > 1:
        return f"{names[0]} and {len(names) - 1} more"
    return names[0] if names else None


def _digest(fingerprint: bytes, tensor: int) -> bytes:
    return fingerprint[8 * tensor : 8 * (tensor + 1)]
