"""Digests a worker's share from what its kernels read. docs/vllm.md says what each grade proves."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator

import torch

from reloom._error import Error
from reloom.sync._direct import digesting
from reloom.sync._direct.host import Host
from reloom.sync._direct.placement import Placement, elements_of
from reloom.sync._direct.seals import Seals
from reloom.sync._direct.windows import Frame, Window

# Added to the digest of what is damaged.
_SPOILED = 0x9E3779B97F4A7C15

# The digest of each of a parameter's places, and whether it is zero where the loader cleared it.
_Found = tuple[list[int], bool]


class Proof:
    def __init__(self, host: Host, placement: Placement) -> None:
        self._host, self._placement = host, placement
        self._zeros: dict[str, list[Window]] = defaultdict(list)
        for name, window in placement.trace.zeros:
            self._zeros[name].append(window)
        self._digesters = {name: self._digester(name) for name in placement.readings}
        # Places with one number hold copies of the same elements.
        numbers: dict[tuple[int, Window], int] = {}
        self._numbers = {
            name: [numbers.setdefault((p.tensor, elements_of(p)), len(numbers)) for p in places]
            for name, places in placement.in_parameter.items()
        }
        self._tensors = [tensor for tensor, _ in numbers]
        # An engine that counts elements may take a layer for complete before the last write to
        # one of these, so they are sealed when the reload ends.
        self._overwritten = {name for name, places in placement.in_parameter.items() if not places}
        self._prefixes = {module: name for name, module in host.model.named_modules()}
        covered = {*filter(self._is_covered, placement.readings), *placement.aliases}
        self._seals = Seals(host, covered, placement.readings)
        self._loaded: dict[str, _Found] = {}
        self._arrived: dict[int, int] = {}
        self._copies: dict[str, torch.Tensor] = {}
        self._is_open = False

    def digests(self) -> list[int | None]:
        found: dict[int, set[int]] = defaultdict(set)
        damaged = self._seals.broken()
        for name in self._placement.readings:
            for digests, cleared in self._examine(name):
                for number, digest in zip(self._numbers[name], digests, strict=True):
                    found[number].add(digest)
                damaged += [] if cleared else [name]
        sums = [self._arrived.get(tensor, 0) for tensor in range(len(self._placement.parts))]
        spoiled = {tensor for name in damaged for tensor in self._tensors_behind(name)}
        for number, copies in found.items():
            tensor = self._tensors[number]
            sums[tensor] += min(copies)
            spoiled |= {tensor} if len(copies) > 1 else set()
        unknown = self._unknown() - spoiled
        return [
            None if tensor in unknown else (total + _SPOILED * (tensor in spoiled)) % 2**64
            for tensor, total in enumerate(sums)
        ]

    def _unknown(self) -> set[int]:
        """The tensors that can be digested only as they pass through a reload, and have not."""
        unknown = set()
        for tensor, (boxes, _, grade) in enumerate(self._placement.parts):
            names = (place.parameter for place in self._placement.places[tensor])
            seen = all(self._placement.readings[name] or name in self._loaded for name in names)
            seen &= grade != "arrived" or tensor in self._arrived
            if boxes and (self._is_open or not seen):
                unknown.add(tensor)
        return unknown

    def values(self, name: str) -> torch.Tensor:
        """A parameter as it was loaded."""
        reading = self._placement.readings[name]
        if reading and reading.exact:
            return self._shaped(name, reading.exact())
        if name in self._copies:
            return self._copies[name]
        if reading:
            return self._shaped(name, reading.products[0]())
        raise Error(f"there is no copy of {name} to apply changes to")

    def forget(self) -> None:
        self._loaded, self._arrived, self._copies, self._is_open = {}, {}, {}, False
        self._seals.forget()

    def open(self) -> None:
        self._loaded, self._arrived, self._is_open = {}, {}, True
        self._seals.open()

    def note_arrival(self, tensor: int, values: torch.Tensor) -> None:
        self._arrived[tensor] = digesting.digest_whole(values)

    @contextlib.contextmanager
    def watch(self, module: torch.nn.Module) -> Iterator[None]:
        prefix = self._prefixes[module]
        for key, tensor in (module._parameters | module._buffers).items():
            name = f"{prefix}.{key}" if prefix else key
            if tensor is None or name not in self._placement.readings:
                continue
            if not (reading := self._placement.readings[name]):
                self._loaded[name] = self._digest(name, tensor.detach())
            if not (reading and reading.exact):
                self._copies.pop(name, None)
                self._copies[name] = tensor.data.to("cpu", copy=True).as_subclass(torch.Tensor)
        yield
        self._seals.seal_module(prefix, module, but=self._overwritten)

    def close(self) -> None:
        self._seals.close()
        self._is_open = False

    def _examine(self, name: str) -> Iterator[_Found]:
        """Each copy of the parameter that kernels read."""
        if not (reading := self._placement.readings[name]):
            yield from [self._loaded[name]] if name in self._loaded else []
            return
        known = self._copies.get(name)
        if reading.exact:
            yield self._digest(name, known := reading.exact())
        for product in reading.products:
            values = product()
            if known is not None and values.is_floating_point():
                flushed = (values == 0) & (known.abs() < torch.finfo(known.dtype).tiny)
                values = torch.where(flushed, known, values)
            yield self._digest(name, values)

    def _digester(self, name: str) -> digesting.Digester:
        headers = self._placement.headers
        return digesting.Digester(
            [
                (place.target, *place.source.flat(Frame.dense(headers[place.tensor].shape).strides))
                for place in self._placement.in_parameter[name]
            ]
        )

    def _digest(self, name: str, values: torch.Tensor) -> _Found:
        values = self._shaped(name, values)
        zeros = (window.view(values).float() for window in self._zeros[name])
        cleared = not any(each.any() or each.signbit().any() for each in zeros)
        return self._digesters[name](values), cleared

    def _shaped(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if tuple(values.shape) != (shape := self._placement.trace.shapes[name]):
            raise Error(f"the engine loads {name} as {shape}, and holds {tuple(values.shape)}")
        return values

    def _is_covered(self, name: str) -> bool:
        """Whether the digests of its places take in all of its bits."""
        live, reading = self._host.live(name), self._placement.readings[name]
        size = sum(math.prod(place.target.sizes) for place in self._placement.in_parameter[name])
        return bool(reading and reading.exact and live is not None and live.numel() == size)

    def _tensors_behind(self, name: str) -> set[int]:
        """Those that fill it, or else its closest neighbours."""
        parts, writers = self._placement.parts, self._placement.trace.writers
        while True:
            near = (n for each, ns in writers.items() if each.startswith(name) for n in ns)
            if held := {n for n in writers.get(name) or near if parts[n].boxes}:
                return held
            if not name:
                return set()
            name = name.rstrip(".").rpartition(".")[0]
            name += "." if name else ""
