"""The part of a live model that is on this rank, and the checks with which calls on it begin."""

from typing import Any

import torch

from reloom.distributed._carried import CarriedSource
from reloom.distributed._digests import Digests
from reloom.distributed._given import Given
from reloom.distributed._megatron import MegatronSource, require_gathered
from reloom.distributed._round import Round, SharedError, in_background
from reloom.distributed._shards import Held, Shards, Source, device_of, flattened
from reloom.distributed._team import Team


class Resident:
    def __init__(
        self, team: Team, given: Given, source: Source, shards: Shards, digests: Digests
    ) -> None:
        self.team = team
        self._given = given
        self._source = source
        self._shards = shards
        self._digests = digests

    def agree(self, current: Round, *call: Any) -> Held:
        """Checks that all ranks are making this call, and gives this rank's flat tensors."""
        chunks = self._given.chunks(current)
        held = self._shards.held(chunks)
        device = device_of(held)
        if isinstance(self._source, MegatronSource) and not self.team.is_everyone:
            require_gathered(chunks)
        if device.type == "cuda":
            # A step, or a gather of its result, may still be running on another stream.
            current.result(in_background(lambda: torch.cuda.synchronize(device)))
        calls = current.gather(f"{call[0]}{call[1:]} on {device.type}")
        for rank, theirs in enumerate(calls):
            if theirs != calls[0]:
                raise SharedError(f"rank 0 called {calls[0]}, but rank {rank} called {theirs}")
        if isinstance(self._source, CarriedSource):
            held = self._source.with_first_statistics(current, self._shards, held)
        return flattened(held)

    def require_fit(
        self, current: Round, replicated: list[tuple[int, int]], held: Held, dtype: str | None
    ) -> None:
        """`replicated` has each shard and tensor there whose values another shard holds too."""
        # Whole duplicates count too: with overlapped gathering, each is partly stale after a step.
        duplicated = [shard for shard in held if len(self._shards.all[shard].holders) > 1]
        copies = {(shard, n) for shard in duplicated for n in range(len(held[shard]))}
        self._digests.require_fit(current, held, sorted(copies.union(replicated)), dtype)
