"""Models with no family, as trainers' ranks save them. Judged by transformers."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from judges import any_model, folders
from judges.dcp_jobs import odd_tensors
from judges.plain_ranks import launch
from judges.tensors import assert_same_bits, read_config, read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# A tied head and no "model.", a renamed tower, and experts that are fused only in memory.
TYPES = ["gpt2", "gemma3", "qwen3_next"]
HF = ["--to", "hf", "--no-fsync", "--carry"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("carried")
    models = {name: any_model.build(name, home / name / "hf") for name in TYPES}
    assert launch("judges.dcp_jobs:save_all", 4, home=home, models=models) == [None] * 4
    return home


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refuses(run, tmp_path, out):
    return lambda source, *options, naming: folders.assert_refused(
        run, tmp_path, "convert", source, out, *HF, *options, naming=naming
    )


@pytest.fixture
def saved(tmp_path):
    """Saves a dict in one process, with a config beside it."""

    def saved(state, **config):
        shutil.rmtree(tmp_path / "dcp", ignore_errors=True)
        dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
        (tmp_path / "dcp/config.json").write_text(json.dumps({"model_type": "novel"} | config))
        return tmp_path / "dcp"

    return saved


@pytest.fixture
def own():
    torch.manual_seed(0)
    shapes = {"net.wte.weight": (9, 4), "net.module.weight": (4,), "lm_head.weight": (9, 4)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("form", ["dcp", "ranks"])
@pytest.mark.parametrize("name", TYPES)
def test_ranks_consolidate(run, home, out, name, form):
    config = ["--config", home / name / "hf"]
    run("convert", home / name / form, out, *HF, *config, "--max-shard-size", "100kB")
    any_model.assert_same_model(out, home / name / "hf")
    if name == "gpt2":  # Its names in memory are its saved ones.
        assert_same_bits(out, home / name / "hf")


def test_chunks_that_are_no_boxes_of_the_fold(run, home, tmp_path, out):
    (tmp_path / "novel.json").write_text('{"model_type": "novel"}')
    run("convert", home / "cut", out, *HF, "--config", tmp_path / "novel.json")
    expected = {f"{n}.{name}": t for n in range(3) for name, t in odd_tensors().items()}
    assert_same_bits(out, expected)


def test_tensors_in_another_order_scalars_and_empty_ones(run, saved, out):
    state = {"step.count": torch.tensor(3), "none.yet": torch.zeros(0, 4)}
    for name, tensor in odd_tensors().items():
        state[name] = tensor.transpose(0, -1)
        state[f"{name}.inner"] = tensor.transpose(1, 2)
    state["last.channels"] = torch.randn(8, 5, 4, 6).to(memory_format=torch.channels_last)
    run("convert", saved(state), out, *HF)
    assert_same_bits(out, state)


def test_a_flipped_bit_in_a_folded_record(refuses, saved):
    weight = torch.randn(8, 5, 4, 6)
    file = saved({"conv.weight": weight}) / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.index(weight.numpy().tobytes()) + 100] ^= 1
    file.write_bytes(data)
    refuses(file.parent, naming=["damaged", "conv.weight"])


def test_the_model_is_told_from_the_trainers_state(run, saved, own, out):
    moments = {name: {"exp_avg": t, "step": torch.tensor(1)} for name, t in own.items()}
    for state in [
        own | {"optimizer": {"state": moments}, "step": torch.tensor(1), "rng": torch.ones(3)},
        {"model": own, "optimizers": {"state.a.weight.z": torch.ones(2)}},
        {"run": {"policy": own, "loader": {"position": torch.ones(1)}}, "adam": moments},
        {"model": {f"module._orig_mod.{name}": t for name, t in own.items()}},
        {f"app.model.{name}": t for name, t in own.items()} | {"app.a.exp_avg": torch.ones(1)},
    ]:
        run("convert", saved(state), out, *HF, "--overwrite")
        assert_same_bits(out, own)


def test_what_cannot_be_told_apart_is_refused(refuses, saved, own):
    refuses(saved({"model": own, "ema": own}), naming=["several models", "'ema.', 'model.'"])
    parts = {"model": own, "value_head": {"weight": torch.ones(1, 4)}}
    refuses(saved(parts), naming=["several models", "value_head."])
    joined = {f"{copy}.{name}": t for copy in ("ema", "policy") for name, t in own.items()}
    refuses(saved(joined), naming=["several models", "'ema.', 'policy.'"])
    refuses(saved({"optim": own}), naming=["no state dict"])
    titan = {"tok_embeddings.weight": torch.ones(2), "layers.0.attention.wq.weight": torch.ones(2)}
    refuses(saved(titan), naming=["tok_embeddings.weight", "family"])


def test_a_models_own_prefix_is_told_from_a_wrappers(run, refuses, saved, own, out):
    inner = {f"pretrained_model.{name}": t for name, t in own.items()}
    refuses(saved(inner | {"v_head.weight": torch.ones(1, 4)}), naming=["'pretrained_model.'"])
    thinker = {f"thinker.{name}": t for name, t in own.items()}
    for state in (thinker, own | {"opt_proj.weight": torch.ones(2, 2)}):
        run("convert", saved({"model": state}, thinker_config={}), out, *HF, "--overwrite")
        assert_same_bits(out, state)


def test_a_tied_head_must_equal_the_embedding(refuses, saved, own):
    refuses(saved(own, tie_word_embeddings=True), naming=["lm_head", "tie_word_embeddings"])


def test_the_config_follows_a_trainers_tensors(run, saved, own, out):
    stale = {"dtype": "bfloat16", "quantization_config": {"quant_method": "awq"}}
    run("convert", saved(own, **stale), out, *HF)
    assert read_config(out) == {"model_type": "novel", "dtype": "float32", "torch_dtype": "float32"}
    run("convert", saved({name: t.double() for name, t in own.items()}), out, *HF, "--overwrite")
    assert read_config(out)["dtype"] == "float64"


def test_a_save_of_part_of_the_base(run, refuses, home, saved, out):
    base = home / "gpt2/hf"
    tensors = read_tensors(base)
    source = saved({name: t for name, t in tensors.items() if "wpe" not in name})
    (source / "config.json").unlink()
    refuses(source, naming=["config.json", "--config"])
    refuses(source, "--config", base, naming=["transformer.wpe.weight"])
    run("convert", source, out, *HF, "--config", base / "config.json")


@pytest.mark.parametrize(
    ("name", "frozen"),
    [("gemma3", "vision_tower."), ("qwen3_next", "embed_tokens."), ("qwen3_next", "layers.1.")],
)
def test_a_part_under_the_names_in_memory(refuses, home, saved, name, frozen):
    base = home / name / "hf"
    state = {key: t for key, t in any_model.load(base).state_dict().items() if frozen not in key}
    refuses(saved(state, **read_config(base)), "--config", base, naming=["it lacks", frozen])


def test_names_are_measured_by_the_bases(run, refuses, home, saved, out):
    base = home / "gpt2/hf"
    tensors, config = read_tensors(base), read_config(base)
    other = {f"{number}.kernel": t for number, t in enumerate(tensors.values())}
    refuses(saved(other, **config), "--config", base, naming=["not like those"])
    joined = {f"state.net.{name}": t for name, t in tensors.items()}
    run("convert", saved(joined, **config), out, *HF, "--config", base)
    assert_same_bits(out, base)


def test_a_familys_save_in_a_quantization_that_cannot_be_decoded(run, fixtures, saved, out):
    base = fixtures / "hf/automodel-qwen3-moe/hf"
    config = read_config(base) | {"quantization_config": {"quant_method": "awq", "version": "gemv"}}
    tensors = read_tensors(base)
    assert "carried" not in run("inspect", saved(tensors, **config)).stdout
    tensors["model.layers.0.self_attn.q_proj.qweight"] = torch.arange(12, dtype=torch.int32)
    run("convert", saved(tensors, **config), out, "--to", "hf", "--no-fsync")
    assert_same_bits(out, tensors)
    assert read_config(out)["quantization_config"] == config["quantization_config"]


@pytest.mark.parametrize("lost", ["1-*", "2-*", "4-*", "[34]-*", "[234]-*", "4-model-00002-*"])
def test_a_missing_rank(refuses, home, tmp_path, lost):
    source = folders.copy(home / "qwen3_next/ranks", tmp_path / "in")
    for file in list(source.glob(f"shard-0000{lost}")):
        file.unlink()
    for config in ("hf", "hf/config.json"):
        refuses(source, "--config", home / "qwen3_next" / config, naming=["may lack a rank"])


@pytest.mark.parametrize(
    "lost", ["down_proj", "layers.1.input_layernorm", "embed_tokens", "lm_head"]
)
def test_a_missing_replica(refuses, home, tmp_path, lost):
    """Under HSDP the replicas take turns, so each tensor in one's files is whole."""
    source = folders.copy(home / "qwen3_next/ranks", tmp_path / "in")
    for file in source.glob("shard-*"):
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        kept = {name: t.clone() for name, t in load_file(file).items() if lost not in name}
        offsets = json.loads(metadata["DCP_SHARDING_INFO"])
        metadata["DCP_SHARDING_INFO"] = json.dumps({name: offsets[name] for name in kept})
        save_file(kept, file, metadata)
    for config in ("hf", "hf/config.json"):
        refuses(source, "--config", home / "qwen3_next" / config, naming=["may lack a rank"])


