"""Runs an engine's loader on tensors without values, and notes where it copies each element.

Nothing that existed before is written to. Views, copies, casts and joins are followed; any other
use of a tensor's values makes it `computed`.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from reloom.distributed._kernels import DTYPES
from reloom.distributed._moves import Axis
from reloom.sync._direct import dispatch
from reloom.sync._direct.protocols import Header
from reloom.sync._direct.windows import Frame, Window

Tensors = Iterable[tuple[str, torch.Tensor]]

_ATEN = torch.ops.aten
_WEIGHTS = set(DTYPES.values())


class Place(NamedTuple):
    """Elements of a served tensor, and the parameter's that hold them, in the same order."""

    tensor: int
    source: Window
    parameter: str
    target: Window
    casts: frozenset[torch.dtype]


@dataclass
class Trace:
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the parameters, as the loader sees them."""
    parameters: list[str] = field(default_factory=list)
    """Those of them that are neither buffers nor empty."""
    places: list[Place] = field(default_factory=list)
    zeros: list[tuple[str, Window]] = field(default_factory=list)
    """What the loader clears in the parameters."""
    computed: set[int] = field(default_factory=set)
    writers: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """For each parameter, the tensors on whose arrival the loader writes to it."""


def trace(
    headers: Sequence[Header], parameters: Tensors, load: Callable[[Tensors], object]
) -> Trace:
    """`parameters` may be real or meta, and a name may stand for several that have one shape."""
    tracer = _Tracer(parameters)
    served = [torch.empty(shape, dtype=dtype, device="meta") for _, dtype, shape in headers]
    for number, tensor in enumerate(served):
        tracer.origins[_key(tensor)] = _Origin(tensor, number)

    def one_by_one() -> Iterator[tuple[str, torch.Tensor]]:
        for tracer.current, header in enumerate(headers):
            yield header.name, served[tracer.current]

    with torch.no_grad(), tracer:
        load(one_by_one())
    return tracer.finish()


@contextlib.contextmanager
def attributes_restored(model: torch.nn.Module) -> Iterator[None]:
    """Undoes every assignment to a module's attribute, parameter or buffer."""
    tables: list[Any] = [
        table
        for module in model.modules()
        for table in (
            vars(module),
            module._parameters,
            module._buffers,
            module._non_persistent_buffers_set,
        )
    ]
    copies = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)


class _Origin(NamedTuple):
    """A dense meta tensor that is served, or else joins views of other origins, or else is 0."""

    whole: torch.Tensor
    served: int | None = None
    joined: tuple[tuple[torch.Tensor, "_Origin"], ...] = ()
    dim: int = 0

    def tensors(self) -> set[int]:
        own = set() if self.served is None else {self.served}
        return own.union(*(origin.tensors() for _, origin in self.joined))


class _Copy(NamedTuple):
    source_start: int
    target_start: int
    axes: list[Axis]
    casts: frozenset[torch.dtype]


class _Untraceable(Exception):
    pass


