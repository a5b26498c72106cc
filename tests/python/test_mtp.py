"""Multi-token prediction (MTP) to and from Megatron, judged by megatron-core's own MTP block."""

import argparse

import pytest
import torch

import reloom
import reloom.torch
from judges import dcp, folders
from judges.hf_models import TOLERANCE, make_reference
from judges.megatron import Parallel, iteration_folder
from judges.megatron_ranks import Spec, launch
from judges.mtp_models import make_mtp_reference, without_mtp, write_folder
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

SPREAD = Parallel(tp=2, pp=2, ep=2)
COUNT = "num_nextn_predict_layers"
MODELS = {
    "deepseek": ("deepseek-v3", {}),
    "stacked-two": ("deepseek-v3-plain", {"count": 2}),
    "glm": ("glm-4.5", {"tables": False}),
}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    home = tmp_path_factory.mktemp("mtp")
    return {
        key: make_mtp_reference(home / key, name, **rest) for key, (name, rest) in MODELS.items()
    }


def spec_of(reference):
    return Spec(reference.config, per_layer_keys=reference.config["first_k_dense_replace"] > 0)


def converted(source, folder, layout="hf", config=None, **options):
    reloom.open(source, config, **options).save(folder, layout, fsync=False)
    return folder


def assert_all_logits(logits, reference):
    torch.testing.assert_close(logits, reference.all_logits, rtol=0, atol=TOLERANCE)


@pytest.fixture(scope="module")
def judged(references, tmp_path_factory):
    """For each model: the logits of what Reloom wrote, and what Megatron saved with its ranks."""
    home, cases = tmp_path_factory.mktemp("judged"), []
    for key, reference in references.items():
        written = converted(reference.folder, home / f"{key}-written", "megatron")
        (home / key).mkdir()
        case = {"spec": spec_of(reference), "input_ids": reference.input_ids}
        cases.append(case | {"job": "load_and_run", "checkpoint": iteration_folder(written)})
        save = {"job": "fill_run_and_save", "checkpoint": home / key, "twin": reference.folder}
        cases.append(case | save)
    results = iter(launch("judges.mtp_jobs:run", cases, SPREAD))
    return {key: (next(results), home / key, next(results)) for key in references}


each_model = pytest.mark.parametrize("key", MODELS)


@each_model
def test_megatron_predicts_the_same_tokens_from_what_reloom_wrote(references, judged, key):
    for logits in judged[key][0][2:]:
        assert_all_logits(logits, references[key])


@each_model
def test_what_megatron_trained_comes_back(references, judged, tmp_path, key):
    reference, (_, saved, ranks) = references[key], judged[key]
    assert_all_logits(ranks[-1][0], reference)
    out = converted(saved, tmp_path / "out", config=reference.folder)
    assert_same_bits(out, reference.folder)
    assert read_config(out)[COUNT] == reference.config[COUNT]


def test_the_layer_repeats_the_trained_embedding_unless_its_start_did_not(
    references, judged, tmp_path
):
    reference, saved = references["glm"], judged["glm"][1]
    alone = tmp_path / "settings.json"
    alone.write_bytes((reference.folder / "config.json").read_bytes())
    found = read_tensors(converted(saved, tmp_path / "b", config=alone))
    for table, own in [("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")]:
        assert found.pop(f"model.layers.4.{table}.weight").equal(found[f"{own}.weight"])
    assert_same_bits(found, reference.folder)

    root = converted(reference.folder, tmp_path / "run", "megatron")
    folders.copy(saved, root / "iter_0000009")
    assert_same_bits(converted(root / "iter_0000009", tmp_path / "c"), reference.folder)


