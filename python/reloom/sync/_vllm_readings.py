"""Gets the values of vLLM's parameters out of the forms in which its kernels read them."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.model_loader.reload import layerwise, meta

from reloom._error import Error
from reloom.sync._direct.host import Host, Reader, Reading
from reloom.sync._vllm_mends import linear_kernel

_PLAIN = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_PLAIN_EXPERTS = ("TRITON", "BATCHED_TRITON")
_EXPERTS = ("w13_weight", "w2_weight")
_PROBE_ROWS = 256
# Every float dtype holds these integers exactly.
_BASE = 256
# Layers of one shape share one.
_ORDERS: dict[object, torch.Tensor] = {}


def heads_of(model: torch.nn.Module) -> list[str]:
    """The modules that may multiply by a table of embeddings."""
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    heads = [name for name, kind in kinds.items() if kind == "ParallelLMHead"]
    return heads or [name for name, kind in kinds.items() if kind == "VocabParallelEmbedding"]


def reading(host: Host, name: str, heads: list[str], on_cpu: bool) -> Reading | None:
    prefix, _, key = name.rpartition(".")
    layer = host.model.get_submodule(prefix)
    method = getattr(layer, "quant_method", None)
    as_is = functools.partial(host.required, name)
    if getattr(
        getattr(layer, key, None), "fill_on_reload", False
    ):  # It is cleared before it is read.
        return None
    if method is None or key in meta.SKIP_LOAD_TENSORS:
        return Reading(as_is)
    if type(method).__name__ in _PLAIN:
        return _plain_on_cpu(host, prefix, heads) if on_cpu and key == "weight" else Reading(as_is)
    inner = getattr(method, "old_quant_method", method)  # LoRA wraps the experts' method.
    if type(inner).__name__ == "UnquantizedFusedMoEMethod":
        if on_cpu:
            return _experts_on_cpu(layer, key, as_is)
        if inner.unquantized_backend.name in _PLAIN_EXPERTS:
            return Reading(as_is)
    if inner is not method and "process_weights_after_loading" not in vars(type(method)):
        raise Error(f"vLLM would not repack {name} for its kernels; launch it without LoRA")
    kernel = linear_kernel(layer)
    if not on_cpu or kernel is None or not _has_row_scales(layer):
        return None
    if type(kernel).__name__ == "ChannelWiseTorchFP8ScaledMMLinearKernel":
        weight = Reading(lambda: as_is().t())
    elif hasattr(kernel, "dnnl_handler") and _scales_each_token(kernel.config):
        scales = functools.partial(host.required, f"{prefix}.weight_scale")
        weight = Reading(None, [functools.partial(_int8_product, kernel, scales)])
    else:
        return None
    return {"weight": weight, "weight_scale": Reading(as_is), "bias": Reading(as_is)}.get(key)


def _as_loaded(layer: Any, key: str) -> Any:
    """A meta tensor, or None."""
    return layerwise.get_layerwise_info(layer).restore_metadata[0].get(key)


def _has_row_scales(layer: Any) -> bool:
    weight, scales = _as_loaded(layer, "weight"), _as_loaded(layer, "weight_scale")
    return weight is not None and scales is not None and scales.shape == (len(weight), 1)


def _plain_on_cpu(host: Host, prefix: str, heads: list[str]) -> Reading | None:
    layer, name = host.model.get_submodule(prefix), f"{prefix}.weight"
    if hasattr(layer, "_cpu_unpacked_conv_weight"):
        return None
    weight, users = host.required(name), [prefix]
    if type(layer.quant_method).__name__ == "UnquantizedEmbeddingMethod":
        tables = {head: host.live(f"{head}.weight") for head in heads}
        users = [
            h for h, t in tables.items() if t is not None and t.data_ptr() == weight.data_ptr()
        ]
    products = [
        functools.partial(_plain_product, user, _as_loaded(layer, "weight"))
        for user in map(host.model.get_submodule, users)
        # Any other multiplies by the parameter that it is given.
        if getattr(getattr(user, "cpu_linear", None), "__closure__", None)
    ]
    return Reading(functools.partial(host.required, name) if weight.numel() else None, products)


def _plain_product(layer: Any, like: torch.Tensor) -> torch.Tensor:
    return _product(lambda rows: layer.cpu_linear(rows, None, None), like.shape, like.dtype)


def _scales_each_token(config: Any) -> bool:
    """Only then does the kernel write f32."""
    return bool(config.input_symmetric and not config.is_static_input_scheme)


def _int8_product(kernel: Any, scales: Reader) -> torch.Tensor:
    """The kernel gives each code times its scale. Without VNNI, an input of 1 makes it saturate at
    two codes of -128, and one of -1 does not."""
    handler = kernel.dnnl_handler

    def multiply(rows: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(rows), handler.n, dtype=torch.float32)
        ones = torch.ones(len(rows), 1, dtype=torch.float32)
        _custom_ops.onednn_scaled_mm(handler, -rows, out, ones, None, None, None)
        return (-out / scales().view(-1)).nan_to_num(0, 0, 0).round()

    return _product(multiply, (handler.n, handler.k), torch.int8)


def _product(
    multiply: Callable[[torch.Tensor], torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """A matrix that only a kernel can read is what that makes of the identity."""
    matrix = torch.empty(shape, dtype=dtype)
    for first in range(0, shape[1], _PROBE_ROWS):
        columns = matrix[:, first : first + _PROBE_ROWS]
        rows = torch.zeros(columns.shape[1], shape[1], dtype=dtype)
        rows.diagonal(first).fill_(1)
        columns.copy_(multiply(rows).t())
    return matrix


def _experts_on_cpu(layer: Any, key: str, as_is: Reader) -> Reading | None:
    experts = layer.quant_method.moe_kernel.fused_experts
    if getattr(experts, "_use_zentorch", False):
        return None
    if key not in _EXPERTS:  # A bias, which is padded along with the weights.
        return Reading(as_is) if as_is().shape == _as_loaded(layer, key).shape else None
    shapes = tuple(tuple(_as_loaded(layer, each).shape[1:]) for each in _EXPERTS)
    kind = type(experts), shapes, as_is().dtype, as_is().shape[1:], key
    if kind not in _ORDERS:
        _ORDERS[kind] = _packing_order(experts, shapes, as_is().dtype, key)
    order, shape = _ORDERS[kind], shapes[_EXPERTS.index(key)]

    def unpacked() -> torch.Tensor:
        packed = as_is().flatten(1)
        values = torch.empty(len(packed), len(order), dtype=packed.dtype)
        for expert, out in zip(packed, values, strict=True):
            torch.index_select(expert, 0, order, out=out)
        return values.view(-1, *shape)

    return Reading(unpacked)


def _packing_order(
    experts: Any, shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype, key: str
) -> torch.Tensor:
    """Where vLLM's packer puts each of an expert's elements. It is given the digits of their
    numbers, which count from 1, since it pads with zeros."""
    shape = shapes[_EXPERTS.index(key)]
    numbers, packed = torch.arange(1, math.prod(shape) + 1), torch.tensor(0)
    for digit in range((len(numbers).bit_length() + 7) // 8):
        layer = torch.nn.Module()
        for name, each in zip(_EXPERTS, shapes, strict=True):
            zeros = torch.zeros(1, *each, dtype=dtype)
            layer.register_parameter(name, torch.nn.Parameter(zeros, requires_grad=False))
        getattr(layer, key).view(-1).copy_(numbers // _BASE**digit % _BASE)
        type(experts).process_weights_after_loading(copy.copy(experts), layer)
        packed = packed + getattr(layer, key).flatten().long() * _BASE**digit
    order = torch.zeros(len(numbers) + 1, dtype=torch.int32)
    order[packed] = torch.arange(len(packed), dtype=torch.int32)
    return order[1:]
