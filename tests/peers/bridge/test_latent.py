"""Latent attention and multi-token prediction, as Bridge builds them from run_config.yaml."""

import bridge_models as bridge
import pytest
import torch
from megatron.bridge.training.model_load_save import load_model_config

import reloom
from judges import hf_models, megatron_model
from judges.mtp_models import make_mtp_reference


def test_kimis_settings_reach_the_model(tmp_path):
    rope = hf_models.LARGE_FAMILIES["deepseek-v3"]["rope_scaling"] | {"beta_fast": 1.0}
    source = make_mtp_reference(
        tmp_path / "hf", "deepseek-v3", rope_scaling=rope, rms_norm_eps=1e-2
    )
    reloom.convert(source.folder, tmp_path / "out", "megatron-bridge", dtype="f32")
    iteration = tmp_path / "out/iter_0000000"

    def job():
        # It is never built with another spec in place of the one that it names.
        with pytest.raises(Exception, match=r"reloom\.megatron"):
            load_model_config(str(iteration))
        return megatron_model.forward_with_mtp([bridge.loaded(iteration)], source.input_ids, 104)

    [logits] = bridge.on_ranks(job)
    torch.testing.assert_close(logits, source.all_logits, rtol=0, atol=hf_models.TOLERANCE)


def test_deepseek_v4_compresses_groups_of_128_alike(build, tmp_path):
    source = build("deepseek-v4").folder
    input_ids = torch.randint(160, (1, 260), generator=torch.Generator().manual_seed(0))
    reloom.convert(source, tmp_path / "out", "megatron-bridge")

    def job():
        with torch.no_grad():
            return bridge.logits_of(bridge.loaded(tmp_path / "out/iter_0000000"), input_ids)

    [logits] = bridge.on_ranks(job)
    expected = reloom.open(source).logits(input_ids)
    torch.testing.assert_close(logits[..., :160], expected, rtol=0, atol=1e-4)