def test_a_tied_model_repeats_its_embedding_twice(tmp_path):
    base = make_mtp_reference(tmp_path / "base", "glm-4.5", tie_word_embeddings=True).folder
    state = dcp.read_dcp(iteration_folder(converted(base, tmp_path / "start", "megatron")))
    del state["mtp.layers.0.embed_tokens.weight"], state["mtp.layers.0.shared_head.head.weight"]
    saved = dcp.write_dcp(tmp_path / "saved", state)
    assert_same_bits(converted(saved, tmp_path / "out", config=base), base)


@pytest.mark.parametrize("key", ["deepseek", "glm"])
def test_files_for_each_rank(references, judged, tmp_path, key):
    reference = references[key]
    args = argparse.Namespace(
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        expert_model_parallel_size=2,
        expert_tensor_parallel_size=1,
    )
    for rank, (_, state) in enumerate(judged[key][2]):
        file = tmp_path / f"iter_0000003/mp_rank_{rank % 2:02}_{rank // 2:03}_{rank % 2:03}"
        file.mkdir(parents=True)
        saved = {"args": args, "checkpoint_version": 3.0, "model": state}
        torch.save(saved, file / "model_optim_rng.pt")
    out = converted(tmp_path / "iter_0000003", tmp_path / "out", config=reference.folder)
    assert_same_bits(out, reference.folder)


def test_the_ranks_state_dicts(references, judged):
    reference, states = references["glm"], [state for _, state in judged["glm"][2]]
    parallel = reloom.MegatronParallel(tp=2, pp=2, ep=2, etp=1)
    joined = reloom.from_megatron_ranks(states, reference.folder, parallel)
    assert_same_bits(dict(joined.tensors("hf")), reference.folder)


