"""GPTQ, AWQ and bitsandbytes, judged by torch references that tests/peers/quantizers checks."""

import json
import math
from functools import partial

import pytest
import torch

import reloom
from judges import folders, lora, read_only
from judges.hf_models import MODELS, TOLERANCE, load_model, random_model, reference_of
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
SYMMETRIC = GPTQ | {"sym": True, "checkpoint_format": "gptq"}
gptq, awq, nf4 = read_only.gptq, read_only.awq, read_only.nf4
FORMS = {
    "gptq": (GPTQ, gptq),
    "gptq-2": (GPTQ | {"bits": 2}, partial(gptq, bits=2)),
    "gptq-3": (GPTQ | {"bits": 3}, partial(gptq, bits=3)),
    "gptq-8": (GPTQ | {"bits": 8, "group_size": -1}, partial(gptq, bits=8, group=-1)),
    "gptq-ragged": (GPTQ | {"group_size": 64}, partial(gptq, group=64)),
    "gptq-shuffled": (GPTQ | {"desc_act": True}, partial(gptq, shuffled=True)),
    "gptq-v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, partial(gptq, version=2)),
    "symmetric": (SYMMETRIC, partial(gptq, symmetric=True)),
    # As Qwen3.5's releases are reported to be.
    "v2-called-v1": (SYMMETRIC, partial(gptq, symmetric=True, version=2)),
    "v2-called-v1-3": (SYMMETRIC | {"bits": 3}, partial(gptq, bits=3, symmetric=True, version=2)),
    "v1-called-v2-8": (
        SYMMETRIC | {"bits": 8, "checkpoint_format": "gptq_v2"},
        partial(gptq, bits=8, symmetric=True),
    ),
    "asymmetric-called-symmetric": (SYMMETRIC, gptq),
    "auto-round": (
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"},
        partial(gptq, indexed=False),
    ),
    "auto-round-3": (
        AUTO_ROUND | {"packing_format": "auto_round", "bits": 3},
        partial(gptq, bits=3, version=2, indexed=False),
    ),
    "awq": (AWQ, awq),
    "awq-rows": (AWQ | {"group_size": -1}, partial(awq, group=-1)),
    "nf4": (NF4, nf4),
    "nf4-nested": (NF4, partial(nf4, nested=True)),
    "nf4-as-bf16": (NF4, partial(nf4, block=128, nested=True, storage=torch.bfloat16)),
    "fp4": (NF4 | {"bnb_4bit_quant_type": "fp4"}, partial(nf4, kind="fp4", block=32)),
}
KINDS = ["gptq-shuffled", "awq", "nf4-nested"]
UP = "model.layers.1.mlp.up_proj."
STATE = UP + "weight.quant_state.bitsandbytes__nf4"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """In f16, with a dense layer and experts, square matrices and others."""
    sizes = {"hidden_size": 96, "head_dim": 16, "num_attention_heads": 6, "intermediate_size": 224}
    sizes |= {"moe_intermediate_size": 32, "num_hidden_layers": 2, "mlp_only_layers": [1]}
    folder = tmp_path_factory.mktemp("plain")
    settings = MODELS["qwen3-moe-mixed"] | sizes | {"decoder_sparse_step": 1}
    random_model(settings).half().save_pretrained(folder)
    return folder


@pytest.fixture
def coded(plain, tmp_path):
    def coded(form):
        config, encode = FORMS[form]
        folder = tmp_path / "coded"
        return folder, read_only.quantized_copy(plain, folder, config, lambda _, w: encode(w))

    return coded


def decoded(folder):
    return dict(reloom.open(folder).tensors(dtype="f32"))


def saved_as(plain, folder, tensors):
    folders.write_shards(folders.copy(plain, folder), tensors)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_values_are_exact_and_a_copy_keeps_the_bytes(coded, tmp_path, form):
    source, exact = coded(form)
    assert_same_bits(decoded(source), exact)
    copy = reloom.convert(source, tmp_path / "copy", "hf", max_memory="1MiB", fsync=False).path
    assert_same_bits(copy, source)
    assert read_config(copy)["quantization_config"] == FORMS[form][0]


