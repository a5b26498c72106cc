"""From a loader's trace to what a worker holds of each served tensor."""

import math
import re
from collections.abc import Sequence

import torch

from reloom._error import Error
from reloom.sync._direct.host import Host
from reloom.sync._direct.protocols import Box, Header, Part
from reloom.sync._direct.tracing import Place, Trace
from reloom.sync._direct.windows import Window, boxes_filled_by


class Placement:
    def __init__(self, host: Host, headers: Sequence[Header], trace: Trace) -> None:
        self.headers, self.trace = headers, trace
        self.places: list[list[Place]] = [[] for _ in headers]
        """For each tensor. One that only arrives has none."""
        for place in trace.places:
            self.places[place.tensor].append(place)
        _require_upright(host, headers, trace.places)
        self.aliases = _aliases(host, trace)
        """Other names for parameters that the loader fills, as a tied head has."""
        _require_reached(host, trace, self.aliases)
        self.readings = {name: host.reading(name) for name in trace.writers}
        self.parts = [self._part(tensor) for tensor in range(len(headers))]
        self.in_parameter: dict[str, list[Place]] = {name: [] for name in trace.writers}
        for place in (place for places in self.places for place in places):
            self.in_parameter[place.parameter].append(place)

    def beside_gaps(self) -> set[int]:
        """A gap is padding, or else the place of a tensor that the loader drops."""
        room = {name: math.prod(self.trace.shapes[name]) for name in self.in_parameter}
        filled = [(place.parameter, place.target) for place in self.trace.places]
        for name, window in [*filled, *self.trace.zeros]:
            room[name] -= math.prod(window.sizes)
        return {p.tensor for name in room if room[name] > 0 for p in self.in_parameter[name]}

    def _part(self, tensor: int) -> Part:
        (_, dtype, shape), places = self.headers[tensor], self.places[tensor]
        if 0 in shape or not (places or tensor in self.trace.computed):
            return Part((), dtype, "held")
        roundings = {place.casts - {dtype, torch.float32} for place in places}
        if tensor not in self.trace.computed and len(roundings) == 1:
            [rounding] = roundings
            boxes = boxes_filled_by({elements_of(place) for place in places})
            if boxes and len(rounding) <= 1:
                held = all(self.readings[place.parameter] for place in places)
                return Part(boxes, next(iter(rounding), dtype), "held" if held else "repacked")
        places.clear()
        return Part((Box((0,) * len(shape), shape),), dtype, "arrived")


def elements_of(place: Place) -> Window:
    """The same for two places that hold copies of the same elements."""
    return Window(place.source.start, tuple(sorted(place.source.runs)))


def _aliases(host: Host, trace: Trace) -> set[str]:
    names = [name for name, _ in host.model.named_parameters(remove_duplicate=False)]
    lives = {name: host.live(name) for name in {*names, *trace.shapes}}
    spans = {n: (t.data_ptr(), t.nbytes) for n, t in lives.items() if t is not None and t.numel()}
    filled = {spans.get(name) for name in trace.writers}
    return {name for name, span in spans.items() if span in filled} - trace.writers.keys()


def _require_reached(host: Host, trace: Trace, aliases: set[str]) -> None:
    """A parameter that no served tensor fills would stay stale under a proof that passes."""
    missed = [
        name
        for name in trace.parameters
        if not (name in trace.writers or name in aliases or host.may_stay(name))
    ]
    if missed:
        more = f", or {len(missed) - 1} more parameters" if len(missed) > 1 else ""
        raise Error(
            f"no tensor of the weights reaches the engine's {missed[0]}{more}; launch the engine "
            "with the weights' config"
        )


def _require_upright(host: Host, headers: Sequence[Header], places: list[Place]) -> None:
    """A trace follows a loader's faults too, and no shape shows a square matrix transposed."""
    first: dict[tuple[str, str], tuple[bool, str]] = {}
    for place in places:
        name, _, shape = headers[place.tensor]
        pairs = zip(place.source.runs, place.target.runs, strict=True)
        dims = {source.dim - len(shape): target.dim for source, target in pairs}
        if -1 not in dims or dims.get(-2, dims[-1]) == dims[-1]:
            continue
        turned, expected = dims[-1] < dims[-2], host.transposes(name)
        kind = re.sub(r"\d+\.", ".", name), re.sub(r"\d+\.", ".", place.parameter)
        usual, example = first.setdefault(kind, (turned, name))
        if turned != (usual if expected is None else expected):
            how = "transposed" if turned else "without transposing it"
            unlike = f"unlike {example}" if expected is None else "which is wrong for its kernels"
            raise Error(f"the engine's loader puts {name} into {place.parameter} {how}, {unlike}")
