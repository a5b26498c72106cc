"""Real megatron-core loads what Reloom wrote, and gives transformers' logits."""

import io
import itertools
import zipfile

import pytest
import torch

from judges import dcp, mxfp4
from judges.hf_models import MODELS, make_reference, stored_reference
from judges.megatron import ONE_RANK, Load, Parallel, assert_megatron_agrees, spread
from judges.megatron_ranks import Spec

# For each kind of model: convert's options, and whether the trainer then asks for per-layer keys.
DENSE = [
    (["--to", "megatron"], False),
    (["--to", "slime"], False),
    (["--to", "megatron", "--layer-keys", "per-layer"], True),
]
MOE = [
    (["--to", "megatron"], False),
    (["--to", "slime"], True),
    (["--to", "megatron", "--layer-keys", "per-layer"], True),
    (["--to", "megatron-bridge"], False),
]
MIXED = [(["--to", "megatron"], True), (["--to", "slime"], True)]


def assert_every_flavour_loads(run, tmp_path, source, reference):
    flavours = MOE if Spec(reference.config).experts else DENSE
    loads = []
    for options, per_layer in MIXED if reference.config.get("mlp_only_layers") else flavours:
        out = tmp_path / "_".join(options[1::2])
        run("convert", source, out, *options)
        loads.append(Load(out, reference, {"per_layer_keys": per_layer}))
    assert_megatron_agrees(loads, ONE_RANK)
    assert_megatron_agrees(loads[:2], spread(reference))


@pytest.mark.parametrize("name", MODELS)
def test_from_bf16(run, tmp_path, name):
    reference = make_reference(tmp_path / "hf", name)
    assert_every_flavour_loads(run, tmp_path, reference.folder, reference)


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-square", "gpt-oss-half"])
def test_from_mxfp4(run, tmp_path, name):
    packed = mxfp4.save_mxfp4(tmp_path / "packed", name)
    assert_every_flavour_loads(run, tmp_path, packed, mxfp4.decoded_twin(packed, tmp_path / "hf"))


def test_from_the_released_layouts(run, fixtures, tmp_path):
    loads = []
    for name, twin, tensors in [
        ("gpt-oss-mxfp4", "gpt-oss-mxfp4", "expected"),
        ("gpt-oss-original", "gpt-oss-mxfp4", "expected"),
        ("gpt-oss-mxfp4-square", "gpt-oss-mxfp4-square", "expected"),
        ("qwen3-moe", "qwen3-moe", "."),
    ]:
        run("convert", fixtures / "hf" / name, tmp_path / name, "--to", "slime")
        home = fixtures / "hf" / twin
        reference = stored_reference(home / tensors, home / "logits.safetensors")
        loads.append(Load(tmp_path / name, reference, {"per_layer_keys": True}))
    assert_megatron_agrees(loads)


def test_a_trainer_may_pad_the_vocabulary_and_split_experts_and_kv_heads(run, tmp_path):
    reference = make_reference(tmp_path / "hf", "qwen3-moe")
    run("convert", reference.folder, tmp_path / "out", "--to", "megatron")
    load = Load(tmp_path / "out", reference, {"vocab_multiple": 128})
    assert_megatron_agrees([load], Parallel(tp=4, ep=2, etp=2))


def test_megatron_without_transformer_engine_finds_its_own_norm_keys(run, tmp_path):
    reference = make_reference(tmp_path / "hf", "gpt-oss")
    run("convert", reference.folder, tmp_path / "out", "--to", "megatron")
    assert_megatron_agrees([Load(tmp_path / "out", reference, {"te_norm_keys": False})])


@pytest.fixture
def written(run, fixtures, tmp_path):
    run("convert", fixtures / "hf/gpt-oss-mxfp4", tmp_path / "out", "--to", "megatron")
    return tmp_path / "out/release"


def test_every_record_is_a_valid_zip(written):
    archives = [*dcp.records(written), ("common.pt", (written / "common.pt").read_bytes())]
    assert len(archives) > 100
    for key, data in archives:
        assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None, key


def test_records_are_small_enough_that_a_rank_reads_only_its_share(written):
    entries = dcp.read_index(written).state_dict_metadata

    def offsets(key):
        return sorted(tuple(chunk.offsets) for chunk in entries[key].chunks)

    halves = itertools.product(range(4), range(4), (0, 96), [0])
    assert offsets("decoder.layers.mlp.experts.experts.linear_fc1.weight") == list(halves)
    assert offsets("embedding.word_embeddings.weight") == [(25 * n, 0) for n in range(8)]


def test_common_state_is_what_megatron_lm_expects(written):
    common = torch.load(written / "common.pt", weights_only=False)
    assert common["checkpoint_version"] == 3.0  # Below 2.0, Megatron-LM would reorder QKV rows.
