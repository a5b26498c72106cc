"""The configs that Reloom reads and writes, against llm-compressor's and in transformers."""

import compressor_runs as runs
import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

import reloom
from judges import folders
from judges.tensors import assert_same_bits, read_config, read_tensors

PRESETS = {
    "int4": "W4A16",
    "int4:asymmetric": "W4A16_ASYM",
    "int8": "W8A16",
    "int8:activations": "W8A8",
    "fp8-block:compressed-tensors": "FP8_BLOCK",
    "fp8-channel:compressed-tensors": "FP8_DYNAMIC",
    "mxfp8:compressed-tensors": "MXFP8",
    "nvfp4:compressed-tensors": "NVFP4A16",
    "mxfp4:compressed-tensors": "MXFP4A16",
}


def converted(source, folder, **options):
    return reloom.convert(source, folder, "hf", fsync=False, **options).path


def parsed(folder):
    return QuantizationConfig.model_validate(read_config(folder)["quantization_config"])


def group(preset, *targets):
    return preset_name_to_scheme(preset, list(targets)).model_dump()


def assert_transformers_holds(folder, source):
    """It multiplies in bf16, and joins the experts."""
    plain = folders.copy(source, folder.with_name("decoded"))
    folders.write_shards(plain, runs.decoded(folder))
    held = runs.load(folder).state_dict()
    for name, expected in runs.load(plain).state_dict().items():
        torch.testing.assert_close(held[name], expected, rtol=2**-6, atol=0, msg=name)


@pytest.mark.parametrize("quant", PRESETS)
def test_what_is_written_is_llm_compressors_preset(tiny, released, tmp_path, quant):
    theirs = released("llama", PRESETS[quant])
    ours = converted(tiny("llama"), tmp_path / "out", quant=quant)
    assert runs.signature(ours) == runs.signature(theirs)
    found, expected = parsed(ours), parsed(theirs)
    assert not found.requires_calibration_data()
    assert found.format == expected.format
    groups = [[each.model_dump() for each in x.config_groups.values()] for x in (found, expected)]
    assert groups[0] == groups[1]
    assert_transformers_holds(ours, tiny("llama"))


@pytest.mark.parametrize(
    ("quant", "options"),
    [
        ("int4", {}),
        ("int8:channel", {"quant_only": ["*.experts.*"]}),
        ("int4", {"quant_except": ["*.layers.1.self_attn.*", "*.layers.0.*.o_proj"]}),
        ("fp8-tensor:compressed-tensors", {}),
    ],
)
def test_transformers_finds_what_is_quantized_among_experts(tiny, tmp_path, quant, options):
    out = converted(tiny("qwen3-moe"), tmp_path / "out", quant=quant, **options)
    assert_transformers_holds(out, tiny("qwen3-moe"))


@pytest.mark.parametrize(
    ("quant", "ignore"),
    [
        ("int4:asymmetric", []),
        ("int8:activations", []),
        ("nvfp4:compressed-tensors", []),
        ("mxfp8:compressed-tensors", []),
        ("fp8-block:compressed-tensors", []),
        ("int4", ["re:.*experts"]),
    ],
)
def test_experts_that_transformers_fails_to_load_from_llm_compressor_too(
    tiny, tmp_path, quant, ignore
):
    """docs/encodings.md lists these. Only the names, dtypes and shapes can be compared."""
    theirs = runs.quantize(
        tiny("qwen3-moe"), tmp_path / "theirs", PRESETS[quant], runs.IGNORE + ignore
    )
    with pytest.raises(
        (AssertionError, RuntimeError), match=r"unexpected_keys|conversion of the weights"
    ):
        runs.load(theirs)
    options = {"quant_except": ["*.experts.*"]} if ignore else {}
    ours = converted(tiny("qwen3-moe"), tmp_path / "ours", quant=quant, **options)
    assert runs.signature(ours) == runs.signature(theirs)


MIXED = [
    group("FP8_BLOCK", "re:.*[qkv]_proj$"),
    group("FP8_DYNAMIC", "model.layers.0.self_attn.o_proj"),
    group("W8A16", "model.layers.1.self_attn.o_proj"),
    group("MXFP4A16", r"re:model\.layers\.0\.mlp"),
    group("W4A16", "Linear"),
]


def test_mixed_precision_is_read_and_kept(tiny, tmp_path):
    source = runs.quantize(tiny("qwen3-moe"), tmp_path / "in", MIXED)
    assert parsed(source).format == "mixed-precision"
    found = converted(source, tmp_path / "f32", quant="none", dtype="f32")
    assert_same_bits(found, runs.decoded(source))
    assert_same_bits(converted(source, tmp_path / "kept"), source)
    trained = converted(source, tmp_path / "bf16", quant="none")
    assert_same_bits(converted(trained, tmp_path / "shipped", like=source), source)


@pytest.mark.parametrize("preset", ["FP8", "NVFP4"])
def test_a_calibrated_release(tiny, tmp_path, preset):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    from judges.tokenizer import save_tokenizer

    plain = folders.copy(tiny("llama"), tmp_path / "plain")
    save_tokenizer(plain)
    model = runs.load(plain, torch.bfloat16)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": runs.PROMPT.tolist()}),
        recipe=QuantizationModifier(scheme=preset, ignore=["lm_head"], kv_cache_scheme=cache),
        num_calibration_samples=2,
        pipeline="basic",
    )
    source = tmp_path / "in"
    model.save_pretrained(source)
    expected = {name: each for name, each in runs.decoded(source).items() if "scale" not in name}
    assert any(name.endswith("k_scale") for name in read_tensors(source))
    assert_same_bits(converted(source, tmp_path / "f32", quant="none", dtype="f32"), expected)
    trained = converted(source, tmp_path / "bf16", quant="none")
    assert_same_bits(converted(trained, tmp_path / "shipped", like=source), source)