@pytest.mark.parametrize("form", KINDS)
def test_converting_verifying_and_running(coded, plain, tmp_path, form):
    source, exact = coded(form)
    report = reloom.convert(source, tmp_path / "megatron", "megatron", fsync=False)
    assert any("weights are decoded to f16" in note for note in report.notes), report.notes
    back = reloom.convert(report.path, tmp_path / "back", "hf", fsync=False).path
    assert_same_bits(back, {name: tensor.half() for name, tensor in exact.items()})
    assert "quantization_config" not in read_config(back)
    assert {finding.cause for finding in reloom.verify(source, back).findings} == {"rounded"}

    twin = saved_as(plain, tmp_path / "twin", exact)
    assert not reloom.verify(source, twin).findings
    assert reloom.open(source).fingerprint() == reloom.open(twin).fingerprint()
    reference = reference_of(twin)
    logits = torch.as_tensor(reloom.open(source).logits(reference.input_ids))
    assert (logits - reference.logits).abs().max() < TOLERANCE


@pytest.mark.parametrize("form", KINDS)
def test_an_adapter_is_added_to_the_decoded_values(coded, plain, tmp_path, form):
    source, exact = coded(form)
    model = load_model(saved_as(plain, tmp_path / "twin", exact))
    targets = ["q_proj", "v_proj", "o_proj"]
    merged = lora.train(model, tmp_path / "adapter", target_modules=targets).merge_and_unload()
    lora.assert_merges_to(merged, source, tmp_path / "adapter")
    weights = reloom.open(source, lora=tmp_path / "adapter")
    written = weights.save(tmp_path / "merged", "hf", fsync=False).path
    assert "quantization_config" not in read_config(written)
    assert {tensor.dtype for tensor in read_tensors(written).values()} == {torch.float16}


@pytest.mark.parametrize("form", KINDS)
def test_matrices_larger_than_a_window(tmp_path, form):
    sizes = {"hidden_size": 288, "intermediate_size": 8480, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "head_dim": 16}
    random_model(MODELS["llama"] | sizes).save_pretrained(tmp_path / "plain")
    config, encode = FORMS[form]
    exact = read_only.quantized_copy(
        tmp_path / "plain",
        tmp_path / "coded",
        config,
        lambda name, weight: encode(weight) if "gate" not in name else None,
    )
    weights = reloom.open(tmp_path / "coded")
    assert_same_bits(dict(weights.tensors(dtype="f32", max_memory="1MiB")), exact)
    # Its matrices are transposed.
    twin = reloom.open(saved_as(tmp_path / "plain", tmp_path / "twin", exact))
    assert_same_bits(*(dict(each.tensors("hooked", dtype="bf16")) for each in (weights, twin)))


