"""Expert matrices that stay in their files: products with them, and slices of them."""

from collections.abc import Sequence
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom._weights import Weights
from reloom.torch._indexing import Picks, narrow

# Each expert, and how many of the next vectors go to it.
Counts = Sequence[tuple[int, int]]

_FROZEN = 'packed experts are frozen; edit a clone(), use a hook, or load with experts="decoded"'
_EDITORS = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ipow")}
_DECODED = (torch.bfloat16, torch.float16, torch.float32)


def _resources() -> _core.Resources:
    return _core.Resources(torch.get_num_threads(), 0)


class ExpertStore:
    """A checkpoint's experts, mapped. A projection is "gate", "up", "gate_up" or "down"."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.core = _core.ExpertStore(weights._core)

    def __deepcopy__(self, memo: object) -> "ExpertStore":
        return self  # Nothing can change it.

    def __reduce__(self) -> Any:
        raise Error("packed experts cannot be pickled; save the model with reloom.convert")

    def project(self, layer: int, name: str, counts: Counts, vectors: torch.Tensor) -> torch.Tensor:
        """From [vector, in] to [way, vector, out], where "gate_up" has two ways."""
        return _Product.apply(vectors, self.core, layer, name, counts, False)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """It is linear and its matrix is frozen, so it saves nothing, and its gradient is itself with
    the matrix transposed."""

    @staticmethod
    def forward(
        vectors: torch.Tensor,
        store: _core.ExpertStore,
        layer: int,
        name: str,
        counts: Counts,
        transposed: bool,
    ) -> torch.Tensor:
        rows, columns = store.size(layer, name)
        total = sum(count for _, count in counts)
        shape = (total, columns) if transposed else (1 + (name == "gate_up"), total, rows)
        out = torch.empty(shape, dtype=torch.float32, device="cpu")
        if total:
            wide = vectors.detach().to("cpu", torch.float32).contiguous()
            store.apply(layer, name, counts, transposed, wide, out, _resources())
        return out.to(vectors.device, vectors.dtype)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        context.matrix, context.transposed = inputs[1:-1], inputs[-1]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Product.apply(gradient, *context.matrix, not context.transposed), *[None] * 5

    @staticmethod
    def jvp(context: Any, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        return _Product.apply(tangent, *context.matrix, context.transposed)


def _refuse_edits(function: Any, args: Any, kwargs: Any, kind: type) -> None:
    """An edit would land in a copy, and be lost."""
    name = getattr(function, "__name__", "")
    edits = name in _EDITORS or (name.endswith("_") and not name.endswith("__"))
    first = kwargs.get("tensor", args[0] if args else None)
    target = kwargs.get("out", first if edits and name != "requires_grad_" else None)
    if isinstance(target, kind):
        raise Error(_FROZEN)


class _Slice(torch.Tensor):  # type: ignore[misc]
    """Decoded values. It and its views refuse edits; whatever else is made from it is plain."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        _refuse_edits(function, args, kwargs or {}, cls)
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            is_view = (
                type(result) is torch.Tensor
                and args
                and isinstance(args[0], cls)
                and torch._C._is_alias_of(result, args[0])
            )
            return result.as_subclass(cls) if is_view else result


