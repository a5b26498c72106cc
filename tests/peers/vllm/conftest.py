import dataclasses

import pytest
import torch
import vllm_server

import reloom
import reloom.sync
from judges import hf_models, megatron, vllm_gloo
from reloom.sync import _vllm_group

# vLLM's CPU attention has no smaller heads, and its GPT-OSS has this epsilon built in.
SETTINGS = {"head_dim": 32, "num_hidden_layers": 2, "rms_norm_eps": 1e-5}
# In bf16, vLLM repacks weights for its kernels.
LAUNCHES = {
    "gpt-oss-square": ["--dtype=float32", "--tensor-parallel-size=2"],
    "gpt-oss": ["--dtype=bfloat16"],
    "qwen3-moe-square": ["--dtype=float32"],
    "qwen3-moe-half": ["--dtype=bfloat16"],
}
# On the mean error of log-probabilities.
TOLERANCES = {"--dtype=float32": 1e-5, "--dtype=bfloat16": 0.05}


@dataclasses.dataclass
class Running:
    name: str
    server: object
    tolerance: float
    references: list
    """Three models that differ in every tensor. The server starts with the first."""
    megatron: object
    """The first, as Megatron saved it."""

    def client(self, **options):
        options = {"api_key": vllm_server.API_KEY, "timeout": 120} | options
        return reloom.sync.VLLM(self.server.url, **options)

    def check(self, reference):
        [report] = self.client().check(
            reference.logits, input_ids=reference.input_ids, tolerance=self.tolerance
        )
        print(f"{self.name}: {report}")
        return report


@pytest.fixture(scope="session", params=LAUNCHES)
def running(request, tmp_path_factory):
    name, flags = request.param, LAUNCHES[request.param]
    root = tmp_path_factory.mktemp(name)
    references = [hf_models.make_reference(root / str(n), name, n, **SETTINGS) for n in range(3)]
    saved = megatron.save_with_megatron(root / "megatron", references[0])
    weights = reloom.open(saved, config=references[0].folder)
    weights.save(root / "converted", "hf")
    with vllm_server.serve(root / "converted", root, flags) as server:
        yield Running(name, server, TOLERANCES[flags[0]], references, weights)


@pytest.fixture
def gloo_for_nccl(monkeypatch):
    """The sender's half of the plug-in that the servers load."""
    communicator = "vllm.distributed.device_communicators.pynccl.PyNcclCommunicator"
    monkeypatch.setattr(communicator, vllm_gloo.GlooCommunicator)
    monkeypatch.setattr(_vllm_group, "_sending_device", lambda: torch.device("cpu"))
