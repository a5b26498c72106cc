"""NVFP4, and MXFP4 outside GPT-OSS, judged by torch references of the stated rules."""

import pytest
import torch

import reloom
from judges import folders, fp4, quantizers
from judges.hf_models import MODELS, random_model
from judges.tensors import assert_same_bits, read_tensors

DIALECTS = list(fp4.PLANES)
DOWN = "model.layers.0.mlp.experts.1.down_proj.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 160, "moe_intermediate_size": 96, "head_dim": 32}
    sizes |= {"num_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    random_model(MODELS["qwen3-moe"] | sizes).bfloat16().save_pretrained(folder)
    return folder


def converted(source, folder, to="hf", **options):
    reloom.convert(source, folder, to, fsync=False, **options)
    return folder


def block_errors(found, exact, size):
    return (found.double() - exact.double()).square().unflatten(-1, (-1, size)).sum(-1)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_nearest_nvfp4_follows_the_rules_and_fused_matrices_share_a_scale(model, tmp_path, dialect):
    out = converted(model, tmp_path / "out", quant=f"nvfp4:{dialect},nearest")
    assert_same_bits(out, fp4.in_nvfp4(read_tensors(model), dialect))


def test_nearest_mxfp4_follows_the_rules(model, tmp_path):
    found = read_tensors(converted(model, tmp_path / "out", quant="mxfp4:nearest"))
    for name, matrix in read_tensors(model).items():
        if fp4.is_projection(name):
            codes, scales = quantizers.encode_mxfp4(matrix)
            assert torch.equal(found[f"{name}_packed"], codes.flatten(-2))
            assert torch.equal(found[f"{name}_scale"], scales)


@pytest.mark.parametrize(
    "quant", ["nvfp4:modelopt", "nvfp4:compressed-tensors", "mxfp4:compressed-tensors"]
)
def test_any_codes_under_any_scales_are_decoded_exactly(model, tmp_path, quant):
    folder = converted(model, tmp_path / "coded", quant=quant)
    tensors, generator = read_tensors(folder), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.element_size() == 1:
            drawn = torch.randint(256, tensor.shape, generator=generator).byte()
            if name.endswith("_scale"):
                drawn = drawn % 250 if quant.startswith("mx") else drawn.where(drawn % 128 < 127, 0)
            tensors[name] = drawn.view(tensor.dtype)
    folders.write_shards(folder, tensors)
    expected = fp4.decoded(tensors, quant.partition(":")[2])
    assert_same_bits(converted(folder, tmp_path / "out", dtype="f32"), expected)


@pytest.mark.parametrize(
    ("quant", "block", "most"),
    [
        ("nvfp4:modelopt", 16, 0.8),
        ("nvfp4:compressed-tensors", 16, 0.8),
        ("mxfp4:compressed-tensors", 32, 1),
    ],
)
def test_the_search_lowers_the_error_and_leaves_no_block_worse(model, tmp_path, quant, block, most):
    searched, nearest = (
        fp4.decoded(
            read_tensors(converted(model, tmp_path / name, quant=each)), quant.partition(":")[2]
        )
        for name, each in [("searched", quant), ("nearest", f"{quant},nearest")]
    )
    for name, matrix in read_tensors(model).items():
        if fp4.is_projection(name):
            ours, plain = (block_errors(side[name], matrix, block) for side in (searched, nearest))
            assert (ours <= plain).all() and ours.sum() < most * plain.sum(), name


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])
def test_the_bytes_depend_on_neither_the_layout_nor_the_bands(model, tmp_path, quant):
    expected = converted(model, tmp_path / "direct", quant=quant)
    source = converted(model, tmp_path / "megatron", "megatron")
    small = {"max_memory": "1MiB", "max_shard_size": "20KB", "threads": 3}
    assert_same_bits(converted(source, tmp_path / "out", quant=quant, **small), expected)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("size", [0, 1e-38, 1e-25, 1e30, "outlier"])
def test_matrices_of_any_size_keep_their_largest_values(model, tmp_path, dialect, size):
    matrix = read_tensors(model)[DOWN].float()
    matrix *= 1 if size == "outlier" else size / matrix.abs().max()
    matrix[3] = 0
    if size == "outlier":
        matrix[5, 7] = 1e5 * matrix.abs().max()  # The other blocks' scales are subnormal.
    source = folders.copy(model, tmp_path / "source")
    folders.edit_tensors(source, {DOWN: matrix.bfloat16()})
    tensors = read_tensors(converted(source, tmp_path / "out", quant=f"nvfp4:{dialect}"))
    found, exact = fp4.decoded(tensors, dialect)[DOWN].double(), matrix.bfloat16().double()
    assert found.isfinite().all() and not found[3].any()
    assert (
        tensors[DOWN + fp4.PLANES[dialect][2]] > 0 and (tensors[f"{DOWN}_scale"].float() > 0).all()
    )
    # Below 2^-100 the global scale shrinks no further.
    assert (found - exact).norm() <= (1 if size == 1e-38 else 0.12) * exact.norm()
    if size == "outlier":
        assert (found - exact)[6:].norm() < 0.3 * exact[6:].norm()


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])
def test_what_cannot_be_held_is_refused(run, model, tmp_path, quant):
    source, narrow = folders.copy(model, tmp_path / "source"), tmp_path / "narrow"
    matrix = read_tensors(model)[DOWN]
    matrix[-1, -1] = torch.inf
    folders.edit_tensors(source, {DOWN: matrix})
    random_model(MODELS["llama"] | {"intermediate_size": 40, "hidden_size": 64}).save_pretrained(
        narrow
    )
    for folder, naming in [(source, ["experts.down", "infinity"]), (narrow, ["whole", "40"])]:
        arguments = ["convert", folder, tmp_path / "out", "--to", "hf", "--quant", quant]
        folders.assert_refused(run, tmp_path, *arguments, naming=naming)
