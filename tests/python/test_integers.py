"""INT4 and INT8, each direction alone against torch."""

import functools

import pytest
import torch

import reloom
from judges import folders, hf_models, integers
from judges.family_models import write_folder
from judges.integers import form
from judges.tensors import assert_same_bits, read_config, read_tensors

# o_proj is square. 20 rows of k_proj end within a word of zero points.
EVEN = {"num_hidden_layers": 1, "head_dim": 16, "num_attention_heads": 4}
ODD = EVEN | {"hidden_size": 44, "intermediate_size": 51, "head_dim": 10}
SHORT = EVEN | {"head_dim": 10, "num_attention_heads": 16}
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def build(sizes, dtype):
        folder = tmp_path_factory.mktemp("plain")
        settings = hf_models.MODELS["llama-biased-tied"] | dict(sizes)
        hf_models.random_model(settings).to(dtype).save_pretrained(folder)
        return folder

    return lambda sizes=EVEN, dtype=torch.bfloat16: build(tuple(sizes.items()), dtype)


def release(source, folder, weights, packed=True, changes=None):
    tensors = integers.encoded(read_tensors(source), weights, packed) | (changes or {})
    config = read_config(source) | {"quantization_config": integers.settings(weights, packed)}
    return write_folder(folder, {k: v for k, v in tensors.items() if v is not None}, config)


def converted(source, folder, **options):
    return reloom.convert(source, folder, "hf", fsync=False, **options).path


def in_f32(source, folder):
    return converted(source, folder, quant="none", dtype="f32")


FORMS = {
    "int4": (form(4, 32), True, EVEN),
    "int4-asymmetric": (form(4, 16, False), True, SHORT),
    "int8-asymmetric": (form(8, 32, False), True, SHORT),
    "int4-channel-padded": (form(4, "channel", False), True, ODD),
    "int8-channel-padded": (form(8, "channel"), True, ODD),
    "int4-tensor": (form(4, "tensor"), True, ODD),
    "int8-tensor-asymmetric": (form(8, "tensor", False), True, EVEN),
    "int8-bytes": (form(8, "channel"), False, ODD),
    "int8-bytes-tensor": (form(8, "tensor"), False, EVEN),
    "int4-bytes-asymmetric": (form(4, 4, False), False, EVEN),
}


@pytest.mark.parametrize("name", FORMS)
def test_decodes_and_keeps(model, tmp_path, name):
    weights, packed, sizes = FORMS[name]
    source = release(model(sizes), tmp_path / "in", weights, packed)
    expected = integers.decoded(read_tensors(source), weights)
    assert_same_bits(in_f32(source, tmp_path / "f32"), expected)
    kept = converted(source, tmp_path / "kept")
    assert_same_bits(kept, source)
    assert read_config(kept)["quantization_config"] == read_config(source)["quantization_config"]
    # With no family, only the planes show a padded row's length.
    carried = converted(source, tmp_path / "carried", carry=True, quant="none", dtype="f32")
    assert_same_bits(carried, expected)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "int8-tensor-asymmetric"])
