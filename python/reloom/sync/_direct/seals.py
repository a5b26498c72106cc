"""Digests of the bits that a reload left, for what no served tensor's digest covers."""

import weakref
from collections.abc import Collection, Iterator

import torch

from reloom.sync._direct.digesting import seal
from reloom.sync._direct.host import Host


class Seals:
    def __init__(self, host: Host, covered: Collection[str], loaded: Collection[str]) -> None:
        """All parameters are sealed but the `covered`, and all else that is loaded or derived."""
        self._host, self._covered, self._loaded = host, covered, loaded
        self._others = {*loaded, *host.derived()}
        self._seals: dict[str, int] = {}
        self._broken: dict[str, tuple[int, int]] = {}
        self._attributes: dict[str, weakref.ref[torch.Tensor]] = {}

    def forget(self) -> None:
        self._seals, self._broken = {}, {}

    def broken(self) -> list[str]:
        for name, sealed in self._seals.items():
            live = self._host.live(name)
            if (found := -1 if live is None else seal(live)) != sealed:
                self._broken[name] = sealed, found
            else:
                self._broken.pop(name, None)
        return list(self._broken)

    def open(self) -> None:
        self._seals = {}
        self._attributes = {
            name: weakref.ref(tensor)
            for prefix, module in self._host.model.named_modules()
            for name, tensor in _tensors(prefix, vars(module))
        }

    def seal_module(self, prefix: str, module: torch.nn.Module, but: Collection[str] = ()) -> None:
        for name, tensor in _tensors(prefix, vars(module)):
            before = self._attributes.get(name)
            if before is None or before() is not tensor:
                self._others.add(name)
        parameters = dict(_tensors(prefix, module._parameters))
        others = _tensors(prefix, vars(module) | module._buffers)
        for name, tensor in (parameters | {n: t for n, t in others if n in self._others}).items():
            skipped = name in self._seals or name in self._covered or name in but
            if not skipped and not tensor.is_meta:
                self._seals[name] = seal(tensor.detach())

    def close(self) -> None:
        for prefix, module in self._host.model.named_modules():
            self.seal_module(prefix, module)
        self._seals = {n: s for n, s in self._seals.items() if self._host.live(n) is not None}
        # Damage that the reload has not touched is damage still.
        for name, (sealed, found) in self._broken.items():
            if name not in self._loaded and self._seals.get(name) == found:
                self._seals[name] = sealed
        self._broken = {}


def _tensors(prefix: str, table: dict[str, object]) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in table.items():
        if isinstance(value, torch.Tensor) and "workspace" not in key:  # Kernels write to those.
            yield f"{prefix}.{key}" if prefix else key, value
