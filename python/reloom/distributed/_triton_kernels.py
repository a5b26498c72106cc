"""Kernels that run any number of moves in one launch.

A launch is given a table: a record for each move, and then the tensors' addresses. Each program
looks up the move that its tile belongs to. Values are handled as integers, so that every bit is as
the C++ kernels have it.
"""

# mypy: allow-untyped-decorators

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from reloom.distributed._moves import VECTOR, Form, Move

# The rows and columns of a tile, and the warps that share it.
_COPY_TILES = {Form.ANY: (8, 128, 4), Form.STRAIGHT: (32, 128, 4), Form.TRANSPOSED: (64, 64, 4)}
_DIGEST_TILE = (32, 128, 4)

_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
# A record: 0 the move's first tile, 1 and 2 its source and target, 3 and 4 their starts, 5 to 7 its
# rows, 8 to 10 its columns, 11 whether it is woven, and 12 the weave.
_RECORD = tl.constexpr(13)
_VECTOR = tl.constexpr(VECTOR)
_ANY = tl.constexpr(Form.ANY.value)
_STRAIGHT = tl.constexpr(Form.STRAIGHT.value)


class Table:
    """Of moves with one shift. It stays on the host, since a trainer may unmap the device's memory
    between two calls."""

    def __init__(self, moves: Sequence[Move], tile: tuple[int, int, int]) -> None:
        self._count, self._tiles, self._tile = len(moves), 0, tile
        # The kernel is compiled for it, so that moves with none do no arithmetic.
        [self._shift] = {move.shift for move in moves}
        self._records = array("q")
        for move in moves:
            woven = move.weave is not None
            self._records.extend((self._tiles, *move[:4], *move.rows, *move.columns))
            self._records.extend((woven, move.weave or 0))
            self._tiles += -(move.rows.size // -tile[0]) * -(move.columns.size // -tile[1])

    def upload(self, addresses: Sequence[int], device: torch.device) -> torch.Tensor:
        # CUDA has read pageable memory by the time that the call returns.
        table = torch.frombuffer(self._records + array("q", addresses), dtype=torch.int64)
        return table.to(device, non_blocking=True)

    def launch(self, kernel: triton.JITFunction, numbers: torch.Tensor, *arguments: object) -> None:
        rows, columns, warps = self._tile
        # There is no arithmetic to fuse, but Triton warns if it is not told.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        kernel[(self._tiles,)](
            numbers, self._count, *arguments, self._shift, rows, columns, **options
        )


def copy_table(moves: Sequence[Move], form: Form) -> Table:
    return Table(moves, _COPY_TILES[form])


def digest_table(moves: Sequence[Move]) -> Table:
    return Table(moves, _DIGEST_TILE)


def copy(
    table: Table,
    form: Form,
    dtypes: tuple[torch.dtype, torch.dtype],
    sources: Sequence[int],
    targets: Sequence[int],
    device: torch.device,
) -> None:
    """`sources` and `targets` are addresses, and `device` is the current one."""
    held, wanted = (_TYPES[dtype] for dtype in dtypes)
    numbers = table.upload([*sources, *targets], device)
    table.launch(copy_tiles, numbers, len(sources), held, wanted, form.value)


def digest(table: Table, dtype: torch.dtype, sources: Sequence[int], sums: torch.Tensor) -> None:
    numbers = table.upload(sources, sums.device)
    table.launch(digest_tiles, numbers, sums, _TYPES[dtype])


def is_interpreted() -> bool:
    return not isinstance(copy_tiles, triton.JITFunction)


