"""In every encoding, `verify` tells rounding from faults, and `repair` undoes what lost nothing."""

import pytest
import torch

import reloom
from judges import encodings, folders, read_only
from judges.encodings import decode, decoded_in_memory, encode, encoded, original  # noqa: F401
from judges.faults import DOWN, GATE, UP, Stored, fine_tuned, named
from judges.hf_models import MODELS, random_model
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

# ruff: noqa: F811

INT4, ASYMMETRIC, MODELOPT = "int4:group=32", "int4:group=64,asymmetric", "nvfp4:modelopt"
COARSE = [INT4, "nvfp4", "mxfp4", "gptq", "nf4"]
LAYER = "model.layers.0."
O_PROJ, OUT = f"{LAYER}self_attn.o_proj.", "layers.0.attention.out"


def expert(number, part):
    return f"{LAYER}mlp.experts.{number}.{part}_proj.weight"


def roundings(verdict):
    assert {finding.cause for finding in verdict.findings} == {"rounded"}, verdict.findings
    return {finding.detail.split(";")[0] for finding in verdict.findings}


def faults_in(*pair, **options):
    return named(reloom.verify(*pair, **options).findings, ["rounded"])


@pytest.fixture
def edited(encoded, tmp_path):
    """A copy in which each named tensor went through its function."""

    def edited(encoding, changes):
        folder = folders.copy(encoded(encoding), tmp_path / "edited")
        tensors = read_tensors(folder)
        folders.edit_tensors(folder, {name: edit(tensors[name]) for name, edit in changes.items()})
        return folder

    return edited


@pytest.mark.parametrize("encoding", encodings.ALL)
def test_each_encoding_is_a_rounding(original, encoded, encoding, tmp_path):
    folder, precision = encoded(encoding), encodings.precision(encoding)
    assert reloom.verify(folder)
    verdict = reloom.verify(original, folder, logits=True)
    assert verdict and roundings(verdict) == {f"to {precision}"}
    assert roundings(reloom.verify(folder, original, carry=True)) == {f"to {precision}"}
    # Groups that were scattered by a list do not show in the values.
    if encoding != "gptq":
        copy = decode(folder, tmp_path / "copy", "bf16")
        assert roundings(reloom.verify(copy, original)) == {
            f"to {precision.replace('mxfp8', 'fp8')}"
        }


@pytest.mark.parametrize(
    "pair", [("fp8-block", INT4), (INT4, "nvfp4"), ("mxfp4", "nf4"), (INT4, ASYMMETRIC)], ids=str
)
def test_two_quantized_sides(original, encoded, pair, tmp_path):
    first, second = map(encoded, pair)
    assert all(" in the second" in how for how in roundings(reloom.verify(first, second)))
    again = encode(decode(first, tmp_path / "decoded"), tmp_path / "again", pair[1])
    assert roundings(reloom.verify(first, again))
    tuned = fine_tuned(Stored.read(original), 0.1).write(tmp_path / "tuned")
    verdict = reloom.verify(first, encode(tuned, tmp_path / "other", pair[1]))
    assert not named(verdict.findings, ["changed"])


@pytest.mark.parametrize("encoding", [*COARSE, "int8", "fp8-channel"])
def test_a_light_fine_tune_is_no_rounding(original, encoding, tmp_path):
    tuned = fine_tuned(Stored.read(original), 0.03).write(tmp_path / "tuned")
    verdict = reloom.verify(encode(tuned, tmp_path / "encoded", encoding), original)
    assert {finding.cause for finding in verdict.findings} == {"changed"}


@pytest.mark.parametrize("encoding", COARSE)
def test_faults_show_through_the_noise(original, encoding, tmp_path):
    model = Stored.read(original)
    tensors, stale = model.tensors, fine_tuned(model, 0.1).tensors
    tensors[expert(1, "down")] = tensors[expert(1, "down")].T
    gate, up = expert(0, "gate"), expert(0, "up")
    tensors[gate], tensors[up] = tensors[up], tensors[gate]
    q, k, v = (f"{LAYER}self_attn.{part}_proj.weight" for part in "qkv")
    tensors[q][100:102] = stale[q][100:102]
    tensors[k][77, 64:] = 0
    tensors[v][64:72] = 0
    tensors[f"{O_PROJ}weight"] *= 2
    broken = encode(model.write(tmp_path / "model"), tmp_path / "encoded", encoding)
    verdict = reloom.verify(broken, original)
    assert named(verdict.findings) == {
        (f"layers.0.{DOWN}", "transposed"),
        (f"layers.0.{GATE}", "gate_up_swapped"),
        (f"layers.0.{UP}", "gate_up_swapped"),
        ("layers.0.attention.q", "changed"),
        ("layers.0.attention.k", "changed"),
        ("layers.0.attention.v", "unrelated"),
        (OUT, "scaled"),
    }
    [stray] = [each for each in verdict.findings if each.parameter.endswith(".k")]
    assert "does not explain row 77" in stray.detail


