"""Whatever Reloom prints for a launch builds the model, or it prints nothing."""

import argparse

import pytest
import torch

import reloom
from judges import folders
from judges.hf_models import TOLERANCE, make_reference
from judges.megatron import Parallel, iteration_folder
from judges.megatron_ranks import launch
from judges.mtp_models import make_mtp_reference

KIMI_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 1.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# What Megatron-LM has no flags for. The epsilon is large, so that a wrong one shows.
BEYOND_FLAGS = {
    "beta_fast of 1": ("deepseek-v3", {"rope_scaling": KIMI_ROPE}),
    "epsilon of 1e-06": ("deepseek-v3", {"rms_norm_eps": 1e-2}),
    "q_lora_rank": ("deepseek-v3-plain", {}),
}
# What slime's own provider would get wrong besides.
BEYOND_SLIME = {
    "llama3": ("llama", {}),
    "linear": ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("gpt-oss", {}),
}
PROVIDER = ["--custom-model-provider-path", "reloom.slime.model_provider"]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    home, models = tmp_path_factory.mktemp("launch"), BEYOND_FLAGS | BEYOND_SLIME
    found = {
        key: make_reference(home / str(number), name, **settings)
        for number, (key, (name, settings)) in enumerate(models.items())
    }
    kimi = {"rope_scaling": KIMI_ROPE, "rms_norm_eps": 1e-2}
    return found | {"mtp": make_mtp_reference(home / "mtp", "deepseek-v3", **kimi)}


@pytest.mark.parametrize("key", BEYOND_FLAGS)
def test_no_flags_are_printed_for_another_model(run, references, tmp_path, key):
    source = references[key].folder
    done = run("convert", source, tmp_path / "out", "--to", "megatron")
    assert "--num-layers" not in done.stdout + done.stderr
    assert "no launch flags would build this model" in done.stderr
    assert key in done.stderr
    assert (
        "--num-layers" not in run("convert", source, tmp_path / "b", "--to=megatron-bridge").stdout
    )
    asked = run("inspect", tmp_path / "out", "--megatron-args", code=2)
    assert key in asked.stderr
    assert not asked.stdout
    assert reloom.verify(tmp_path / "out", source).same


@pytest.fixture(scope="module")
def provided(references, tmp_path_factory):
    """Each model's checkpoint for slime, and what the provider made of it and the printed flags."""
    home, cases = tmp_path_factory.mktemp("provided"), []
    # The provider must not follow the first two. The others are for the judge.
    extra = ["--rotary-percent", "0.75", "--mscale", "3"]
    extra += ["--moe-router-load-balancing-type", "none", "--no-rope-fusion"]
    for number, reference in enumerate(references.values()):
        report = reloom.open(reference.folder).save(home / str(number), "slime", fsync=False)
        assert report.megatron_args[-2:] == PROVIDER
        assert not any("yarn-" in flag for flag in report.megatron_args)
        case = {"folder": reference.folder, "checkpoint": iteration_folder(home / str(number))}
        cases.append(
            case | {"input_ids": reference.input_ids, "flags": report.megatron_args + extra}
        )
    results = launch("judges.slime_jobs:provide_and_load", cases, Parallel())
    return {
        key: (case["checkpoint"], *result)
        for key, case, [result] in zip(references, cases, results, strict=True)
    }


@pytest.mark.parametrize("key", [*BEYOND_FLAGS, *BEYOND_SLIME, "mtp"])
def test_slimes_flags_name_a_provider_that_builds_the_model(references, provided, key):
    _, logits, _, corrections = provided[key]
    expected = getattr(references[key], "all_logits", references[key].logits)
    torch.testing.assert_close(logits, expected, rtol=0, atol=TOLERANCE)
    assert corrections == (set() if key in BEYOND_SLIME else {torch.float32})


def test_betas_that_args_do_not_record_are_not_taken_on_trust(provided, tmp_path):
    checkpoint, _, args, _ = provided["beta_fast of 1"]
    trained = folders.copy(checkpoint, tmp_path / "trained")
    torch.save({"args": argparse.Namespace(**args)}, trained / "common.pt")
    assert reloom.open(trained).config["rope_scaling"]["beta_fast"] == 1

    unrecorded = {k: v for k, v in args.items() if not k.startswith("beta_")}
    torch.save({"args": argparse.Namespace(**unrecorded)}, trained / "common.pt")
    with pytest.raises(
        reloom.Error, match=r"beta_fast is 1.* but 32.*Megatron's defaults.*--prefer"
    ):
        reloom.open(trained)
    for prefer, beta in [("config", 1), ("checkpoint", 32)]:
        assert reloom.open(trained, prefer=prefer).config["rope_scaling"]["beta_fast"] == beta


@pytest.mark.parametrize(("name", "keys"), [("qwen3-moe", "stacked"), ("qwen2", "per-layer")])
def test_keys_that_slime_would_skip_are_not_written(run, tmp_path, name, keys):
    source = make_reference(tmp_path / "hf", name).folder
    command = "convert", source, tmp_path / "out", "--to", "slime", "--layer-keys", keys
    folders.assert_refused(run, tmp_path, *command, naming=["random layers", "--layer-keys"])


def test_what_stays_behind_of_a_training_save_is_said(run, fixtures, tmp_path):
    fixture = fixtures / "megatron/qwen3moe_optimizer_ep2"
    command = (
        "convert",
        fixture / "megatron",
        tmp_path / "out",
        "--to=hf",
        "--config",
        fixture / "hf",
    )
    said = run(*command).stderr
    assert "left behind: the optimizer state" in said
    assert "left behind: the iteration, 1;" in said
    run("convert", tmp_path / "out", tmp_path / "start", "--to", "megatron")
    assert "left behind" not in run("convert", tmp_path / "start", tmp_path / "b", "--to=hf").stderr
