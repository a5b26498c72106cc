"""What engines would drop of the newer families, as their loaders' source shows."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

import reloom
import reloom.sync
from judges import families, family_models
from judges.engine_stand_in import summary
from judges.tensors import read_config
from reloom._core import Offer
from reloom._form import Form
from reloom.sync import _served, _sources
from reloom.sync._sources import Checkpoint
from reloom.sync._vllm_worker import VLLMWorker

TIED = "tie_word_embeddings"


@pytest.fixture
def build(tmp_path_factory):
    def build(name, **changes):
        [case] = [case for case in families.all_cases() if case.name == name]
        case = dataclasses.replace(case, config=case.config | changes)
        return family_models.build(case, tmp_path_factory.mktemp(name))

    return build


def offer_of(folder):
    return Offer.of_weights(reloom.open(folder)._core)


@pytest.mark.parametrize(
    ("name", "key", "odd", "usual"),
    [
        ("granite-moe", "attention_bias", True, False),
        ("mimo-v2-flash", "routed_scaling_factor", 1.5, 1.0),
        ("minimax-m2", TIED, True, False),
    ],
)
def test_a_setting_that_vllm_ignores_is_refused(build, name, key, odd, usual):
    with pytest.raises(reloom.Error, match=r"vLLM's \w+ ignores"):
        offer_of(build(name, **{key: odd}).folder).require_vllm_settings()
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
        offer.to(json.dumps(served))

    require()
    with pytest.raises(reloom.Error, match="routed_scaling_factor is 3"):
        require(routed_scaling_factor=3)
    with pytest.raises(reloom.Error, match="quantized with 'compressed-tensors'"):
        require(quantization_config={"quant_method": "compressed-tensors"})


def admit_to_sglang(offer, **launch):
    served = _served.Served(details={"has_sessions": True} | launch)
    reloom.sync.SGLang("http://127.0.0.1:1")._refuse_known_faults(
        served, offer, False
    )  # Sends nothing.


@pytest.mark.parametrize(
    ("name", "changes", "why"),
    [
        ("gemma4-text-moe", {}, "router's scale"),
        ("gemma3-square-with-head", {}, "no pooling head"),
        ("gemma3-text", {TIED: False}, f"SGLang's Gemma3ForCausalLM ignores {TIED}"),
        ("qwen2-moe", {TIED: True}, f"ignores {TIED}"),
        ("granite-moe", {"attention_bias": True}, "ignores attention"),
    ],
)
def test_what_sglang_would_not_hold_is_refused(build, name, changes, why):
    with pytest.raises(reloom.Error, match=why):
        admit_to_sglang(offer_of(build(name, **changes).folder))


def test_sglang_takes_mimo_only_in_one_request(build):
    """It folds attention_value_scale into every o_proj each time that it loads anything."""
    folder = build("mimo-v2-flash", routed_scaling_factor=1.0).folder
    with pytest.raises(reloom.Error, match=r"every o_proj.*update_from_disk"):
        admit_to_sglang(offer_of(folder))
    admit_to_sglang(Offer.of_folder(reloom.open(folder)._core, folder))


def test_sglang_would_keep_hy3s_norms_in_its_fused_attention(build):
    offer = offer_of(build("hy3").folder)
    admit_to_sglang(offer, attention_backend="hpc_ops", kv_cache_dtype="auto")
    admit_to_sglang(offer, attention_backend="fa3", kv_cache_dtype="fp8_e4m3")
    with pytest.raises(reloom.Error, match="norms of q and k"):
        admit_to_sglang(offer, decode_attention_backend="hpc_ops", kv_cache_dtype="fp8_e4m3")


def test_vllms_sum_of_a_mixer_waits_for_the_mixer():
    """An imitation of its DeepSeek-V4, which runs on no CPU here, in a layerwise reload."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.hc_attn_fn, self.summed = torch.nn.Parameter(torch.ones(2, 3)), torch.zeros(3)

        def finalize_mhc_broadcast_weights(self):
            self.summed.copy_(self.hc_attn_fn.detach().sum(0))

    model, worker, config = Model(), VLLMWorker(), SimpleNamespace()
    worker.model_runner = SimpleNamespace(get_model=lambda: model)
    worker.model_config = SimpleNamespace(hf_config=config, hf_text_config=config)
    worker.device = torch.device("cuda")
    worker.reloom_prepare_reload()
    model.hc_attn_fn = torch.nn.Parameter(torch.empty(2, 3, device="meta"))
    model.finalize_mhc_broadcast_weights()  # After a bucket without it.
    model.hc_attn_fn = torch.nn.Parameter(torch.full((2, 3), 4.0))
    worker.reloom_finish_reload()
    assert model.summed.tolist() == [8, 8, 8]


def test_bounds_may_be_infinite(build):
    folder = build("gemma4").folder
    tensors = dict(reloom.open(folder).tensors("vllm"))
    assert any(tensor.isinf().any() for tensor in tensors.values())
    Checkpoint(reloom.open(folder)).checked_buckets(Form("vllm"), 1, ["bf16"])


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


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        # Its config lists each layer, for the stream mixers.
        ("deepseek-v4", "fp8-block:block=16x16,deepseek-v4"),
        ("kimi-k2.5", "int8:channel"),
        ("mixtral", "fp8-channel:modelopt"),
    ],
)
def test_a_config_alone_tells_what_is_quantized(build, tmp_path, name, quant):
    weights = reloom.open(build(name).folder)
    served = weights.save(tmp_path / "served", "hf", dtype="bf16", quant=quant).path
    offer = Offer.of_weights(weights._core).to(json.dumps(read_config(served)))
    form = Form("vllm", "bf16", offer.quant, tuple(offer.quant_except))
    buckets = Checkpoint(weights).checked_buckets(form, 1 << 20, ["bf16"])
    sent = [summary(tensor) for bucket in buckets for _, tensor in bucket]
    assert sent == [summary(tensor) for _, tensor in reloom.open(served).tensors("vllm")]


def test_rates_of_decay_are_not_rounded_for_a_bf16_engine(build, tmp_path):
    wide = Checkpoint(
        reloom.open(
            reloom.convert(build("qwen3-next").folder, tmp_path / "wide", "hf", dtype="f32").path
        )
    )
    [bucket] = wide.checked_buckets(Form("vllm", "mixed-bf16", "none"), 1 << 30, ["bf16"])
    kept = {name.split(".")[-1] for name, tensor in bucket if tensor.dtype == torch.float32}
    assert kept == {"A_log", "dt_bias"}