def test_a_scale_that_is_a_little_off_is_no_rounding(encoded, edited):
    folder = edited("nvfp4", {f"{O_PROJ}weight_global_scale": lambda scale: scale * 1.04})
    assert named(reloom.verify(folder, encoded("nvfp4")).findings) == {(OUT, "changed")}


def reordered(places):
    """Nibble i of each word becomes what nibble `places[i]` was."""

    def reorder(codes):
        pairs = codes.contiguous().view(torch.uint8)
        nibbles = torch.stack([pairs & 15, pairs >> 4], -1).view(-1, 8)[:, places]
        return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(pairs.shape).view(codes.dtype)

    return reorder


def xor(mask):
    return lambda codes: (codes.contiguous().view(torch.uint8) ^ mask).view(codes.dtype)


def lowered(zeros):
    pairs = zeros.contiguous().view(torch.uint8)
    return ((pairs - 1) & 15 | (pairs - 16) & 240).view(zeros.dtype)


SWAPPED, REVERSED = reordered([1, 0, 3, 2, 5, 4, 7, 6]), reordered([7, 6, 5, 4, 3, 2, 1, 0])
AS_AWQ, AS_PLAIN = reordered(read_only.AWQ_ROWS), reordered([0, 4, 1, 5, 2, 6, 3, 7])
MENDABLE = [
    ("nvfp4", {"weight_global_scale": torch.reciprocal}, "scale_inverted"),
    (MODELOPT, {"weight_scale_2": torch.reciprocal}, "scale_inverted"),
    ("fp8-block", {"weight_scale_inv": torch.reciprocal}, "scale_inverted"),
    ("nvfp4", {"weight_packed": SWAPPED}, "nibble_order"),
    ("nf4", {"weight": SWAPPED}, "nibble_order"),
    (INT4, {"weight_packed": REVERSED}, "packing_order"),
    (INT4, {"weight_packed": AS_AWQ}, "packing_order"),
    (INT4, {"weight_packed": xor(0x88)}, "packing_order"),
    ("awq", {"qweight": AS_PLAIN, "qzeros": AS_PLAIN}, "packing_order"),
    ("gptq", {"qweight": AS_AWQ}, "packing_order"),
    ("awq", {"qzeros": lowered}, "zero_point"),
    (ASYMMETRIC, {"weight_zero_point": lowered}, "zero_point"),
]


@pytest.mark.parametrize(("encoding", "changes", "cause"), MENDABLE)
def test_faults_in_cells_are_named_and_undone(
    original, encoded, edited, tmp_path, encoding, changes, cause
):
    broken = edited(encoding, {O_PROJ + plane: edit for plane, edit in changes.items()})
    assert faults_in(broken, original) == {(OUT, cause)}
    [finding] = reloom.verify(encoded(encoding), broken, carry=True).findings
    assert finding.cause == cause
    report = reloom.repair(broken, tmp_path / "mended", original, fsync=False)
    [finding] = report.repaired
    assert O_PROJ + next(iter(changes)) in finding.detail
    mended, right = read_tensors(tmp_path / "mended"), read_tensors(encoded(encoding))
    if cause == "scale_inverted":
        name = O_PROJ + next(iter(changes))
        torch.testing.assert_close(mended.pop(name), right.pop(name), rtol=2e-7, atol=0)
        assert faults_in(broken) == {(OUT, cause)}
    assert_same_bits(mended, right)
    with pytest.raises(reloom.Error, match="the fault is the base's"):
        reloom.repair(original, tmp_path / "wrong", broken)


@pytest.mark.parametrize(
    "shard", [(slice(0, 8),), (slice(None), slice(0, 7))], ids=["rows", "columns"]
)
def test_repair_spoils_no_part_that_was_right(original, tmp_path, shard):
    folder = encode(original, tmp_path / "broken", "int4:group=16,asymmetric")
    zeros = read_tensors(folder)[f"{O_PROJ}weight_zero_point"].clone()
    zeros[shard] = lowered(zeros)[shard]
    folders.edit_tensors(folder, {f"{O_PROJ}weight_zero_point": zeros})
    with pytest.raises(reloom.Error, match=r"nothing was written.*spoils (row 64|column 112) of"):
        reloom.repair(folder, tmp_path / "mended", original)