@triton.jit
def _find_tile(
    table: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's record, and the first row and column of its tile."""
    tile, low, high = tl.program_id(0), count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _RECORD) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    record = table + low * _RECORD
    tile -= tl.load(record).to(tl.int32)
    across = ((tl.load(record + 8) + (COLUMNS - 1)) // COLUMNS).to(tl.int32)
    return record, (tile // across).to(tl.int64) * ROWS, (tile % across).to(tl.int64) * COLUMNS


@triton.jit
def _row_by_row(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile along one axis. Given two with unknown steps, Triton may run a warp down a column."""
    place = tl.arange(0, ROWS * COLUMNS)
    return place // COLUMNS, place % COLUMNS


@triton.jit
def _tensor_at(address: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(tl.int32 if TYPE.is_fp32() else tl.int16))


@triton.jit
def _in_vectors(count: tl.tensor) -> tl.tensor:
    """Changes nothing, but shows the compiler that it may use wide loads and stores."""
    return count // _VECTOR * _VECTOR


@triton.jit
def _widen(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE.is_bf16():
        bits = bits.to(tl.int32) << 16
    elif TYPE.is_fp16():
        number = bits.to(tl.float16, bitcast=True).to(tl.float32).to(tl.int32, bitcast=True)
        nan = (bits.to(tl.int32) << 13) | 0x7F800000
        bits = tl.where((bits & 0x7FFF) > 0x7C00, nan, number)
    return bits


@triton.jit
def _value(bits: tl.tensor, TYPE: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """The bits of an f32."""
    bits = _widen(bits, TYPE)
    if SHIFT != 0:
        bits = (bits.to(tl.float32, bitcast=True) + SHIFT).to(tl.int32, bitcast=True)
    return bits


@triton.jit
def _narrow(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """To the nearest, and ties to even. A NaN becomes quiet, and keeps what fits of the rest."""
    is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
    if TYPE.is_bf16():
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        bits = (tl.where(is_nan, bits | 0x400000, rounded) >> 16).to(tl.int16)
    elif TYPE.is_fp16():
        number = bits.to(tl.float32, bitcast=True).to(tl.float16).to(tl.int16, bitcast=True)
        nan = ((bits >> 16) & 0x8000) | 0x7E00 | ((bits >> 13) & 0x3FF)
        bits = tl.where(is_nan, nan.to(tl.int16), number)
    return bits


@triton.jit(do_not_specialize=["count", "sources"])
def copy_tiles(
    table: tl.tensor,
    count: tl.tensor,
    sources: tl.tensor,
    HELD: tl.constexpr,
    WANTED: tl.constexpr,
    FORM: tl.constexpr,
    SHIFT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    record, first_row, first_column = _find_tile(table, count, ROWS, COLUMNS)
    addresses = table + count * _RECORD
    source = _tensor_at(addresses + tl.load(record + 1), HELD) + tl.load(record + 3)
    target = _tensor_at(addresses + sources + tl.load(record + 2), WANTED) + tl.load(record + 4)
    rows, source_row, target_row = tl.load(record + 5), tl.load(record + 6), tl.load(record + 7)
    columns, source_column = tl.load(record + 8), tl.load(record + 9)
    woven, weave = tl.load(record + 11), tl.load(record + 12)

    if FORM == _ANY:
        down, along = _row_by_row(ROWS, COLUMNS)
        row, column = first_row + down, first_column + along
        source += row * source_row + ((column >> woven) * source_column + (column & woven) * weave)
        target += row * target_row + column * tl.load(record + 10)
    else:
        row = first_row + tl.arange(0, ROWS)[:, None]
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        source, target = tl.multiple_of(source, 16), tl.multiple_of(target, 16)
        target += row * _in_vectors(target_row) + column
        columns = _in_vectors(columns)
        if FORM == _STRAIGHT:
            source += row * _in_vectors(source_row) + column
        else:
            along = (column >> woven) * _in_vectors(source_column)
            source += row + (along + (column & woven) * _in_vectors(weave))
            rows = _in_vectors(rows)

    inside = (row < rows) & (column < columns)
    bits = tl.load(source, inside)
    if HELD != WANTED or SHIFT != 0:
        bits = _narrow(_value(bits, HELD, SHIFT), WANTED)
    tl.store(target, bits, inside)


@triton.jit(do_not_specialize=["count"])
def digest_tiles(
    table: tl.tensor,
    count: tl.tensor,
    sums: tl.tensor,
    HELD: tl.constexpr,
    SHIFT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """See docs/fingerprint.md."""
    record, first_row, first_column = _find_tile(table, count, ROWS, COLUMNS)
    source = _tensor_at(table + count * _RECORD + tl.load(record + 1), HELD) + tl.load(record + 3)
    # A thread's values share a column. This order leaves it the least to compute for each.
    down, along = _row_by_row(ROWS, COLUMNS)
    column, source_row = first_column + along, tl.load(record + 6)
    rows = tl.minimum(tl.load(record + 5) - first_row, ROWS).to(tl.int32)
    inside = down < tl.where(column < tl.load(record + 8), rows, 0)
    source = (source + first_row * source_row + column * tl.load(record + 9)) + down * source_row
    bits = _value(tl.load(source, inside, 0), HELD, SHIFT)
    magnitude = bits & 0x7FFFFFFF
    bits = tl.where(magnitude > 0x7F800000, 0x7FC00000, tl.where(magnitude == 0, 0, bits))

    index_row = tl.load(record + 7)
    top = tl.load(record + 4) + first_row * index_row + column * tl.load(record + 10)
    x = (top + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x += down.to(tl.uint64) * (index_row.to(tl.uint64) * 0x9E3779B97F4A7C15)
    x = ((x ^ (x >> 32)) * 0xD6E8FEB86659FD93) ^ bits.to(tl.uint32).to(tl.uint64)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    total = tl.sum(tl.where(inside, x ^ (x >> 31), 0))
    tl.atomic_add(sums + tl.load(record + 2), total.to(tl.int64), sem="relaxed")
