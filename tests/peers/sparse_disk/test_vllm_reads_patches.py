"""vLLM's own sparse_disk backend takes Reloom's patches into vLLM's own models."""

import os

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}

import pytest
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear import CPUFp8BlockLinearKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

import reloom
from judges import hf_models, releases
from judges.sparse_steps import patch_file, stepped
from judges.tensors import assert_same_bits


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    yield
    distributed.destroy_model_parallel()  # A model with experts needs other groups.
    distributed.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    """This build has none for a CPU. So no weight is repacked for one, and no model is run."""
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    for experts in (cpu_moe.X86CPUUnquantizedExperts, cpu_moe.CPUExpertsFp8):
        monkeypatch.setattr(experts, "_supports_current_device", staticmethod(lambda: True))
        monkeypatch.setattr(experts, "process_weights_after_loading", lambda *_: None)
    monkeypatch.setattr(cpu_moe, "prepare_fp8_moe_layer_for_cpu", lambda *weights: weights)
    linear = CPUFp8BlockLinearKernel
    monkeypatch.setattr(linear, "is_supported", staticmethod(lambda *_, **__: (True, None)))
    monkeypatch.setattr(linear, "process_weights_after_loading", lambda *_: None)


class Worker:
    def __init__(self, folder, patches):
        self.config = EngineArgs(
            model=str(folder),
            dtype="bfloat16",
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=64,
            weight_transfer_config={"backend": "sparse_disk"},
        ).create_engine_config()
        with set_current_vllm_config(self.config):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{folder}-group", 0, "gloo")
                distributed.initialize_model_parallel()
            self.model = get_model(vllm_config=self.config)
            self.engine = WeightTransferEngineFactory.create_engine(
                self.config.weight_transfer_config, self.config, torch.device("cpu"), self.model
            )
            self.engine.init_transfer_engine(
                self.engine.parse_init_info({"patch_dir": str(patches)})
            )

    def update(self, version):
        with set_current_vllm_config(self.config), torch.no_grad():
            self.engine.start_weight_update()
            self.engine.update_weights({"version": version})
            self.engine.finish_weight_update()

    def held(self):
        return {name: tensor.detach().clone() for name, tensor in self.model.named_parameters()}


@pytest.mark.parametrize("name", ["qwen3-moe-square", "qwen3-moe-half", "gpt-oss", "qwen3-tied"])
def test_a_worker_follows_a_trainers_saves(name, tmp_path):
    served = hf_models.make_reference(tmp_path / "0", name, head_dim=32, num_hidden_layers=2).folder
    patches, old, new = tmp_path / "patches", served, served
    worker = Worker(served, patches)
    for version in (1, 2):
        new = stepped(new, tmp_path / str(version), version)
        saved = reloom.convert(new, tmp_path / f"megatron-{version}", "megatron").path
        reloom.diff(old, saved, patch_file(patches, version), form="sparse_disk", like=served)
        old, earlier = saved, worker.held()
        worker.update(version)
        assert_same_bits(worker.held(), Worker(new, patches).held())
        assert not any(torch.equal(earlier[key], now) for key, now in worker.held().items())

    reloom.diff(old, new, patch_file(patches, 3), form="sparse_disk", like=served)
    restarted = Worker(served, patches)
    restarted.update(3)
    assert_same_bits(restarted.held(), worker.held())


def test_an_fp8_worker_follows_bf16_training(tmp_path):
    hf_models.random_model(releases.QWEN).save_pretrained(tmp_path / "plain")
    served = releases.quantized(tmp_path / "plain", tmp_path / "served", "fp8-block")
    trained = stepped(releases.decoded(served, tmp_path / "start"), tmp_path / "trained", 1)
    reloom.diff(served, trained, patch_file(tmp_path, 1), form="sparse_disk")
    reloom.convert(trained, tmp_path / "expected", "hf", like=served)
    worker = Worker(served, tmp_path)
    earlier = worker.held()
    worker.update(1)
    name = "model.layers.1.self_attn.qkv_proj.weight"
    assert earlier[name].dtype == torch.float8_e4m3fn
    assert not torch.equal(earlier[name].float(), worker.held()[name].float())
    assert_same_bits(worker.held(), Worker(tmp_path / "expected", tmp_path).held())