def test_ranks_that_wrote_over_each_other(run, refuses, home, tmp_path, out):
    base = home / "gpt2/hf"
    writer = dcp.HuggingFaceStorageWriter(tmp_path / "alone")
    dcp.save(read_tensors(base), storage_writer=writer, no_dist=True)
    run("convert", tmp_path / "alone", out, *HF, "--config", base)
    assert_same_bits(out, base)
    # The index counts every rank's bytes, and the file holds those of the last to write it.
    index = (tmp_path / "alone/model.safetensors.index.json").read_text()
    pieces = {name: t.chunk(2)[0].clone() for name, t in read_tensors(base).items()}
    dcp.save(pieces, storage_writer=dcp.HuggingFaceStorageWriter(tmp_path / "clash"), no_dist=True)
    (tmp_path / "clash/model.safetensors.index.json").write_text(index)
    refuses(tmp_path / "clash", "--config", base, naming=["one rank's pieces"])


def test_automodels_layout_is_written_and_read(run, fixtures, tmp_path, out):
    base = fixtures / "hf/automodel-qwen3-moe/hf"
    run("convert", base, tmp_path / "one", "--to", "automodel", "--carry", "--no-fsync")
    run("convert", tmp_path / "one", out, *HF)
    assert_same_bits(out, base)


def test_ranks_with_no_evidence_need_a_whole_copy(run, refuses, home, tmp_path, out):
    base, source = home / "gpt2/hf", home / "gpt2/ranks"
    refuses(source, "--config", base / "config.json", naming=["may lack a rank", "--config"])
    run("convert", source, out, *HF, "--config", base)
    assert_same_bits(out, base)


@pytest.mark.parametrize("form", ["safetensors-ep2", "safetensors-ep2-shard2", "dcp-ep2-shard2"])
@pytest.mark.parametrize("family", ["automodel-gpt-oss", "automodel-qwen3-moe"])
def test_what_automodel_saved(run, refuses, fixtures, tmp_path, out, family, form):
    base = fixtures / "hf" / family / "hf"
    source = folders.copy(base.parent / form / "model", tmp_path / "in")
    config = ["--config", base] if "dcp" in form else []
    run("convert", source, out, *HF, *config)
    assert_same_bits(out, base)
    shutil.rmtree(out)
    for file in sorted([*source.glob("shard-*"), *source.glob("*.distcp")], reverse=True)[:-1]:
        file.unlink()
        refuses(source, *config, naming=[file.name if config else "lack"])
