"""What engines would drop of the newer families, as their loaders' source shows."""

import dataclasses
import json

import pytest
import torch

import reloom
import reloom.sync
from judges import families, family_models
from judges.tensors import read_config
from reloom._core import Offer
from reloom.sync import _served, _sources, _values


@pytest.fixture
def build(tmp_path):
    def build(name, **changes):
        [case] = [case for case in families.all_cases() if case.name == name]
        case = dataclasses.replace(case, config=case.config | changes)
        return family_models.build(case, tmp_path / f"{name}-{len(changes)}")

    return build


def offer_of(folder):
    return Offer.of_weights(reloom.open(folder)._core, False, "")


@pytest.mark.parametrize(
    ("name", "key", "usual"),
    [("granite-moe", "attention_bias", False), ("mimo-v2-flash", "routed_scaling_factor", 1.0)],
)
def test_a_setting_that_vllm_ignores_is_refused(build, name, key, usual):
    with pytest.raises(reloom.Error, match=r"vLLM's \w+ ignores"):
        offer_of(build(name).folder).require_vllm_settings()
    offer_of(build(name, **{key: usual}).folder).require_vllm_settings()


def test_experts_that_transformers_turned_do_not_go_from_disk(build):
    built = build("qwen3-vl-moe")
    Offer.of_folder(reloom.open(built.folder)._core, built.folder)
    with pytest.raises(reloom.Error, match="the other way round"):
        Offer.of_folder(reloom.open(built.in_memory)._core, built.in_memory)


def test_a_nested_config_is_compared(build):
    folder = build("kimi-k2.5").folder
    offer, config = offer_of(folder), read_config(folder)

    def require(**changes):
        served = _served.overridden(config, {"text_config": changes})
        offer.require_served(json.dumps(served), "", "")

    require()
    with pytest.raises(reloom.Error, match="routed_scaling_factor is 3"):
        require(routed_scaling_factor=3)
    with pytest.raises(reloom.Error, match="quantized with 'compressed-tensors'"):
        require(quantization_config={"quant_method": "compressed-tensors"})


def test_sglang_would_keep_a_routers_old_norm(build):
    served = _served.Served(details={"has_sessions": True})
    engine = reloom.sync.SGLang("http://127.0.0.1:1")  # Nothing is sent.
    with pytest.raises(reloom.Error, match="router's scale"):
        engine._refuse_known_faults(served, offer_of(build("gemma4-text-moe").folder))


def test_bounds_may_be_infinite(build):
    folder = build("gemma4").folder
    tensors = dict(reloom.open(folder).tensors("vllm"))
    assert any(tensor.isinf().any() for tensor in tensors.values())
    _values.require_finite(tensors.items(), ["bf16"], offer_of(folder))


def test_a_compressors_matrices_share_a_request(build):
    folder = build("deepseek-v4").folder
    tensors = dict(reloom.open(folder).tensors("sglang"))
    alone = ([entry] for entry in tensors.items())
    buckets = [dict(b) for b in _sources.kept_together(alone, offer_of(folder).joined_tensors())]
    assert sorted(name for bucket in buckets for name in bucket) == sorted(tensors)
    for bucket in buckets:
        for name, tensor in bucket.items():
            assert torch.equal(tensor, tensors[name])
            assert name.replace(".wgate.", ".wkv.").replace(".wq_a.", ".wkv.") in bucket