class PackedTensor:
    """Stands for a tensor of expert weights. Indexing decodes what it selects into a read-only
    CPU tensor. Torch functions and `decode()` take the whole."""

    requires_grad = False
    device = torch.device("cpu")

    def __init__(
        self,
        store: ExpertStore,
        layer: int,
        name: str,
        experts: int | range,
        dtype: torch.dtype,
        *,
        interleaved: bool = False,
        transposed: bool = False,
    ) -> None:
        self.dtype = dtype
        self._store, self._layer, self._name = store, layer, name
        self._experts, self._interleaved, self._transposed = experts, interleaved, transposed
        self._rows, columns = store.core.size(layer, name)
        matrix = [self._rows * (1 + (name == "gate_up")), columns][:: -1 if transposed else 1]
        self.shape = torch.Size(matrix if isinstance(experts, int) else [len(experts), *matrix])
        self.ndim = len(self.shape)

    def __repr__(self) -> str:
        return f"PackedTensor(shape={list(self.shape)}, dtype={self.dtype})"

    def __len__(self) -> int:
        return int(self.shape[0])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return int(self.shape.numel())

    def decode(self) -> torch.Tensor:
        return self[...].as_subclass(torch.Tensor)

    def __getitem__(self, key: Any) -> torch.Tensor:
        picks, rest = narrow(self.shape, key)
        if isinstance(self._experts, int):
            return self._read([self._experts], *picks)[0][rest].as_subclass(_Slice)
        return self._read(*picks)[rest].as_subclass(_Slice)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise Error(_FROZEN)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        _refuse_edits(function, args, kwargs, cls)
        return function(*_decoded(args), **{key: _decoded(value) for key, value in kwargs.items()})

    def __matmul__(self, other: Any) -> torch.Tensor:
        return torch.matmul(self, other)

    def _read(self, experts: Picks, first: Picks, second: Picks) -> torch.Tensor:
        """Decodes the box around the picks, of the gate or the up alone where that is enough."""
        rows, columns = (second, first) if self._transposed else (first, second)
        if not (experts and rows and columns):
            shape = (len(experts), len(first), len(second))
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        name, span, places = self._locate(rows)
        width = range(min(columns), max(columns) + 1)
        kept = [places, [column - width.start for column in columns]]
        sizes = [len(span) * (1 + (name == "gate_up")), len(width)]
        if self._transposed:
            kept.reverse()
            sizes.reverse()
        dtype = self.dtype if self.dtype in _DECODED else torch.float32
        box = torch.empty((len(experts), *sizes), dtype=dtype, device="cpu")
        self._store.core.decode(
            self._layer,
            name,
            list(experts),
            (span.start, len(span)),
            (width.start, len(width)),
            self._interleaved,
            self._transposed,
            str(dtype).removeprefix("torch."),
            box.view(-1).view(torch.uint8),
            _resources(),
        )
        for axis, (indices, size) in enumerate(zip(kept, sizes, strict=True), 1):
            if indices != list(range(size)):
                box = box.index_select(axis, torch.tensor(indices, device="cpu"))
        return box.to(self.dtype)

    def _locate(self, picks: Picks) -> tuple[str, range, list[int]]:
        """The projection and its rows that hold these joined rows, and where each lands."""
        if self._name == "gate_up" and self._interleaved:
            pairs = [(pick % 2, pick // 2) for pick in picks]
        else:
            pairs = [divmod(pick, self._rows) for pick in picks]
        ways, rows = (set(each) for each in zip(*pairs, strict=True))
        span = range(min(rows), max(rows) + 1)
        if len(ways) == 1:
            name = ("gate", "up")[ways.pop()] if self._name == "gate_up" else self._name
            return name, span, [row - span.start for _, row in pairs]
        way_step, row_step = (1, 2) if self._interleaved else (len(span), 1)
        places = [way * way_step + (row - span.start) * row_step for way, row in pairs]
        return self._name, span, places


def _decoded(value: Any) -> Any:
    if isinstance(value, PackedTensor):
        return value.decode()
    return type(value)(map(_decoded, value)) if type(value) in (list, tuple) else value


class Frozen(torch.nn.Module):  # type: ignore[misc]
    """A module over a layer of a store."""

    def __init__(self, store: ExpertStore, layer: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._store, self._layer = store, layer
        # So that slices follow `model.to(dtype)`.
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)


class PackedLinear(Frozen):
    """One expert's gate, up or down, in place of a `torch.nn.Linear`."""

    def __init__(
        self,
        store: ExpertStore,
        layer: int,
        expert: int,
        name: str,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(store, layer, dtype)
        self._expert, self._name = expert, name
        self.out_features, self.in_features = store.core.size(layer, name)
        self.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)

    @property
    def weight(self) -> PackedTensor:
        return PackedTensor(self._store, self._layer, self._name, self._expert, self._like.dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        vectors = inputs.flatten(end_dim=-2) if inputs.ndim > 1 else inputs[None]
        counts = [(self._expert, len(vectors))]
        out = self._store.project(self._layer, self._name, counts, vectors)
        out = out.view(*inputs.shape[:-1], self.out_features)
        return out.clone() if self.bias is None else out + self.bias
