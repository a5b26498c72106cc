"""Fingerprints of live shards, and the comparison of replicas. Only digests cross the network."""

from collections.abc import Iterable
from typing import Any

from reloom import _core
from reloom.distributed import _kernels
from reloom.distributed._round import Round, SharedError
from reloom.distributed._shards import Held, Shards

_VERSION = 1


class Digests:
    def __init__(self, model: _core.Model, shards: Shards) -> None:
        self._model = model
        self._shards = shards
        self._parts: dict[tuple[int, int], list[_core.ShardPart]] = {}

    def compare(
        self, current: Round, held: Held, tensors: Iterable[tuple[int, int]], dtype: Any = None
    ) -> dict[int, int]:
        """A collective. Hashes those of `tensors` (a shard, and a tensor there) that this rank
        holds, and raises if two copies differ. Rank 0 gets the sum for each parameter."""
        own = []
        for shard, tensor in tensors:
            if shard in held:
                parts = self._parts_of(shard, tensor)
                digests = _kernels.digests(parts, held[shard][tensor].to(dtype))
                keyed = [[p.parameter, *p.region, d] for p, d in zip(parts, digests, strict=True)]
                own.append((self._shards.names[shard][tensor], keyed))
                current.pulse()
        sums = self._add_up(current.gather(own, dst=0))
        current.barrier()
        return sums

    def fingerprint(self, current: Round, held: Held, dtype: Any = None) -> dict[str, Any]:
        """With a `dtype`, of the values rounded to it."""
        everything = [(shard, n) for shard, tensors in held.items() for n in range(len(tensors))]
        sums, names = self.compare(current, held, everything, dtype), self._model.parameter_names()
        parameters = {names[number]: f"{total % 2**64:016x}" for number, total in sums.items()}
        return {
            "version": _VERSION,
            "parameters": dict(sorted(current.gather(parameters)[0].items())),
        }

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
                            f"{first[key][2]}. The ranks were loaded or updated differently"
                        )
        return sums
