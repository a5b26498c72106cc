"""INT4 and INT8 against llm-compressor, compressed-tensors and transformers."""

import compressor_runs as runs
import pytest
import torch

import reloom
from judges.integers import form
from judges.tensors import assert_same_bits, read_config, read_tensors

TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
CODES = ("_proj.weight", "weight_packed")
WRITTEN = {
    "int4": "W4A16",
    "int4:asymmetric": "W4A16_ASYM",
    "int8": "W8A16",
    "int4:group=32": {"weights": form(4, 32)},
    "int4:channel,asymmetric": {"weights": form(4, "channel", False)},
    "int8:channel": {"weights": form(8, "channel")},
    "int8:group=64,asymmetric": {"weights": form(8, 64, False)},
}
W8A8 = {"int8:activations": "W8A8"}
READ = (
    WRITTEN
    | W8A8
    | {
        "w4a8": "W4A8",
        "w4afp8": "W4AFP8",
        "tensor": {"weights": form(4, "tensor")},
        "tensor-asymmetric": {"weights": form(8, "tensor", False)},
        "bytes-asymmetric": {"weights": form(8, "channel", False), "input_activations": TOKENS},
    }
)


def converted(source, folder, layout="hf", **options):
    return reloom.convert(source, folder, layout, fsync=False, **options).path


@pytest.mark.parametrize("model", runs.MODELS)
@pytest.mark.parametrize("name", READ)
def test_reloom_reads_what_it_wrote(tiny, tmp_path, model, name):
    source = runs.quantize(tiny(model), tmp_path / "in", READ[name])
    found = converted(source, tmp_path / "f32", quant="none", dtype="f32")
    assert_same_bits(found, runs.decoded(source))
    kept = converted(source, tmp_path / "kept")
    assert_same_bits(kept, source)
    assert read_config(kept)["quantization_config"] == read_config(source)["quantization_config"]
    if name != "tensor-asymmetric":
        trained = converted(source, tmp_path / "run", "megatron", quant="none")
        assert_same_bits(converted(trained, tmp_path / "shipped", like=source), source)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("quant", WRITTEN | W8A8)
def test_it_reads_what_reloom_wrote(tmp_path, quant, dtype):
    source = runs.save_model(tmp_path / "plain", "qwen3-moe", dtype=dtype)
    theirs = runs.quantize(source, tmp_path / "theirs", READ[quant])
    ours = converted(source, tmp_path / "ours", quant=quant)
    assert runs.signature(ours) == runs.signature(theirs)
    errors, limits = runs.squared_errors(ours, source), runs.squared_errors(theirs, source)
    assert errors.keys() == limits.keys()
    assert all(errors[name] < limits[name] for name in errors)

    # The first trial is llm-compressor's. Its codes differ, since it rounds each quotient twice.
    nearest = converted(source, tmp_path / "nearest", quant=quant + ":,"[":" in quant] + "nearest")
    assert_same_bits(
        *(
            {name: each for name, each in read_tensors(side).items() if not name.endswith(CODES)}
            for side in (nearest, theirs)
        )
    )


def test_rows_that_end_within_a_word(tmp_path):
    sizes = {"hidden_size": 44, "intermediate_size": 51, "head_dim": 10}
    source = runs.save_model(tmp_path / "plain", "llama", dtype=torch.float32, **sizes)
    theirs = runs.quantize(source, tmp_path / "theirs", WRITTEN["int4:channel,asymmetric"])
    assert_same_bits(converted(theirs, tmp_path / "f32", quant="none"), runs.decoded(theirs))
    # In f32 and with no zero point, it rounds as Reloom does.
    theirs = runs.quantize(source, tmp_path / "symmetric", {"weights": form(4, "channel")})
    assert_same_bits(converted(source, tmp_path / "ours", quant="int4:channel,nearest"), theirs)


@pytest.mark.parametrize("quant", WRITTEN)
def test_transformers_runs_what_reloom_wrote(tiny, tmp_path, quant):
    out = converted(tiny("llama"), tmp_path / "out", quant=quant)
    expected = torch.as_tensor(reloom.open(out).logits(runs.PROMPT))
    assert (runs.logits(out) - expected).abs().max() < 1e-4
    assert (runs.logits(tiny("llama")) - expected).abs().max() > 1e-2
