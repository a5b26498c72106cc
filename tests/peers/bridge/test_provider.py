"""run_config.yaml against the provider that Megatron-Bridge makes from the Hugging Face model."""

import dataclasses
import functools
import math

import cpu_stack
import pytest
from megatron.bridge import AutoBridge
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.model_load_save import load_model_config
from megatron.bridge.utils.instantiate_utils import InstantiationMode

_OWN_YARN = {
    "yarn_rotary_scaling_factor": 16.0,
    "yarn_original_max_position_embeddings": 8192,
    "yarn_beta_fast": 24.0,
    "yarn_beta_slow": 2.0,
}
# Where Bridge's provider would compute another model, and what Reloom writes instead.
# test_weights.py shows by logits that these values are the right ones.
CORRECTIONS = {
    "gpt-oss": _OWN_YARN,
    "gpt-oss-square": _OWN_YARN,
    "gpt-oss-half": _OWN_YARN,
    "gpt-oss-windows": _OWN_YARN | {"window_attn_skip_freq": [0, 1, 1, 1]},
    "qwen2-windows": {"window_size": [4, 0], "window_attn_skip_freq": [0, 0, 1, 1]},
    "qwen3-moe-mixed": {
        "moe_layer_freq": [1, 0, 1, 1],
        "transformer_layer_spec": ["get_gpt_decoder_block_spec", {"use_transformer_engine": True}],
    },
    "qwen3-yarn-magnitude": {
        "yarn_mscale": pytest.approx(0.5 / (0.1 * math.log(4))),
        "yarn_mscale_all_dim": 0.0,
    },
}


def comparable(value):
    if isinstance(value, functools.partial):
        return [value.func.__name__, value.keywords]
    return list(value) if isinstance(value, tuple) else value  # YAML has no tuples.


def fields_of(provider):
    # finalize() derives the remaining fields, but insists on the kernels that are chosen.
    kernels = {name: getattr(provider, name) for name in cpu_stack.CPU_SETTINGS}
    vars(provider).update(cpu_stack.CPU_SETTINGS)
    provider.finalize()
    vars(provider).update(kernels)
    return {f.name: comparable(getattr(provider, f.name)) for f in dataclasses.fields(provider)}


def test_provider_equals_bridges_own(any_model, reference, reloom, tmp_path):
    source = reference(any_model).folder
    reloom("convert", source, tmp_path / "out", "--to", "megatron-bridge")
    ours, _ = load_model_config(str(tmp_path / "out" / "iter_0000000"))
    own = AutoBridge.from_hf_pretrained(source).to_megatron_provider(load_weights=False)
    own.hf_model_id = None  # The source's path.

    assert type(ours) is type(own)
    written, expected = fields_of(ours), fields_of(own)
    different = {name: value for name, value in written.items() if value != expected[name]}
    assert different == CORRECTIONS.get(any_model, {})


def test_whole_file_loads_as_trainers_load_it(reference, reloom, tmp_path):
    reloom("convert", reference("qwen3-moe").folder, tmp_path / "out", "--to", "megatron-bridge")
    path = tmp_path / "out" / "iter_0000000" / "run_config.yaml"
    run = ConfigContainer.from_yaml(str(path), mode=InstantiationMode.STRICT)
    assert run.model.num_moe_experts == 12
    assert not run.checkpoint.save_optim
    assert not run.checkpoint.save_rng
