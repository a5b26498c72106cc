"""Real vLLM on compressed-tensors' integers, where its CPU build has a kernel for them."""

import contextlib

import pytest
import torch
import vllm_server

import reloom
import reloom.sync
from judges import folders, hf_models, integers
from judges.tensors import read_config, read_tensors

SIZES = {"head_dim": 64, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
SIZES |= {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4}
# On the mean error of log-probabilities: above rounding to bf16 and activations to INT8.
TOLERANCE = 0.06
WEIGHT_ONLY = [
    ("llama", "int4", {"quant_except": ["*.layers.1.self_attn.*"]}),
    ("llama", "int4:group=32,asymmetric", {}),
    ("qwen3-moe", "int4:channel", {"quant_except": ["*.experts.*"]}),
]


@contextlib.contextmanager
def serve(home, name, quant, options):
    hf_models.random_model(hf_models.MODELS[name] | SIZES).save_pretrained(home / "plain")
    reloom.convert(home / "plain", home / "out", "hf", quant=quant, **options)
    with vllm_server.serve(home / "out", home, ["--dtype=bfloat16"]) as server:
        yield reloom.sync.VLLM(server.url, api_key=vllm_server.API_KEY, timeout=120)


def assert_serves(client, home):
    """The decoded weights, and not those with each matrix's scales in reverse."""
    [group] = read_config(home / "out")["quantization_config"]["config_groups"].values()
    weights, right = {"group_size": None} | group["weights"], read_tensors(home / "out")
    wrong = right | {name: each.flip(0) for name, each in right.items() if name.endswith("_scale")}

    def check(tensors, name):
        folder = folders.copy(home / "plain", home / name)
        folders.write_shards(folder, integers.decoded(tensors, weights))
        reference = hf_models.reference_of(folder)
        return client.check(reference.logits, input_ids=reference.input_ids, tolerance=TOLERANCE)

    print(check(right, "right"))
    with pytest.raises(reloom.Error, match="does not hold these weights") as caught:
        check(wrong, "wrong")
    print(caught.value)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"quant_except": ["*.layers.1.self_attn.*", "*.layers.0.*.down_proj"]}),
        ("qwen3-moe", {"quant_except": ["*.experts.*"]}),
    ],
)
def test_serves_int8_with_its_activations(tmp_path, name, options):
    with serve(tmp_path, name, "int8:activations", options) as client:
        assert_serves(client, tmp_path)


@pytest.mark.parametrize(("name", "quant", "options"), WEIGHT_ONLY)
def test_loads_int4(tmp_path, name, quant, options):
    """The server does not start if a tensor has no parameter of its name and shape."""
    with serve(tmp_path, name, quant, options) as client:
        if torch.cpu._is_avx512_supported():  # Its kernel for the products needs that.
            assert_serves(client, tmp_path)
