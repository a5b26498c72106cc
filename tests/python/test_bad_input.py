"""Bad input exits 2, names the cause, leaves no output and leaves the source as it was."""

import argparse
import json

import pytest
import torch

from judges import dcp, folders
from judges.hf_models import make_reference
from judges.megatron import iteration_folder
from judges.tensors import bits, edit_config, read_config, read_tensors

SHARD = "model-00002-of-00003.safetensors"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
FC1 = "decoder.layers.mlp.experts.experts.linear_fc1.weight"


@pytest.fixture
def refused(run, tmp_path):
    def refused(source, *naming, options=(), layouts=("hf", "megatron")):
        for layout in layouts:
            convert = ["convert", source, tmp_path / "out", "--to", layout, *options]
            folders.assert_refused(run, tmp_path, *convert, naming=naming)

    return refused


@pytest.fixture
def qwen(fixtures, tmp_path):
    return folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "source")


@pytest.fixture
def mxfp4(fixtures, tmp_path):
    return folders.copy(fixtures / "hf/gpt-oss-mxfp4", tmp_path / "source")


@pytest.fixture
def bridge(fixtures):
    return fixtures / "megatron/gptoss_square_ep2"


@pytest.fixture
def saved(bridge, tmp_path):
    """An iteration folder that states its own settings."""
    return folders.copy(iteration_folder(bridge / "megatron"), tmp_path / "source")


def test_no_source(refused, tmp_path):
    refused(tmp_path / "nowhere", "nowhere")


def test_no_config(refused, qwen):
    (qwen / "config.json").unlink()
    refused(qwen, "config")


def test_config_that_is_not_json(refused, qwen):
    (qwen / "config.json").write_text('{"model_type": "qwen3_moe",')
    refused(qwen, "config.json")


@pytest.mark.parametrize("kept", [0, 7, 100, 50_000])
def test_truncated_shard(refused, qwen, kept):
    (qwen / SHARD).write_bytes((qwen / SHARD).read_bytes()[:kept])
    refused(qwen, SHARD)


def test_missing_shard(refused, qwen):
    (qwen / SHARD).unlink()
    refused(qwen, SHARD)


def test_git_lfs_pointer(refused, qwen):
    (qwen / SHARD).write_text(LFS_POINTER)
    refused(qwen, SHARD, "LFS")


def test_index_that_leads_out_of_the_folder(refused, qwen):
    (qwen / SHARD).rename(qwen.parent / SHARD)
    index = qwen / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(SHARD, f"../{SHARD}"))
    refused(qwen, f"../{SHARD}")


def test_missing_half_of_an_expert(refused, qwen):
    name = "model.layers.2.mlp.experts.10.up_proj.weight"
    folders.edit_tensors(qwen, {name: None})
    refused(qwen, name)


def test_missing_scale(refused, mxfp4):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    folders.edit_tensors(mxfp4, {name: None})
    refused(mxfp4, name)


def test_missing_head_of_an_untied_model(refused, qwen):
    folders.edit_tensors(qwen, {"lm_head.weight": None})
    refused(qwen, "lm_head.weight")


@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp.experts.12.up_proj.weight", "model.layers.0.self_attn.q_proj.bias"]
)
def test_unknown_tensor(refused, qwen, name):
    folders.edit_tensors(qwen, {name: torch.ones(24, 64, dtype=torch.bfloat16)})
    refused(qwen, name)


def test_tied_head_that_differs_from_the_embedding(refused, tmp_path):
    source = make_reference(tmp_path / "source", "qwen3-tied").folder
    head = read_tensors(source)["model.embed_tokens.weight"]
    head[-1, -1] += 1
    folders.edit_tensors(source, {"lm_head.weight": head})
    refused(source, "lm_head.weight")


def test_shape_that_contradicts_the_config(refused, qwen):
    edit_config(qwen, moe_intermediate_size=37)
    refused(qwen, "experts.0.", "37", "24")


def test_transposed_matrix_is_not_turned_back(refused, qwen):
    name = "model.layers.0.mlp.experts.3.down_proj.weight"
    folders.edit_tensors(qwen, {name: read_tensors(qwen)[name].T})
    refused(qwen, name, "64", "24")


def test_an_unknown_family_cannot_go_to_megatron(refused, qwen):
    edit_config(qwen, model_type="mamba", architectures=["MambaForCausalLM"])
    refused(qwen, "mamba", "qwen3_moe", layouts=["megatron"])


def test_an_unknown_quantization_cannot_go_to_megatron(refused, qwen):
    edit_config(qwen, quantization_config={"quant_method": "hqq", "bits": 4})
    refused(qwen, "hqq", layouts=["megatron"])


def test_a_family_that_the_layout_cannot_hold(refused, qwen):
    refused(qwen, "openai", layouts=["openai"])


