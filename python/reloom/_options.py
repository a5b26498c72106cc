"""Turns Python arguments into the extension's."""

import os
from collections.abc import Iterable, Set
from typing import Any, Protocol

from reloom import _core, _hub
from reloom._error import Error

StrPath = str | os.PathLike[str]
Size = int | str
Patterns = str | Iterable[str]
Patches = StrPath | Iterable[StrPath]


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
    like: StrPath | None = None,
    patch: Patches | None = None,
) -> _core.Weights:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path or a hub id, not {type(path).__name__}")
    return _core.open(
        path,
        config,
        prefer or "",
        _hub.download,
        to_compare,
        tolerant,
        lora,
        bool(carry),
        like,
        patches(patch),
    )


def patches(given: Patches | None) -> list[StrPath]:
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Set)
    listed: list[Any] = list(given) if several else [given]  # type: ignore[arg-type]
    if not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in listed):
        raise Error(f"patch is {given!r}; give a patch's path, or a list of them, oldest first")
    return listed


def refuse_patches(given: Patches | None, what: str) -> None:
    if patches(given):
        raise Error(f"patch is for opening a checkpoint's path, and does not apply to {what}")


def target(
    layout: str,
    dtype: str | None,
    quant: str | None,
    layer_keys: str | None,
    down_proj: str | None = None,
    *,
    quant_only: Patterns | None = None,
    quant_except: Patterns | None = None,
    like: _core.Weights | None = None,
) -> _core.Target:
    made = _core.Target(layout, dtype or "keep", quant or "", layer_keys or "", down_proj or "")
    made.quant_only = patterns("quant_only", quant_only)
    made.quant_except = patterns("quant_except", quant_except)
    if like is not None:
        made.set_like(like)
    return made


def patterns(name: str, given: Patterns | None) -> list[str]:
    if given is None:
        return []
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) and each for each in listed):
        raise Error(f"{name} is {given!r}; give a pattern such as '*.experts.*', or a list of them")
    # An empty selection must not pass for "everything".
    if not listed and name == "quant_only":
        raise Error("quant_only is empty; give None to quantize all that can be")
    return listed


def size(value: Size) -> int:
    return _core.parse_size(str(value))


def resources(threads: int | None, max_memory: Size | None) -> _core.Resources:
    if threads is not None and threads < 1:
        raise Error(f"threads is {threads}; it must be 1 or more, or None for every core")
    return _core.Resources(threads or 0, 0 if max_memory is None else size(max_memory))
