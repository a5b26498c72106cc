"""The bridge of the current TransformerLens."""

from importlib import metadata

import pytest
import torch

import reloom
import reloom.lens
from judges.lens_bridge import BridgeChecks, assert_close, hf_reference

REFERENCE = hf_reference("gpt-oss-mxfp4")


class TestBridge4(BridgeChecks):
    load = reloom.lens.load


def test_a_slice_of_positions_leaves_an_experts_neurons_whole():
    bridge = reloom.lens.load(REFERENCE.folder)
    _, whole = bridge.run_with_cache(REFERENCE.input_ids)
    _, last = bridge.run_with_cache(REFERENCE.input_ids, pos_slice=-1)
    assert last["blocks.0.hook_out"].shape[1] == 1
    name = "blocks.0.mlp.experts.0.hook_post"
    assert torch.equal(last[name], whole[name])


def test_hooked_is_refused_and_a_version_that_has_it_is_named():
    with pytest.raises(reloom.Error, match=r"3\.9"):
        reloom.lens.load(REFERENCE.folder, hooked=True)


def test_hooked_takes_no_device_map():
    with pytest.raises(reloom.Error, match="takes no device_map"):
        reloom.lens.load(REFERENCE.folder, hooked=True, device_map="auto")


def claim_version(monkeypatch, version):
    real = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: version if name == "transformer-lens" else real(name)
    )


@pytest.mark.parametrize("version", ["2.18.0", "3.5.1", "3.7.3"])
def test_a_wrong_bridge_is_refused(monkeypatch, version):
    claim_version(monkeypatch, version)
    with pytest.raises(reloom.Error, match=rf"{version} is too old.*>=3\.8\.1"):
        reloom.lens.load(REFERENCE.folder)


def test_an_install_from_git_is_judged_by_its_code(monkeypatch):
    claim_version(monkeypatch, "0.0.0")
    bridge = reloom.lens.load(REFERENCE.folder, dtype="f32")
    assert_close(bridge(REFERENCE.input_ids), REFERENCE.logits)
    monkeypatch.delattr("transformer_lens.model_bridge.bridge_core.BridgeCore.remove_all_hook_fns")
    with pytest.raises(reloom.Error, match="too old"):
        reloom.lens.load(REFERENCE.folder)
