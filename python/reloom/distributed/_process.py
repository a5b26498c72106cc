"""Finds what else in this process has to do with a model's tensors. A tensor does not know which
modules and optimizers hold it."""

import gc
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from reloom import _core

_SAMPLED_VALUES = 64


def instances(*class_names: str) -> list[Any]:
    """Every object of a class with one of these names, or of a subclass."""
    objects = gc.get_objects()
    # After gc.freeze(), which engines and some trainers call, older objects are not listed.
    if not any(each is torch.nn.Module for each in objects):
        gc.collect()
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return _core.of_classes(
        objects, lambda kind: any(base.__name__ in class_names for base in kind.__mro__)
    )


def named(chunks: Iterable[Any]) -> list[tuple[str, torch.Tensor]]:
    """The weights in those chunks that are dicts."""
    return [
        (name, value)
        for chunk in chunks
        if isinstance(chunk, Mapping)
        for name, value in chunk.items()
        if isinstance(value, torch.Tensor) and "_extra_state" not in str(name)
    ]


def values_of(tensor: Any) -> Any:
    """The plain tensor inside a DTensor, or inside Transformer Engine's GroupedTensor."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    grouped = getattr(tensor, "rowwise_data", None)
    if grouped is not None and getattr(tensor, "quantizer", None) is None:
        return grouped.view(tensor.shape)
    return tensor


def storage_of(tensor: Any) -> StorageWeakRef | None:
    """Equal for the views of one storage, wherever its bytes are. It keeps no memory alive."""
    without = torch.nn.parameter.is_lazy(tensor) or hasattr(tensor, "local_shards")
    if without or tensor.layout != torch.strided:
        return None
    return StorageWeakRef(values_of(tensor).untyped_storage())


def is_offloaded(tensor: Any) -> bool:
    """Trainers offload a tensor by shrinking its storage, and leave its shape as it was."""
    return bool(tensor.numel() and tensor.untyped_storage().nbytes() == 0)


def sample(tensors: Iterable[torch.Tensor]) -> bytes:
    """A few values of each, which change with a step. It skips those that cannot be read."""
    flat = [t.detach().reshape(-1) for t in map(values_of, tensors) if _is_readable(t)]
    taken = [each[:: len(each) // _SAMPLED_VALUES + 1].float() for each in flat]
    # One transfer from each device.
    devices = dict.fromkeys(each.device for each in taken)
    joined = (torch.cat([each for each in taken if each.device == device]) for device in devices)
    return b"".join(bytes(each.view(torch.uint8).tolist()) for each in joined)


def equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """In the narrower of their dtypes. False if either cannot be read."""
    first, second = values_of(first), values_of(second)
    if not (_is_readable(first) and _is_readable(second)):
        return False
    dtype = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    return bool(first.detach().to(dtype).equal(second.detach().to(first.device, dtype)))


def _is_readable(values: torch.Tensor) -> bool:
    plain = type(values) in (torch.Tensor, torch.nn.Parameter) and values.is_floating_point()
    return plain and not values.is_meta and not is_offloaded(values)