def test_like_keeps_a_release_and_encodes_what_changed(model, tmp_path, name):
    weights, packed, sizes = FORMS[name]
    source = release(model(sizes), tmp_path / "in", weights, packed)
    trained = converted(source, tmp_path / "bf16", quant="none")
    assert_same_bits(converted(trained, tmp_path / "same", like=source), source)

    wanted = read_tensors(trained)[UP].flip(0) * 3
    folders.edit_tensors(trained, {UP: wanted})
    out = read_tensors(converted(trained, tmp_path / "other", like=source))
    found = integers.decoded(out, weights)[UP]
    plain = integers.decode(integers.nearest(wanted, weights, packed), weights)
    # A matrix's one scale is only doubled.
    room = 2.5 if weights["strategy"] == "tensor" else 1.001
    assert (found - wanted).norm() <= room * (plain - wanted).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("quant", "weights", "sizes"),
    [
        ("int4:group=32", form(4, 32), EVEN),
        ("int4:group=16,asymmetric", form(4, 16, False), SHORT),
        ("int8:group=32,asymmetric", form(8, 32, False), SHORT),
        ("int4:channel,asymmetric", form(4, "channel", False), ODD),
        ("int8:channel", form(8, "channel"), ODD),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_encodes(model, tmp_path, quant, weights, sizes, dtype):
    source = model(sizes, dtype)
    exact = read_tensors(source)
    expected = integers.encoded(exact, weights)
    assert_same_bits(converted(source, tmp_path / "nearest", quant=f"{quant},nearest"), expected)

    out = converted(source, tmp_path / "searched", quant=quant)
    [group] = read_config(out)["quantization_config"]["config_groups"].values()
    assert {key: group["weights"].get(key) for key in weights} == weights
    found, plain = integers.decoded(read_tensors(out), weights), integers.decoded(expected, weights)
    for name in [name for name in exact if name.endswith("_proj.weight")]:
        width = weights["group_size"] or exact[name].shape[1]
        ours, theirs = (
            (side[name].double() - exact[name]).square().reshape(-1, width).sum(1)
            for side in (found, plain)
        )
        assert (ours <= theirs).all()
        assert ours.sum() < theirs.sum()


def test_encodes_for_int8_activations(model, tmp_path):
    out = converted(model(ODD), tmp_path / "out", quant="int8:activations,nearest")
    assert_same_bits(out, integers.encoded(read_tensors(model(ODD)), form(8, "channel"), False))
    [group] = read_config(out)["quantization_config"]["config_groups"].values()
    assert group["format"] == "int-quantized"
    assert group["input_activations"].items() >= {"strategy": "token", "dynamic": True}.items()


def test_zeros_and_tiny_values_stay_finite(model, tmp_path):
    source = folders.copy(model(dtype=torch.float16), tmp_path / "in")
    values = read_tensors(source)[UP]
    values[0], values[1], values[2] = 0, values[1] * 1e-4, values[2].abs()
    folders.edit_tensors(source, {UP: values})
    for number, weights in enumerate([form(8, 32), form(8, 32, False)]):
        quant = "int8:group=32" + ",asymmetric" * number
        out = read_tensors(converted(source, tmp_path / str(number), quant=quant))
        errors = (integers.decoded(out, weights)[UP] - values).abs().amax(1)
        assert (out[f"{UP}_scale"] > 0).all()
        # A subnormal scale is rounded by up to 2^-25.
        assert (errors <= values.float().abs().amax(1) / 50 + 256 * 2.0**-25).all()
        assert errors[0] == 0


@pytest.mark.parametrize("symmetric", [True, False])
def test_columns_in_gptqs_order(model, tmp_path, symmetric):
    weights, exact = form(4, 16, symmetric, actorder="group"), read_tensors(model(SHORT))
    generator = torch.Generator().manual_seed(0)
    orders = {
        f"{name}_g_idx": torch.randperm(tensor.shape[1], generator=generator).int() // 16
        for name, tensor in exact.items()
        if name.endswith("_proj.weight")
    }
    in_order = integers.decoded(integers.encoded(exact, weights), weights)
    source = release(model(SHORT), tmp_path / "in", weights, changes=orders)
    expected = integers.decoded(read_tensors(source), weights)
    assert not torch.equal(expected[UP], in_order[UP])
    assert_same_bits(in_f32(source, tmp_path / "f32"), expected)
    assert_same_bits(converted(source, tmp_path / "kept"), source)

    folders.edit_tensors(source, {f"{UP}_g_idx": torch.full((64,), -1, dtype=torch.int32)})
    assert_same_bits(in_f32(source, tmp_path / "unset"), expected | {UP: in_order[UP]})
    folders.edit_tensors(source, {f"{UP}_g_idx": torch.full((64,), 4, dtype=torch.int32)})
    with pytest.raises(reloom.Error, match="column 0 in group 4, of 4"):
        in_f32(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({f"{UP}_scale": None}, [f"{UP}_scale"]),
        ({f"{UP}_zero_point": None}, [f"{UP}_zero_point"]),
        ({f"{UP}_shape": torch.tensor([64, 96])}, [f"{UP}_shape", "[64, 96]"]),
        ({f"{UP}_scale": torch.ones(96, 1).bfloat16()}, [f"{UP}_scale", "[96, 2]"]),
        ({f"{UP}_zero_point": torch.zeros(96, 2).char()}, [f"{UP}_zero_point", "i32"]),
    ],
)
def test_damaged_planes_are_refused(run, model, tmp_path, changes, naming):
    source = release(model(), tmp_path / "in", form(4, 32, False), changes=changes)
    arguments = ["convert", source, tmp_path / "out", "--to", "hf", "--quant", "none"]
    folders.assert_refused(run, tmp_path, *arguments, naming=naming)


@pytest.mark.parametrize("suffix", ["_zero_point", "_g_idx"])
def test_a_plane_that_the_config_lacks_is_not_passed_over(run, model, tmp_path, suffix):
    stray = {UP + suffix: torch.ones(64, dtype=torch.int32)}
    source = release(model(), tmp_path / "in", form(4, 32), changes=stray)
    arguments = ["convert", source, tmp_path / "out", "--to", "hf", "--quant", "none"]
    folders.assert_refused(run, tmp_path, *arguments, naming=[UP + suffix])
    folders.assert_refused(run, tmp_path, *arguments, "--carry", naming=[UP + suffix])


@pytest.mark.parametrize(
    ("quant", "value", "naming"),
    [
        ("int4", 1, ["_proj.weight", "128"]),
        ("int8:group=64", 1, ["down_proj.weight", "64"]),
        ("int4:block=2x32", 1, ["group=N"]),
        ("int4:e8m0", 1, ["e8m0"]),
        ("int4:activations", 1, ["activations"]),
        ("int8:group=32,activations", 1, ["by channel"]),
        ("int4:group=32", torch.inf, ["up", "infinity"]),
        ("int8:channel,asymmetric", torch.nan, ["up", "NaN"]),
    ],
)
def test_what_cannot_be_encoded_is_refused(run, model, tmp_path, quant, value, naming):
    source = folders.copy(model(), tmp_path / "in")
    values = read_tensors(source)[UP]
    values[-1, -1] = value
    folders.edit_tensors(source, {UP: values})
    arguments = ["convert", source, tmp_path / "out", "--to", "hf", "--quant", quant]
    folders.assert_refused(run, tmp_path, *arguments, naming=naming)
