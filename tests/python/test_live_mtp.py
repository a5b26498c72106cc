"""A LiveModel with multi-token prediction (MTP) and without, on real megatron-core ranks."""

import pytest
import torch

import reloom
from judges.hf_models import TOLERANCE
from judges.megatron_ranks import Parallel, Spec, launch
from judges.mtp_models import make_mtp_reference, without_mtp, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors
from reloom.distributed import LiveModel

COUNT = "num_nextn_predict_layers"
MODELS = {"deepseek-v3": {"count": 2}, "glm-4.5": {"tables": False}}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("live-mtp")


@pytest.fixture(scope="module")
def references(home):
    found = {name: make_mtp_reference(home / name, name, **rest) for name, rest in MODELS.items()}
    for name, reference in found.items():
        tensors = without_mtp(read_tensors(reference.folder), reference.config)
        write_folder(home / f"{name}-lacking", tensors, reference.config | {COUNT: 0})
    return found


@pytest.fixture(scope="module")
def results(home, references):
    cases = [
        {"job": "with_mtp", "spec": Spec(reference.config, per_layer_keys=True)}
        | {"twin": reference.folder, "input_ids": reference.input_ids}
        | {"lacking": home / f"{name}-lacking", "out": home / f"{name}-saved"}
        for name, reference in references.items()
    ]
    cases.append({"job": "mtp_on_its_own_stage"} | {k: cases[-1][k] for k in ("spec", "twin")})
    found = launch("judges.live_jobs:run", cases, Parallel(tp=2, pp=2, ep=2))
    return dict(zip([*references, "own stage"], found, strict=True))


def test_it_may_have_a_stage_of_its_own(references, results):
    for exported in results["own stage"][0]:
        assert_same_bits(exported, references["glm-4.5"].folder)


@each_model
def test_exports_and_saves_have_it_as_the_release_does(home, references, results, name):
    reference, first = references[name], results[name][0]
    assert_same_bits(first["hf"], reference.folder)
    assert_same_bits(home / f"{name}-saved", reference.folder)
    assert read_config(home / f"{name}-saved")[COUNT] == reference.config[COUNT]
    assert_same_bits(first["engine"], home / f"{name}-lacking")
    for rank in results[name]:
        assert rank["as dicts"] == reloom.open(reference.folder).fingerprint()
        assert "the copies of embedding differ" in rank["drifted"]


@each_model
def test_what_was_loaded_predicts_the_same_tokens(references, results, name):
    for rank in results[name][2:]:
        expected = references[name].all_logits
        torch.testing.assert_close(rank["logits"], expected, rtol=0, atol=TOLERANCE)


@each_model
def test_a_checkpoint_that_lacks_it_neither_loads_nor_passes(results, name):
    for rank in results[name]:
        whole, lacking = rank["reports"]
        assert whole.cause == "none", str(whole)
        assert not lacking and "multi-token prediction: missing" in str(lacking)
        assert "prediction layers, but the checkpoint has 0" in rank["lacking"]


@each_model
def test_a_model_without_it_takes_a_checkpoint_with_it(home, results, name):
    for rank in results[name]:
        assert rank["without"] == reloom.open(home / f"{name}-lacking").fingerprint()
        assert rank["report without"] and "left out" in str(rank["report without"])


def test_hugging_faces_names_with_tables_or_without(references, tmp_path):
    reference = references["deepseek-v3"]
    whole = read_tensors(reference.folder)
    tables = (".4.embed_tokens.", ".5.embed_tokens.", ".shared_head.head.")
    bare = {name: t for name, t in whole.items() if not any(table in name for table in tables)}
    folders = reference.folder, write_folder(tmp_path / "bare", bare, reference.config)
    for tensors, other in zip((bare, whole), folders, strict=True):
        state = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
        live = LiveModel(state, reference.config)
        live.load(other)
        assert_same_bits(state, tensors)
        assert_same_bits(dict(live.tensors()), tensors)
        assert live.verify(other).cause == "none"
