"""What real DeepSpeed saves, against the weights that its ranks held."""

import shutil

import pytest
import torch
from deepspeed_runs import ADAPTER_RUNS, RUNS

import reloom
from judges.tensors import assert_same_bits, read_tensors


def converted(folder, output, source="run", **options):
    config = options.pop("config", folder / "expected" / "config.json")
    reloom.convert(folder / source, output, to="hf", config=config, **options)
    return read_tensors(output)


@pytest.mark.parametrize("name", RUNS)
def test_the_output_is_the_live_masters(saves, tmp_path, name):
    run = RUNS[name]
    if run.trainer:
        reloom.convert(saves / name / "run", tmp_path / "out", to="hf")
        found = read_tensors(tmp_path / "out")
    else:
        found = converted(saves / name, tmp_path / "out")
    if name == "zero2-bf16-masters":
        found = {key: tensor.float() for key, tensor in found.items()}
    assert_same_bits(found, saves / name / "expected")


# It refuses a save without ZeRO, and BF16_Optimizer's.
@pytest.mark.parametrize(
    "name", [name for name, run in RUNS.items() if run.stage and "data_types" not in run.config]
)
def test_the_output_has_what_zero_to_fp32_gives(saves, tmp_path, name):
    found = converted(saves / name, tmp_path / "out", config=saves / name / "expected", carry=True)
    theirs = torch.load(saves / name / "zero_to_fp32.pt")
    found.setdefault("lm_head.weight", found["model.embed_tokens.weight"])
    assert len(theirs) > len(found) / 2
    for key, tensor in theirs.items():
        ours = found[key.replace("_checkpoint_wrapped_module.", "")]
        assert torch.equal(ours.float(), tensor.float()), key


@pytest.mark.parametrize(
    "name", [name for name, run in RUNS.items() if run.stage and run.ranks > 1]
)
def test_a_rank_of_the_step_before_is_refused(saves, tmp_path, name):
    folder = shutil.copytree(saves / name, tmp_path / name)
    [old] = folder.rglob("global_step2/*_rank_1_*optim_states.pt")
    shutil.copy(old, next(folder.rglob("global_step3")))
    with pytest.raises(reloom.Error, match=r"different steps.* step is 3 .* but 2"):
        converted(folder, tmp_path / "out")


@pytest.mark.parametrize(
    "name,other,cause",
    [("zero2", "zero2-reseeded", "does not round to its copy"), ("zero3", "zero3-slower", "lr is")],
)
def test_a_rank_of_another_run_is_refused(saves, tmp_path, name, other, cause):
    folder = shutil.copytree(saves / name, tmp_path / name)
    [foreign] = (saves / other).rglob("global_step3/*_rank_2_*optim_states.pt")
    shutil.copy(foreign, folder / "run/global_step3")
    with pytest.raises(reloom.Error, match=cause):
        converted(folder, tmp_path / "out")


@pytest.mark.parametrize(
    "name,cause",
    [
        ("zero2-excluded", "exclude_frozen_parameters.*embed_tokens"),
        ("zero3-excluded", "exclude_frozen_parameters.*base model"),
        ("zero3-forgotten", "placeholders for .*o_proj"),
    ],
)
def test_a_save_that_lacks_tensors_is_refused(saves, tmp_path, name, cause):
    with pytest.raises(reloom.Error, match=cause):
        converted(saves / name, tmp_path / "out")


def test_the_base_shows_what_a_carried_model_excluded(saves, tmp_path):
    folder = saves / "zero3-excluded"
    with pytest.raises(reloom.Error, match=r"exclude_frozen_parameters.*lacks .*k_proj"):
        converted(folder, tmp_path / "out", config=folder / "expected")
    folder = saves / "zero2-nothing-excluded"
    found = converted(folder, tmp_path / "out", config=folder / "expected", carry=True)
    assert_same_bits(found, folder / "expected")


@pytest.mark.parametrize("name", ADAPTER_RUNS)
def test_a_lora_runs_root_gives_pefts_merge(saves, tmp_path, name):
    """The adapter's own file is a copy in bf16. Without it, the masters are read."""
    run = shutil.copytree(saves / name / "run", tmp_path / "run")
    base, expected = saves / name / "base", read_tensors(saves / name / "expected")
    assert max((x - expected[key]).abs().max() for key, x in read_tensors(base).items()) > 1e-2
    for tolerance in [4e-3, 1e-6]:
        found = dict(reloom.open(base, lora=run).tensors("hf"))
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
        (run / "checkpoint-3/adapter_model.safetensors").unlink(missing_ok=True)
