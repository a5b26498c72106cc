"""Weights between Reloom and real Megatron-Bridge, each direction alone."""

import functools

import cpu_stack
import pytest
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
from megatron.bridge.models.conversion.param_mapping import AutoMapping, GatedMLPMapping
from megatron.bridge.models.gpt_provider import default_layer_spec
from megatron.bridge.models.olmoe import olmoe_provider
from megatron.bridge.models.olmoe.olmoe_bridge import OlMoEBridge
from megatron.bridge.training.model_load_save import load_model_config

from judges import hf_models


@pytest.fixture(autouse=True)
def _sequential_olmoe_experts(monkeypatch):
    """Bridge names OLMoE's experts only as Transformer Engine groups them, which needs a GPU."""
    grouped = OlMoEBridge.mapping_registry
    ours, theirs = "decoder.layers.*.mlp.experts.local_experts.*.", "model.layers.*.mlp.experts.*."
    sequential = [
        GatedMLPMapping(
            ours + "linear_fc1.weight", theirs + "gate_proj.weight", theirs + "up_proj.weight"
        ),
        AutoMapping(ours + "linear_fc2.weight", theirs + "down_proj.weight"),
    ]
    monkeypatch.setattr(
        OlMoEBridge,
        "mapping_registry",
        lambda self: MegatronMappingRegistry(*grouped(self).mappings, *sequential),
    )


def load(source, root):
    provider, _ = load_model_config(str(root / "iter_0000000"))
    layers = functools.partial(cpu_stack.local_layers, spec=provider.transformer_layer_spec)
    bridge = AutoBridge.from_hf_pretrained(source)
    overrides = cpu_stack.CPU_SETTINGS | {"transformer_layer_spec": layers}
    return bridge, bridge.load_megatron_model(root, mp_overrides=overrides)


def test_bridge_computes_transformers_logits(any_model, reference, reloom, tmp_path):
    source = reference(any_model)
    reloom("convert", source.folder, tmp_path / "out", "--to", "megatron-bridge", "--dtype", "f32")
    _, (model,) = load(source.folder, tmp_path / "out")
    assert cpu_stack.logit_error(model, source) < hf_models.TOLERANCE


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen2"])
def test_bridge_loads_per_layer_keys(name, reference, reloom, tmp_path):
    source, options = reference(name), ["--dtype", "f32", "--layer-keys", "per-layer"]
    reloom("convert", source.folder, tmp_path / "out", "--to", "megatron-bridge", *options)
    _, (model,) = load(source.folder, tmp_path / "out")
    assert cpu_stack.logit_error(model, source) < hf_models.TOLERANCE


# Bridge has no names for the dense layers of a Qwen3-MoE, nor for Llama's biases.
MAPPED = [
    "gpt-oss-released",
    "gpt-oss-released-square",
    "qwen3-moe",
    "qwen3-moe-square",
    "qwen3-moe-half",
]
MAPPED += ["llama", "qwen2", "qwen3-tied", "mistral", "olmoe", "olmoe-square"]


@pytest.mark.parametrize("name", MAPPED)
def test_bridge_exports_the_source(name, reference, reloom, tmp_path):
    source = reference(name).folder
    reloom("convert", source, tmp_path / "out", "--to", "megatron-bridge")
    bridge, model = load(source, tmp_path / "out")
    exported = dict(bridge.export_hf_weights(model, cpu=True, show_progress=False))
    hf_models.assert_same_bits(exported, source)


def import_by_provider(bridge):
    provider = bridge.to_megatron_provider()
    vars(provider).update(cpu_stack.CPU_SETTINGS)
    saved_spec = provider.transformer_layer_spec
    provider.transformer_layer_spec = functools.partial(cpu_stack.local_layers, spec=saved_spec)
    provider.finalize()
    model = provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
    provider.transformer_layer_spec = saved_spec
    return model


def import_by_builder(bridge):
    """What AutoBridge.import_ckpt does. It saves a run_config.yaml of another shape."""
    config = bridge.get_model_config()
    vars(config.transformer).update(cpu_stack.CPU_SETTINGS)
    saved_spec = config.transformer_layer_spec
    spec = saved_spec if saved_spec is olmoe_provider.olmoe_layer_spec else default_layer_spec
    config.transformer_layer_spec = lambda _: cpu_stack.local_layers(config.transformer, spec)
    model = bridge.get_model(config, wrap_with_ddp=False, mixed_precision_wrapper=None)
    config.transformer_layer_spec = saved_spec
    return model


@pytest.mark.parametrize("importer", [import_by_provider, import_by_builder])
@pytest.mark.parametrize("name", MAPPED)
def test_reloom_reads_what_bridge_saved(name, importer, reference, reloom, tmp_path):
    source = reference(name)
    bridge = AutoBridge.from_hf_pretrained(source.folder)
    bridge.save_megatron_model(importer(bridge), tmp_path / "saved")
    # The builder leaves plain torch norms in fp32.
    options = ["--to", "hf", "--dtype", "bf16"]
    if (name, importer) == ("mistral", import_by_builder):  # It saves no sign of the family.
        options += ["--config", source.folder]
    reloom("convert", tmp_path / "saved", tmp_path / "out", *options)
    hf_models.assert_transformers_agrees(tmp_path / "out", source)
    hf_models.assert_same_bits(tmp_path / "out", source.folder)
