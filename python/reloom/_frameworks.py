"""Gives raw bytes a type and a shape in torch or NumPy, without copying them."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from reloom import _core
from reloom._error import Error

Wrapper = Callable[[object, str, list[int]], Any]


def wrapper(framework: str) -> Wrapper:
    """Returns a function from a DLPack array of bytes, a dtype and a shape to a tensor."""
    if framework not in ("torch", "numpy"):
        raise Error(f"unknown framework {framework!r}; choose torch or numpy")
    module = require(framework, f"the result needs {framework}; install it")
    on_cpu = {"device": "cpu"} if framework == "torch" else {}

    def wrap(data: object, dtype: str, shape: list[int]) -> Any:
        owner, name = module, _core.torch_name(dtype)
        if framework == "numpy" and name == "bool":
            name = "bool_"
        elif framework == "numpy" and name.startswith(("bfloat", "float8")):
            remedy = "pass dtype='f32', or pip install ml_dtypes"
            owner = require("ml_dtypes", f"NumPy has no {dtype}; {remedy}")
        if not hasattr(owner, name):
            raise Error(f"{framework} has no dtype for {dtype}")
        if 0 in shape:
            return module.empty(shape, dtype=getattr(owner, name), **on_cpu)
        return module.from_dlpack(data).view(getattr(owner, name)).reshape(shape)

    return wrap


def require(name: str, message: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise Error(message) from error