class _Tracer(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    def __init__(self, parameters: Tensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.origins: dict[int, _Origin] = {}
        self.current = 0
        self._trace = Trace()
        self._parameters: dict[int, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, parameter in parameters:
            self._parameters[_key(parameter)].append((name, parameter))
            self._trace.shapes.setdefault(name, tuple(parameter.shape))
            if isinstance(parameter, torch.nn.Parameter) and parameter.numel():
                self._trace.parameters.append(name)
        self._temporaries: set[int] = set()
        # By parameter, and by the expert or row if it is one, so that few are compared.
        self._written: dict[str, dict[int | None, dict[Window, Place | None]]] = defaultdict(dict)

    def finish(self) -> Trace:
        for name, rows in self._written.items():
            for window, place in (each for row in rows.values() for each in row.items()):
                if place is None:
                    self._trace.zeros.append((name, window))
                else:
                    self._trace.places.append(place)
        return self._trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if dispatch.is_view(func):
            return func(*args, **kwargs)
        given = dispatch.tensors_in((args, kwargs))
        valueless = any(tensor.is_meta for tensor in given)
        if written := dispatch.written_by(func, args, kwargs):
            if not valueless and all(_key(each) in self._temporaries for each in written):
                return func(*args, **kwargs)
            self._write(func, args, written, given)
            return written[0] if func._schema.returns else None
        if valueless:
            return self._derive(func, args, kwargs, given)
        made = func(*args, **kwargs)
        self._temporaries.update(map(_key, dispatch.tensors_in(made)))
        return made

    def _derive(self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        origins = [self.origins.get(_key(each)) for each in given]
        if func in (_ATEN._local_scalar_dense.default, _ATEN.equal.default):
            self._compute(given)
            # What loaders ask is mostly whether a value is wrong.
            answer = torch.tensor(given[0].dtype != torch.bool, device="cpu").to(given[0].dtype)
            return func is _ATEN.equal.default or answer.item()
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        made = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        copies = func in (_ATEN.clone.default, _ATEN._to_copy.default, _ATEN.cat.default)
        joined = tuple((view, of) for view, of in zip(given, origins, strict=True) if of)
        if func is _ATEN.zeros_like.default:
            self.origins[_key(made)] = _Origin(made)
        elif copies and len(joined) == len(given) and all(t.dim() == made.dim() for t in given):
            made = made.contiguous()
            dim = args[1] % made.dim() if len(args) > 1 else 0
            self.origins[_key(made)] = _Origin(made, None, joined, dim)
        else:
            self._compute(given)
        return made

    def _write(
        self, func: Any, args: Any, written: list[torch.Tensor], given: list[torch.Tensor]
    ) -> None:
        copies = func is _ATEN.copy_.default
        clears = func is _ATEN.zero_.default or (func is _ATEN.fill_.Scalar and args[1] == 0)
        for target in written:
            if not target.numel():
                continue
            if found := self._parameter_of(target):
                origin = self.origins.get(_key(args[1])) if copies else None
                clears |= origin is not None and not origin.tensors()
                self._trace.writers[found[0]].add(self.current)
                if origin and not clears:
                    with contextlib.suppress(_Untraceable):
                        self._copy(*found, target, args[1], origin)
                        continue
                window = _window_in(found[1], target)
                self._overwrite(found[0], window)
                if clears and window:
                    self._note(found[0], window, None)
            elif origin := self.origins.get(_key(target)):
                if clears and target.numel() == origin.whole.numel():
                    self.origins[_key(target)] = _Origin(origin.whole)
                    continue
                self._compute([target])
                self.origins[_key(target)] = origin._replace(whole=origin.whole.view(-1)[:0])
            self._compute(given)

    def _copy(
        self,
        name: str,
        parameter: torch.Tensor,
        target: torch.Tensor,
        source: torch.Tensor,
        origin: _Origin,
    ) -> None:
        source = source.expand(target.shape)
        axes = list(map(Axis, target.shape, source.stride(), target.stride()))
        start = int(target.storage_offset() - parameter.storage_offset())
        copy = _Copy(int(source.storage_offset()), start, axes, _cast(source.dtype, target.dtype))
        _require_same_bytes(target.dtype, parameter.dtype)
        frame = Frame(tuple(parameter.shape), parameter.stride())
        for place in list(_places(copy, source.dtype, origin, name, frame)):
            self._overwrite(name, place.target, place)
            self._note(name, place.target, place)

    def _note(self, name: str, window: Window, place: Place | None) -> None:
        self._written[name].setdefault(_row_of(window), {})[window] = place

    def _overwrite(self, name: str, window: Window | None, by: Place | None = None) -> None:
        """With no window, all of the parameter."""
        rows, row = self._written[name], window and _row_of(window)
        for earlier in rows.values() if row is None else [rows.get(None, {}), rows.get(row, {})]:
            for met in [each for each in earlier if window is None or window.meets(each)]:
                if (place := earlier.pop(met)) and place != by:
                    # Which of two stays may depend on the order in which they come.
                    self._trace.computed |= {place.tensor, (by or place).tensor}

    def _compute(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if origin := self.origins.get(_key(tensor)):
                self._trace.computed |= origin.tensors()

    def _parameter_of(self, view: torch.Tensor) -> tuple[str, torch.Tensor] | None:
        """Several may share a buffer."""
        at = view.storage_offset() * view.element_size()
        for name, parameter in self._parameters.get(_key(view), ()):
            sides = zip(parameter.shape, parameter.stride(), strict=True)
            first, last = parameter.storage_offset(), sum((n - 1) * step for n, step in sides)
            if 0 <= at // parameter.element_size() - first <= last:
                return name, parameter
        return None


def _places(
    copy: _Copy, dtype: torch.dtype, origin: _Origin, name: str, frame: Frame
) -> Iterator[Place]:
    """Follows a copy out of a view of `origin`, which has `dtype`, back to the served tensors."""
    _require_same_bytes(dtype, origin.whole.dtype)
    own = Frame.dense(origin.whole.shape)
    axes = own.split(copy.axes)
    if origin.served is not None:
        axes = _swapped(frame.split(_swapped(axes)))
    source = own.window(copy.source_start, [(a.size, a.source_step) for a in axes])
    if source is None or not origin.whole.numel() or not origin.tensors():
        raise _Untraceable
    if origin.served is not None:
        target = frame.window(copy.target_start, [(a.size, a.target_step) for a in axes])
        if target is None:
            raise _Untraceable
        yield Place(origin.served, source, name, target, copy.casts)
        return
    first = 0
    for view, parent in origin.joined:
        window, skipped = source, 0
        if len(origin.joined) > 1:
            window, skipped = _clipped(source, axes, origin.dim, first, view.shape[origin.dim])
            first += view.shape[origin.dim]
        if all(window.sizes):
            offset, steps = window.flat(view.stride())
            inner = _Copy(
                int(view.storage_offset()) + offset,
                copy.target_start + skipped,
                list(map(Axis, window.sizes, steps, (a.target_step for a in axes))),
                copy.casts | _cast(view.dtype, origin.whole.dtype),
            )
            yield from _places(inner, view.dtype, parent, name, frame)


def _clipped(
    window: Window, axes: list[Axis], dim: int, first: int, size: int
) -> tuple[Window, int]:
    """The part in one of the views that are joined, and how far into the target that begins."""
    along = [n for n, run in enumerate(window.runs) if run.dim == dim]
    if len(along) != 1 or window.runs[along[0]].step != 1:
        raise _Untraceable
    start, runs, [n] = list(window.start), list(window.runs), along
    skipped = max(first - start[dim], 0)
    start[dim] += skipped - first
    runs[n] = runs[n]._replace(size=max(min(runs[n].size - skipped, size - start[dim]), 0))
    return Window(tuple(start), tuple(runs)), skipped * axes[n].target_step


def _window_in(parameter: torch.Tensor, view: torch.Tensor) -> Window | None:
    if view.element_size() != parameter.element_size():
        return None
    frame = Frame(tuple(parameter.shape), parameter.stride())
    axes = frame.split(map(Axis, view.shape, view.stride(), view.stride()))
    offset = int(view.storage_offset() - parameter.storage_offset())
    return frame.window(offset, [(axis.size, axis.source_step) for axis in axes])


def _row_of(window: Window) -> int | None:
    return window.start[0] if window.start and all(run.dim for run in window.runs) else None


def _swapped(axes: list[Axis]) -> list[Axis]:
    return [Axis(size, target, source) for size, source, target in axes]


def _cast(source: torch.dtype, target: torch.dtype) -> frozenset[torch.dtype]:
    if source != target and not {source, target} <= _WEIGHTS:
        raise _Untraceable
    return frozenset({target} - {source})


def _require_same_bytes(view: torch.dtype, whole: torch.dtype) -> None:
    """Only dtypes that are digested as bytes may stand for each other."""
    if view != whole and (view.itemsize != whole.itemsize or {view, whole} & _WEIGHTS):
        raise _Untraceable


def _key(tensor: torch.Tensor) -> int:
    """The same for all views of a tensor, even a meta one."""
    return int(tensor.untyped_storage()._cdata)