def test_gptq_in_the_other_versions_zero_points(original, encoded, tmp_path):
    folder = folders.copy(encoded("gptq"), tmp_path / "broken")
    edit_config(folder, quantization_config=encodings.GPTQ | {"checkpoint_format": "gptq"})
    assert {finding.cause for finding in reloom.verify(folder, original).findings} == {"zero_point"}
    reloom.repair(folder, tmp_path / "mended", original, fsync=False)
    assert reloom.verify(tmp_path / "mended", encoded("gptq"))


def with_first(value):
    return lambda scales: (
        scales.float()
        .flatten()
        .index_fill(0, torch.tensor(0), value)
        .view(scales.shape)
        .to(scales.dtype)
    )


@pytest.mark.parametrize(
    ("encoding", "plane", "edit", "cause", "shows_alone"),
    [
        ("nvfp4", "weight_global_scale", torch.ones_like, "scale_lost", True),
        (MODELOPT, "weight_scale_2", torch.ones_like, "scale_lost", True),
        ("fp8-tensor", "weight_scale", torch.ones_like, "scale_lost", True),
        ("nvfp4", "weight_global_scale", lambda _: None, "missing", True),
        (ASYMMETRIC, "weight_zero_point", lambda _: None, "missing", True),
        (ASYMMETRIC, "weight_zero_point", lambda z: xor(0x88)(z * 0), "zero_point", False),
        ("nvfp4", "weight_scale", with_first(-1), "bad_scale", True),
        (INT4, "weight_scale", with_first(0), "bad_scale", True),
        ("fp8-channel", "weight_scale", with_first(torch.inf), "bad_scale", True),
    ],
)
def test_what_was_lost_is_named_and_refused(
    original, edited, tmp_path, encoding, plane, edit, cause, shows_alone
):
    broken = edited(encoding, {O_PROJ + plane: edit})
    [finding] = [each for each in reloom.verify(original, broken).findings if each.cause == cause]
    assert finding.parameter == OUT and O_PROJ in finding.detail
    assert ((OUT, cause) in faults_in(broken)) == shows_alone
    with pytest.raises(reloom.Error, match=f"nothing was written.*{cause}"):
        reloom.repair(broken, tmp_path / "mended", original)


def test_zero_points_that_the_config_lost_too(original, encoded, tmp_path):
    folder = folders.copy(encoded(ASYMMETRIC), tmp_path / "model")
    folders.edit_tensors(folder, {n: None for n in read_tensors(folder) if "zero_point" in n})
    settings = read_config(folder)["quantization_config"]
    for group in settings["config_groups"].values():
        group["weights"]["symmetric"] = True
    edit_config(folder, quantization_config=settings)
    for side in (folder, decode(folder, tmp_path / "decoded", "bf16")):
        assert {finding.cause for finding in reloom.verify(side, original).findings} == {
            "zero_point"
        }


def test_faults_of_a_decoder_show_in_its_copy(original, encoded, tmp_path):
    model, planes = decoded_in_memory(encoded("nvfp4")), read_tensors(encoded("nvfp4"))
    q, k, v = (f"{LAYER}self_attn.{part}_proj.weight" for part in "qkv")
    model.tensors[v] = model.tensors[v].unflatten(1, (-1, 8))[..., read_only.AWQ_ROWS].flatten(1)
    reloom.repair(model.write(tmp_path / "moved"), tmp_path / "mended", original, fsync=False)
    assert reloom.verify(tmp_path / "mended", encoded("nvfp4"))
    model.tensors[q] = (model.tensors[q] * planes[f"{q}_global_scale"]).bfloat16()
    model.tensors[k] = (model.tensors[k] * planes[f"{k}_global_scale"] ** 2).bfloat16()
    assert faults_in(model.write(tmp_path / "copy"), original) == {
        ("layers.0.attention.q", "scale_lost"),
        ("layers.0.attention.k", "scale_inverted"),
        ("layers.0.attention.v", "packing_order"),
    }


