"""reloom.torch on a device, judged by transformers on the CPU."""

import pytest
import torch

import reloom
import reloom.torch
from judges.hf_models import TOLERANCE, load_model, stored_reference
from judges.tensors import assert_same_bits
from reloom.torch import PackedExperts
from reloom.torch._experts import add_hook_points

# A checkpoint, and its folder in bf16.
SOURCES = {"gpt-oss-mxfp4": "expected", "gpt-oss-mxfp4-square": "expected", "qwen3-moe": "."}


@pytest.fixture(params=SOURCES)
def reference(request, fixtures):
    folder = fixtures / "hf" / request.param
    return stored_reference(folder, folder / "logits.safetensors")


def decoded(reference):
    return reference.folder / SOURCES[reference.folder.name]


def assert_close(found, expected):
    assert expected.abs().max() > 0
    assert (found.cpu() - expected).abs().max() < TOLERANCE * max(expected.abs().max(), 1)


@pytest.mark.parametrize("experts", ["packed", "decoded", "hooked"])
def test_logits_and_gradients(reference, device, experts):
    kind = "packed" if experts == "packed" else "decoded"
    ours = reloom.torch.load(reference.folder, dtype="f32", device=device, experts=kind)
    if experts == "hooked":
        add_hook_points(ours)
    assert {parameter.device.type for parameter in ours.parameters()} == {device}
    ids, theirs = reference.input_ids, load_model(decoded(reference))
    result = ours(ids.to(device), labels=ids.to(device))
    assert result.logits.device.type == device
    assert_close(result.logits, reference.logits)
    result.loss.backward()
    theirs(ids, labels=ids).loss.backward()
    for name, parameter in theirs.named_parameters():
        if kind == "decoded" or ".experts." not in name:
            assert_close(ours.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize("experts", ["packed", "decoded"])
def test_a_model_on_the_device_is_a_source(reference, device, experts, tmp_path):
    model = reloom.torch.load(reference.folder, device=device, experts=experts)
    weights = reloom.open(model)
    weights.save(tmp_path / "out", "hf", dtype="bf16", fsync=False)
    assert_same_bits(tmp_path / "out", decoded(reference))
    assert_close(weights.logits(reference.input_ids.to(device)), reference.logits)


def test_quantized_experts_stay_packed_only_on_the_cpu(fixtures, device):
    model = reloom.torch.load(fixtures / "hf/gpt-oss-mxfp4", device=device)
    assert isinstance(model.model.layers[0].mlp.experts, PackedExperts) == (device == "cpu")


@pytest.mark.parametrize("strategy", ["auto", "sequential", "first layer on the CPU"])
@torch.no_grad()
def test_device_maps(reference, device, strategy):
    places = strategy
    if strategy == "first layer on the CPU":
        layers = [f"model.layers.{n}" for n in range(reference.config["num_hidden_layers"])]
        ends = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
        places = dict.fromkeys(ends + layers, 0 if device == "cuda" else "cpu") | {layers[0]: "cpu"}
    model = reloom.torch.load(reference.folder, dtype="f32", device_map=places)
    logits = model(reference.input_ids.to(device)).logits
    assert logits.device.type == device
    assert_close(logits, reference.logits)
