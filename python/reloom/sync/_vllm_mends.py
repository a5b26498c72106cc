"""Mends those of vLLM's reloads that would succeed with wrong weights.

For a layerwise reload, vLLM swaps each parameter for an empty placeholder, and keeps only what
passes through the placeholder's loader. Its GPT-OSS copies whole-layer experts, and several
models their attention sinks, straight into the placeholders, where they vanish.
Its DeepSeek-V4 sums the first layer's stream mixer after every bucket, placeholder or not.

On the CPU, its kernels read packed copies of the weights, and a reload does not pack them all.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from reloom._error import Error

Tensors = Iterable[tuple[str, torch.Tensor]]

_EXPERTS = re.compile(r"(.+\.mlp\.experts)\.((?:gate_up|down)_proj(?:_bias)?)")
_ONE_EXPERT = re.compile(r"^\d+\.\w+\.(?!base_layer\.)")
_SINKS = re.compile(r"layers\.(\d+)\.\w*attn\.(?:sinks|attention_sink_bias|attn_sink)$")


def mend_loader(worker: Any) -> None:
    model = worker.model_runner.get_model()
    if _sinks_of(model) and not isinstance(model.load_weights, _WholeLoader):
        ranks = worker.parallel_config.tensor_parallel_size
        packed = worker.model_config.quantization is not None
        model.load_weights = _WholeLoader(model, worker.rank % ranks, ranks, packed)
    for layer in model.modules():
        adapted = getattr(layer, "lora_base_layer_prefix", "") and hasattr(layer, "weight_loader")
        if adapted and not isinstance(layer.load_weights, _AdaptedExpertsLoader):
            layer.load_weights = _AdaptedExpertsLoader(layer)
    for owner in _stream_summers(model):
        if not isinstance(owner.finalize_mhc_broadcast_weights, _SumOnceLoaded):
            owner.finalize_mhc_broadcast_weights = _SumOnceLoaded(owner)


def prepare_reload(worker: Any) -> None:
    model = worker.model_runner.get_model()
    for parameter in model.parameters():
        # The reload asks each loader for its name.
        if isinstance(loader := getattr(parameter, "weight_loader", None), functools.partial):
            vars(loader).setdefault("__name__", "weight_loader")
    mend_loader(worker)
    if worker.device.type == "cpu":
        for layer in model.modules():
            method = getattr(layer, "quant_method", None)
            if hasattr(layer, "w13_weight") and getattr(method, "moe_kernel", None):
                _ExpertPacker.install(method)
            elif hasattr(kernel := linear_kernel(layer), "dnnl_handler"):
                _Int8Packer.install(kernel, layer, worker.model_config.dtype)


def finish_reload(worker: Any) -> None:
    model = worker.model_runner.get_model()
    for owner in _stream_summers(model):
        owner.finalize_mhc_broadcast_weights()
    configs = worker.model_config.hf_config, worker.model_config.hf_text_config
    if worker.device.type != "cpu" or not any(
        getattr(config, "tie_word_embeddings", False) for config in configs
    ):
        return
    # No tensor is loaded into a tied head, so nothing renews its packed copy.
    for name, head in model.named_modules(remove_duplicate=False):
        # Only the last pipeline stage has a method.
        if name.endswith("lm_head") and hasattr(head, "quant_method"):
            head.quant_method.process_weights_after_loading(head)


def linear_kernel(layer: Any) -> Any:
    """What multiplies by a quantized linear layer's weights, or None."""
    owner = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    return getattr(owner, "kernel", None) or getattr(owner, "fp8_linear", None)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """vLLM sets it for its first load, and not for a reload."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _sinks_of(model: Any) -> dict[str, Any]:
    """By their layer's number."""
    named = model.named_parameters()
    return {found[1]: sinks for name, sinks in named if (found := _SINKS.search(name))}


def _stream_summers(model: Any) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "finalize_mhc_broadcast_weights")]


class _SumOnceLoaded:
    """Copying a placeholder's sum would fail the update."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._sum = owner, owner.finalize_mhc_broadcast_weights

    def __call__(self) -> None:
        mixers = (each for name, each in self._owner.named_parameters() if "hc_attn_fn" in name)
        if not any(mixer.is_meta for mixer in mixers):
            self._sum()


class _AdaptedExpertsLoader:
    """With LoRA enabled, vLLM drops the experts unless they have PEFT's names."""

    def __init__(self, layer: Any) -> None:
        self._load, self._renamed = layer.load_weights, rf"\g<0>{layer.lora_base_layer_prefix}"

    def __call__(self, weights: Tensors) -> Any:
        return self._load((_ONE_EXPERT.sub(self._renamed, name), each) for name, each in weights)


class _ExpertPacker:
    """Packs a layer's experts after a reload, unless vLLM has done so."""

    @classmethod
    def install(cls, method: Any) -> None:
        # Others may wrap it in turn, and two of these would pack twice.
        if "_reloom_packer" not in vars(method):
            method.process_weights_after_loading = method._reloom_packer = cls(method)

    def __init__(self, method: Any) -> None:
        self._method, self._process = method, method.process_weights_after_loading
        self._experts = method.moe_kernel.fused_experts
        self._pack, self._packed = self._experts.process_weights_after_loading, False
        self._experts.process_weights_after_loading = self._pack_and_note

    def __call__(self, layer: Any) -> None:
        self._packed = False
        self._process(layer)
        # A new kernel has packed its own.
        if not self._packed and self._method.moe_kernel.fused_experts is self._experts:
            self._pack(layer)

    def _pack_and_note(self, layer: Any) -> None:
        self._pack(layer)
        self._packed = True


class _Int8Packer:
    """oneDNN's packed copy takes torch's default dtype for its output, and points to scales that a
    reload would free."""

    @classmethod
    def install(cls, kernel: Any, layer: Any, dtype: torch.dtype) -> None:
        if not isinstance(kernel.process_weights_after_loading, cls):
            kernel.process_weights_after_loading = cls(kernel, layer.weight_scale, dtype)

    def __init__(self, kernel: Any, scales: torch.Tensor, dtype: torch.dtype) -> None:
        self._process = kernel.process_weights_after_loading
        self._scales, self._dtype = scales, dtype

    def __call__(self, layer: Any) -> None:
        with default_dtype(self._dtype):
            self._process(layer)
        self._scales.data = layer.weight_scale.data


class _WholeLoader:
    def __init__(self, model: Any, tp_rank: int, tp_size: int, packed: bool) -> None:
        self._load, self._packed = model.load_weights, packed
        self._tp_rank, self._tp_size = tp_rank, tp_size
        # The parameters that kernels read, which vLLM puts back at the end of every reload.
        self._sinks = _sinks_of(model)
        if any(sinks.is_meta for sinks in self._sinks.values()):
            raise Error("another client's update is still open; finish it, or restart the server")
        # Or vLLM would wrap this again to learn what was loaded.
        self._tracks_loads = getattr(self._load, "_tracks_loads", False)

    def __call__(self, weights: Tensors) -> Any:
        return self._load(self._rerouted(weights))

    def _rerouted(self, weights: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            found = None if "mtp" in name.split(".") else _SINKS.search(name)
            if found and found[1] in self._sinks:
                own = tensor.chunk(self._tp_size)[self._tp_rank]
                self._sinks[found[1]].data[: len(own)].copy_(own)  # Some kernels pad the heads.
            # MXFP4 experts, and single ones, do pass through the loaders.
            if not self._packed and (match := _EXPERTS.fullmatch(name)):
                for index, expert in enumerate(tensor):
                    yield f"{match[1]}.{index}.{match[2]}", expert
            else:
                yield name, tensor
