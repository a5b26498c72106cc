"""What a config of compressed-tensors means, and Kimi-K2.5 as it is released in one."""

import dataclasses
import re

import pytest
import torch

import reloom
from judges import family_models, folders, hf_models, integers
from judges.families.latent import CASES
from judges.family_models import write_folder
from judges.integers import form, settings
from judges.tensors import assert_same_bits, read_config, read_tensors

SIZES = {"num_hidden_layers": 2, "head_dim": 16, "num_attention_heads": 4, "num_experts": 3}
SIZES |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
INT4 = form(4, 32)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    hf_models.random_model(hf_models.MODELS["qwen3-moe"] | SIZES).save_pretrained(folder)
    return folder


@pytest.fixture
def release(plain, tmp_path):
    def write(stated, tensors=None):
        tensors = tensors or integers.encoded(read_tensors(plain), INT4)
        config = read_config(plain) | {"quantization_config": stated}
        return write_folder(tmp_path / "release", tensors, config)

    return write


def converted(source, folder, layout="hf", **options):
    return reloom.convert(source, folder, layout, fsync=False, **options).path


def in_f32(source, folder):
    return converted(source, folder, quant="none", dtype="f32")


@pytest.mark.parametrize(
    "stated",
    [
        settings(INT4, quantization_status="frozen", global_compression_ratio=1.9),
        settings({"num_bits": 4, "group_size": 32}),
        settings(INT4 | {"type": "INT", "strategy": "Group", "actorder": False}),
        settings(INT4 | {"actorder": "weight", "observer": "mse", "observer_kwargs": {}}),
        settings(INT4, sparsity_config={}, transform_config={}, moe_sparsity_config=None),
        settings(INT4, sparsity_config={"format": "dense", "sparsity_structure": "unstructured"}),
        settings(INT4, format="mixed-precision"),
        settings(INT4, quantization_status=None, rotation_configs=[]),
        settings(INT4, ignore=None, version="0.9.4"),
    ],
)
def test_each_spelling_is_decoded(release, tmp_path, stated):
    source = release(stated)
    assert_same_bits(in_f32(source, tmp_path / "out"), integers.decoded(read_tensors(source), INT4))