def test_the_flags_build_it(references, tmp_path):
    reference = references["deepseek"]
    out = converted(reference.folder, tmp_path / "out", "megatron")
    case = {"spec": spec_of(reference), "checkpoint": iteration_folder(out)}
    case |= {"flags": reloom.open(out).megatron_args(), "input_ids": reference.input_ids}
    [[(logits, args)]] = launch("judges.megatron_jobs:run_from_flags", [case], Parallel())
    assert args["mtp_num_layers"] == 1
    torch.testing.assert_close(logits, reference.logits, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("layout", ["hf", "megatron", "slime", "megatron-bridge", "automodel"])
def test_tables_of_its_own_are_not_lost(references, tmp_path, layout):
    source = folders.copy(references["deepseek"].folder, tmp_path / "source")
    name = "model.layers.4.embed_tokens.weight"
    folders.edit_tensors(source, {name: -read_tensors(source)[name]})
    back = converted(converted(source, tmp_path / "there", layout), tmp_path / "back")
    assert_same_bits(back, source)
    assert read_config(back)[COUNT] == 1


def test_the_main_model_does_without_it(references):
    reference = references["deepseek"]
    for logits in (
        reloom.open(reference.folder).logits(reference.input_ids),
        reloom.torch.load(reference.folder, dtype="f32")(reference.input_ids).logits,
    ):
        torch.testing.assert_close(logits, reference.logits, rtol=0, atol=TOLERANCE)


def test_a_part_of_it_is_an_error(references, judged, tmp_path):
    source = folders.copy(references["deepseek"].folder, tmp_path / "torn")
    folders.edit_tensors(source, {"model.layers.4.hnorm.weight": None})
    with pytest.raises(reloom.Error, match=r"missing tensor model\.layers\.4\.hnorm"):
        reloom.open(source)
    state = dcp.read_dcp(judged["deepseek"][1])
    del state["mtp.layers.0.eh_proj.weight"]
    with pytest.raises(reloom.Error, match=r"missing tensor mtp\.layers\.0\.eh_proj"):
        reloom.open(dcp.write_dcp(tmp_path / "saved", state), references["deepseek"].folder)


def test_a_family_with_no_place_for_it_is_refused(run, tmp_path):
    base = make_reference(tmp_path / "base", "qwen2").folder
    state = dcp.read_dcp(iteration_folder(converted(base, tmp_path / "start", "megatron")))
    saved = dcp.write_dcp(tmp_path / "saved", state | {"mtp.layers.0.enorm.weight": torch.ones(64)})
    command = "convert", saved, tmp_path / "out", "--to", "hf", "--config", base
    folders.assert_refused(run, tmp_path, *command, naming=["mtp.layers", "--prefer config"])
    run(*command, "--prefer", "config")
    assert_same_bits(tmp_path / "out", base)


@pytest.fixture
def trained(references, tmp_path):
    """As transformers saves a fine-tune: without the layer, and with the config as it was."""
    base = references["deepseek"]
    tensors = {k: -v for k, v in without_mtp(read_tensors(base.folder), base.config).items()}
    return write_folder(tmp_path / "trained", tensors, base.config)


@pytest.mark.parametrize("layout", ["hf", "megatron", "automodel"])
def test_the_bases_is_restored(run, references, trained, tmp_path, layout):
    base = references["deepseek"].folder
    saved = converted(trained, tmp_path / "saved", layout)
    done = run("convert", saved, tmp_path / "out", "--to", "hf", "--config", base)
    assert f"so that of {base} is restored" in done.stderr
    assert_same_bits(tmp_path / "out", read_tensors(base) | read_tensors(trained))
    assert read_config(tmp_path / "out")[COUNT] == 1


def test_an_fp8_bases_is_restored_as_the_rest_is_stored(run, references, trained, tmp_path):
    run("convert", references["deepseek"].folder, tmp_path / "fp8", "--to=hf", "--quant=fp8-block")
    run("convert", tmp_path / "fp8", tmp_path / "decoded", "--to", "hf", "--quant", "none")
    out = converted(trained, tmp_path / "out", config=tmp_path / "fp8")
    assert_same_bits(out, read_tensors(tmp_path / "decoded") | read_tensors(trained))
    assert "quantization_config" not in read_config(out)

    # A trainer's save has no config of its own, so it takes the base's.
    state = dcp.read_dcp(iteration_folder(converted(trained, tmp_path / "start", "megatron")))
    saved = dcp.write_dcp(tmp_path / "saved", state)
    assert_same_bits(converted(saved, tmp_path / "back", config=tmp_path / "fp8"), out)

    base = references["deepseek"].config
    kept = without_mtp(read_tensors(tmp_path / "fp8"), base)
    lost = write_folder(tmp_path / "lost", kept, read_config(tmp_path / "fp8"))
    assert_same_bits(converted(lost, tmp_path / "whole", config=tmp_path / "fp8"), tmp_path / "fp8")


def test_a_deeper_model_gets_the_bases_layer_and_not_its_own_last(references, tmp_path):
    base = references["deepseek"]
    deep = make_mtp_reference(tmp_path / "deep", "deepseek-v3", seed=1, num_hidden_layers=5)
    own = without_mtp(read_tensors(deep.folder), deep.config)
    grown = write_folder(tmp_path / "grown", own, deep.config)
    out = converted(grown, tmp_path / "out", config=base.folder, prefer="checkpoint")
    moved = {
        name.replace(".4.", ".5.", 1): tensor
        for name, tensor in read_tensors(base.folder).items()
        if name.startswith("model.layers.4.")
    }
    assert_same_bits(out, own | moved)


def test_a_base_without_weights_restores_nothing(run, trained, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_bytes((trained / "config.json").read_bytes())
    done = run("convert", trained, tmp_path / "out", "--to", "hf", "--config", tmp_path / "base")
    assert f"{COUNT} is 1 in the config" in done.stderr
    assert_same_bits(tmp_path / "out", trained)
    assert read_config(tmp_path / "out")[COUNT] == 0


def test_a_comparison_restores_nothing(run, references, tmp_path):
    base = references["deepseek"]
    lost = write_folder(tmp_path / "lost", without_mtp(read_tensors(base.folder), base.config), {})
    edit_config(lost, **base.config)
    run("verify", lost, base.folder, "--config", base.folder, code=1)
