"""Copies and digests on a GPU: planned once, and run in a launch for each form, dtype and shift.

Each of Triton's kernels must first get a small case right on the device. One that does not, or
cannot be compiled, is replaced by torch's slower operations, with a warning.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch

from reloom._error import Error
from reloom.distributed import _torch_kernels
from reloom.distributed._moves import Axis, Form, Move, for_reading, for_writing

Tensors = Sequence[torch.Tensor]
_Dtypes = tuple[torch.dtype, torch.dtype]

_ALIGNMENT = 16
# Each has several tiles both ways, with ragged edges.
_TRIALS = {
    Form.ANY: [
        Move(0, 0, 1, 3, Axis(67, 3, 300), Axis(70, 211, 2)),
        Move(0, 0, 2, 4, Axis(67, 3, 300), Axis(70, 211, 2)),
        Move(0, 0, 5, 21_000, Axis(1, 0, 0), Axis(131, 2, 3)),
    ],
    Form.STRAIGHT: [
        Move(0, 0, 8, 16, Axis(67, 280, 272), Axis(264, 1, 1)),
        Move(0, 0, 24, 21_000, Axis(1, 0, 0), Axis(136, 1, 1)),
    ],
    Form.TRANSPOSED: [
        Move(0, 0, 8, 16, Axis(136, 1, 144), Axis(68, 144, 2)),
        Move(0, 0, 10_000, 17, Axis(136, 1, 144), Axis(68, 144, 2)),
        Move(0, 0, 24, 21_000, Axis(72, 80, 1), Axis(16, 1, 80)),
    ],
}
_TRIAL_VALUES = 24_000
_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Copies:
    def __init__(self, moves: Iterable[Move]) -> None:
        self._moves = _nonempty(moves)
        self._source_ends = _ends((move.source, move.source_end()) for move in self._moves)
        self._target_ends = _ends((move.target, move.target_end()) for move in self._moves)
        self._tables: dict[object, list[tuple[Form, _Dtypes, Any]]] = {}

    def run(self, sources: Tensors, targets: Tensors) -> None:
        """On the current stream. The tensors are flat, and on one device."""
        if not self._moves:
            return
        _require_room(sources, self._source_ends)
        _require_room(targets, self._target_ends)
        device, kinds = targets[0].device, (_kinds(sources), _kinds(targets))
        with torch.cuda.device_of(targets[0]):
            if (device, kinds) not in self._tables:
                self._tables[device, kinds] = self._plan(*kinds, device)
            if not (tables := self._tables[device, kinds]):
                _torch_kernels.copy(self._moves, sources, targets)
            addresses = _addresses(sources), _addresses(targets)
            for form, dtypes, table in tables:
                _triton().copy(table, form, dtypes, *addresses, device)

    def _plan(
        self, sources: Sequence[Any], targets: Sequence[Any], device: torch.device
    ) -> list[tuple[Form, _Dtypes, Any]]:
        groups: dict[tuple[Form, _Dtypes, float], list[Move]] = defaultdict(list)
        for move in for_writing(self._moves):
            dtypes, aligned = zip(sources[move.source], targets[move.target], strict=True)
            groups[move.form() if all(aligned) else Form.ANY, dtypes, move.shift].append(move)
        if any(dtype not in _TRITON_DTYPES for _, dtypes, _ in groups for dtype in dtypes):
            return []
        if not all(_passes(_try_copy, device, *group) for group in groups):
            return []
        return [
            (form, dtypes, _triton().copy_table(moves, form))
            for (form, dtypes, _), moves in groups.items()
        ]


class Digests:
    """A move's target is the number of its digest."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self._count = len(moves)
        self._moves = [for_reading(move) for move in _nonempty(moves)]
        self._ends = _ends((move.source, move.source_end()) for move in self._moves)
        self._tables: dict[object, list[tuple[torch.dtype, Any]]] = {}

    def run(self, sources: Tensors) -> list[int]:
        _require_room(sources, self._ends)
        device, dtypes = sources[0].device, tuple(source.dtype for source in sources)
        sums = torch.zeros(self._count, dtype=torch.int64, device=device)
        with torch.cuda.device_of(sums):
            if (device, dtypes) not in self._tables:
                self._tables[device, dtypes] = self._plan(dtypes, device)
            if not (tables := self._tables[device, dtypes]):
                _torch_kernels.digest(self._moves, sources, sums)
            for dtype, table in tables:
                _triton().digest(table, dtype, _addresses(sources), sums)
        return [total % 2**64 for total in sums.tolist()]

    def _plan(
        self, dtypes: Sequence[torch.dtype], device: torch.device
    ) -> list[tuple[torch.dtype, Any]]:
        groups = defaultdict(list)
        for move in self._moves:
            groups[dtypes[move.source], move.shift].append(move)
        if not all(_passes(_try_digest, device, *group) for group in groups):
            return []
        return [(dtype, _triton().digest_table(moves)) for (dtype, _), moves in groups.items()]


