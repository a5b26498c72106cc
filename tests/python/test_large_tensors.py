"""Tensors that span many tasks: the bytes are right, however the work is cut up."""

import pytest

from judges import folders, mxfp4
from judges.megatron import Load, assert_megatron_agrees
from judges.tensors import assert_same_bits

# A fused expert tensor is 14 MB, and no size is a multiple of a large tile.
SIZES = {"hidden_size": 928, "intermediate_size": 992, "num_hidden_layers": 1, "vocab_size": 5003}
RESOURCES = [
    ["--threads", "1", "--max-memory", "4194304"],
    ["--threads", "5", "--max-memory", "16777216"],
    ["--threads", "2"],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    home = tmp_path_factory.mktemp("large")
    packed = mxfp4.save_mxfp4(home / "packed", "gpt-oss", **SIZES)
    return packed, mxfp4.decoded_twin(packed, home / "decoded")


def convert_every_way(run, source, home, *options):
    """Converts with each of RESOURCES, requires the same bytes, and returns one of the outputs."""
    for number, resources in enumerate(RESOURCES):
        run("convert", source, home / str(number), *options, *resources, "--no-fsync")
        identical = folders.snapshot(home / str(number)) == folders.snapshot(home / "0")
        assert identical, f"{resources} gives other bytes than {RESOURCES[0]}"
    return home / "0"


@pytest.mark.parametrize("quant", ["keep", "none"])
def test_to_hugging_face(run, model, tmp_path, quant):
    packed, decoded = model
    out = convert_every_way(run, packed, tmp_path, "--to", "hf", "--quant", quant)
    assert_same_bits(out, packed if quant == "keep" else decoded.folder)


@pytest.mark.parametrize("source", ["mxfp4", "bf16"])
def test_to_megatron_and_back(run, model, tmp_path, source):
    packed, decoded = model
    (tmp_path / "back").mkdir()
    folder = packed if source == "mxfp4" else decoded.folder
    out = convert_every_way(run, folder, tmp_path, "--to", "megatron")
    assert_megatron_agrees([Load(out, decoded)])
    assert_same_bits(convert_every_way(run, out, tmp_path / "back", "--to", "hf"), decoded.folder)
