"""Holds a vLLM server on a quantized folder to the logits of the values that Reloom decodes."""

import pytest
import vllm_server

import reloom
import reloom.sync
from judges import folders, hf_models, vllm_encodings
from judges.tensors import read_tensors

SIZES = {"head_dim": 64, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
SIZES |= {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4}
IN_TORCH = {vllm_encodings.SWITCH: "1"}
# On the mean error of log-probabilities, by the bits that vLLM rounds activations to.
TOLERANCES = {16: 0.03, 8: 0.1}


def save(folder, name="llama", seed=0):
    sizes = {key: size for key, size in SIZES.items() if "moe" in name or "expert" not in key}
    hf_models.random_model(hf_models.MODELS[name] | sizes, seed).bfloat16().save_pretrained(folder)
    return folder


def quantize(home, name, quant, **options):
    return reloom.convert(
        save(home / "plain", name), home / "out", "hf", quant=quant, **options
    ).path


def assert_serves(out, activation_bits, environment=None, **client_options):
    """The decoded weights, and not those with scales that are off by a factor of two."""
    home = out.parent
    decoded = reloom.convert(out, home / "right", "hf", quant="none", dtype="f32").path
    halved = {name: each / 2 for name, each in read_tensors(decoded).items() if "_proj.w" in name}
    folders.edit_tensors(folders.copy(decoded, home / "wrong"), halved)
    right, wrong = (hf_models.reference_of(home / name) for name in ("right", "wrong"))
    options = {"input_ids": right.input_ids, "tolerance": TOLERANCES[activation_bits]}
    with vllm_server.serve(out, home, ["--dtype=bfloat16"], environment) as server:
        client = reloom.sync.VLLM(
            server.url, api_key=vllm_server.API_KEY, timeout=120, **client_options
        )
        print(client.check(right.logits, **options))
        with pytest.raises(reloom.Error, match="does not hold these weights") as caught:
            client.check(wrong.logits, **options)
        print(caught.value)
        _assert_takes_updates(client, server, home, right.input_ids.tolist())


def _assert_takes_updates(client, server, home, prompts):
    """Another model whole, and then the changes back to the first."""
    fresh = client._log_probs(server, prompts)
    client.update(reloom.open(home / "wrong"))
    assert client._log_probs(server, prompts) != fresh
    report = client.update(reloom.open(home / "out"))
    print(report.proved)
    assert report.route == "direct" and not report.whole
    assert client._log_probs(server, prompts) == fresh
