"""Gives raw bytes a type and a shape in torch or NumPy, without copying them."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from reloom._error import Error

Wrapper = Callable[[object, str, list[int]], Any]

_DTYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "u8": "uint8",
    "f8e4m3": "float8_e4m3fn",
}


def wrapper(framework: str) -> Wrapper:
    """Returns a function from a DLPack array of bytes, a dtype and a shape to a tensor."""
    if framework not in ("torch", "numpy"):
        raise Error(f"unknown framework {framework!r}; choose torch or numpy")
    module = require(framework, f"the result needs {framework}; install it")

    def wrap(data: object, dtype: str, shape: list[int]) -> Any:
        owner = module
        if framework == "numpy" and dtype in ("bf16", "f8e4m3"):
            owner = require(
                "ml_dtypes", f"NumPy has no {dtype}; pass dtype='f32', or pip install ml_dtypes"
            )
        return module.from_dlpack(data).view(getattr(owner, _DTYPES[dtype])).reshape(shape)

    return wrap


def require(name: str, message: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise Error(message) from error
