"""The saves of torchtitan, Megatron-FSDP and slime's FSDP backend."""

import json
import random
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

import reloom
from judges.dcp import read_dcp
from judges.folders import assert_refused
from judges.tensors import assert_same_bits, edit_config, read_tensors

LLAMA, STEP = "titan-0.4.0-llama", "run/checkpoint/step-2"


@pytest.fixture(scope="module")
def saves(fixtures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    shutil.unpack_archive(fixtures / "sharded-trainers.tar.xz", folder, filter="data")
    return folder


@pytest.fixture
def copied(saves, tmp_path):
    return lambda name: shutil.copytree(saves / name, tmp_path / name)


def config_of(home):
    return home / ("base" if (home / "base").exists() else "expected") / "config.json"


def converted(source, home, out, **options):
    reloom.convert(source, out, "hf", config=config_of(home), fsync=False, **options)
    return out


def save(state, folder):
    shutil.rmtree(folder, ignore_errors=True)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder, no_dist=True)


@pytest.fixture
def refuses(run, tmp_path):
    def refuses(home, *flags, naming):
        words = ("convert", home / "run", tmp_path / "out", "--to", "hf", *flags)
        assert_refused(run, tmp_path, *words, "--config", config_of(home), naming=naming)

    return refuses


@pytest.mark.parametrize(
    "name",
    [
        LLAMA,
        "titan-0.4.0-gpt-oss-square",
        "titan-0.3.0-llama",
        "titan-0.3.0-gpt-oss-square",
        "titan-0.3.0-qwen3.5-moe",
        "titan-0.2.2-gpt-oss-square",
        "titan-0.2.2-deepseek-v3",
        "fsdp-qwen3-moe",
        "fsdp-gemma3-text",
        "slime-qwen3-moe",
        "miles-gpt2",
    ],
)
def test_a_run_gives_its_last_weights(name, saves, tmp_path):
    home = saves / name
    assert_same_bits(converted(home / "run", home, tmp_path / "out"), home / "expected")


def test_a_step_with_an_optimizer(saves, tmp_path):
    home = saves / LLAMA
    out = converted(home / "run/checkpoint/step-1", home, tmp_path / "out")
    assert_same_bits(out, home / "expected-1")


@pytest.mark.parametrize("name", [LLAMA, "titan-0.1.0-llama"])
def test_it_runs_in_place_as_torchtitan_ran_it(name, saves):
    home = saves / name
    recorded = load_file(home / "logits.safetensors")
    found = reloom.open(home / "run", config=config_of(home)).logits(recorded["input_ids"].numpy())
    torch.testing.assert_close(torch.as_tensor(found), recorded["logits"], rtol=0, atol=1e-4)


def test_it_verifies_and_goes_to_megatron(saves, run, tmp_path):
    home = saves / LLAMA
    reloom.convert(home / "run", tmp_path / "out", "megatron", config=config_of(home), fsync=False)
    run("verify", home / "run", tmp_path / "out", "--config", config_of(home))
    assert_same_bits(converted(tmp_path / "out", home, tmp_path / "back"), home / "expected")


def in_chunks(tensor, rng):
    """A copy that torch saves in chunks, cut anywhere along one axis."""
    axis, chunks, whole = rng.randrange(tensor.ndim), {}, tensor.clone()
    cuts = sorted(rng.sample(range(1, tensor.shape[axis]), min(3, tensor.shape[axis] - 1)))
    for start, chunk in zip([0, *cuts], tensor.tensor_split(cuts, axis), strict=True):
        origin = torch.Size(start if n == axis else 0 for n in range(tensor.ndim))
        chunks[origin] = chunk.contiguous().clone()

    def item(name, origin):
        box = dcp.ChunkStorageMetadata(origin, chunks[origin].shape)
        data = TensorWriteData(box, TensorProperties.create_from_tensor(tensor), tensor.shape)
        return WriteItem(MetadataIndex(name, origin), WriteItemType.SHARD, tensor_data=data)

    whole.__create_write_items__ = lambda name, _: [item(name, origin) for origin in chunks]
    whole.__get_tensor_shard__ = lambda index: chunks[index.offset]
    return whole


