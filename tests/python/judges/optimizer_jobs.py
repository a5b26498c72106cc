"""Loads under megatron-core's own optimizers, on a real rank."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import contextlib
from unittest import mock

import torch
from megatron.core import optimizer as optimizers
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module

from judges import megatron_model
from judges.megatron_ranks import Parallel
from judges.plain_jobs import error_of
from reloom.distributed import LiveModel

_DISTRIBUTED = {"use_distributed_optimizer": True}
_AWARE = _DISTRIBUTED | {"use_precision_aware_optimizer": True}
SETTINGS = {
    "mixed precision": {},
    "distributed": _DISTRIBUTED,
    "offloaded": _AWARE | {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0},
    "precision-aware": _AWARE,
    "precision-aware in f16": _AWARE | {"main_params_dtype": torch.float16},
}


class FusedAdam(torch.optim.Optimizer):
    """Transformer Engine's needs CUDA. This keeps masters as that does, and has no moments."""

    def __init__(self, params, lr, master_weight_dtype=torch.float32, **_):
        super().__init__(params, {"lr": lr})
        self._dtype, self._scales = master_weight_dtype, {}

    def set_scaled_state(self, param, name, values):
        self._scales[param] = 2.0**-8 if self._dtype == torch.float16 else 1.0
        self.state[param][name] = values.div_(self._scales[param]).to(self._dtype)

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if not self.state[param]:
                    self.set_scaled_state(param, "master_param", param.float().clone())
                master = self.state[param]["master_param"].float() * self._scales[param]
                param.copy_(master.sub_(param.decoupled_grad, alpha=group["lr"]))
                self.set_scaled_state(param, "master_param", master)


@contextlib.contextmanager
def _as_if_on_a_gpu():
    kind = torch.Tensor.type

    def on_cpu(factory):
        return lambda *arguments, **options: factory(*arguments, **options | {"device": "cpu"})

    def cuda_type(self, *arguments):
        return kind(self, *arguments) if arguments else kind(self).replace(".", ".cuda.")

    with (
        mock.patch.object(torch.Tensor, "type", cuda_type),
        mock.patch.multiple(torch, tensor=on_cpu(torch.tensor), zeros=on_cpu(torch.zeros)),
        mock.patch.multiple(torch.cuda, current_stream=mock.Mock(), stream=mock.MagicMock()),
    ):
        yield


def _pin(tensor):
    tensor.pin = True
    return tensor


def _build(chunk, name, overlap=False):
    settings = SETTINGS[name]
    chunk.config.bf16 = True
    layout = DistributedDataParallelConfig(
        use_distributed_optimizer=bool(settings), overlap_param_gather=overlap
    )
    with torch.enable_grad():
        model = DistributedDataParallel(chunk.config, layout, Float16Module(chunk.config, chunk))
    engine = {"Adam": FusedAdam, "USING_PYTORCH_OPTIMIZER": False} if "aware" in name else {}
    # The offloading optimizer asks where each tensor is, and pins those that it moves.
    on_gpu = property(lambda tensor: name == "offloaded" and "pin" not in vars(tensor))
    with (
        mock.patch.multiple(optimizers, is_te_min_version=lambda _: False, **engine),
        mock.patch.multiple(torch.Tensor, is_cuda=on_gpu, pin_memory=_pin),
    ):
        config = optimizers.OptimizerConfig(lr=0.1, bf16=True, clip_grad=0.0)
        # Its checks would import Transformer Engine.
        vars(config).update(settings, pin_cpu_grads=False, validate=lambda: None)
        config.store_param_remainders = False
        return model, optimizers.get_megatron_optimizer(
            config, [model], use_gloo_process_groups=False
        )


def _step(model, optimizer, rate):
    for parameter in model.parameters():
        parameter.main_grad.fill_(1)
    for group in optimizer.param_groups:
        group["lr"] = rate
    assert optimizer.step()[0]


def run(parallel, job, **case):
    return globals()[job](parallel, **case)


def one_replica(parallel, spec, folder):
    """Each rank holds a whole Llama, in a group of its own, and has the masters of half of it."""
    [chunk] = megatron_model.build(spec, Parallel())
    LiveModel(chunk, spec.config).load(folder)
    scaling = spec.config["rope_parameters"] | {"factor": 8.0}
    found = {
        "factor": error_of(lambda: LiveModel(chunk, spec.config | {"rope_parameters": scaling}))
    }
    with _as_if_on_a_gpu():
        model, optimizer = _build(chunk, "distributed", overlap=True)
        group, _ = torch.distributed.new_subgroups(1)
        alone, both = LiveModel(model, spec.config, group=group), LiveModel(model, spec.config)
        _step(model, optimizer, 0.1)
        found["errors"] = [error_of(live.fingerprint) for live in (alone, both)]
        model.start_param_sync(force_sync=True)
        return found | {"same": alone.fingerprint() == both.fingerprint()}


def load_and_step(parallel, spec, first, second, name):
    """Gives the fingerprints after a step, and then after a load and a step that adds nothing."""
    [chunk] = megatron_model.build(spec, parallel)
    LiveModel(chunk, spec.config).load(first)
    with _as_if_on_a_gpu():
        model, optimizer = _build(chunk, name)
        live = LiveModel(model, spec.config)
        copies = LiveModel({n: t.clone() for n, t in chunk.named_parameters()}, spec.config)
        _step(model, optimizer, 0.1)
        found = {"trained": live.fingerprint(), "copies": error_of(copies.fingerprint)}
        live.load(second)
        _step(model, optimizer, 0.0)
        return found | {"loaded": live.fingerprint()}
