"""MXFP4 and block FP8, judged by torch references of the stated rules and by transformers."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import reloom
import reloom.torch
from judges import folders, mxfp4, quantizers
from judges.hf_models import (
    MODELS,
    TOLERANCE,
    load_model,
    make_reference,
    random_model,
    reference_of,
)
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors
from reloom.distributed import LiveModel

DOWN = "model.layers.0.mlp.experts.down_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
# Both have more than one block, and ragged ones.
WIDE = {"hidden_size": 288, "moe_intermediate_size": 160, "num_experts": 4, "num_hidden_layers": 2}


def saved(folder, name, **settings):
    random_model(MODELS[name] | settings).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return saved(
        tmp_path_factory.mktemp("gpt-oss"), "gpt-oss", hidden_size=160, num_hidden_layers=2
    )


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("qwen"), "qwen3-moe-mixed", **WIDE)


def fp8_copy(source, folder, block=(128, 128), scale_dtype=torch.float32):
    """With the scales in a file of their own."""
    tensors = quantizers.in_fp8(read_tensors(source), block)
    scales = {
        name: tensors.pop(name).to(scale_dtype) for name in list(tensors) if "scale_inv" in name
    }
    folders.write_shards(folders.copy(source, folder), tensors, scales)
    edit_config(folder, quantization_config=FP8 | {"weight_block_size": block})
    return folder


def decoded_copy(source, folder):
    folders.write_shards(folders.copy(source, folder), quantizers.decoded(read_tensors(source)))
    edit_config(folder, remove=["quantization_config"])
    return folder


def every_bf16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    return values[values.abs() < 1.75 * 2.0**127]


def test_mxfp4_of_every_bf16_value_as_the_largest_and_under_each_scale(tmp_path):
    values = every_bf16()
    alone = values[:, None] * torch.linspace(-1, 1, 32).bfloat16()
    # Within reach of scale 1, these are all the values that there are, and so all the ties.
    under = values[values.abs() <= 6]
    under = torch.cat([under, under[: -len(under) % 31]]).view(-1, 31)
    under = torch.cat([under, torch.full((len(under), 1), 6).bfloat16()], 1)
    blocks = torch.cat([alone, *(under * 2.0**shift for shift in (0, -127, -120, 100, 124))])
    experts = math.ceil(blocks.numel() / 256**2)
    blocks = torch.cat([blocks.flatten(), blocks.new_zeros(experts * 256**2 - blocks.numel())])
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": experts}
    source = saved(tmp_path / "model", "gpt-oss", num_hidden_layers=1, **sizes)
    matrices = blocks.view(experts, 256, 256)
    folders.edit_tensors(source, {DOWN: matrices.mT})
    found = dict(reloom.open(source).tensors(quant="mxfp4"))
    for kind, expected in zip(("blocks", "scales"), quantizers.encode_mxfp4(matrices), strict=True):
        assert torch.equal(found[f"{DOWN}_{kind}"], expected)


def test_the_stated_examples():
    block = torch.zeros(2, 32)
    block[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    block[0, 7], block[1, 0] = 6.9, 7
    found = quantizers.decode_mxfp4(*quantizers.encode_mxfp4(block))
    assert found[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6] and found[1, 0] == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_of_every_bf16_value_and_of_ties(tmp_path, dtype):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    source, name = saved(tmp_path / "model", "llama", **sizes), "model.layers.0.mlp.up_proj.weight"
    values, blocks = every_bf16(), torch.zeros(32, 128 * 128, dtype=dtype)
    # Under scale 1, every value that can be there. Then every value in its own order of magnitude.
    for block, part in zip(blocks, values[values.abs() <= 448].split(16000), strict=False):
        block[: len(part)], block[-1] = part, 448
    for block, part in zip(blocks[4:], values.split(2500), strict=False):
        block[: len(part)] = part
    assert not blocks[-1].any()
    matrix = blocks.view(8, 4, 128, 128).transpose(1, 2).reshape(1024, 512)
    folders.edit_tensors(source, {name: matrix})
    found = dict(reloom.open(source).tensors(quant="fp8-block"))
    assert_same_bits(found, quantizers.in_fp8(read_tensors(source)))
    assert found[f"{name}_scale_inv"][-1, -1] == 1


@pytest.mark.parametrize("layout", ["hf", "megatron"])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_encoding_is_the_same_from_any_source_and_in_any_bands(
    gpt_oss, qwen, tmp_path, layout, dtype
):
    for original, quant in [(gpt_oss, "mxfp4"), (qwen, "fp8-block")]:
        source = reloom.convert(original, tmp_path / quant, layout, dtype=dtype, fsync=False).path
        plain = dict(reloom.open(source).tensors())
        expected = (quantizers.in_mxfp4 if quant == "mxfp4" else quantizers.in_fp8)(plain)
        for options in [{}, {"max_memory": "1MiB", "max_shard_size": "20KB", "threads": 3}]:
            out = tmp_path / "out"
            reloom.convert(source, out, "hf", quant=quant, overwrite=True, fsync=False, **options)
            assert_same_bits(out, expected)
        assert_same_bits(
            dict(reloom.open(source).tensors("vllm", quant=quant, max_memory="1MiB")), expected
        )


def test_matrices_that_outgrow_a_tile_and_a_page(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 8224, "num_hidden_layers": 1}
    for name, quant, settings in [
        ("gpt-oss", "mxfp4", {"num_local_experts": 2}),
        ("llama", "fp8-block", {"hidden_size": 160}),
    ]:
        source = saved(tmp_path / name, name, **sizes | settings)
        expected = (quantizers.in_mxfp4 if quant == "mxfp4" else quantizers.in_fp8)(
            read_tensors(source)
        )
        out = reloom.convert(source, tmp_path / quant, "hf", quant=quant, max_memory="2MiB").path
        assert_same_bits(out, expected)
        assert_same_bits(
            reloom.convert(out, tmp_path / f"{name}-moved", "hf", max_memory="1MiB").path, out
        )
        assert_same_bits(dict(reloom.open(out).tensors(dtype="f32")), quantizers.decoded(expected))


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-square", "gpt-oss-half"])
def test_transformers_loads_mxfp4(run, tmp_path, name):
    source, out = saved(tmp_path / "model", name), tmp_path / "out"
    notes = run("convert", source, out, "--to", "hf", "--quant", "mxfp4").stderr
    assert read_config(out)["quantization_config"] == mxfp4.QUANTIZATION_CONFIG
    assert all(
        f"experts.{kind}: quantized with an error of 1" in notes for kind in ("gate", "up", "down")
    )
    reference = reference_of(decoded_copy(out, tmp_path / "decoded"))
    assert torch.equal(load_model(out)(reference.input_ids).logits, reference.logits)


def test_the_openai_layout_from_bf16(run, fixtures, tmp_path):
    release = fixtures / "hf/gpt-oss-mxfp4"
    run("convert", release / "expected", tmp_path / "out", "--to", "openai", "--quant", "mxfp4")
    run("verify", tmp_path / "out", fixtures / "hf/gpt-oss-original")


@pytest.mark.parametrize("name", ["qwen3-moe-mixed", "qwen3-moe-half"])
def test_transformers_loads_fp8(tmp_path, name):
    # transformers infers a block's size from the shapes, so it reads no ragged ones.
    sizes = WIDE | {"hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 384}
    source = saved(tmp_path / "model", name, head_dim=64, **sizes)
    out = reloom.convert(source, tmp_path / "out", "hf", quant="fp8-block").path
    settings = read_config(out)["quantization_config"]
    routers = [f"model.layers.{n}.mlp.gate" for n in ([0] if "mixed" in name else [0, 1])]
    assert sorted(settings.pop("modules_to_not_convert")) == ["lm_head", *routers]
    assert settings == FP8 | {"weight_block_size": [128, 128]}
    reference = reference_of(decoded_copy(out, tmp_path / "decoded"))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        out,
        dtype=torch.float32,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
        output_loading_info=True,
    )
    assert not any(report.values())
    packed = reloom.torch.load(out, dtype="f32")
    assert isinstance(packed.model.layers[0].mlp.experts, reloom.torch.PackedExperts)
    ids = reference.input_ids
    for logits in (model(ids).logits, packed(ids).logits, reloom.open(out).logits(ids)):
        assert (logits - reference.logits).abs().max() < TOLERANCE


def test_decoding_then_encoding_keeps_every_mxfp4_value(tmp_path):
    source = mxfp4.save_mxfp4(tmp_path / "model", "gpt-oss", num_hidden_layers=1)
    tensors = read_tensors(source)
    scales, blocks = tensors[f"{DOWN}_scales"], tensors[f"{DOWN}_blocks"]
    scales.view(-1).copy_(torch.arange(scales.numel()) % 253)
    for top in range(8):  # Blocks whose largest code is each of the eight.
        blocks[1, 8 * top : 8 * top + 8] &= 0x88 + 0x11 * top
    folders.edit_tensors(source, tensors)
    reloom.convert(source, tmp_path / "bf16", "megatron")
    report = reloom.convert(tmp_path / "bf16", tmp_path / "again", "hf", quant="mxfp4")
    assert_same_bits(*(quantizers.decoded(read_tensors(each)) for each in (report.path, source)))
    assert_same_bits(reloom.convert(source, tmp_path / "moved", "hf", quant="mxfp4").path, source)


@pytest.mark.parametrize("block", [(128, 128), (8, 24), (1, 1024)])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_reading_fp8(qwen, tmp_path, block, scale_dtype):
    source = fp8_copy(qwen, tmp_path / "fp8", block, scale_dtype)
    stored = read_tensors(source)
    exact = quantizers.decoded(stored, block)
    weights = reloom.open(source)
    assert_same_bits(dict(weights.tensors(dtype="f32", max_memory="1MiB")), exact)
    facts = weights.describe()
    assert (facts["tensors"], facts["bytes"]) == (
        len(stored),
        sum(t.nbytes for t in stored.values()),
    )

    moved = weights.save(tmp_path / "moved", "hf", max_memory="1MiB", fsync=False)
    assert_same_bits(moved.path, stored)
    assert read_config(moved.path)["quantization_config"]["weight_block_size"] == list(block)
    assert not moved.quantization

    report = weights.save(tmp_path / "megatron", "megatron", fsync=False)
    assert any("FP8 weights are decoded to bf16" in note for note in report.notes)
    plain = reloom.convert(report.path, tmp_path / "bf16", "hf", fsync=False).path
    assert_same_bits(plain, {name: tensor.bfloat16() for name, tensor in exact.items()})
    assert "quantization_config" not in read_config(plain)
    assert {finding.cause for finding in reloom.verify(source, report.path).findings} == {"rounded"}
    if block != (128, 128):
        regridded = dict(weights.tensors(quant="fp8-block", dtype="f32"))
        assert_same_bits(regridded, quantizers.in_fp8(exact))


def test_every_fp8_code_and_a_zero_scale(qwen, tmp_path):
    source = fp8_copy(qwen, tmp_path / "fp8")
    codes = (torch.arange(160 * 288) % 256).byte().view(160, 288).view(torch.float8_e4m3fn)
    scales = torch.tensor([[0.25, 0, 3], [1e-30, 7, 1]])
    folders.edit_tensors(source, {EXPERT: codes, f"{EXPERT}_scale_inv": scales})
    found = dict(reloom.open(source).tensors(dtype="f32"))[EXPERT]
    torch.testing.assert_close(
        found, quantizers.decode_fp8(codes, scales), rtol=0, atol=0, equal_nan=True
    )
    assert found[0, 64] == 0.5


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({f"{EXPERT}_scale_inv": None}, {}, f"missing tensor {EXPERT}_scale_inv"),
        ({f"{EXPERT}_scale_inv": torch.ones(3, 2)}, {}, "[2, 3]"),
        ({EXPERT: torch.ones(160, 288)}, {}, f"unknown tensor {EXPERT}_scale_inv"),
        ({}, {"weight_block_size": [64, 128]}, "blocks of 64 x 128"),
        ({}, {"weight_block_size": [0, 128]}, "weight_block_size"),
        ({}, {"weight_block_size": 128}, "not two numbers"),
        ({}, None, "no quantization_config"),
    ],
)
def test_bad_fp8(run, qwen, tmp_path, tensors, settings, words):
    source = fp8_copy(qwen, tmp_path / "fp8")
    folders.edit_tensors(source, tensors)
    stated = read_config(source)["quantization_config"]
    edit_config(source, quantization_config=None if settings is None else stated | settings)
    folders.assert_refused(
        run, tmp_path, "convert", source, tmp_path / "out", "--to", "hf", naming=[words]
    )


@pytest.mark.parametrize(
    "settings", [{"store_dtype": "mxfp4"}, {"moe_quant_algo": "NVFP4"}, {"fmt": "e5m2"}]
)
def test_other_kinds_of_fp8_are_not_decoded(qwen, tmp_path, settings):
    source = fp8_copy(qwen, tmp_path / "fp8")
    stated = read_config(source)["quantization_config"] | settings
    edit_config(source, quantization_config=stated)
    out = reloom.convert(source, tmp_path / "out", "hf", fsync=False).path
    assert_same_bits(out, source)
    assert read_config(out)["quantization_config"] == stated
    with pytest.raises(reloom.Error, match="carried"):
        reloom.convert(source, tmp_path / "megatron", "megatron")


@pytest.mark.parametrize("value", [math.nan, -math.inf, 3e38])
@pytest.mark.parametrize("quant", ["mxfp4", "fp8-block"])
def test_a_value_that_cannot_be_quantized(run, gpt_oss, qwen, tmp_path, quant, value):
    source = folders.copy(gpt_oss if quant == "mxfp4" else qwen, tmp_path / "model")
    name = DOWN if quant == "mxfp4" else EXPERT
    tensor = read_tensors(source)[name]
    (tensor[1] if quant == "mxfp4" else tensor)[-1, -1] = value
    folders.edit_tensors(source, {name: tensor})
    command = ["convert", source, tmp_path / "out", "--to", "hf", "--quant", quant]
    folders.assert_refused(run, tmp_path, *command, naming=["layers.0.experts.", "expert 1", "NaN"])


def test_what_cannot_be_quantized(run, gpt_oss, tmp_path):
    narrow = saved(tmp_path / "narrow", "gpt-oss", intermediate_size=40, num_hidden_layers=1)
    for source, options, words in [
        (gpt_oss, ["hf", "--quant", "fp8-block"], "mxfp4"),
        (gpt_oss, ["megatron", "--quant", "mxfp4"], "cannot hold"),
        (narrow, ["hf", "--quant", "mxfp4"], "32-value blocks"),
        (gpt_oss, ["hf", "--base", gpt_oss], "nothing is being quantized"),
        (gpt_oss, ["hf", "--quant", "mxfp4", "--base", narrow], "other parameters"),
    ]:
        folders.assert_refused(
            run, tmp_path, "convert", source, tmp_path / "out", "--to", *options, naming=[words]
        )


@pytest.mark.parametrize("quant", ["mxfp4", "fp8-block"])
@pytest.mark.parametrize("step", [0.001, 0.5])
def test_the_report_of_error_and_survival(run, gpt_oss, qwen, tmp_path, quant, step):
    base = reloom.convert(
        gpt_oss if quant == "mxfp4" else qwen, tmp_path / "base", "hf", quant=quant
    ).path
    before, generator = quantizers.decoded(read_tensors(base)), torch.Generator().manual_seed(0)
    tuned = {
        n: t * (1 + step * torch.randn(t.shape, generator=generator)) for n, t in before.items()
    }
    folders.write_shards(source := decoded_copy(base, tmp_path / "tuned"), tuned)
    report = reloom.convert(source, tmp_path / "out", "hf", quant=quant, base=base)
    after = quantizers.decoded(read_tensors(report.path))

    def ups(tensors):
        if quant == "mxfp4":
            parts = [t[..., 1::2] for n, t in sorted(tensors.items()) if n.endswith("gate_up_proj")]
        else:
            parts = [t for n, t in sorted(tensors.items()) if "experts" in n and "up_proj" in n]
        return torch.cat([part.flatten() for part in parts]).double()

    found = {entry.parameter: entry for entry in report.quantization}
    assert len(found) == (3 if quant == "mxfp4" else 10)
    update, left = ups(tuned) - ups(before), ups(after) - ups(before)
    error = ((ups(after) - ups(tuned)).norm() / ups(tuned).norm()).item()
    assert found["experts.up"].error == pytest.approx(error, rel=1e-3)
    assert found["experts.up"].survived == pytest.approx(
        (update @ left / (update @ update)).item(), abs=1e-3
    )
    notes = run(
        "convert", source, tmp_path / "cli", "--to", "hf", "--quant", quant, "--base", base
    ).stderr
    assert "of the update survived" in notes and ("warning: experts.up" in notes) == (step < 0.1)


def test_a_sample_follows_an_fp8_config(run, tmp_path):
    config = MODELS["qwen3-moe"] | {"quantization_config": FP8 | {"weight_block_size": [128, 128]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run("sample", tmp_path / "out", "--model", tmp_path / "config.json")
    assert read_tensors(tmp_path / "out")[EXPERT].dtype == torch.float8_e4m3fn
    run("verify", tmp_path / "out")


def test_power_of_two_scales_keep_every_value_through_a_repair(tmp_path):
    base = saved(tmp_path / "base", "qwen3-moe-square")
    source = fp8_copy(base, tmp_path / "fp8")
    tensors = read_tensors(source)
    for number, name in enumerate(name for name in tensors if name.endswith("_scale_inv")):
        codes = tensors[name.removesuffix("_scale_inv")]
        codes.copy_(codes.float() * (1 - number % 8 / 16))  # Each significand as the largest.
        tensors[name] = tensors[name].log2().round().exp2()
    folders.edit_tensors(source, tensors)
    settings = FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    edit_config(source, quantization_config=settings)
    broken = folders.copy(source, tmp_path / "broken")
    folders.edit_tensors(broken, {EXPERT: tensors[EXPERT].T})
    reloom.repair(broken, tmp_path / "out", like=source)
    found = read_tensors(tmp_path / "out")
    assert_same_bits(quantizers.decoded(found), quantizers.decoded(tensors))
    assert found[f"{EXPERT}_scale_inv"].frexp().mantissa == 0.5
    assert read_config(tmp_path / "out")["quantization_config"]["scale_fmt"] == "ue8m0"


def test_repair_keeps_fp8(tmp_path):
    base = make_reference(tmp_path / "base", "qwen3-moe-square").folder
    broken = folders.copy(base, tmp_path / "broken")
    folders.edit_tensors(broken, {EXPERT: read_tensors(base)[EXPERT].T})
    reloom.repair(fp8_copy(broken, tmp_path / "fp8"), tmp_path / "out", like=base)
    expected = quantizers.in_fp8(read_tensors(base))
    found = read_tensors(tmp_path / "out")
    assert_same_bits({EXPERT: found[EXPERT]}, {EXPERT: expected[EXPERT]})
    torch.testing.assert_close(quantizers.decoded(found), quantizers.decoded(expected))


def test_repair_copies_the_blocks_that_stay_whole(qwen, tmp_path):
    """The scales are bf16, so that encoding again would show. Gate and up end within blocks."""
    source = fp8_copy(qwen, tmp_path / "fp8", scale_dtype=torch.bfloat16)
    tensors = read_tensors(source)
    gates = [name for name in tensors if "experts" in name and "gate_proj" in name]
    pairs = [(gate, gate.replace("gate_proj", "up_proj")) for gate in gates]
    broken = folders.copy(source, tmp_path / "broken")
    folders.edit_tensors(broken, {a: tensors[b] for pair in pairs for a, b in (pair, pair[::-1])})
    assert reloom.repair(broken, tmp_path / "out", like=qwen).repaired
    assert_same_bits(tmp_path / "out", tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_live_model_is_sent_in_mxfp4(gpt_oss, dtype):
    model = load_model(gpt_oss).to(dtype)
    sent = dict(LiveModel(model).tensors("sglang", quant="mxfp4", bucket_size="100KB"))
    assert_same_bits(sent, quantizers.in_mxfp4(model.state_dict()))


@pytest.mark.parametrize("huge", [3e19, 2e38])
@pytest.mark.parametrize("quant", ["mxfp4", "fp8-block"])
def test_the_report_holds_for_values_whose_squares_overflow(quant, huge, gpt_oss, qwen, tmp_path):
    source, name, encode = {
        "mxfp4": (gpt_oss, DOWN, quantizers.in_mxfp4),
        "fp8-block": (qwen, EXPERT, quantizers.in_fp8),
    }[quant]
    tuned, tensors = shutil.copytree(source, tmp_path / "tuned"), read_tensors(source)
    start = tensors[name].double()
    tensors[name].view(-1)[:2] = torch.tensor([huge, -0.7 * huge])
    save_file(tensors, tuned / "model.safetensors")
    report = reloom.convert(tuned, tmp_path / "out", "hf", quant=quant, base=source)
    assert not any("nan" in note or "inf%" in note for note in report.notes)

    exact = tensors[name].double()
    rounded = quantizers.decoded(encode({name: tensors[name]}))[name].double()
    (found,) = (each for each in report.quantization if each.survived is not None)
    assert found.error == pytest.approx(float((rounded - exact).norm() / exact.norm()), rel=1e-3)
    survived = ((rounded - start) * (exact - start)).sum() / (exact - start).square().sum()
    assert found.survived == pytest.approx(float(survived), rel=1e-3)


@pytest.mark.parametrize(("block", "whole_blocks"), [((32, 128), True), ((128, 128), False)])
def test_fused_fp8_experts_are_not_rounded_to_new_blocks(block, whole_blocks, qwen, tmp_path):
    """Their scales are larger than Reloom's would be, so that encoding again would show."""
    source, out = tmp_path / "source", tmp_path / "out"
    load_model(qwen).save_pretrained(source, save_original_format=False)
    tensors = read_tensors(source)
    for name in [name for name in tensors if name.endswith("_proj")]:
        pairs = [quantizers.encode_fp8(matrix, block) for matrix in tensors[name]]
        codes = torch.stack([each.float() * 0.7 for each, _ in pairs])
        tensors[name] = codes.to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.stack([each / 0.7 for _, each in pairs]).bfloat16()
    save_file(tensors, source / "model.safetensors")
    edit_config(source, quantization_config=FP8 | {"weight_block_size": block})
    assert not reloom.convert(source, out, "hf").quantization
    assert ("quantization_config" in read_config(out)) == whole_blocks
    expected = {}
    for name in ("gate_up_proj", "down_proj"):
        fused = f"model.layers.0.mlp.experts.{name}"
        pairs = zip(tensors[fused], tensors[f"{fused}_scale_inv"], strict=True)
        for number, (codes, scales) in enumerate(pairs):
            parts = name.split("_")[:-1]
            values = quantizers.decode_fp8(codes, scales, block).chunk(len(parts))
            for part, matrix in zip(parts, values, strict=True):
                key = f"model.layers.0.mlp.experts.{number}.{part}_proj.weight"
                expected[key] = matrix if whole_blocks else matrix.bfloat16().float()
    found = quantizers.decoded(read_tensors(out), block)
    assert_same_bits({key: found[key] for key in expected}, expected)
