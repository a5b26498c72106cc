"""Real vLLM on quantized output, where its CPU build has a kernel for the encoding."""

import contextlib
import re

import pytest
import vllm_server

import reloom
import reloom.sync
from judges import folders, hf_models, quantizers
from judges.tensors import edit_config, read_tensors

NO_KERNEL = re.compile("No MXFP4 MoE backend supports|Failed to find a kernel that can implement")
SIZES = {
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
}


@pytest.mark.parametrize(
    ("name", "quant", "sizes"),
    [("gpt-oss", "mxfp4", {}), ("qwen3-moe", "fp8-block", {"moe_intermediate_size": 128})],
)
def test_serves_the_decoded_weights(tmp_path, name, quant, sizes):
    hf_models.random_model(hf_models.MODELS[name] | SIZES | sizes).save_pretrained(tmp_path / "a")
    out = reloom.convert(tmp_path / "a", tmp_path / "out", "hf", quant=quant).path
    decoded = folders.copy(out, tmp_path / "decoded")
    folders.write_shards(decoded, quantizers.decoded(read_tensors(out)))
    edit_config(decoded, remove=["quantization_config"])
    reference = hf_models.reference_of(decoded)
    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(vllm_server.serve(out, tmp_path, ["--dtype=bfloat16"]))
        except AssertionError:
            if NO_KERNEL.search((tmp_path / "vllm.log").read_text()):
                pytest.skip(f"vLLM has no {quant} kernel for this CPU")
            raise
        client = reloom.sync.VLLM(server.url, api_key=vllm_server.API_KEY, timeout=120)
        client.check(reference.logits, input_ids=reference.input_ids, tolerance=0.05)
