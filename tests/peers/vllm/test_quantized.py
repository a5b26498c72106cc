"""Real vLLM on quantized output, where its CPU build has a kernel for the encoding."""

import contextlib

import pytest
import torch
import vllm_server

import reloom
import reloom.sync
from judges import folders, hf_models, quantizers
from judges.tensors import edit_config, read_tensors

pytestmark = pytest.mark.skipif(
    not torch.cpu._is_avx512_bf16_supported(),
    reason="vLLM's CPU kernels for MXFP4 and FP8 need AVX-512 BF16",
)

# On the mean error of log-probabilities: above rounding to bf16, and below quantizing.
TOLERANCE = 0.03
SIZES = {
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
}


def quantize(folder, name, quant, seed=0, **sizes):
    """Fills `plain` and `quantized`, and gives transformers' logits of the decoded weights."""
    model = hf_models.random_model(hf_models.MODELS[name] | SIZES | sizes, seed)
    model.save_pretrained(folder / "plain")
    out = reloom.convert(folder / "plain", folder / "quantized", "hf", quant=quant).path
    decoded = folders.copy(out, folder / "decoded")
    folders.write_shards(decoded, quantizers.decoded(read_tensors(out)))
    edit_config(decoded, remove=["quantization_config"])
    return hf_models.reference_of(decoded)


@contextlib.contextmanager
def serve(folder, *flags):
    """Gives what makes a client."""
    with vllm_server.serve(folder / "quantized", folder, ["--dtype=bfloat16", *flags]) as server:
        yield lambda **options: reloom.sync.VLLM(
            server.url, api_key=vllm_server.API_KEY, timeout=120, **options
        )


def check(client, reference):
    print(client().check(reference.logits, input_ids=reference.input_ids, tolerance=TOLERANCE))


def assert_holds_alone(client, right, wrong):
    check(client, right)
    with pytest.raises(reloom.Error, match="does not hold these weights") as caught:
        check(client, wrong)
    print(caught.value)


def test_serves_fp8(tmp_path):
    # An expert has 3 by 2 blocks, so that the order of its scales matters.
    reference = quantize(tmp_path, "qwen3-moe", "fp8-block", moe_intermediate_size=384)
    with serve(tmp_path) as client:
        assert_holds_alone(client, reference, hf_models.reference_of(tmp_path / "plain"))


@pytest.mark.parametrize("tp", [1, 2])
def test_serves_mxfp4_and_takes_it_by_both_routes(tmp_path, gloo_for_nccl, tp):
    homes = [tmp_path / str(seed) for seed in range(3)]
    references = [quantize(home, "gpt-oss", "mxfp4", seed) for seed, home in enumerate(homes)]
    unquantized = [hf_models.reference_of(home / "plain") for home in homes]
    with serve(homes[0], f"--tensor-parallel-size={tp}") as client:
        assert_holds_alone(client, references[0], unquantized[0])
        with pytest.raises(reloom.Error, match="would drop or misread"):
            client().update_from_disk(homes[1] / "plain")
        for index in (1, 2):
            client().update_from_disk(homes[index] / "quantized")
            assert_holds_alone(client, references[index], unquantized[index])
        with client(quant="mxfp4", bucket_size=1000) as engine:
            for index in (0, 1):
                engine.update(reloom.open(homes[index] / "plain"))
                assert_holds_alone(client, references[index], unquantized[index])
