"""Imports Megatron-Bridge and Megatron-LM's trainer on a machine with no GPU.

Import this first. Configs, loading, saving, name mapping and the maths stay their own.
"""

import importlib
import importlib.abc
import importlib.machinery
import re
import sys
import types
from unittest.mock import MagicMock, patch

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

from judges import megatron_cpu

# Libraries that need CUDA, and Bridge's other model families, some of which subclass them.
_ABSENT = re.compile(
    r"(transformer_engine|modelopt|megatron\.bridge\.diffusion)(\.|$)"
    r"|megatron\.bridge\.models\.(?!(conversion|common|decorators|gpt|gpt_oss|gpt_provider"
    r"|gpt_full_te_layer_autocast_spec|hf_pretrained|llama|logit_dtype|mistral|mla_provider"
    r"|model_provider|olmoe|qwen|transformer_config)(\.|$))"
)

# The settings that only choose GPU kernels, at the values that choose none.
CPU_SETTINGS = {
    "apply_rope_fusion": False,
    "bias_activation_fusion": False,
    "bias_dropout_fusion": False,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "moe_token_dispatcher_type": "allgather",
    "persist_layer_norm": False,
    "transformer_impl": "local",
    "use_cpu_initialization": True,
}


class _Empty(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}) if name[0].isupper() else MagicMock(name=name))
        return getattr(self, name)


class _EmptyModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        absent = _ABSENT.match(name)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        pass


def _import_bridge():
    # Megatron has to look for the libraries, and miss them, before they are stood in for.
    importlib.import_module("megatron.training.training")
    finder = _EmptyModules()
    sys.meta_path.insert(0, finder)
    importlib.import_module("megatron.bridge.training.model_load_save")
    importlib.import_module("megatron.bridge.training.checkpointing")
    importlib.import_module("megatron.bridge.training.post_training.checkpointing")
    sys.meta_path.remove(finder)


_import_bridge()


def join(store):
    one_rank = dict.fromkeys(("world", "tp", "pp", "vpp", "ep", "etp"), 1)
    megatron_cpu.join(0, types.SimpleNamespace(**one_rank), store)


def local_layers(config, spec=None):
    """The layers that `spec` gives, in plain torch but under Transformer Engine's keys."""
    from megatron.bridge.models import gpt_provider
    from megatron.bridge.models.olmoe import olmoe_provider

    if spec is gpt_provider.default_layer_spec:
        built = gpt_provider.local_layer_spec(config)
        layers = [built]
    elif spec is olmoe_provider.olmoe_layer_spec:
        local = gpt_provider.local_layer_spec(config)
        with (
            patch.object(olmoe_provider, "default_layer_spec", return_value=local),
            patch.object(
                olmoe_provider.gpt_builder, "transformer_engine_layer_spec", return_value=local
            ),
        ):
            built = spec(config)
        layers = [built]
    else:
        built = (spec or get_gpt_decoder_block_spec)(
            config, use_transformer_engine=False, normalization="RMSNorm"
        )
        layers = built.layer_specs
    for layer in layers:
        if "MoELayer" in repr(layer.submodules.mlp):
            layer.submodules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    return built


@torch.no_grad()
def logit_error(model, reference):
    batch, length = reference.input_ids.shape
    logits = model.eval()(reference.input_ids, torch.arange(length).repeat(batch, 1), None)
    assert logits.dtype == torch.float32
    return (logits - reference.logits).abs().max().item()
