"""Real vLLM on ModelOpt's dialect. On a CPU it has no kernel for 4-bit weights alone."""

import pytest
import torch
import vllm_server

import reloom
import reloom.sync
from judges import folders, fp4, hf_models
from judges.tensors import edit_config, read_tensors

SIZES = {"head_dim": 64, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}


def decoded_reference(source, folder, change=lambda name, tensor: tensor):
    tensors = {name: change(name, tensor) for name, tensor in read_tensors(source).items()}
    folders.write_shards(folders.copy(source, folder), fp4.decoded(tensors, "modelopt"))
    edit_config(folder, remove=["quantization_config"])
    return hf_models.reference_of(folder)


def assert_serves(out, home, tolerance):
    """Activations are quantized too, so it only tells the weights from some with wrong scales."""
    right = decoded_reference(out, home / "right")
    wrong = decoded_reference(
        out, home / "wrong", lambda name, each: (each.float() / 2).to(each.dtype) if name.endswith("weight_scale") else each
    )
    with vllm_server.serve(out, home, ["--dtype=bfloat16"]) as server:
        client = reloom.sync.VLLM(server.url, api_key=vllm_server.API_KEY, timeout=120)
        print(client.check(right.logits, input_ids=right.input_ids, tolerance=tolerance))
        with pytest.raises(reloom.Error, match="does not hold these weights") as caught:
            client.check(wrong.logits, input_ids=wrong.input_ids, tolerance=tolerance)
        print(caught.value)


@pytest.fixture
def plain(tmp_path):
    hf_models.random_model(hf_models.MODELS["llama"] | SIZES).save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


def test_serves_fp8_by_channel(plain, tmp_path):
    out = reloom.convert(plain, tmp_path / "out", "hf", quant="fp8-channel:modelopt").path
    assert_serves(out, tmp_path, 0.1)


def test_serves_a_fine_tune_like_a_calibrated_nvfp4_release(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")  # This alone selects its emulation of NVFP4.
    release = fp4.save_modelopt(plain, tmp_path / "release", kv_cache_quant_algo=None)
    cache = [name for name in read_tensors(release) if name.endswith(("k_scale", "v_scale"))]
    folders.edit_tensors(release, dict.fromkeys(cache))
    trained = hf_models.random_model(hf_models.MODELS["llama"] | SIZES, seed=1)
    trained.to(torch.bfloat16).save_pretrained(tmp_path / "trained")
    out = reloom.convert(tmp_path / "trained", tmp_path / "out", "hf", like=release).path
    assert_serves(out, tmp_path, 0.3)
