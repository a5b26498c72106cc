"""Real vLLM on compressed-tensors' integers, where its CPU build has a kernel for them."""

import pytest
import vllm_server

import reloom
import reloom.sync
from judges import folders, hf_models, integers
from judges.tensors import edit_config, read_config, read_tensors

SIZES = {"head_dim": 64, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
SIZES |= {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4}
# On the mean error of log-probabilities: above rounding to bf16, and below quantizing.
TOLERANCE = 0.04


@pytest.mark.parametrize(
    ("name", "quant", "options"),
    [
        ("llama", "int4", {"quant_except": ["*.layers.1.self_attn.*"]}),
        ("llama", "int4:group=32,asymmetric", {}),
        ("qwen3-moe", "int4:channel", {"quant_except": ["*.experts.*"]}),
        ("qwen3-moe", "int4:group=32", {"quant_only": ["*.experts.*"]}),
        ("llama", "int8", {}),
    ],
)
def test_serves_integers(tmp_path, name, quant, options):
    hf_models.random_model(hf_models.MODELS[name] | SIZES).save_pretrained(tmp_path / "plain")
    out = reloom.convert(tmp_path / "plain", tmp_path / "out", "hf", quant=quant, **options).path
    [group] = read_config(out)["quantization_config"]["config_groups"].values()
    decoded = folders.copy(out, tmp_path / "decoded")
    weights = {"group_size": None} | group["weights"]
    folders.write_shards(decoded, integers.decoded(read_tensors(out), weights))
    edit_config(decoded, remove=["quantization_config"])
    right, wrong = (hf_models.reference_of(folder) for folder in (decoded, tmp_path / "plain"))

    with vllm_server.serve(out, tmp_path, ["--dtype=bfloat16"]) as server:
        client = reloom.sync.VLLM(server.url, api_key=vllm_server.API_KEY, timeout=120)
        print(client.check(right.logits, input_ids=right.input_ids, tolerance=TOLERANCE))
        with pytest.raises(reloom.Error, match="does not hold these weights"):
            client.check(wrong.logits, input_ids=wrong.input_ids, tolerance=TOLERANCE)
