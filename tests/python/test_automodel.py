"""Checkpoints that NeMo Automodel and torch saved. tests/peers/automodel has Automodel itself."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import reloom
from judges import folders
from judges.hf_models import load_model
from judges.tensors import assert_same_bits, read_tensors
from reloom.distributed import LiveModel

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FAMILIES = ["automodel-gpt-oss", "automodel-qwen3-moe"]
FORMS = [
    "safetensors-ep2",
    "safetensors-ep2/model",
    "safetensors-ep2/model/consolidated",
    "safetensors-ep2-shard2/model",
    "dcp-ep2",
    "dcp-ep2-shard2/model",
]


@pytest.fixture
def gpt_oss(fixtures):
    return fixtures / "hf/automodel-gpt-oss"


@pytest.fixture
def step(gpt_oss, tmp_path):
    return folders.copy(gpt_oss / "safetensors-ep2-shard2", tmp_path / "run/epoch_0_step_9")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_converts_bit_for_bit(run, fixtures, tmp_path, family, form):
    home = fixtures / "hf" / family
    config = ["--config", home / "hf"] if "dcp" in form else []
    for layout in ("hf", "megatron"):
        run("convert", home / form, tmp_path / layout, "--to", layout, "--no-fsync", *config)
    assert_same_bits(tmp_path / "hf", home / "hf")
    run("verify", tmp_path / "hf", "--against", home / "logits.safetensors")
    # Output depends on the model alone, and Megatron itself judges that of the other.
    run("convert", home / "hf", tmp_path / "twin", "--to", "megatron", "--no-fsync")
    found, expected = (
        {name: data for name, data in folders.snapshot(tmp_path / each).items() if "hf" not in name}
        for each in ("megatron", "twin")
    )
    assert found == expected


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_a_missing_rank_is_an_error(run, step, tmp_path, rank):
    next(step.glob(f"model/shard-0000{rank}*")).unlink()
    # The fourth rank's share of the sinks is empty, so they end with the third's.
    words = "last rank's file is missing" if rank > 2 else "incomplete"
    folders.assert_refused(
        run, tmp_path, "convert", step, tmp_path / "out", "--to", "hf", naming=[words]
    )


@pytest.mark.parametrize(
    ("origin", "words"),
    [([1, 0], "implies"), ([-1, 0], "cannot lie"), ([0], "cannot lie"), (None, "does not say")],
)
def test_a_piece_in_the_wrong_place(run, step, origin, words):
    file, name = next(step.glob("model/shard-00004*")), "lm_head.weight"
    with safe_open(file, "pt") as opened:
        origins = json.loads(opened.metadata()["DCP_SHARDING_INFO"])
    origins[name] = origin and {"saved_offsets": origin}
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors, file, {"DCP_SHARDING_INFO": json.dumps(origins)})
    message = run("inspect", step, code=2).stderr
    assert name in message and words in message


def test_a_stale_file_of_another_save(run, gpt_oss, step):
    stale = next(gpt_oss.glob("safetensors-ep2/model/shard-00002*"))
    shutil.copy(stale, step / "model/shard-00005-model-00001-of-00001.safetensors")
    assert "overlap" in run("inspect", step, code=2).stderr


def test_a_run_root(run, step):
    root = step.parent
    later = folders.copy(step, root / "epoch_1_step_10")

    folders.copy(step, root / "tmp_step_20")

    def chosen():
        return reloom.open(root).describe()["path"]

    assert chosen() == str(later / "model")
    (root / "LATEST.txt").write_text("/where/it/was/epoch_0_step_9\n")
    assert chosen() == str(step / "model")
    (root / "LATEST").symlink_to(later.name)
    assert chosen() == str(later / "model") and "LATEST" in reloom.open(root).notes[0]
    (later / ".incomplete").touch()
    for path in (root, later, later / "model"):
        assert "did not finish" in run("inspect", path, code=2).stderr
    shutil.rmtree(later)
    assert "epoch_1_step_10" in run("inspect", root, code=2).stderr


@pytest.mark.parametrize("nesting", [[], ["model"], ["app", "model"]])
def test_a_plain_distributed_checkpoint(gpt_oss, tmp_path, nesting):
    tensors = read_tensors(gpt_oss / "hf")
    state = {
        "_orig_mod." + name.replace(".mlp.", ".mlp._checkpoint_wrapped_module."): tensor
        for name, tensor in tensors.items()
    }
    for key in reversed(nesting):
        state = {key: state}
    trainer = {"optimizer": {"model.norm.weight": {"exp_avg": torch.ones(3)}}, "epoch": 3}
    dcp.save(state | trainer, checkpoint_id=tmp_path / "saved")
    with pytest.raises(reloom.Error, match="--config"):
        reloom.open(tmp_path / "saved")
    weights = reloom.open(tmp_path / "saved", gpt_oss / "hf")
    assert_same_bits(dict(weights.tensors()), tensors)
    assert weights.describe()["set_aside"] == {"trainer state": 2}


def test_a_distributed_checkpoint_with_more_than_the_model(gpt_oss, tmp_path):
    tensors = read_tensors(gpt_oss / "hf")
    dcp.save({"model": tensors, "ema": tensors}, checkpoint_id=tmp_path / "two")
    dcp.save(tensors | {"score.weight": torch.ones(2)}, checkpoint_id=tmp_path / "head")
    for name, words in [("two", "several models"), ("head", "unknown tensor score.weight")]:
        with pytest.raises(reloom.Error, match=words):
            reloom.open(tmp_path / name, gpt_oss / "hf")


def test_torch_reads_the_automodel_layout(run, fixtures, tmp_path):
    source, out = fixtures / "hf/gpt-oss-mxfp4", tmp_path / "out"
    run("convert", source, out, "--to", "automodel")
    run("convert", source, out, "--to", "automodel", "--max-shard-size", "200KB", "--overwrite")
    expected = read_tensors(source / "expected")
    found = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(out / "model")))
    assert_same_bits(found, expected)
    settings = out / "model/.hf_metadata"
    assert "quantization_config" not in json.loads((settings / "config.json").read_text())
    for name, number in json.loads(
        (settings / "fqn_to_file_index_mapping.json").read_text()
    ).items():
        assert name in load_file(next(out.glob(f"model/shard-00001-model-{number:05}-*")))


def test_mixtral_is_written_as_transformers_holds_it(run, tmp_path):
    """Automodel trains transformers' model of it, and asks for that model's names."""
    run("sample", tmp_path / "hf", "--model", "tiny-mixtral", "--no-fsync")
    reloom.convert(tmp_path / "hf", tmp_path / "step", "automodel", dtype="f32", fsync=False)
    [shard] = (tmp_path / "step/model").glob("*.safetensors")
    assert_same_bits(load_file(shard), load_model(tmp_path / "hf").state_dict())


def test_overwrite_spares_a_trainers_save(run, gpt_oss, step, tmp_path):
    command = ["convert", gpt_oss / "hf", step, "--to", "automodel", "--overwrite"]
    folders.assert_refused(run, tmp_path, *command, naming=["shard-00002"])


@pytest.mark.parametrize("family", FAMILIES)
def test_automodels_names_in_memory(fixtures, tmp_path, family):
    folder, state = fixtures / "hf" / family / "hf", {}
    for name, tensor in load_model(folder).state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            tensor = tensor.mT.contiguous() if "qwen" in family else tensor
            name = name.replace("gate_up", "gate_and_up") + "s"
        name = name.replace("router", "gate").replace("sinks", "attn_module.softmax_offset")
        state[name] = tensor
    assert_same_bits(dict(LiveModel(state, folder).tensors(dtype="bf16")), folder)
    native = folders.copy(folder, tmp_path / "native")
    folders.write_shards(native, state)
    report = LiveModel(state, folder).verify(native)
    assert not report and "transformers would not load" in str(report)
    empty = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    LiveModel(empty, folder).load(folder)
    assert_same_bits(empty, state)


def test_the_reload_check_reads_the_consolidated_copy_too(gpt_oss, tmp_path):
    step, live = (
        folders.copy(gpt_oss / "safetensors-ep2", tmp_path / "step"),
        LiveModel(load_model(gpt_oss / "hf")),
    )
    assert live.verify(step).cause == "none"
    name = "model.layers.0.mlp.experts.gate_up_proj"
    folders.edit_tensors(step / "model/consolidated", {name: -read_tensors(gpt_oss / "hf")[name]})
    report = live.verify(step)
    assert report.cause == "weights" and "in consolidated/" in str(report)
    report = live.verify(gpt_oss / "dcp-ep2")
    assert report and "no config" in str(report)


def test_experts_that_were_rounded_in_part(fixtures, tmp_path):
    source = fixtures / "hf/automodel-qwen3-moe/hf"
    exact = {name: tensor.float() * 1.001 for name, tensor in read_tensors(source).items()}
    mixed = {
        name: tensor.bfloat16() if "experts.1" in name else tensor for name, tensor in exact.items()
    }
    for name, tensors in [("exact", exact), ("mixed", mixed)]:
        folders.write_shards(folders.copy(source, tmp_path / name), tensors)
    assert {f.cause for f in reloom.verify(tmp_path / "exact", tmp_path / "mixed").findings} == {
        "rounded"
    }
