"""Quantized models with no family, and the patterns that choose what is quantized."""

import json

import pytest
import torch

import reloom
from judges import releases
from judges.family_models import Draw, write_folder
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

BLOCK = (16, 8)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
SCALES = "_scale_inv"
LINEAR = {
    "attn.q_proj": (64, 64),
    "attn.k_proj": (32, 64),
    "attn.v_proj": (32, 64),
    "attn.out": (64, 64),
    "ffn.experts.0.w1": (40, 64),
    "ffn.experts.0.w2": (64, 40),
    "ffn.experts.1.w1": (40, 64),
    "ffn.experts.1.w2": (64, 40),
}
OUT = "net.blocks.0.attn.out.weight"


def plain_tensors():
    draw = Draw(0)
    tensors = {"net.embed_tokens.weight": draw.matrix(50, 64), "net.pos.weight": draw.matrix(9, 64)}
    for layer in ("net.blocks.0", "net.blocks.1", "net.blocks.10"):
        tensors |= {f"{layer}.{name}.weight": draw.matrix(*size) for name, size in LINEAR.items()}
        tensors[f"{layer}.attn.out.bias"] = draw.vector(64)
        tensors[f"{layer}.attn.norm.weight"] = draw.vector(64, around=1)
        tensors[f"{layer}.ffn.gate.weight"] = draw.matrix(2, 64)
        tensors[f"{layer}.conv.weight"] = draw.matrix(64, 4, 4)
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def in_fp8(tensors, chosen):
    """Gives the planes, and the values that they stand for."""
    planes, values, draw = dict(tensors), dict(tensors), Draw(1)
    for name in filter(chosen, tensors):
        shape = tensors[name].shape
        blocks = [-(-size // side) for size, side in zip(shape[-2:], BLOCK, strict=True)]
        scales = planes[name + SCALES] = draw.vector(*shape[:-2], *blocks, around=1) / 64
        codes = planes[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        scales = scales.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
        values[name] = codes.float() * scales[..., : shape[-2], : shape[-1]]
    return planes, values


def is_linear(name):
    return name.endswith(tuple(f"{module}.weight" for module in LINEAR))


def write(folder, tensors, **config):
    return write_folder(folder, tensors, {"model_type": "novel"} | config)


def convert(source, out, **options):
    return reloom.convert(source, out, "hf", fsync=False, **options)


def refuses(source, out, match, **options):
    with pytest.raises(reloom.Error, match=match):
        convert(source, out, **options)
    assert not out.exists()


def quantized_in(folder):
    return {name.removesuffix(SCALES) for name in read_tensors(folder) if name.endswith(SCALES)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("plain") / "in", plain_tensors())


@pytest.fixture(scope="module")
def llama(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("llama") / "in"
    run("sample", folder, "--model", "tiny-llama", "--no-fsync")
    return folder


@pytest.mark.parametrize("nested", [False, True])
def test_a_release_is_copied_or_decoded(tmp_path, out, nested):
    tensors = plain_tensors() | {"net.stack.experts.w": Draw(2).matrix(3, 40, 24).bfloat16()}
    planes, values = in_fp8(tensors, lambda name: is_linear(name) or name.endswith(".w"))
    stated, bare = {"quantization_config": FP8 | {"its_own": 1}}, {}
    if nested:
        stated, bare = {"text_config": stated}, {"text_config": {}}
    release = write(tmp_path / "fp8", planes, **stated)
    (release / "quantization_config.json").write_text("{}")
    decoded = write(tmp_path / "values", values, **bare)

    convert(release, out)
    assert_same_bits(out, release)
    assert read_config(out) == read_config(release)
    assert (out / "quantization_config.json").exists()

    convert(release, tmp_path / "f32", dtype="f32")
    assert_same_bits(tmp_path / "f32", {name: value.float() for name, value in values.items()})
    convert(release, tmp_path / "none", quant="none")
    assert_same_bits(tmp_path / "none", {name: value.bfloat16() for name, value in values.items()})
    assert read_config(tmp_path / "none") == read_config(decoded)
    assert not (tmp_path / "none" / "quantization_config.json").exists()

    assert reloom.open(release).fingerprint() == reloom.open(decoded).fingerprint()
    assert reloom.verify(release, decoded).same


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({OUT + SCALES: None}, f"missing tensor {OUT}{SCALES}"),
        ({OUT: None}, f"{OUT}{SCALES} is a plane of fp8-block, but no tensor {OUT} holds"),
        ({OUT: torch.ones(64, 64)}, f"{OUT}{SCALES} is a plane"),
    ],
)
def test_a_plane_that_is_missing_or_orphaned(tmp_path, out, changes, message):
    planes = in_fp8(plain_tensors(), is_linear)[0] | changes
    planes = {name: tensor for name, tensor in planes.items() if tensor is not None}
    refuses(write(tmp_path / "in", planes, quantization_config=FP8), out, message)


@pytest.mark.parametrize(
    ("changes", "config", "reason"),
    [
        ({OUT + "_offset": torch.ones(64)}, {}, "weight_offset is no plane"),
        ({OUT + SCALES: torch.ones(3, 3)}, {}, "are not those of fp8-block"),
        ({"net.x.weight": torch.ones(4, 4, dtype=torch.int32)}, {}, "net.x.weight no encoding"),
        (
            in_fp8({"net.h.0.c_proj.weight": torch.eye(16)}, bool)[0],
            {"model_type": "gpt2"},
            "Conv1D",
        ),
    ],
)
def test_planes_that_may_mean_something_else_move_as_bytes(tmp_path, out, changes, config, reason):
    planes = in_fp8(plain_tensors(), is_linear)[0] | changes
    source = write(tmp_path / "in", planes, quantization_config=FP8, **config)
    refuses(source, out, "cannot decode", quant="none")
    refuses(source, out, "cannot decode", quant="fp8-block", quant_only=["out"])
    assert any(reason in note for note in convert(source, out).notes)
    assert_same_bits(out, source)
    assert read_config(out) == read_config(source)


def test_a_save_beside_its_quantized_base(tmp_path, out):
    planes, _ = in_fp8(plain_tensors(), is_linear)
    base = write(tmp_path / "base", planes, quantization_config=FP8)
    torch.save(plain_tensors(), tmp_path / "state.pt")
    bare = write(tmp_path / "bare", plain_tensors())
    (bare / "config.json").unlink()
    for source in (tmp_path / "state.pt", bare):
        reloom.open(source, config=base).save(out, "hf", fsync=False, overwrite=True)
        assert_same_bits(out, plain_tensors())
        assert "quantization_config" not in read_config(out)


@pytest.mark.parametrize("carry", [False, True])
def test_planes_in_a_torch_save(llama, tmp_path, out, carry):
    planes, values = in_fp8(read_tensors(llama), lambda name: "_proj.weight" in name)
    source = tmp_path / "bin"
    source.mkdir()
    torch.save(planes, source / "pytorch_model.bin")
    (source / "config.json").write_text(
        json.dumps(read_config(llama) | {"quantization_config": FP8})
    )
    weights = reloom.open(source, carry=carry)
    assert bool(weights.describe().get("carried")) == carry
    weights.save(out, "hf", fsync=False)
    assert_same_bits(out, planes)
    weights.save(tmp_path / "f32", "hf", dtype="f32", fsync=False)
    assert_same_bits(tmp_path / "f32", {name: value.float() for name, value in values.items()})


def test_a_release_that_quantizes_its_head_and_embedding(llama, tmp_path, out):
    planes, values = in_fp8(read_tensors(llama), lambda name: "norm" not in name)
    config = read_config(llama) | {"quantization_config": FP8}
    weights = reloom.open(write_folder(tmp_path / "in", planes, config))
    assert not weights.describe().get("carried")
    weights.save(out, "hf", fsync=False)
    assert_same_bits(out, planes)
    weights.save(tmp_path / "f32", "hf", dtype="f32", fsync=False)
    assert_same_bits(tmp_path / "f32", {name: value.float() for name, value in values.items()})


def test_patterns_choose_a_carried_models_matrices(plain, tmp_path, out):
    convert(
        plain, out, quant="fp8-block", quant_only=["*_proj", "experts"], quant_except=["blocks.1"]
    )
    before, after = read_tensors(plain), read_tensors(out)
    wanted = {n for n in before if is_linear(n) and ".out." not in n and ".blocks.1." not in n}
    assert quantized_in(out) == wanted
    for name, tensor in before.items():
        if name in wanted:
            found = after[name].float() * after[name + SCALES]
            torch.testing.assert_close(found, tensor.float(), rtol=1 / 16, atol=1e-5)
        else:
            assert torch.equal(after[name], tensor)
    left = set(read_config(out)["quantization_config"]["modules_to_not_convert"])
    matrices = {n for n, tensor in before.items() if tensor.ndim == 2}
    assert left >= {n.removesuffix(".weight") for n in matrices - wanted}
    assert left >= {"lm_head", "net.blocks.1.ffn.experts"}
    assert not any(name.startswith(f"{module}.") for name in wanted for module in left)

    # From one encoding to another, what is not chosen is decoded.
    convert(out, tmp_path / "again", quant="fp8-block", quant_only=["blocks.0.attn.out"])
    assert quantized_in(tmp_path / "again") == {OUT}


@pytest.mark.parametrize(
    ("only", "without", "message"),
    [
        ([], [], "as in --quant-only .?k_proj,out,q_proj,v_proj,w1,w2"),
        ([], ["out"], "only carried"),
        (["o_proj"], [], "'o_proj' matches no projection"),
        (["proj"], [], "'proj' matches no projection"),
        (["out"], ["outs"], "'outs' matches no module"),
        (["out"], ["attn"], "leaves nothing"),
        (["attn"], [], r"attn.norm.weight, which has the shape \[64\]"),
        (["conv"], [], "is no matrix"),
        (["embed_tokens"], [], "is an embedding"),
        (["ffn"], [], "ffn.gate.weight, which is a router"),
        (["q_proj", "k_proj"], [], "but not net.blocks.0.attn.v_proj, and engines join"),
        (["w1"], [], "experts together"),
        (["experts"], ["experts.1"], "experts together"),
    ],
)
def test_patterns_that_cannot_be_followed(plain, out, only, without, message):
    refuses(plain, out, message, quant="fp8-block", quant_only=only or None, quant_except=without)


def test_conv1d_and_a_tied_head_are_not_quantized(tmp_path, out):
    names = ["wte", "lm_head", "h.0.attn.c_proj"]
    source = write(tmp_path / "in", {f"{name}.weight": torch.eye(32) for name in names})
    convert(source, tmp_path / "linear", quant="fp8-block", quant_only=["c_proj", "lm_head"])
    assert (
        "lm_head"
        not in read_config(tmp_path / "linear")["quantization_config"]["modules_to_not_convert"]
    )
    edit_config(source, model_type="gpt2", tie_word_embeddings=True)
    refuses(source, out, "Conv1D", quant="fp8-block", quant_only=["c_proj"])
    refuses(source, out, "tied", quant="fp8-block", quant_only=["lm_head"])


def test_an_exception_that_ends_a_quantized_name(tmp_path, out):
    source = write(tmp_path / "in", {f"{n}.weight": torch.eye(32) for n in ["proj", "h.0.up_proj"]})
    refuses(source, out, "could not tell h.0.up_proj", quant="fp8-block", quant_only=["up_proj"])
    convert(source, out, quant="fp8-block:compressed-tensors", quant_only=["up_proj"])


def test_a_base_is_carried_with_its_model(run, llama, tmp_path, out):
    name = "model.layers.0.mlp.up_proj.weight"
    tuned = releases.changed(llama, tmp_path / "tuned", {name: read_tensors(llama)[name] * 2})
    report = convert(tuned, out, quant="int8:channel", quant_only="mlp", base=llama, carry=True)
    [share] = [entry.survived for entry in report.quantization if entry.survived is not None]
    assert share == pytest.approx(1, abs=0.01)
    options = ["--quant", "int8:channel", "--quant-only", "mlp", "--base", llama, "--carry"]
    assert "survived" in run("convert", tuned, tmp_path / "other", "--to", "hf", *options).stderr


def test_a_trainers_layout_holds_no_encoding(tmp_path, out):
    planes, values = in_fp8(plain_tensors(), is_linear)
    release = write(tmp_path / "release", planes, quantization_config=FP8)
    with pytest.raises(reloom.Error, match="automodel layout cannot hold"):
        reloom.convert(release, out, "automodel", quant="fp8-block", quant_only="out")
    reloom.convert(release, out, "automodel", fsync=False)
    assert_same_bits(out / "model", {name: each.bfloat16() for name, each in values.items()})
    assert "quantization_config" not in read_config(out / "model/.hf_metadata")


def test_patterns_narrow_a_family(llama, out):
    refuses(llama, out, "'lm_head' matches no projection", quant="int4", quant_only=["lm_head"])
    refuses(llama, out, "engines join", quant="fp8-block", quant_except=["up_proj"])
    refuses(llama, out, "name one with --quant", quant_except=["mlp"])
    convert(llama, out, quant="fp8-block", quant_only=["mlp"], quant_except=["layers.0", "lm_head"])
    names = read_tensors(llama)
    assert quantized_in(out) == {n for n in names if ".mlp." in n and ".layers.0." not in n}
    left = read_config(out)["quantization_config"]["modules_to_not_convert"]
    assert {"model.layers.0.mlp.up_proj", "model.layers.1.self_attn.q_proj"} <= set(left)


def test_a_width_that_does_not_fit_the_block(plain, out):
    options = {"quant": "mxfp4", "quant_only": ["out", "experts"]}
    refuses(plain, out, r"experts.0.w2.weight.*--quant-except experts", **options)
    convert(plain, out, quant_except=["experts"], **options)
    assert sum(name.endswith("_packed") for name in read_tensors(out)) == 3


def test_granites_experts_are_written_one_by_one(run, tmp_path, out):
    source = tmp_path / "in"
    run("sample", source, "--model", "tiny-granite-moe", "--no-fsync")
    assert any("experts random" in n for n in convert(source, out, quant="fp8-block").notes)
    block = "model.layers.1.block_sparse_moe."
    before, after = read_tensors(source), read_tensors(out)
    gate, up = before[block + "input_linear.weight"][2].chunk(2)
    down = before[block + "output_linear.weight"][2]
    for part, matrix in {"gate": gate, "up": up, "down": down}.items():
        name = f"{block}experts.2.{part}_proj.weight"
        found = after[name].float() * after[name + SCALES]
        torch.testing.assert_close(found, matrix.float(), rtol=1 / 16, atol=1e-5)
    convert(out, tmp_path / "kept")
    assert_same_bits(tmp_path / "kept", out)
    convert(out, tmp_path / "decoded", quant="none")
    assert read_tensors(tmp_path / "decoded").keys() == before.keys()
    convert(source, tmp_path / "rest", quant="fp8-block", quant_except=["experts"])
    assert block + "input_linear.weight" in read_tensors(tmp_path / "rest")


def test_gpt_oss_has_experts_in_one_encoding(run, tmp_path, out):
    source = tmp_path / "in"
    run("sample", source, "--model", "tiny-gpt-oss", "--no-fsync")
    refuses(source, out, "add --quant-except experts", quant="fp8-block")
    refuses(source, out, "no patterns", quant="mxfp4", quant_except=["layers.0"])
    convert(source, out, quant="fp8-block", quant_except=["experts"])
    assert quantized_in(out) == {name for name in read_tensors(source) if "_proj.weight" in name}


@pytest.mark.parametrize("quant", ["int4:group=16,asymmetric", "fp8-channel", "nvfp4:modelopt"])
def test_a_sample_has_its_configs_scheme(run, tmp_path, out, quant):
    run("sample", tmp_path / "in", "--model", "tiny-qwen3-moe", "--no-fsync")
    convert(tmp_path / "in", out, quant=quant, quant_except=["o_proj"])
    run("sample", tmp_path / "sample", "--model", out / "config.json", "--no-fsync")
    assert_same_bits(tmp_path / "sample", out)
    assert read_config(tmp_path / "sample") == read_config(out)
