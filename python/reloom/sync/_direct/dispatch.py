"""What tracing and feeding need to know of torch's operators."""

from functools import cache
from typing import Any

import torch


@cache
def is_composite(operator: Any) -> bool:
    """torch takes these apart before Python sees them, except in inference mode."""
    return bool(
        operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    )


@cache
def is_view(operator: Any) -> bool:
    return bool(operator.is_view or operator is torch.ops.aten._unsafe_view.default)


def written_by(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    arguments = operator._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    return tensors_in(written)


def tensors_in(values: Any) -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
