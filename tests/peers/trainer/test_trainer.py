"""Runs of the real Trainer, TRL and accelerate give the weights that they ended with."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from trainer_runs import ADAPTER_RUNS, RUNS

import reloom
from judges.hf_models import load_model
from judges.tensors import assert_same_bits, read_tensors


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    subprocess.run([sys.executable, Path(__file__).with_name("trainer_jobs.py"), home], check=True)
    return home


@pytest.mark.parametrize("name", RUNS)
def test_a_root_gives_the_trainers_gathered_weights(runs, tmp_path, name):
    home = runs / name
    weights = reloom.open(home / "run", home / "base")
    taken = Path(weights.describe()["path"])
    assert RUNS[name].step in taken.parts if RUNS[name].step else taken == home / "run"
    weights.save(tmp_path / "out", "hf", fsync=False)
    assert_same_bits(tmp_path / "out", home / "expected")
    found, expected = (load_model(path) for path in (tmp_path / "out", home / "expected"))
    assert_same_bits(found.state_dict(), expected.state_dict())
    assert (tmp_path / "out/tokenizer.json").exists()


def test_an_earlier_step_has_other_weights(runs):
    home = runs / "fsdp-moe"
    first, second = (
        reloom.open(home / path, home / "base") for path in ("run/checkpoint-9", "run")
    )
    assert not reloom.verify(first, second)


@pytest.mark.parametrize("name", ADAPTER_RUNS)
def test_a_lora_runs_root_gives_pefts_merge(runs, tmp_path, name):
    home = runs / name
    if name == "lora-fsdp":
        with pytest.raises(reloom.Error, match=r"checkpoint-10 has no adapter_config.json"):
            reloom.open(home / "base", lora=home / "run")
        shutil.copy(home / "lora/adapter_config.json", home / "run/checkpoint-10")
    reloom.convert(home / "base", tmp_path / "out", "hf", lora=home / "run")
    expected = read_tensors(home / "expected")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected, rtol=0, atol=1e-6)
