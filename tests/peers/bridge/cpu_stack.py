"""Imports Megatron-Bridge and Megatron-LM's trainer on a machine with no GPU.

Import this first. Configs, specs, loading, saving and name mapping stay their own.
"""

import contextlib
import gc
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch
import torch_kernels

_ENGINE = "transformer_engine.pytorch"
_LAYERS = (
    "RMSNorm",
    "LayerNorm",
    "Linear",
    "LayerNormLinear",
    "GroupedLinear",
    "DotProductAttention",
)
_WORKING = {
    "transformer_engine.__version__": "2.12.0",
    **{f"{_ENGINE}.{name}": getattr(torch_kernels, name) for name in _LAYERS},
    f"{_ENGINE}.attention._SplitAlongDim": torch_kernels.SplitAlongDim,
    f"{_ENGINE}.cpu_offload.get_cpu_offload_context": lambda *_, **__: (
        contextlib.nullcontext(),
        None,
    ),
    f"{_ENGINE}.fp8.FP8GlobalStateManager": mock.Mock(is_fp8_enabled=bool, is_fp8_calibration=bool),
    f"{_ENGINE}.ops.BatchedLinear": None,  # Megatron then multiplies the groups itself.
    "mamba_ssm.ops.triton.layernorm_gated.RMSNorm": torch_kernels.GatedRMSNorm,
    "mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined": torch_kernels.mamba_scan,
}
# Megatron multiplies in torch if it misses these.
_MISSING = (f"{_ENGINE}.cpp_extensions",)


class _Blank(type):
    """A class that can be subclassed, and whose members can be named."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock(name=name)


class _Empty(types.ModuleType):
    """It has whatever is asked for. What is not in _WORKING does nothing."""

    def __getattr__(self, name):
        path = f"{self.__name__}.{name}"
        if path in _WORKING:
            return _WORKING[path]
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _Blank(name, (), {}) if name[0].isupper() else _Empty(path))
        return getattr(self, name)

    def __call__(self, *args, **options):
        return mock.MagicMock(name=self.__name__)


class _EmptyModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, *packages):
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(self._prefixes) and name not in _MISSING:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        pass


def _import_bridge():
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    # transformers has to look for mamba_ssm and miss it, or its references would use the stand-in.
    kernels = _EmptyModules("mamba_ssm")
    sys.meta_path[:0] = [_EmptyModules("transformer_engine", "transformer_engine_torch"), kernels]
    importlib.import_module("judges.megatron_cpu")
    importlib.import_module("megatron.core.ssm.mamba_mixer")
    sys.meta_path.remove(kernels)
    for name in [name for name in sys.modules if name.partition(".")[0] == "mamba_ssm"]:
        del sys.modules[name]
    # Megatron has to miss ModelOpt too, which Bridge cannot do without.
    importlib.import_module("megatron.training.training")
    sys.meta_path.insert(0, _EmptyModules("modelopt", "megatron.bridge.diffusion"))
    for name in (
        "model_load_save",
        "checkpointing",
        "post_training.checkpointing",
        "mlm_compat.model",
    ):
        importlib.import_module(f"megatron.bridge.training.{name}")
    importlib.import_module("megatron.core.resharding")
    gc.freeze()  # Bridge collects at every load and save, and each rank would copy every page.


_import_bridge()
assert not torch.distributed.is_initialized(), "ranks are forked from this process"