def test_stacked_keys_for_layers_that_differ(refused, qwen):
    refused(qwen, "stacked", options=["--layer-keys", "stacked"], layouts=["megatron"])


def test_truncated_megatron_shard(refused, saved):
    shard = max(saved.glob("*.distcp"), key=lambda file: file.stat().st_size)
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    refused(saved, shard.name)


def test_missing_megatron_shard(refused, saved):
    (saved / "__1_0.distcp").unlink()
    refused(saved, "__1_0.distcp")


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
def test_git_lfs_pointer_in_a_megatron_checkpoint(refused, saved, name):
    (saved / name).write_text(LFS_POINTER)
    refused(saved, name, "LFS")


@pytest.mark.parametrize(
    "key", [FC1, "decoder.final_layernorm.weight", "decoder.layers.self_attention.linear_qkv.bias"]
)
def test_flipped_bit_in_a_record(refused, saved, key):
    tail = bits(dcp.read_dcp(saved)[key])[-32:].numpy().tobytes()
    [shard] = [file for file in saved.glob("*.distcp") if tail in file.read_bytes()]
    shard.write_bytes(shard.read_bytes().replace(tail, bytes([tail[0] ^ 1]) + tail[1:]))
    refused(saved, shard.name, key, "CRC")


def test_flipped_bit_in_vocabulary_rows_that_share_a_record_with_padding(
    refused, fixtures, tmp_path
):
    home = fixtures / "megatron/qwen3moe_localspec_tp2_ep2"
    saved = folders.copy(iteration_folder(home / "megatron"), tmp_path / "source")
    row = bits(read_tensors(home / "hf")["lm_head.weight"][-1]).numpy().tobytes()
    [shard] = [file for file in saved.glob("*.distcp") if row in file.read_bytes()]
    shard.write_bytes(shard.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    refused(saved, "output_layer.weight", "CRC")


def test_megatron_chunks_that_leave_a_hole(refused, saved):
    index = dcp.read_index(saved)
    lost = index.state_dict_metadata[FC1].chunks.pop().offsets
    index.storage_data = {
        key: span
        for key, span in index.storage_data.items()
        if (key.fqn, key.offset) != (FC1, lost)
    }
    dcp.write_index(saved, index)
    refused(saved, FC1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("decoder.layers.self_attention.core_attention.softmax_offset", None),
        ("decoder.layers.mlp.shared_experts.linear_fc1.weight", torch.ones(2, 8, 64)),
        (FC1, torch.ones(2, 3, 128, 64)),
        ("output_layer.weight", torch.ones(95, 64)),
    ],
    ids=["missing", "unknown", "too-few-experts", "too-few-rows"],
)
def test_megatron_tensors_that_contradict_the_config(refused, bridge, tmp_path, key, value):
    state = dcp.read_dcp(iteration_folder(bridge / "megatron")) | {key: value}
    kept = {name: tensor.bfloat16() for name, tensor in state.items() if tensor is not None}
    refused(dcp.write_dcp(tmp_path / "source", kept), key, options=["--config", bridge / "hf"])


@pytest.mark.parametrize("setting", ["rotary_interleaved", "layernorm_zero_centered_gamma"])
def test_megatron_setting_that_changes_the_maths(refused, bridge, saved, setting):
    file = saved / "run_config.yaml"
    file.write_text(file.read_text().replace(f" {setting}: false", f" {setting}: true"))
    refused(saved, setting, layouts=["hf"])
    options = ["--config", bridge / "hf", "--prefer", "config"]
    refused(saved, setting, options=options, layouts=["hf"])


def test_gate_and_up_that_megatron_lm_interleaved(refused, fixtures, tmp_path):
    home = fixtures / "megatron/gptoss_mcore015"
    saved = folders.copy(home / "megatron/release", tmp_path / "source")
    args = argparse.Namespace(num_experts=4, moe_mlp_glu_interleave_size=32)
    torch.save({"args": args, "checkpoint_version": 3.0}, saved / "common.pt")
    refused(saved, "moe_mlp_glu_interleave_size", options=["--config", home / "hf"])


def test_a_value_too_large_for_f16(refused, qwen):
    folders.edit_tensors(qwen, {"model.norm.weight": torch.full([64], 65536.0).bfloat16()})
    refused(qwen, "norm", "f16", options=["--dtype", "f16"])


def test_config_of_another_model(refused, bridge, fixtures):
    other = fixtures / "hf/gpt-oss-mxfp4"
    assert read_config(other)["num_hidden_layers"] == 4
    refused(bridge / "megatron", "num_hidden_layers", options=["--config", other])


def test_megatron_backend_that_is_not_torch_dist(refused, saved):
    (saved / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    refused(saved, "zarr")
