"""Lets megatron-core run without a GPU. Import it before Megatron, and only in a rank's process.

The patches decide where tensors live. Sharding, loading, saving and the maths are Megatron's own.
"""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from unittest import mock

import torch

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TORCHDYNAMO_DISABLE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch.set_num_threads(1)  # The ranks outnumber the cores, and a thread pool does not survive fork.

# On import, core 0.15 names TorchScript, which torch has dropped, and compiles a CUDA allocator.
vars(torch.jit).setdefault("script", lambda function: function)
with mock.patch("torch.utils.cpp_extension.load_inline", side_effect=RuntimeError("no GPU")):
    parallel_state = importlib.import_module("megatron.core.parallel_state")


def _on_cpu(factory):
    return lambda *args, **options: factory(*args, **options | {"device": "cpu"})


def _stand_in_for_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None
    torch.Tensor.cuda = lambda tensor, *args, **options: tensor
    torch.ones = _on_cpu(torch.ones)  # Attention masks ask for "cuda" by name.
    random = importlib.import_module("megatron.core.tensor_parallel.random")
    random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
    # The rotary table's cache is keyed by CUDA device, so go without it.
    rotary = importlib.import_module("megatron.core.models.common.embeddings.rotary_pos_embedding")
    rotary.RotaryEmbedding._get_cached_emb = lambda self, length, offset, *args, **options: (
        self._get_emb_and_scale(length, offset)
    )


def _define_names_missing_from_core_0_15():
    """Without Transformer Engine, core 0.15 uses two names that it never defines."""
    for module, name, value in [
        ("megatron.core.transformer.moe.moe_utils", "te_general_gemm", None),
        ("megatron.core.model_parallel_config", "warnings", warnings),
    ]:
        vars(importlib.import_module(module)).setdefault(name, value)


def _let_latent_attention_run():
    """Without Transformer Engine, core 0.21 passes None to isinstance."""
    latent = importlib.import_module("megatron.core.transformer.multi_latent_attention")
    latent.QuantizedTensor = getattr(latent, "QuantizedTensor", None) or ()


def _let_mtp_be_built():
    """Without Transformer Engine, core 0.21 passes mocks to isinstance."""
    mtp = importlib.import_module("megatron.core.transformer.multi_token_prediction")
    mtp.is_inference_column_parallel_linear = lambda module: False


def join(rank, parallel, store):
    """Makes this process one rank of the job."""
    _stand_in_for_cuda()
    _define_names_missing_from_core_0_15()
    _let_latent_attention_run()
    _let_mtp_be_built()
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=parallel.world
    )
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.etp,
        create_gloo_process_groups=False,  # Every group is a gloo one already.
    )