@pytest.mark.parametrize("seed", range(12))
def test_any_llama_cut_anywhere(seed, tmp_path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups, each, head = rng.randint(1, 3), rng.randint(1, 3), 2 * rng.randint(1, 5)
    hidden, tied = groups * each * head, rng.random() < 0.5
    width = rng.choice([hidden, rng.randint(2, 20)])
    q, k, v = (torch.randn(groups, n, head, hidden) for n in (each, 1, 1))
    gate_up, down, out = (
        torch.randn(2, width, hidden),
        torch.randn(hidden, width),
        torch.eye(hidden),
    )
    embedding, norms = torch.randn(11, hidden), torch.randn(3, hidden)
    output = embedding if tied else torch.randn(11, hidden)

    wrapper = rng.choice(["", "_checkpoint_wrapped_module.", "_orig_mod."])
    layer = {"attention_norm": norms[0], "ffn_norm": norms[1], "attention.wo": out}
    layer |= {"feed_forward.w2": down, "feed_forward.w13": gate_up}
    layer["attention.qkv_linear.wqkv"] = torch.cat([q, k, v], dim=1).flatten(0, 2)
    state = {f"layers.0.{wrapper}{name}": tensor for name, tensor in layer.items()}
    state |= {"tok_embeddings": embedding, "norm": norms[2], "lm_head": output}
    state = {f"{name}.weight": in_chunks(tensor, rng) for name, tensor in state.items()}
    save(state | {"dataloader": {"seen": torch.ones(3)}}, tmp_path / "step-1")

    def halves(heads):
        return torch.cat([heads[:, :, 0::2], heads[:, :, 1::2]], dim=2).flatten(0, 2)

    layer = {"input_layernorm": norms[0], "post_attention_layernorm": norms[1]}
    attention = {"q": halves(q), "k": halves(k), "v": v.flatten(0, 2), "o": out}
    layer |= {f"self_attn.{name}_proj": tensor for name, tensor in attention.items()}
    layer |= {"mlp.gate_proj": gate_up[0], "mlp.up_proj": gate_up[1], "mlp.down_proj": down}
    expected = {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    expected |= {"model.embed_tokens": embedding, "model.norm": norms[2]}
    expected |= {} if tied else {"lm_head": output}
    config = {"model_type": "llama", "vocab_size": 11, "hidden_size": hidden}
    config |= {"num_attention_heads": groups * each, "num_key_value_heads": groups}
    config |= {"num_hidden_layers": 1, "intermediate_size": width, "tie_word_embeddings": tied}
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    found = converted(tmp_path / "step-1", tmp_path, tmp_path / "out")
    assert_same_bits(found, {f"{name}.weight": tensor for name, tensor in expected.items()})


def test_a_bias_that_chose_the_experts_is_dropped_only_if_asked(copied, refuses, tmp_path):
    home = copied("titan-0.2.2-qwen3-moe")
    refuses(home, naming=["layers.0.moe.expert_bias", "--prefer config"])
    out = converted(home / "run", home, tmp_path / "out", prefer="config")
    assert_same_bits(out, home / "expected")


@pytest.mark.parametrize(
    ("name", "changes", "naming"),
    [
        (LLAMA, {"model_type": "mistral"}, ["torchtitan", "mistral", "last_save_in_hf"]),
        (LLAMA, {"model_type": "llama4"}, ["torchtitan", "llama4"]),
        (LLAMA, {"model_type": "qwen3", "head_dim": 8}, ["missing", "attention.k_norm"]),
        (LLAMA, {"num_key_value_heads": 4}, ["wqkv", "shape"]),
        (LLAMA, {"tie_word_embeddings": True}, ["lm_head.weight"]),
        ("titan-0.2.2-deepseek-v3", {"rope_interleave": False}, ["rope_interleave"]),
    ],
)
def test_another_models_config_is_refused(name, changes, naming, copied, refuses):
    home = copied(name)
    edit_config(home / "base", **changes)
    refuses(home, naming=naming)


def test_torchtitans_names_are_not_carried(copied, refuses):
    refuses(copied(LLAMA), "--carry", naming=["torchtitan", "carried"])
    home = copied("miles-gpt2")
    state = read_tensors(home / "expected")
    state["transformer.h.0.mlp.routed_experts.w13.weight"] = torch.ones(2, 2, 3, 4)
    save(state, home / "run/iter_0000010/model")
    refuses(home, naming=["routed_experts.w13", "trainer's own"])


def test_torchtitans_lora_is_refused(copied, refuses):
    home = copied(LLAMA)
    factor = {"layers.0.attention.wo.lora_a.weight": torch.ones(2, 32)}
    save(read_dcp(home / STEP) | factor, home / STEP)
    refuses(home, naming=["lora_a", "alpha"])


def test_megatrons_fused_rows_need_the_trainers_settings(copied, refuses, tmp_path):
    home = copied("fsdp-gemma3-text")
    (home / "run/iter_0000000/run_config.yaml").unlink()
    refuses(home, naming=["linear_fc1", "tensor parallelism"])
    home = copied("fsdp-qwen3-moe")  # Its gate and up are apart.
    (home / "run/iter_0000000/run_config.yaml").unlink()
    assert_same_bits(converted(home / "run", home, tmp_path / "out"), home / "expected")


def test_megatrons_pipeline_stages_are_refused(copied, refuses):
    home = copied("fsdp-qwen3-moe")
    file, key = home / "run/iter_0000000/run_config.yaml", " pipeline_model_parallel_size: "
    file.write_text(file.read_text().replace(f"{key}1", f"{key}2"))
    refuses(home, naming=["2 pipeline stages", "torch_dist"])


def test_half_of_a_swiglu_is_refused(copied, refuses):
    home = copied("fsdp-qwen3-moe")
    state = read_dcp(home / "run/iter_0000000")
    del state["model.module.decoder.layers.1.mlp.experts.linear_fc1.weight2_v"]
    save(state, home / "run/iter_0000000")
    refuses(home, naming=["missing", "linear_fc1.weight2"])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (LLAMA, f"{STEP}/__2_0.distcp"),
        ("fsdp-qwen3-moe", "run/iter_0000000/__1_0.distcp"),
        ("fsdp-qwen3-moe", "run/iter_0000000/.metadata"),
        ("slime-qwen3-moe", "run/iter_0000010/model/.metadata"),
    ],
)
def test_a_named_step_that_lacks_a_file_is_refused(name, file, copied, refuses):
    home = copied(name)
    (home / file).unlink()
    shutil.rmtree(home / "run/checkpoint/step-1", ignore_errors=True)
    refuses(home, naming=[file.rpartition("/")[2]])