def test_fused_matrices_must_share_their_global_scale(original, edited):
    name = expert(1, "up")
    halve = {
        f"{name}_scale": lambda s: (s.float() / 2).to(s.dtype),
        f"{name}_global_scale": lambda s: s / 2,
    }
    folder = edited("nvfp4", halve)
    assert (
        faults_in(folder) == faults_in(original, folder) == {(f"layers.0.{UP}", "scales_unshared")}
    )
    assert faults_in(folder, carry=True) == {(name, "scales_unshared")}
    assert reloom.verify(folder, folder)


@pytest.mark.parametrize("encoding", [INT4, "nvfp4", "fp8-block", "gptq"])
def test_a_carried_transpose_is_mended_without_rounding(original, encoding, tmp_path):
    model = Stored.read(original)
    model.tensors[f"{O_PROJ}weight"] = model.tensors[f"{O_PROJ}weight"].T
    broken = encode(model.write(tmp_path / "turned"), tmp_path / "broken", encoding)
    reloom.repair(broken, tmp_path / "back", original, carry=True, fsync=False)
    expected = decoded_in_memory(broken).tensors
    expected[f"{O_PROJ}weight"] = expected[f"{O_PROJ}weight"].T
    found = decoded_in_memory(tmp_path / "back").tensors
    torch.testing.assert_close(found, expected, rtol=2**-8, atol=0)


def test_nf4_under_rounded_scales_with_a_huge_weight(original, tmp_path):
    model = Stored.read(original)
    weight = model.tensors[f"{O_PROJ}weight"]
    weight[0, 0] = 600 * weight.std()
    weight[1:] *= torch.linspace(0.1, 3, 127)[:, None]
    source = model.write(tmp_path / "source")
    folder = encode(source, tmp_path / "nf4", "nf4")
    assert roundings(reloom.verify(folder, source)) == {"to nf4"}
    weight[100, :64] *= 2
    assert faults_in(folder, model.write(tmp_path / "other")) == {(OUT, "changed")}


def test_a_block_may_have_its_peak_in_the_row_before(tmp_path):
    random_model(MODELS["llama"]).save_pretrained(tmp_path / "saved")
    model = Stored.read(tmp_path / "saved")
    weight = model.tensors[f"{O_PROJ}weight"]
    assert weight.shape[1] == 96
    weight[0::2, -1] = 8 * weight.std()
    source, config = model.write(tmp_path / "source"), encodings.READ_ONLY["nf4"][0]
    read_only.quantized_copy(source, tmp_path / "nf4", config, lambda _, w: read_only.nf4(w))
    assert roundings(reloom.verify(tmp_path / "nf4", source)) == {"to nf4"}


def test_logits_fail_a_model_that_did_not_survive_its_rounding(original, tmp_path):
    model = Stored.read(original)
    model.tensors["lm_head.weight"] *= 1000
    sharp = model.write(tmp_path / "sharp")
    verdict = reloom.verify(sharp, encode(sharp, tmp_path / "encoded", INT4), logits=True)
    assert roundings(verdict) == {"to int4"} and verdict.logits.mean_kl > 2
    assert not verdict and verdict.logits.max_kl_allowed <= 2


@pytest.mark.parametrize("encoding", [ASYMMETRIC, "nvfp4", "fp8-channel", "gptq", "nf4"])
def test_repair_rounds_nothing_again(original, encoded, encoding, tmp_path):
    folder, planes = (
        folders.copy(encoded(encoding), tmp_path / "swapped"),
        read_tensors(encoded(encoding)),
    )
    gates = [name for name in planes if "gate_proj" in name]
    pairs = [(name, name.replace("gate_proj", "up_proj")) for name in gates]
    folders.edit_tensors(folder, {a: planes[b] for pair in pairs for a, b in (pair, pair[::-1])})
    reloom.repair(folder, tmp_path / "mended", original, fsync=False)
    assert_same_bits(tmp_path / "mended", planes)

    model = Stored.read(original)
    model.tensors[f"{O_PROJ}weight"] = model.tensors[f"{O_PROJ}weight"].T
    broken = encode(model.write(tmp_path / "turned"), tmp_path / "broken", encoding)
    report = reloom.repair(broken, tmp_path / "back", original, fsync=False)
    assert any("out of their blocks" in note for note in report.saved.notes)
    expected = decoded_in_memory(broken).tensors
    expected[f"{O_PROJ}weight"] = expected[f"{O_PROJ}weight"].T
    assert_same_bits(tmp_path / "back", {name: each.bfloat16() for name, each in expected.items()})
