"""Adapter checkpoints that real Megatron-Bridge saved, judged by the logits that it computed."""

import json
import shutil
import tarfile

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file

import reloom
from judges import family_models
from judges.tensors import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

BASES = {"lora-tp2-ep2": "families/qwen3_5_moe/hf", "canonical-tp2-etp2": "hf/qwen3-moe"}


class Saved:
    def __init__(self, fixtures, home, name):
        with tarfile.open(fixtures / "bridge-adapters.tar.xz") as archive:
            archive.extractall(home, filter="data")
        self.base, self.run = fixtures / BASES[name], home / name
        self.iteration = self.run / "iter_0000000"
        self.settings = self.iteration / "run_config.yaml"

    def assert_computed_by(self, model):
        expected = load_file(self.run.with_suffix(".safetensors"))
        found = family_models.logits_of(model.eval(), expected["input_ids"])
        torch.testing.assert_close(found, expected["logits"], rtol=0, atol=1e-4)

    def merged(self, adapter=None):
        return dict(reloom.open(self.base, lora=adapter or self.run).tensors("hf", dtype="f32"))

    def restate(self, old, new):
        text = self.settings.read_text()
        assert old in text
        self.settings.write_text(text.replace(old, new))


@pytest.fixture
def saved(fixtures, tmp_path, request):
    return Saved(fixtures, tmp_path, getattr(request, "param", "lora-tp2-ep2"))


@pytest.mark.parametrize("saved", BASES, indirect=True)
def test_the_merge_computes_what_was_trained(saved, tmp_path):
    reloom.convert(saved.base, tmp_path / "out", "hf", lora=saved.run, dtype="f32", fsync=False)
    saved.assert_computed_by(family_models.load(tmp_path / "out"))
    assert_same_bits(saved.merged(saved.iteration), saved.merged())


@pytest.mark.parametrize("saved", BASES, indirect=True)
def test_peft_computes_what_was_trained(saved, run, tmp_path):
    out = tmp_path / "out"
    run("convert", saved.run, out, "--to", "peft", "--config", saved.base, "--no-fsync")
    saved.assert_computed_by(peft.PeftModel.from_pretrained(family_models.load(saved.base), out))


def test_as_a_model_it_says_what_to_run(saved, run, tmp_path):
    error = run("convert", saved.run, tmp_path / "out", "--to", "hf", code=2).stderr
    assert f"--lora {saved.iteration}" in error and "--to peft --config" in error


def test_what_was_not_recorded_can_be_stated(saved):
    expected = saved.merged()
    saved.settings.unlink()
    stated = {}
    for section, field, value in [
        ("peft", "alpha", 12),
        ("model", "moe_shared_expert_overlap", False),
    ]:
        with pytest.raises(reloom.Error, match=rf"run_config.yaml, as `{section}: \{{{field}"):
            saved.merged()
        stated[section] = {field: value}
        saved.settings.write_text(yaml.safe_dump(stated))
    assert_same_bits(saved.merged(), expected)


def test_verls_folders(saved, tmp_path):
    """It saves the same tensors, with the settings in files of its own."""
    expected, root = saved.merged(), tmp_path / "verl"
    actor = root / "global_step_3/actor"
    saved.settings.unlink()
    shutil.copytree(saved.iteration, actor / "model/dist_ckpt")
    (exported := actor / "model/huggingface/adapter").mkdir(parents=True)
    (exported / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 12}))
    fields = {"tensor_model_parallel_size": 2, "moe_shared_expert_overlap": False}
    (actor / "transformer_config.json").write_text(json.dumps(fields))
    (root / "latest_checkpointed_iteration.txt").write_text("3")
    assert_same_bits(saved.merged(root), expected)


@pytest.mark.parametrize(
    "old,new,cause",
    [
        ("peft.lora.LoRA", "peft.multi_lora.MultiLoRA", "whose maths Reloom does not know"),
        ("  dim: 4\n", "  dim: 8\n", "its rank is 4"),
        ("layernorm_epsilon: 1.0e-06", "layernorm_epsilon: 0.01", "not this model's"),
        (" tensor_model_parallel_size: 2", " tensor_model_parallel_size: 1", "order of its rows"),
        ("moe_mlp_glu_interleave_size: null", "moe_mlp_glu_interleave_size: 4", "interleave_size"),
    ],
)
def test_settings_that_do_not_fit_are_refused(saved, old, new, cause):
    saved.restate(old, new)
    with pytest.raises(reloom.Error, match=cause):
        saved.merged()


def test_another_model_is_refused(saved, fixtures):
    saved.settings.write_text("peft: {alpha: 12}")
    with pytest.raises(reloom.Error, match="has no place for"):
        reloom.open(fixtures / "hf/qwen3-moe", lora=saved.run)


def test_a_damaged_factor_is_refused(saved):
    file = max(saved.iteration.glob("*.distcp"), key=lambda each: each.stat().st_size)
    data = bytearray(file.read_bytes())
    record = data.index(b"/data/0", len(data) // 2)
    if data[record - 64 : record].rfind(b"PK\x03\x04") < 0:  # That was the archive's directory.
        record = data.index(b"/data/0", record + 1)
    data[data.index(b"PK\x07\x08", record) - 4] ^= 1  # The lowest bit of its last value.
    file.write_bytes(data)
    with pytest.raises(reloom.Error, match=r"CRC|damaged"):
        saved.merged()
