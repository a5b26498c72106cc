"""A load outlasts the optimizer's next step, or is refused with nothing changed."""

import gc
import re

import pytest
import torch

import reloom
from judges.hf_models import load_model, make_reference
from judges.megatron_ranks import Parallel, Spec, launch
from judges.tensors import read_tensors
from reloom.distributed import LiveModel

OPTIMIZERS = [
    "mixed precision",
    "distributed",
    "offloaded",
    "precision-aware",
    "precision-aware in f16",
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masters") / "first"
    return make_reference(folder, "qwen3-moe", num_hidden_layers=2)


@pytest.fixture(scope="module")
def second(reference):
    model = load_model(reference.folder).bfloat16()
    for parameter in model.parameters():
        parameter.data.neg_()
    model.save_pretrained(reference.folder.with_name("second"))
    return reference.folder.with_name("second")


@pytest.fixture(scope="module")
def results(reference, second):
    """Two ranks have half of the experts each, and half of the masters of the rest."""
    given = {"spec": Spec(reference.config), "first": reference.folder, "second": second}
    cases = [given | {"job": "load_and_step", "name": name} for name in OPTIMIZERS]
    llama = make_reference(second.with_name("llama"), "llama", num_hidden_layers=2)
    cases.append({"job": "one_replica", "spec": Spec(llama.config), "folder": llama.folder})
    found = launch("judges.optimizer_jobs:run", cases, Parallel(ep=2))
    return dict(zip([*OPTIMIZERS, "llama"], found, strict=True))


def test_a_step_that_is_not_gathered_is_refused_in_any_group(results):
    for rank in results["llama"]:
        assert all("start_param_sync" in message for message in rank["errors"])
        assert rank["same"]


def test_llama_3s_factor_is_read_from_the_frequencies(results):
    assert re.search(r"factor is 8\S* in the config, but 32", results["llama"][0]["factor"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_megatrons_optimizers_keep_what_was_loaded(results, reference, second, name):
    for rank in results[name]:
        assert rank["trained"] != reloom.open(reference.folder).fingerprint()
        assert rank["loaded"] == reloom.open(second).fingerprint()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_dict_of_copies_is_stale_after_their_step(results, name):
    for rank in results[name]:
        assert "the dict is stale" in rank["copies"]


@pytest.mark.parametrize("frozen", [False, True])
def test_masters_in_torch_optimizers(reference, second, frozen):
    """As Transformer Engine and Apex keep them, and whether or not the collector lists them."""
    model, other = (load_model(reference.folder).bfloat16() for _ in range(2))
    head, norm, embedding = model.lm_head, model.model.norm, model.model.embed_tokens
    optimizer = torch.optim.SGD([embedding.weight, head.weight, norm.weight, other.lm_head.weight])
    masters = [parameter.detach().float() for parameter in optimizer.param_groups[0]["params"]]
    optimizer.param_groups_master = [{"params": [masters[0], None, None, None]}]
    optimizer.state[head.weight]["master_param"] = masters[1]
    remainders = torch.ones_like(norm.weight, dtype=torch.int16)
    optimizer.state[norm.weight]["master_param"] = remainders
    optimizer.state[other.lm_head.weight]["master_param"] = masters[3].add_(1)
    if frozen:
        gc.freeze()
    try:
        LiveModel(model.state_dict(), model.config).load(second)
        assert any(each is optimizer for each in gc.get_objects()) != frozen
    finally:
        gc.unfreeze()
    expected = read_tensors(second)
    assert torch.equal(masters[0], expected["model.embed_tokens.weight"].float())
    assert torch.equal(masters[1], expected["lm_head.weight"].float())
    assert not remainders.any()
    assert torch.equal(masters[3], other.lm_head.weight.float() + 1)


@pytest.mark.parametrize(
    ("sign", "words"),
    [("main_param", "cannot update"), ("_hp_mapping", "DeepSpeed"), ("__fsdp_param__", "-FSDP")],
)
def test_a_master_out_of_reach_is_a_refusal(reference, second, sign, words):
    model = load_model(reference.folder)
    setattr(model.lm_head.weight, sign, torch.zeros(3))
    for given in (model, model.state_dict):
        live = LiveModel(given, model.config)
        with pytest.raises(reloom.Error, match=f"{words}.*Load before"):
            live.load(second)
    assert live.fingerprint() == reloom.open(reference.folder).fingerprint()
