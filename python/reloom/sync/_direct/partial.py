"""A served tensor of which only some boxes exist. A loader cuts it up as if it were whole."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from reloom.distributed._moves import Axis
from reloom.sync._direct import dispatch
from reloom.sync._direct.protocols import Box, Header
from reloom.sync._direct.windows import Frame, Window

_Held = tuple[Header, Sequence[Box], Sequence[torch.Tensor]]


def assembled(header: Header, boxes: Sequence[Box], values: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(boxes) == 1 and tuple(boxes[0].size) == tuple(header.shape):
        return values[0]
    whole = torch.empty(header.shape, dtype=header.dtype, device="meta")
    return _Partial(whole, (header, boxes, values))


class _Partial(torch.Tensor):  # type: ignore[misc, unused-ignore]
    __torch_function__: Any = torch._C._disabled_torch_function_impl
    _view: torch.Tensor
    _held: _Held

    @staticmethod
    def __new__(cls: Any, view: torch.Tensor, held: _Held) -> Any:
        """`view` is a meta view of the whole tensor."""
        self: Any = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device="cpu"
        )
        self._view, self._held = view, held
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_composite(func):
            return func.decompose(*args, **kwargs)
        # A large model has some 10^5 of these calls, and walking trees would triple their time.
        if dispatch.is_view(func):
            held, views = args[0]._held, func(args[0]._view, *args[1:], **kwargs)
            many = isinstance(views, list | tuple)
            return [cls(view, held) for view in views] if many else cls(views, held)
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], cls):
            return func(args[0], args[1]._values(), *args[2:], **kwargs)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)

    def _values(self) -> torch.Tensor:
        view, ((_, dtype, shape), boxes, values) = self._view, self._held
        if not boxes or not view.numel():
            return torch.zeros(view.shape, dtype=view.dtype, device="cpu")
        found = _find(shape, tuple(boxes), view.shape, view.stride(), view.storage_offset())
        if found and view.element_size() == dtype.itemsize:
            return found[1].view(values[found[0]]).reshape(view.shape).view(view.dtype)
        # The loader copies more than it keeps.
        whole = torch.zeros(shape, dtype=dtype, device="cpu")
        for (start, size), held in zip(boxes, values, strict=True):
            whole[tuple(slice(at, at + n) for at, n in zip(start, size, strict=True))] = held
        flat = whole.view(-1).view(view.dtype)
        return flat.as_strided(view.shape, view.stride(), view.storage_offset())


@lru_cache(maxsize=4096)
def _find(
    whole: tuple[int, ...],
    boxes: tuple[Box, ...],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
) -> tuple[int, Window] | None:
    """The box that holds a view, and where."""
    frame = Frame.dense(whole)
    axes = frame.split(map(Axis, shape, strides, strides))
    window = frame.window(offset, [each[:2] for each in axes])
    inside = ((n, window and window.within(box)) for n, box in enumerate(boxes))
    return next(((n, found) for n, found in inside if found), None)
