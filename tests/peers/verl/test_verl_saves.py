"""What verl and SkyRL save after real steps, against the weights that they gather themselves."""

import shutil

import pytest
import torch

import reloom
from judges.tensors import assert_same_bits, read_tensors


def assert_merged(out, home):
    expected = read_tensors(home / "expected")
    torch.testing.assert_close(read_tensors(out), expected, rtol=0, atol=1e-6)
    name = "model.layers.1.self_attn.v_proj.weight"
    assert (expected[name] - read_tensors(home / "base")[name]).abs().max() > 1e-3


def test_the_run_gives_the_gathered_weights(trained, case, tmp_path):
    home = trained(*case)
    assert_same_bits(reloom.convert(home / "run", tmp_path / "out", "hf").path, home / "expected")
    assert not reloom.verify(home / "run/global_step_1", home / "expected").same


def test_a_lora_run_gives_the_merged_model(trained, lora_case, tmp_path):
    home = trained(*lora_case)
    assert_merged(reloom.convert(home / "base", tmp_path / "a", "hf", lora=home / "run").path, home)
    if lora_case[1].endswith("loraonly"):
        with pytest.raises(reloom.Error, match="--lora"):
            reloom.open(home / "run")
    else:
        assert_merged(reloom.convert(home / "run", tmp_path / "b", "hf").path, home)


@pytest.mark.parametrize(
    ("world", "name", "kinds", "keeps_earlier", "words"),
    [
        (3, "fsdp2-llama", "model extra_state", False, "different steps"),
        (3, "fsdp1-llama", "model", True, "different steps"),
        (3, "skyrl-moe", "model", True, "different steps"),
        (6, "hybrid1-llama", "model", False, "values differ"),
    ],
)
def test_a_rank_of_the_step_before(trained, world, name, kinds, keeps_earlier, words, tmp_path):
    run = shutil.copytree(trained(world, name) / "run", tmp_path / "run")
    for kind in kinds.split():
        [file] = run.glob(f"global_step_1/*/{kind}_world_size_{world}_rank_1.pt")
        shutil.copy(file, run / "global_step_2" / file.parent.name)
    if not keeps_earlier:
        shutil.rmtree(run / "global_step_1")
    with pytest.raises(reloom.Error, match=words):
        reloom.open(run)
