"""Latent attention and multi-token prediction, as Bridge builds them from run_config.yaml."""

import cpu_stack
import pytest
import torch
from megatron.bridge.training.model_load_save import load_megatron_model, load_model_config
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix
from megatron.core.models.gpt import gpt_layer_specs

from judges import hf_models, megatron_model
from judges.mtp_models import make_mtp_reference


def test_kimis_settings_reach_the_model(reloom, tmp_path, monkeypatch):
    rope = hf_models.LARGE_FAMILIES["deepseek-v3"]["rope_scaling"] | {"beta_fast": 1.0}
    source = make_mtp_reference(
        tmp_path / "hf", "deepseek-v3", rope_scaling=rope, rms_norm_eps=1e-2
    )
    reloom("convert", source.folder, tmp_path / "out", "--to", "megatron-bridge", "--dtype", "f32")
    iteration = str(tmp_path / "out/iter_0000000")
    # It is never built with another spec in place of the one that it names.
    with pytest.raises(Exception, match=r"reloom\.megatron"):
        load_model_config(iteration)
    register_allowed_target_prefix("reloom.megatron.")

    # Bridge asks for Transformer Engine's modules, and latent attention passes sizes for them.
    layers, mtp = gpt_layer_specs.get_gpt_decoder_block_spec, gpt_layer_specs.get_gpt_mtp_block_spec
    monkeypatch.setattr(
        gpt_layer_specs,
        layers.__name__,
        lambda config, **options: megatron_model.on_cpu(layers(config, **options), config),
    )
    monkeypatch.setattr(
        gpt_layer_specs,
        mtp.__name__,
        lambda *given, **options: mtp(*given, **options | {"use_transformer_engine": False}),
    )
    chunks = load_megatron_model(iteration, mp_overrides=cpu_stack.CPU_SETTINGS, use_cpu_init=True)
    with torch.no_grad():
        logits = megatron_model.forward_with_mtp([chunks[0].eval()], source.input_ids, 104)
    torch.testing.assert_close(logits, source.all_logits, rtol=0, atol=hf_models.TOLERANCE)
