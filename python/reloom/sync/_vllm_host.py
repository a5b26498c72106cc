"""A worker of vLLM's, driven through its own reload."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise, meta

from reloom.sync import _vllm_mends, _vllm_readings
from reloom.sync._direct.host import Host, Reading, Watch
from reloom.sync._direct.tracing import Tensors

# Later releases choose between the layerwise reload and one in place.
_HAS_MODES = hasattr(reload, "start_reload")


class VLLMHost(Host):
    def __init__(self, worker: Any) -> None:
        super().__init__(worker.model_runner.get_model(), worker.model_config.hf_config.model_type)
        self._worker = worker
        self._unwatch = contextlib.ExitStack()
        self._heads = _vllm_readings.heads_of(self.model)

    def load_weights(self, tensors: Tensors) -> None:
        with self._as_at_launch():
            super().load_weights(tensors)

    @contextlib.contextmanager
    def traceable(self) -> Iterator[Tensors]:
        for layer in self.model.modules():
            _put_back(layer)
        _vllm_mends.mend_loader(self._worker)
        # A mend writes to some of these, as well as to their placeholders.
        live = dict(self.model.named_parameters())
        for layer in self.model.modules():
            _make_placeholders(layer)
        tensors = dict([*self.model.named_parameters(), *self.model.named_buffers()])
        twins = [(name, each.data) for name, each in live.items() if name in tensors]
        yield [*tensors.items(), *(each for each in twins if each[1].dim() == 1)]

    def live(self, name: str) -> torch.Tensor | None:
        module, _, key = name.rpartition(".")
        put_aside = layerwise.get_layerwise_info(self.model.get_submodule(module)).kernel_tensors
        if put_aside is None:
            return super().live(name)
        tensor = (put_aside[0] | put_aside[1]).get(key)
        return None if tensor is None else tensor.detach()

    def reading(self, name: str) -> Reading | None:
        return _vllm_readings.reading(self, name, self._heads, self._worker.device.type == "cpu")

    def begin_reload(self, watch: Watch) -> None:
        self.abandon_reload()
        _vllm_mends.prepare_reload(self._worker)
        self._watch(watch)
        with self._as_at_launch():
            (reload.start_reload if _HAS_MODES else reload.initialize_layerwise_reload)(self.model)

    def end_reload(self) -> None:
        worker, runner = self._worker, self._worker.model_runner
        with self._as_at_launch():
            with self._unwatch:
                if _HAS_MODES:
                    reload.finish_reload(self.model, worker.model_config, worker.device)
                else:
                    reload.finalize_layerwise_reload(self.model, worker.model_config)
            _vllm_mends.finish_reload(worker)
        # What vLLM does after a reload of its own, under its later name or its earlier one.
        (getattr(runner, "on_target_weights_replaced", None) or runner.reset_lora_state)()
        runner.reset_encoder_cache()
        runner.reset_mm_cache()

    def abandon_reload(self) -> None:
        """vLLM would count what it has buffered towards the next reload."""
        self.unwatch()
        for layer in self.model.modules():
            _put_back(layer)
            layerwise.get_layerwise_info(layer).reset()

    def observe(self, watch: Watch, observed: Callable[[Tensors], Tensors]) -> None:
        """Until `unwatch`, for a reload that vLLM runs itself."""
        self._watch(watch)
        load: Any = self.model.load_weights
        load_observed = functools.wraps(load)(lambda weights: load(observed(weights)))
        self._unwatch.enter_context(_replaced(self.model, "load_weights", load_observed))

    def unwatch(self) -> None:
        self._unwatch.close()

    def _watch(self, watch: Watch) -> None:
        def process_watched(process: Callable[[Any], None], layer: torch.nn.Module) -> None:
            with watch(layer):
                process(layer)

        methods = (getattr(layer, "quant_method", None) for layer in self.model.modules())
        for method in {id(each): each for each in methods if each is not None}.values():
            watched = functools.partial(process_watched, method.process_weights_after_loading)
            self._unwatch.enter_context(_replaced(method, "process_weights_after_loading", watched))

    @contextlib.contextmanager
    def _as_at_launch(self) -> Iterator[None]:
        dtype = _vllm_mends.default_dtype(self._worker.model_config.dtype)
        with dtype, set_current_vllm_config(self._worker.vllm_config):
            yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _put_back(layer: torch.nn.Module) -> None:
    """Undoes a reload that is still open, for this layer."""
    if (info := layerwise.get_layerwise_info(layer)).kernel_tensors is not None:
        layerwise._place_kernel_tensors(layer, info)


def _make_placeholders(layer: torch.nn.Module) -> None:
    """As a reload does, but with loaders that act at once."""
    meta.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
    for key, parameter in layer._parameters.items():
        if parameter is not None:
            layer._parameters[key] = placeholder = meta.to_meta_tensor(parameter)
            loader: Any = getattr(placeholder, "weight_loader", None)
            while getattr(loader, "__name__", None) == "online_process_loader":
                placeholder.weight_loader = loader = loader.__wrapped__
