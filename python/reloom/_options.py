"""Turns Python arguments into the extension's."""

import os
from typing import Any, Protocol

from reloom import _core, _hub
from reloom._error import Error

StrPath = str | os.PathLike[str]
Size = int | str


class Module(Protocol):
    def named_modules(self) -> Any: ...


# A checkpoint, or a transformers model in memory.
Source = StrPath | Module


def require_model(source: object) -> None:
    if not hasattr(source, "named_modules"):
        raise Error(f"expected a path, a hub id or a model, not {type(source).__name__}")


def open_core(
    path: StrPath,
    config: StrPath | None = None,
    prefer: str | None = None,
    *,
    to_compare: bool = False,
    tolerant: bool = False,
    lora: StrPath | None = None,
    carry: bool = False,
) -> _core.Weights:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path or a hub id, not {type(path).__name__}")
    return _core.open(
        path, config, prefer or "", _hub.download, to_compare, tolerant, lora, bool(carry)
    )


def target(
    layout: str,
    dtype: str | None,
    quant: str | None,
    layer_keys: str | None,
    down_proj: str | None = None,
) -> _core.Target:
    return _core.Target(layout, dtype or "keep", quant or "", layer_keys or "", down_proj or "")


def size(value: Size) -> int:
    return _core.parse_size(str(value))


def resources(threads: int | None, max_memory: Size | None) -> _core.Resources:
    if threads is not None and threads < 1:
        raise Error(f"threads is {threads}; it must be 1 or more, or None for every core")
    return _core.Resources(threads or 0, 0 if max_memory is None else size(max_memory))
