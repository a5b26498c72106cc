"""A worker of SGLang's, whose loader fills the live parameters in place."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reloom._error import Error
from reloom.sync._direct.host import Host, Reading, Watch
from reloom.sync._direct.tracing import Tensors

# Latent attention's, which are cut from kv_b_proj.
_DERIVED = ("w_kc", "w_vc", "w_scale", "w_scale_k", "w_scale_v")
_PLAIN_METHODS = re.compile(r"Unquantized\w+|Fp8(Linear|MoE)Method")
_PLAIN_EXPERT_KERNELS = ("triton", "deep_gemm", "flashinfer_cutlass")


class SGLangHost(Host):
    """`runner` is a ModelRunner. `alive` tells the scheduler's watchdog that work goes on."""

    def __init__(self, runner: Any, alive: Callable[[], None]) -> None:
        super().__init__(runner.model, runner.model_config.hf_config.model_type)
        self._runner, self._updater, self._alive = runner, runner.weight_updater, alive
        self._watch: Watch | None = None

    def load_weights(self, tensors: Tensors) -> None:
        self._alive()
        with self._updater.weight_scope():
            super().load_weights(tensors)

    @contextlib.contextmanager
    def traceable(self) -> Iterator[Tensors]:
        # A loader may give a parameter other storage.
        storages = [(parameter, parameter.data) for parameter in self.model.parameters()]
        try:
            with super().traceable() as tensors:
                yield tensors
        finally:
            for parameter, data in storages:
                parameter.data = data

    def reading(self, name: str) -> Reading | None:
        return None if self._may_repack(name.rpartition(".")[0]) else super().reading(name)

    def derived(self) -> list[str]:
        names = (f"{name}.{key}" for name, _ in self.model.named_modules() for key in _DERIVED)
        return [name for name in names if self.live(name) is not None]

    def begin_reload(self, watch: Watch) -> None:
        self._watch = watch
        self._updater.begin_weight_update()

    def end_reload(self) -> None:
        assert self._watch is not None
        with contextlib.ExitStack() as watches:
            self._enter(watches, self._watch)
            # The loader has done the post-load step itself.
            if incomplete := self._updater.end_weight_update(run_post_load=False):
                raise Error(incomplete)

    @contextlib.contextmanager
    def observing(self, watch: Watch, observed: Callable[[Tensors], Tensors]) -> Iterator[None]:
        """Around a load that SGLang feeds and processes itself."""
        own, load = vars(self.model), self.model.load_weights
        replaced = {key: own[key] for key in own.keys() & {"load_weights"}}

        def load_and_watch(tensors: Tensors) -> Any:
            loaded = load(observed(tensors))
            self._enter(watches, watch)
            return loaded

        with contextlib.ExitStack() as watches:
            own["load_weights"] = load_and_watch
            try:
                yield
            finally:
                del own["load_weights"]
                own.update(replaced)

    def _enter(self, watches: contextlib.ExitStack, watch: Watch) -> None:
        for module in self.model.modules():
            watches.enter_context(watch(module))

    def _may_repack(self, prefix: str) -> bool:
        """False only where SGLang's source shows that the kernels read what was loaded."""
        module = self.model.get_submodule(prefix)
        if (method := getattr(module, "quant_method", None)) is None:
            return False
        has_experts = hasattr(module, "runner_backend")
        kernels = getattr(module.runner_backend, "value", None) if has_experts else None
        return bool(
            self._runner.device not in ("cpu", "cuda")
            or torch.version.hip
            or not _PLAIN_METHODS.fullmatch(type(method).__name__)
            or (has_experts and kernels not in _PLAIN_EXPERT_KERNELS)
            or getattr(module, "use_intel_amx_backend", False)
            or getattr(method, "w13_swiglu_interleaved", False)
        )


def changes_shapes(model: torch.nn.Module) -> bool:
    """Whether some parameters take the loader's shapes only during an update."""
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        stages_scales = getattr(method, "_stages_deepgemm_scales", bool)()
        if stages_scales or getattr(module, "use_flashinfer_trtllm_moe", False):
            return True
    return False
