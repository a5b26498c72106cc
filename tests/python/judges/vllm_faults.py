"""A vLLM plug-in with which tests damage a worker's weights, by /collective_rpc."""

import contextlib
import hashlib
import json
import random
from unittest import mock

import torch

# When a tensor is damaged: between updates, or in the next ones as its layer is loaded, packed
# and copied to where the kernels read it, or as the reload closes.
STAGES = ("resting", "loaded", "packed", "placed", "finished")

_ARMED = contextlib.ExitStack()


def add_methods():
    from vllm.v1.worker.cpu_worker import CPUWorker

    CPUWorker.faults_list, CPUWorker.faults_inject = _list, _inject
    CPUWorker.faults_disarm, CPUWorker.faults_hashes = _disarm, _hashes


def _parameters(worker):
    return {n: p for n, p in worker.model_runner.get_model().named_parameters() if p.numel()}


def _list(worker):
    """Its parameters, with the weights that only a kernel holds, and each one's stages."""
    from vllm.model_executor.model_loader.reload import layerwise

    model, live, stages = worker.model_runner.get_model(), _parameters(worker), {}
    for prefix, layer in model.named_modules():
        loaded = layerwise.get_layerwise_info(layer).restore_metadata[0]
        for key in {*loaded, *layer._parameters}:
            name = f"{prefix}.{key}"
            if name in live:
                stages[name] = ["resting", "finished"]
                # vLLM never loads a layer that holds only sinks through its placeholders.
                stages[name] += ["placed"] * (key in loaded and key != "sinks")
            if name in live or (key == "weight" and _is_opaque(layer) and "lm_head" not in name):
                processed = key in loaded and hasattr(layer, "quant_method")
                stages.setdefault(name, []).extend(["loaded"] * processed)
                stages[name] += ["packed"] * (processed and name in live)
        if getattr(getattr(layer, "cpu_linear", None), "__closure__", None):
            stages[f"{prefix}.cpu_linear"] = [] if "embed" in prefix else ["resting", "finished"]
    return stages


def _is_opaque(layer):
    weight = getattr(layer, "weight", None)
    return hasattr(layer, "quant_method") and (weight is None or not weight.numel())


def _hashes(worker):
    def hashed(tensor):
        return hashlib.sha256(tensor.data.contiguous().view(-1).view(torch.uint8).numpy())

    return {name: hashed(tensor).hexdigest() for name, tensor in _parameters(worker).items()}


def _flip(layer, key, rng):
    if key == "cpu_linear":
        return _flip_packed_copy(layer, rng)
    storage = getattr(layer, key).untyped_storage()
    storage[rng.randrange(storage.nbytes())] ^= 1 << rng.randrange(8)


def _flip_packed_copy(layer, rng):
    """oneDNN gives no address for it, so it is packed again with one bit changed."""
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
    from vllm.model_executor.model_loader.reload import layerwise

    like = layerwise.get_layerwise_info(layer).restore_metadata[0]["weight"]
    twin, identity = torch.nn.Module(), torch.eye(like.shape[1], dtype=like.dtype)
    twin.weight = layer.cpu_linear(identity, None, None).t().contiguous()
    _flip(twin, "weight", rng)
    dispatch_cpu_unquantized_gemm(twin, remove_weight=False)
    layer.cpu_linear = twin.cpu_linear


def _transpose(layer, key, rng):
    experts = getattr(layer, key).data
    expert = experts[rng.randrange(len(experts))]
    expert.copy_(expert.t().reshape(expert.shape).clone())


def _inject(worker, fault):
    """A fault in an update strikes each of its passes, unless it says `once`."""
    from vllm.model_executor.model_loader.reload import layerwise
    from vllm.model_executor.models.utils import AutoWeightsLoader

    fault = json.loads(fault)
    if fault["rank"] != worker.rank:
        return
    if fault["kind"] == "skip":
        _ARMED.enter_context(
            mock.patch.object(AutoWeightsLoader, "load_weights", lambda *_, **__: set())
        )
        return
    prefix, _, key = fault["name"].rpartition(".")
    layer, stage, struck = worker.model_runner.get_model().get_submodule(prefix), fault["stage"], []

    def strike(now):
        if now == stage and not (struck and fault.get("once")):
            struck.append(stage)
            damage = {"flip": _flip, "transpose": _transpose}[fault["kind"]]
            damage(layer, key, random.Random(fault["seed"]))

    def surround(owner, name, before, after):
        def surrounded(first, *rest):
            own = first is layer or after == "finished"
            strike(own and before)
            original(first, *rest)
            strike(own and after)

        original = getattr(owner, name)
        setattr(owner, name, surrounded)
        _ARMED.callback(setattr, owner, name, original)

    strike("resting")
    if stage in ("loaded", "packed"):
        surround(layer.quant_method, "process_weights_after_loading", "loaded", "packed")
    elif stage == "placed":
        surround(layerwise, "_copy_and_restore_kernel_tensors", None, "placed")
    elif stage == "finished":
        runner = worker.model_runner
        _ARMED.enter_context(mock.patch.object(runner, "reset_mm_cache", lambda: strike(stage)))


def _disarm(worker):
    _ARMED.close()
