"""The pass over live shards that digests them, compares replicas and finds unfit values. Only
digests cross the network."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from reloom import _core
from reloom.distributed import _batches, _kernels
from reloom.distributed._moves import move_of
from reloom.distributed._round import Round, SharedError
from reloom.distributed._shards import Held, Shards, device_of
from reloom.distributed._torch_kernels import source_values

_VERSION = 1


class Digests:
    def __init__(
        self, model: _core.Model, shards: Shards, mtp_tables: bool, bounds: set[str]
    ) -> None:
        """With `mtp_tables`, multi-token prediction layers repeat the embedding and the head.
        `bounds` names the tensors that may hold infinities."""
        self._bounds = bounds
        self._unbounded = set(model.unbounded_parameters())
        self._mtp_tables = mtp_tables
        self._model = model
        self._shards = shards
        self._parts: dict[tuple[int, int], list[_core.ShardPart]] = {}
        self._batches: dict[tuple[tuple[int, int], ...], _batches.Digests] = {}

    def require_fit(
        self, current: Round, held: Held, repeated: Iterable[tuple[int, int]], dtype: str | None
    ) -> None:
        """A collective. Raises unless every value is finite, in `dtype` too, and the
        `repeated` tensors equal their other copies."""
        if unfit := self.unfit(current, held, dtype):
            more = f", as do {len(unfit) - 1} more parameters" if len(unfit) > 1 else ""
            parameter, fault = next(iter(unfit.items()))
            raise SharedError(f"{parameter} holds {fault}{more}. Nothing was sent or saved")
        self._compare(current, held, repeated)

    def unfit(self, current: Round, held: Held, dtype: str | None = None) -> dict[str, str]:
        """A collective. Gives every rank the parameters that are not finite, and where."""
        own: dict[int, str] = {}
        for shard, given in held.items():
            tensors = list(map(self._judged, self._shards.names[shard], given))
            for number, largest in enumerate(_kernels.magnitudes(tensors)):
                if _fault(largest, dtype) is None:
                    continue
                # Its parts tell the parameter, and leave out padding, which may hold anything.
                parts = self._parts_of(shard, number)
                views = [source_values(move_of(0, 0, p), tensors[number]) for p in parts]
                for part, view in zip(parts, views, strict=True):
                    if part.parameter in self._unbounded:
                        view = view.nan_to_num(math.nan, 0.0, 0.0)
                    if fault := _fault(_kernels.magnitudes_in_torch([view])[0], dtype):
                        where = f"{self._shards.names[shard][number]} on rank {current.rank}"
                        own.setdefault(part.parameter, f"{fault} (in {where})")
            current.pulse()
        everyone = sorted(entry for each in current.gather(list(own.items())) for entry in each)
        names = self._model.parameter_names() if everyone else []
        unfit: dict[str, str] = {}
        for parameter, fault in everyone:
            unfit.setdefault(names[parameter], fault)
        return unfit

    def fingerprint(self, current: Round, held: Held, dtype: Any = None) -> dict[str, Any]:
        """With a `dtype`, of the values rounded to it."""
        everything = [(shard, n) for shard, tensors in held.items() for n in range(len(tensors))]
        sums, names = self._compare(current, held, everything, dtype), self._model.parameter_names()
        parameters = {name: f"{sums.get(n, 0) % 2**64:016x}" for n, name in enumerate(names)}
        if self._mtp_tables:
            parameters |= shared_tables(self._model, parameters)
        return {
            "version": _VERSION,
            "parameters": dict(sorted(current.gather(parameters)[0].items())),
        }

    def _compare(
        self, current: Round, held: Held, tensors: Iterable[tuple[int, int]], dtype: Any = None
    ) -> dict[int, int]:
        """A collective. Hashes those of `tensors` (a shard, and a tensor there) that this rank
        holds, and raises if two copies differ. Rank 0 gets the sum for each parameter."""
        places = [(shard, tensor) for shard, tensor in tensors if shard in held]
        weights = [(s, t) for s, t in places if _kernels.is_weight(held[s][t])]
        own, of_weights = [], self._digests_of(held, weights, dtype)
        for shard, tensor in places:
            parts, values, digests = self._parts_of(shard, tensor), held[shard][tensor], of_weights
            if not _kernels.is_weight(values):
                digests = iter(_kernels.digests(parts, values.cpu()))
            keyed = [[p.parameter, *p.region, next(digests)] for p in parts]
            own.append((self._shards.names[shard][tensor], keyed))
            current.pulse()
        sums = self._add_up(current.gather(own, dst=0))
        current.barrier()
        return sums

    def _digests_of(self, held: Held, places: list[tuple[int, int]], dtype: Any) -> Iterator[int]:
        """Of each part in turn. Only one tensor at a time is rounded, since that copies it."""
        on_host = _kernels.on_host(device_of(held))
        for group in [places] if not on_host and dtype is None else [[each] for each in places]:
            tensors = [self._rounded(held, shard, tensor, dtype) for shard, tensor in group]
            if on_host:
                yield from _kernels.digests(self._parts_of(*group[0]), tensors.pop())
            else:
                yield from self._batch_of(tuple(group)).run(tensors)
            del tensors

    def _rounded(self, held: Held, shard: int, tensor: int, dtype: Any) -> torch.Tensor:
        """It is the values that are rounded, and not what a shifted tensor holds of them."""
        stored, parts = held[shard][tensor], self._parts_of(shard, tensor)
        if dtype is None or not parts or not (shift := parts[0].shift):
            return stored.to(dtype)
        return (stored.float() + shift).to(dtype).float() - shift

    def _batch_of(self, places: tuple[tuple[int, int], ...]) -> _batches.Digests:
        if places not in self._batches:
            parts = [(n, part) for n, place in enumerate(places) for part in self._parts_of(*place)]
            moves = [move_of(n, number, part) for number, (n, part) in enumerate(parts)]
            self._batches[places] = _batches.Digests(moves)
        return self._batches[places]

    def _judged(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_f64 = tensor.dtype == torch.float64
        if not (is_f64 or _kernels.is_weight(tensor)):
            return tensor.new_zeros(1, dtype=torch.float32)  # It moves as bytes.
        if self._bounds and _core.unwrapped_name(name) in self._bounds:
            tensor = tensor.nan_to_num(math.nan, 0.0, 0.0)
        # f64 is never cast, so only what is not finite counts, and that times zero is NaN.
        return (tensor * 0).float() if is_f64 else tensor

    def _parts_of(self, shard: int, tensor: int) -> list[_core.ShardPart]:
        if (shard, tensor) not in self._parts:
            self._parts[shard, tensor] = self._model.parts(self._shards.all[shard].core, tensor)
        return self._parts[shard, tensor]

    def _add_up(self, everyone: list[Any]) -> dict[int, int]:
        first: dict[tuple[int, ...], tuple[int, str, int]] = {}
        sums: dict[int, int] = {}
        for rank, tensors in enumerate(everyone):
            for name, parts in tensors:
                for parameter, *region, digest in parts:
                    key = (parameter, *region)
                    if key not in first:
                        first[key] = (digest, name, rank)
                        sums[parameter] = sums.get(parameter, 0) + digest
                    elif first[key][0] != digest:
                        raise SharedError(
                            f"the copies of {self._model.parameter_names()[parameter]} differ: "
                            f"{name} on rank {rank} is not {first[key][1]} on rank "
                            f"{first[key][2]}. The ranks were loaded or updated differently, or "
                            "Megatron's --overlap-param-gather has not gathered the last step: "
                            "call start_param_sync(force_sync=True) on each chunk"
                        )
        return sums


def shared_tables(model: _core.Model, digests: dict[str, str]) -> dict[str, str]:
    """What a fingerprint says of MTP layers that repeat the model's embedding and head."""
    return {copy: digests.get(name, "") for copy, name in model.mtp_tables().items()}


def _fault(magnitude: float, dtype: str | None) -> str | None:
    if not math.isfinite(magnitude):
        return "NaN or infinite values"
    if _kernels.overflows(magnitude, dtype):
        return f"values too large for {dtype}, up to {magnitude:g}"
    return None