@cache
def _triton() -> Any:
    """Imported late, since torch's builds for the CPU lack Triton."""
    from reloom.distributed import _triton_kernels

    return _triton_kernels


@cache
def _passes(trial: Callable[..., bool], device: torch.device, *variant: Any) -> bool:
    try:
        if _triton().is_interpreted() != (device.type == "cpu"):
            fault = "Triton's interpreter is for the CPU, and its compiler for a GPU"
        elif trial(device, *variant):
            return True
        else:
            fault = "one gave a wrong result"
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # Triton has no base class for its own, nor for a missing compiler.
        fault = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"Reloom's Triton kernels cannot run on {device}, so it uses slower ones: {fault}",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _try_copy(device: torch.device, form: Form, dtypes: _Dtypes, shift: float) -> bool:
    moves = [move._replace(shift=shift) for move in _TRIALS[form]]
    source, expected = _trial_values(dtypes[0]), _trial_values(dtypes[1]).flip(0)
    moved, found = source.to(device), expected.to(device, copy=True)
    _torch_kernels.copy(moves, [source], [expected])
    table = _triton().copy_table(for_writing(moves), form)
    _triton().copy(table, form, dtypes, [moved.data_ptr()], [found.data_ptr()], device)
    return bool(found.cpu().view(torch.uint8).equal(expected.view(torch.uint8)))


def _try_digest(device: torch.device, dtype: torch.dtype, shift: float) -> bool:
    moves = [
        move._replace(target=number, target_start=number << 40, shift=shift)
        for number, move in enumerate(_TRIALS[Form.ANY])
    ]
    source, expected = (
        _trial_values(dtype),
        torch.zeros(len(moves), dtype=torch.int64, device="cpu"),
    )
    source[::7], source[::11] = -0.0, -torch.nan
    moved, found = source.to(device), expected.to(device, copy=True)
    _torch_kernels.digest(moves, [source], expected)
    _triton().digest(_triton().digest_table(moves), dtype, [moved.data_ptr()], found)
    return bool(found.cpu().equal(expected))


def _trial_values(dtype: torch.dtype) -> torch.Tensor:
    """Of many sizes, down to f16's subnormals. The trainer's random numbers are left alone."""
    generator = torch.Generator("cpu").manual_seed(0)
    values = torch.randn(_TRIAL_VALUES, generator=generator, dtype=torch.float32, device="cpu")
    return (values**5).to(dtype)


def _nonempty(moves: Iterable[Move]) -> list[Move]:
    return [move for move in moves if move.rows.size and move.columns.size]


def _ends(reaches: Iterable[tuple[int, int]]) -> dict[int, int]:
    return dict(sorted(reaches))


def _require_room(tensors: Tensors, ends: dict[int, int]) -> None:
    """The kernels go by addresses, and would not notice."""
    for number, end in ends.items():
        if (tensor := tensors[number]).numel() < end or not tensor.is_contiguous():
            raise Error(
                f"a tensor has {tensor.numel()} values, but the plan needs {end} in a row; has the "
                "model changed since it was planned?"
            )


def _kinds(tensors: Tensors) -> tuple[tuple[torch.dtype, bool], ...]:
    return tuple((tensor.dtype, tensor.data_ptr() % _ALIGNMENT == 0) for tensor in tensors)


def _addresses(tensors: Tensors) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
