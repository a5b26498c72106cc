"""A rank's share of a transformers model that has no family."""

import json
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom._ranks import bytes_of, headers_of
from reloom.distributed._modules import ModuleSource, Place, parts_of
from reloom.distributed._process import values_of
from reloom.distributed._round import Round
from reloom.distributed._shards import Held, Shards, gather_distinct
from reloom.torch._blueprint import Blueprint, saved_config
from reloom.torch._carried import Carried, shared_memories
from reloom.torch._state import add_generation_config, origin_of, unwrap


class CarriedSource(ModuleSource):
    def __init__(self, chunks: list[Any], given: _core.Model | None, current: Round) -> None:
        """A collective. `given` is the user's config, which a module's own must agree with."""
        super().__init__(chunks)
        self._given = given
        _, states = gather_distinct(current, [_outline(state) for state in self.tensors(chunks)])
        shapes = {name: shape for each, _ in states.values() for name, shape in each.items()}
        shared = [group for _, groups in states.values() for group in groups]
        blueprint = (
            Blueprint.of(unwrap(self.modules[0])) if self.modules else Blueprint(self._config())
        )
        self.carried = Carried(blueprint, shapes, shared)
        self._checked = self.settings()
        if self.modules and given is not None:
            for setting, theirs, ours in self.carried.differences(json.loads(given.config())):
                raise Error(f"'{setting}' is {ours} in the model, but {theirs} in the config")
        self._layout = self.carried.layout(self.description())

    def description(self) -> _core.Model:
        inner = unwrap(self.modules[0]) if self.modules else None
        origin = origin_of(inner) if self._given is None else self._given
        model = self.carried.describe(self._config(), origin)
        add_generation_config(inner, model)
        return model

    def require_config(self, model: _core.Model) -> None:
        if self._checked == (now := self.settings()):
            return
        for setting, ours, before in self.carried.differences(self._config()):
            raise Error(f"'{setting}' was {before} and is now {ours}; make a new LiveModel")
        self._checked = now

    def settings(self) -> str:
        return super().settings() if self.modules else ""

    def shard(self, model: _core.Model, place: Place, headers: Any) -> _core.Shard:
        return self._layout.shard(parts_of(place, headers))

    def with_first_statistics(self, current: Round, shards: Shards, held: Held) -> Held:
        """A collective. Batch norms' statistics differ by rank. As in DDP, the first's count."""
        if not self.carried.statistics:
            return held
        places = {
            name: (shard, number)
            for shard in held
            for number, name in enumerate(map(_core.unwrapped_name, shards.names[shard]))
            if name in self.carried.statistics
        }
        # Under FSDP2 each rank has a shard of its own, but only the first need send.
        keys, names = gather_distinct(current, [sorted(places)])
        earlier = {name for [key] in keys[: current.rank] for name in names[key]}
        own = {n: bytes_of(held[s][t]).tolist() for n, (s, t) in places.items() if n not in earlier}
        first = {name: data for each in current.gather(own) for name, data in each.items()}
        for name, (shard, number) in places.items():
            like = held[shard][number]
            data = torch.tensor(first[name], dtype=torch.uint8, device=like.device)
            held[shard][number] = data.view(like.dtype).view(like.shape)
        return held

    def _config(self) -> dict[str, Any]:
        if self.modules or self._given is None:
            return saved_config(unwrap(self.modules[0]))
        return dict(json.loads(self._given.config()))


def _outline(state: Any) -> tuple[dict[str, list[int]], list[list[str]]]:
    headers = headers_of(state)
    plain = {name: values_of(state[name]) for name, _, _ in headers}
    shapes = {_core.unwrapped_name(name): shape for name, _, shape in headers}
    return shapes, shared_memories({n: t for n, t in plain.items() if isinstance(t, torch.Tensor)})
