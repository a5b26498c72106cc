"""Which rank holds which shard of the model, and this rank's tensors."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom._ranks import headers_of
from reloom.distributed._megatron import MegatronSource
from reloom.distributed._modules import ModuleSource
from reloom.distributed._process import is_offloaded, sample
from reloom.distributed._round import Round, SharedError

Source = MegatronSource | ModuleSource
# This rank's tensors: by the shard's number, and then in the shard's order.
Held = dict[int, list[torch.Tensor]]

# Methods of a DTensor, and of the ShardedTensor that FSDP1 gives without a device mesh.
_SHARDED = ("to_local", "local_shards")
_GLIMPSED_TENSORS = 64


@dataclass
class PlacedShard:
    label: str
    core: _core.Shard
    holders: list[int] = field(default_factory=list)
    """More than one under data parallelism. They take turns to send."""


class Shards:
    """Each distinct shard appears once, so plans do not grow with data parallelism."""

    def __init__(
        self, source: Source, chunks: list[Any], model: _core.Model, current: Round
    ) -> None:
        """A collective."""
        self._source = source
        places = source.places(chunks, model, current)
        self._headers = [sorted(headers_of(state)) for state in source.tensors(chunks)]
        keys, headers = gather_distinct(current, self._headers)
        everyone = [
            list(zip(*theirs, strict=True))
            for theirs in zip(current.gather(places), keys, strict=True)
        ]

        self.all: list[PlacedShard] = []
        self._own: list[int] = []
        numbers: dict[str, int] = {}
        for rank, theirs in enumerate(everyone):
            for index, (place, key) in enumerate(theirs):
                number = numbers.setdefault(json.dumps([place, key]), len(numbers))
                if number == len(self.all):
                    label = f"rank {rank}" + (f", chunk {index}" if len(theirs) > 1 else "")
                    try:
                        self.all.append(
                            PlacedShard(label, source.shard(model, place, headers[key]))
                        )
                    except Error as error:
                        raise SharedError(f"{label}: {error}") from None
                self.all[number].holders.append(rank)
                if rank == current.rank:
                    self._own.append(number)
        self.names = {n: [name for name, _, _ in self.all[n].core.tensors()] for n in self._own}
        """Of this rank's tensors."""

    def labelled(self) -> list[tuple[str, _core.Shard]]:
        return [(shard.label, shard.core) for shard in self.all]

    def held(self, chunks: list[Any]) -> Held:
        """The live tensors. They are looked up afresh, since a trainer may move them."""
        if len(chunks) != len(self._own):
            raise Error("its number of chunks changed; make a new LiveModel")
        held, states = {}, self._source.tensors(chunks)
        for number, state, planned in zip(self._own, states, self._headers, strict=True):
            _require_unchanged(state, planned)
            held[number] = [
                _usable(name, self._source.local(state[name])) for name in self.names[number]
            ]
        return held


def gather_distinct(current: Round, values: list[Any]) -> tuple[list[list[str]], dict[str, Any]]:
    """A collective. Gives each rank's keys, and the value of each key. Most ranks have the same
    values, so only the first with each sends it."""
    own = [_key(value) for value in values]
    keys = current.gather(own)
    earlier = {key for theirs in keys[: current.rank] for key in theirs}
    news = {key: value for key, value in zip(own, values, strict=True) if key not in earlier}
    return keys, {key: value for each in current.gather(news) for key, value in each.items()}


def device_of(held: Held) -> torch.device:
    devices = {tensor.device for tensors in held.values() for tensor in tensors}
    if len(devices) > 1:
        raise Error(f"its tensors must be on one device, but are on {sorted(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def flattened(held: Held) -> Held:
    """Views, except of tensors that are not contiguous."""
    return {n: [tensor.contiguous().view(-1) for tensor in each] for n, each in held.items()}


def glimpse(held: Held) -> bytes:
    """Enough of the values to show a step."""
    tensors = [tensor for each in held.values() for tensor in each]
    return sample(tensors[:: len(tensors) // _GLIMPSED_TENSORS + 1])


def require_unstepped(held: Held, before: bytes) -> None:
    if glimpse(held) != before:
        raise Error("the model changed during the export, so its tensors are of two steps")


def _key(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _require_unchanged(state: Mapping[str, Any], planned: list[Any]) -> None:
    found = sorted(headers_of(state))
    if found == planned:
        return
    before, now = ({name: f"{d} {shape}" for name, d, shape in each} for each in (planned, found))
    name = min(name for name in before | now if before.get(name) != now.get(name))
    raise Error(
        f"tensor {name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}; "
        "make a new LiveModel when the model changes"
    )


def _usable(name: str, tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or any(hasattr(tensor, s) for s in _SHARDED):
        raise Error(f"tensor {name} is a {type(tensor).__name__}, not a plain torch tensor")
    if tensor.device.type not in ("cpu", "cuda"):
        raise Error(f"tensor {name} is on {tensor.device}, not on the CPU or a CUDA device")
    if is_offloaded(tensor):
        raise Error(f"tensor {name} has been offloaded; bring the model back first")
    return tensor.detach()