ROTATION = {"config_groups": {"R4": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    "stated",
    [
        settings(INT4, transform_config=ROTATION),
        settings(INT4, sparsity_config={"format": "sparse-24-bitmask"}),
        settings(INT4, sparsity_config={"format": "dense", "sparsity_structure": "2:4"}),
        settings(INT4, rotation_configs=[{"algorithm": "hadamard"}]),
        settings(INT4, format="dense", quantization_status=None),
        settings(INT4, future_config={"anything": 1}),
        settings(INT4, format="marlin-24"),
        settings(INT4, format="dense", quantization_status="frozen"),
        settings(INT4, quantization_status="calibration"),
        settings(INT4 | {"dynamic": True}),
        settings(INT4 | {"num_bits": 3}),
        settings(INT4 | {"type": "codebook"}),
        settings(INT4 | {"scale_dtype": "torch.uint8"}),
        settings(INT4 | {"strategy": "tensor_group"}),
        settings(INT4 | {"sub_block_structure": [1, 16]}),
    ],
)
def test_what_would_change_the_weights_is_never_passed_over(release, tmp_path, stated):
    source = release(stated)
    with pytest.raises(reloom.Error, match="cannot decode"):
        in_f32(source, tmp_path / "out")
    out = converted(source, tmp_path / "out")
    assert_same_bits(out, source)
    assert read_config(out)["quantization_config"] == stated


@pytest.mark.parametrize(
    ("group", "naming"),
    [
        ({"weights": INT4 | {"group_size": 0}}, ["group_size", "from 1"]),
        ({"weights": INT4 | {"group_size": None}}, ["group_size"]),
        ({"weights": INT4 | {"symmetric": "no"}}, ["symmetric"]),
        ({"weights": {"type": "float", "strategy": "block", "block_structure": "8"}}, ["two"]),
        ({"targets": "Linear"}, ["targets"]),
        ({"targets": ["re:(unclosed"]}, ["(unclosed"]),
    ],
)
def test_a_malformed_group_is_named(run, release, tmp_path, group, naming):
    groups = {"odd": {"targets": ["Linear"], "weights": INT4} | group}
    source = release(settings(INT4, config_groups=groups))
    folders.assert_refused(run, tmp_path, "inspect", source, naming=["'odd'", *naming])


def test_a_name_beats_an_expression_which_beats_a_class(plain, release, tmp_path):
    # Their planes have the same names and dtypes, so only the targets tell them apart.
    by_class, by_start, by_text, by_name = INT4, form(8, 32), form(4, 16), form(8, "channel")
    named = "model.layers.1.self_attn.o_proj"
    groups = [
        (["Linear", "re:layers"], by_class),
        ([r"re:.*self_attn\.[qo]"], by_start),
        (["re:.*self_attn", "model.layers.0.mlp.experts"], by_text),
        ([named], by_name),
        ([r"re:.*\.q_proj$"], by_start),
    ]

    def weights_of(name):
        if name.startswith(named):
            return by_name
        if "q_proj" in name:
            return by_start
        return by_text if "self_attn" in name or "0.mlp" in name else by_class

    tensors = {}
    for name, tensor in read_tensors(plain).items():
        tensors |= integers.encoded({name: tensor}, weights_of(name))
    stated = {f"group_{n}": {"targets": t, "weights": w} for n, (t, w) in enumerate(groups)}
    stated["attention"] = {"targets": ["Qwen3MoeAttention"], "input_activations": form(8, "tensor")}
    source = release(settings(INT4, config_groups=stated), tensors)
    assert_same_bits(in_f32(source, tmp_path / "out"), integers.decoded(tensors, weights_of))
    assert_same_bits(converted(source, tmp_path / "kept"), source)


def test_calibration_travels_with_the_codes_alone(plain, release, tmp_path):
    weights = form(8, "channel")
    coded = integers.encoded(read_tensors(plain), weights, packed=False)
    scales = {f"model.layers.{n}.self_attn.{x}_scale": torch.rand(1) for n in (0, 1) for x in "kv"}
    for module in [name[:-13] for name in coded if name.endswith(".weight_scale")]:
        scales[f"{module}.input_scale"] = torch.rand(1).bfloat16()
        scales[f"{module}.input_zero_point"] = torch.tensor([-3], dtype=torch.int8)
    stated = settings(weights, packed=False, kv_cache_scheme=form(8, "tensor", type="float"))
    stated["config_groups"]["group_0"]["input_activations"] = form(8, "tensor", False)
    source = release(stated, coded | scales)
    assert_same_bits(in_f32(source, tmp_path / "f32"), integers.decoded(coded, weights))
    kept = converted(source, tmp_path / "kept")
    assert_same_bits(kept, source)
    assert read_config(kept)["quantization_config"] == stated


def is_ignored(module, stated):
    return any(
        re.match(entry[3:], module) if entry.startswith("re:") else entry == module
        for entry in stated["ignore"]
    )


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 2),
        ({"quant_only": ["*.experts.*"]}, 3),
        ({"quant_except": ["*.experts.*"]}, 2),
        ({"quant_except": ["*.layers.1.mlp.*", "*.layers.0.*.o_proj"]}, 4),
    ],
)
def test_the_ignored_are_the_plain_ones_in_few_words(plain, tmp_path, options, most):
    out = converted(plain, tmp_path / "out", quant="int4:group=32", **options)
    stated = read_config(out)["quantization_config"]
    assert len(stated["ignore"]) <= most
    for name, tensor in read_tensors(out).items():
        module, _, last = name.rpartition(".")
        if tensor.ndim == 2 and last in ("weight", "weight_packed") and "embed" not in name:
            assert is_ignored(module, stated) == (last == "weight"), name


def kimi_release(home):
    """Only routed experts are quantized, their shapes are int32, and `ignore` lacks the tower."""
    case = next(case for case in CASES if case.name == "kimi-k2.5")
    text = case.config["text_config"] | {"hidden_size": 64, "moe_intermediate_size": 32}
    case = dataclasses.replace(case, config=case.config | {"text_config": text})
    family_models.random_model(case, family_models.Draw(0)).bfloat16().save_pretrained(
        home / "bf16"
    )
    tensors, config = read_tensors(home / "bf16"), read_config(home / "bf16")
    case.release(tensors, config, None)
    tensors = integers.encoded(tensors, INT4, chosen=lambda name: ".experts." in name)
    tensors |= {name: each.int() for name, each in tensors.items() if name.endswith("_shape")}
    dense = r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"
    config["text_config"]["quantization_config"] = settings(
        INT4, ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", dense]
    )
    return write_folder(home / "release", tensors, config)


def test_kimi_goes_through_megatron_and_comes_back_as_released(tmp_path):
    source = kimi_release(tmp_path)
    stated = read_config(source)["text_config"]["quantization_config"]
    assert not reloom.open(source).describe().get("carried")
    expected = integers.decoded(read_tensors(source), INT4)
    assert_same_bits(in_f32(source, tmp_path / "f32"), expected)
    assert "quantization_config" not in (tmp_path / "f32/config.json").read_text()

    converted(source, tmp_path / "start", quant="none")
    trained = converted(tmp_path / "start", tmp_path / "run", "megatron-bridge")
    for out in (
        converted(source, tmp_path / "kept"),
        converted(trained, tmp_path / "shipped", like=source),
    ):
        assert_same_bits(out, source)
        assert read_config(out)["text_config"]["quantization_config"] == stated