@pytest.mark.parametrize(
    ("form", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(coded, form, file, settings):
    source, exact = coded(form)
    edit_config(source, remove=["quantization_config"])
    (source / file).write_text(json.dumps(settings))
    assert_same_bits(decoded(source), exact)


def test_autogptqs_biases_of_zeros(coded):
    source, exact = coded("gptq")
    folders.edit_tensors(source, {UP + "bias": torch.zeros(224).half()})
    assert_same_bits(decoded(source), exact)
    folders.edit_tensors(source, {UP + "bias": torch.ones(224).half()})
    with pytest.raises(reloom.Error, match=r"up_proj\.bias"):
        reloom.open(source)


@pytest.mark.parametrize("form", KINDS)
def test_planes_in_a_file_of_torchs(coded, tmp_path, form):
    source, exact = coded(form)
    stored = read_tensors(source)
    for file in source.glob("model*.safetensors*"):
        file.unlink()
    strided = {name: t.T.contiguous().T for name, t in stored.items() if name.endswith("scales")}
    torch.save(stored | strided, source / "pytorch_model.bin")
    assert_same_bits(decoded(source), exact)
    assert_same_bits(reloom.convert(source, tmp_path / "copy", "hf", fsync=False).path, stored)


@pytest.mark.parametrize("form", [*KINDS, "auto-round-3", "v2-called-v1"])
def test_a_model_with_no_family(coded, tmp_path, form):
    source, exact = coded(form)
    edit_config(source, model_type="unheard_of")
    assert_same_bits(decoded(source), exact)
    assert_same_bits(reloom.convert(source, tmp_path / "copy", "hf", fsync=False).path, source)


def test_modules_with_settings_of_their_own(plain, tmp_path):
    dynamic = {
        r"-:.*\.o_proj": {},
        r"+:.*\.q_proj": {"bits": 8},
        r".*down_proj": {"group_size": 16},
    }
    options = {"q_proj": {"bits": 8}, "down_proj": {"group": 16}}

    def encode(name, weight):
        module = name.split(".")[-2]
        return None if module == "o_proj" else gptq(weight, **options.get(module, {}))

    source = tmp_path / "coded"
    exact = read_only.quantized_copy(plain, source, GPTQ | {"dynamic": dynamic}, encode)
    assert_same_bits(decoded(source), exact)
    assert_same_bits(reloom.convert(source, tmp_path / "copy", "hf", fsync=False).path, source)
    edit_config(source, quantization_config=GPTQ)
    with pytest.raises(reloom.Error, match=r"q_proj\.qweight.* has shape \[24, 96\]"):
        reloom.open(source)


@pytest.mark.parametrize(
    ("form", "change"),
    [
        ("gptq", {"checkpoint_format": "marlin"}),
        ("gptq", {"format": "gptq_p"}),
        ("gptq", {"is_marlin_format": True}),
        ("gptq", {"rotation": "hadamard"}),
        ("gptq", {"pack_dtype": "int16"}),
        ("gptq", {"bits": 5}),
        ("gptq", {"dynamic": {".*q_proj": {"bits": 6}}}),
        ("auto-round", {"data_type": "mx_fp"}),
        ("auto-round", {"act_bits": 8}),
        ("auto-round", {"spinquant_config": {"online_r1_rotation": True}}),
        ("auto-round", {"rotation_configs": [{"algorithm": "hadamard"}]}),
        ("awq", {"pack_method": "order"}),
        ("awq", {"version": "gemv"}),
        ("awq", {"format": "gemv_fast"}),
        ("awq", {"backend": "llm-awq"}),
        ("nf4", {"load_in_4bit": False, "load_in_8bit": True}),
    ],
    ids=str,
)
def test_other_arrangements_are_carried_as_bytes(coded, form, change):
    source, _ = coded(form)
    edit_config(source, quantization_config=FORMS[form][0] | change)
    assert "carried" in json.dumps(reloom.open(source).describe())
    assert_same_bits(dict(reloom.open(source).tensors()), source)


@pytest.mark.parametrize(
    ("model_type", "module"), [("qwen3_moe", "embed_tokens"), ("unheard_of", "wte")]
)
def test_a_packed_embedding_is_carried_as_bytes(coded, tmp_path, model_type, module):
    source, exact = coded("gptq")
    planes, _ = gptq(exact["model.embed_tokens.weight"].T)
    packed = {f"model.{module}.{name}": plane for name, plane in planes.items()}
    folders.edit_tensors(source, packed | {"model.embed_tokens.weight": None})
    edit_config(source, model_type=model_type)
    assert_same_bits(reloom.convert(source, tmp_path / "copy", "hf", fsync=False).path, source)
    with pytest.raises(reloom.Error, match="cannot decode"):
        reloom.convert(source, tmp_path / "decoded", "hf", quant="none")


def with_value(index, value):
    def change(tensor):
        tensor.view(-1)[index] = value
        return tensor

    return change


def with_state(**changes):
    return lambda plane: read_only.json_plane(json.loads(bytes(plane.tolist())) | changes)


@pytest.mark.parametrize(
    ("form", "key", "change", "words"),
    [
        ("gptq", UP + "qzeros", None, [UP + "qzeros"]),
        ("gptq-shuffled", UP + "g_idx", None, [UP + "g_idx"]),
        ("gptq", UP + "g_idx", with_value(40, 3), [UP, "g_idx"]),
        ("gptq", UP + "g_idx", with_value(0, -1), [UP, "g_idx"]),
        ("gptq", UP + "g_idx", torch.zeros_like, [UP, "g_idx", "more than 32"]),
        ("symmetric", UP + "qzeros", torch.zeros_like, [UP + "qzeros", "sym"]),
        ("gptq", UP + "scales", with_value(5, math.nan), [UP + "scales", "row 5"]),
        ("awq", UP + "scales", None, [UP + "scales"]),
        ("awq", UP + "scales", with_value(-1, math.inf), [UP + "scales", "row 223"]),
        ("awq", UP + "scales", lambda scales: scales[:2], [UP + "scales", "shape"]),
        ("nf4", UP + "weight.absmax", with_value(7, math.nan), [UP + "weight.absmax"]),
        ("nf4", UP + "weight.quant_map", with_value(3, 0.5), [UP, "quant_map"]),
        ("nf4", UP + "weight", lambda codes: codes.repeat(2, 1), [UP + "weight", "shape"]),
        ("nf4", STATE, None, [STATE]),
        ("nf4", STATE, lambda plane: plane[:-1], [STATE]),
        ("nf4", STATE, with_state(shape=[96, 224]), [STATE, "[96, 224]"]),
        ("nf4", STATE, with_state(blocksize=0), [STATE, "blocksize"]),
        ("nf4", STATE, with_state(blocksize=32), [UP + "weight.absmax", "shape"]),
        ("nf4-nested", UP + "weight.nested_absmax", None, [UP + "weight.nested_absmax"]),
        ("nf4-nested", STATE, with_state(nested_offset=1e300), [STATE, "nested_offset"]),
        ("nf4-as-bf16", UP + "weight.absmax", None, [UP + "weight.absmax"]),
    ],
)
def test_damaged_planes_are_named(run, coded, tmp_path, form, key, change, words):
    source, _ = coded(form)
    folders.edit_tensors(source, {key: change and change(read_tensors(source)[key])})
    command = ("convert", source, tmp_path / "out", "--to", "megatron")
    folders.assert_refused(run, tmp_path, *command, naming=words)


def test_mxfp4s_scale_for_nan_is_named(run, fixtures, tmp_path):
    source = folders.copy(fixtures / "hf/gpt-oss-mxfp4", tmp_path / "packed")
    key = "model.layers.0.mlp.experts.gate_up_proj_scales"
    folders.edit_tensors(source, {key: with_value(-1, 255)(read_tensors(source)[key])})
    command = ("convert", source, tmp_path / "out", "--to", "megatron")
    folders.assert_refused(run, tmp_path, *command, naming=[key, "NaN"])


def test_verify_finds_a_scale_that_is_not_finite(coded):
    source, _ = coded("awq")
    scales = with_value(0, math.nan)(read_tensors(source)[UP + "scales"])
    folders.edit_tensors(source, {UP + "scales": scales})
    assert [finding.cause for finding in reloom.verify(source, source).findings] == [
        "non_finite",
        "bad_scale",
    ]


@pytest.mark.parametrize(
    ("name", "why"),
    [("gptq", "calibration"), ("awq:group=64", "calibration"), ("nf4", "as it loads")],
)
def test_none_is_written(run, plain, tmp_path, name, why):
    command = ("convert", plain, tmp_path / "out", "--to", "hf", "--quant", name)
    folders.assert_refused(run, tmp_path, *command, naming=["read but not written", why])
