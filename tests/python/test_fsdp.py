"""Wrapped and sharded transformers models, trained on gloo ranks and judged by transformers."""

import functools

import pytest
import torch

import reloom
import reloom.torch
from judges import folders
from judges.fsdp_jobs import checkpointed, train
from judges.hf_models import TOLERANCE, load_model, make_reference
from judges.marks import slow
from judges.mxfp4 import save_mxfp4
from judges.plain_ranks import launch
from judges.tensors import assert_same_bits, edit_config, read_tensors
from reloom.distributed import LiveModel

FAMILIES = ["gpt-oss-square", "qwen3-moe-mixed"]
TRAINED = [(name, wrap) for name in FAMILIES for wrap in ("mlp", "block")]
ORDERS = [("fsdp", "checkpoint", "compile"), ("compile", "ddp"), ("checkpoint", "ddp", "compile")]
DOWN = "model.layers.1.mlp.experts.down_proj"


def largest_kl(expected, found):
    first, second = (logits.double().log_softmax(-1) for logits in (expected, found))
    return (first.exp() * (first - second)).sum(-1).max()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("fsdp")


@pytest.fixture(scope="module")
def references(home):
    # An odd vocabulary leaves uneven pieces.
    sizes = {"vocab_size": 101, "num_hidden_layers": 2}
    names = [*FAMILIES, "qwen3-moe-half"]
    return {name: make_reference(home / name, name, **sizes) for name in names}


@pytest.fixture(scope="module")
def planted(home, references):
    folder = references["gpt-oss-square"].folder
    paths = {name: folders.copy(folder, home / name) for name in ("turned", "rope", "missing")}
    down = read_tensors(folder)[DOWN]
    down[2] = down[2].T.clone()
    folders.edit_tensors(paths["turned"], {DOWN: down})
    folders.edit_tensors(paths["missing"], {DOWN: None})
    rope = references["gpt-oss-square"].config["rope_parameters"] | {"rope_theta": 10000.0}
    edit_config(paths["rope"], rope_parameters=rope)
    return paths


@pytest.fixture(scope="module")
def ranks(home, references, planted):
    """Runs a case once, and gives each rank's result."""
    cases = {}
    for name, wrap in TRAINED:
        given = {"folder": references[name].folder, "ids": references[name].input_ids}
        out = home / f"{name}-{wrap}"
        cases[name, wrap] = ("train_and_export", given | {"wrap": wrap, "out": out})
    for order, reference in zip(ORDERS, references.values(), strict=True):
        source = reloom.convert(reference.folder, home / "-".join(order), "megatron").path
        given = {"folder": reference.folder, "ids": reference.input_ids}
        cases[order] = ("load_wrapped", given | {"source": source, "order": order})
    reference = references["gpt-oss-square"]
    given = {"folder": reference.folder, "out": home / "bf16", "others": planted}
    cases["mixed"] = ("check_mixed_precision", given)
    given = {"folder": save_mxfp4(home / "mxfp4", "gpt-oss"), "ids": reference.input_ids}
    cases["packed"] = ("train_packed", given | {"out": home / "packed"})

    @functools.cache
    def ranks(key):
        results = launch("judges.fsdp_jobs:run", 2, cases={key: cases[key]})
        assert all(isinstance(result, dict) for result in results), results
        return [result[key] for result in results]

    return ranks


@pytest.mark.parametrize(("name", "wrap"), [TRAINED[0], *slow(*TRAINED[1:])])
def test_fifty_steps_reload_from_the_live_model_and_the_saved_one(
    ranks, references, home, name, wrap
):
    first, second = ranks((name, wrap))
    reference, out = references[name], home / f"{name}-{wrap}"
    assert len(first["losses"]) == 50 and first["losses"][-1] < first["losses"][0] / 2
    assert largest_kl(first["logits"], reference.logits) > 0.1
    for saved in ("dcp", "pieces"):
        reloom.convert(out / saved, out / f"from-{saved}", "hf", config=reference.folder)
    for exported in ("live", "from-dcp", "from-pieces"):
        reloaded = load_model(out / exported)(reference.input_ids).logits
        assert largest_kl(first["logits"], reloaded) < 1e-6
    assert_same_bits(first["engine"], out / "from-dcp")
    assert second["fingerprint"] == reloom.open(out / "from-dcp").fingerprint()
    assert first["report"] == second["report"] and first["left sharded"]
    assert first["report"].cause == "none", str(first["report"])


@pytest.mark.parametrize("number", range(len(ORDERS)))
def test_wrappers_in_any_order(ranks, references, number):
    reference = list(references.values())[number]
    first, second = ranks(ORDERS[number])
    assert (second["logits"] - reference.logits).abs().max() < TOLERANCE
    assert_same_bits(first["hf"], reference.folder)
    assert second["report"].cause == "none" and second["report"].logits_routed_alike


@pytest.mark.parametrize("seed", [0, *slow(1)])
def test_any_placement_on_a_mesh_of_two_axes(references, seed):
    cases = {
        name: ("placed_at_random", {"folder": references[name].folder, "seed": seed})
        for name in FAMILIES
    }
    results = launch("judges.fsdp_jobs:run", 4, cases=cases)
    for name in cases:
        found, folder = results[0][name], references[name].folder
        assert_same_bits(found["hf"], folder)
        assert_same_bits(found["loaded"], dict(load_model(folder).state_dict()))
        assert found["fingerprint"] == reloom.open(folder).fingerprint()


def named(report):
    return {(finding.parameter, finding.cause) for finding in report.findings}


def test_the_reload_check_names_planted_faults(ranks, home):
    reports = ranks("mixed")[1]
    assert (reports["turned"].same, reports["turned"].cause) == (False, "weights")
    assert named(reports["turned"]) == {("layers.1.experts.down", "transposed")}
    assert (reports["rope"].same, reports["rope"].cause) == (False, "config")
    assert named(reports["rope"]) == {("rope_theta", "config")}
    assert named(reports["missing"]) == {("layers.1.experts.down", "missing")}
    assert {cause for _, cause in named(reports["stale"])} == {"changed"}
    assert not reports["stale"] and "experts.down: transposed" in str(reports["turned"])
    assert not list(home.glob(".reloom*"))


def test_the_reload_check_passes_a_clean_bf16_run(ranks):
    report = ranks("mixed")[1]["clean"]
    assert report and report.cause in ("arithmetic", "routing"), str(report)
    assert {cause for _, cause in named(report)} == {"rounded"}
    assert 1e-7 < report.logits_routed_alike.max_kl < 0.05


def test_routing_flips_are_told_from_arithmetic(tmp_path):
    folder = make_reference(tmp_path / "moe", "gpt-oss").folder
    report = LiveModel(load_model(folder).bfloat16()).verify(folder)
    assert (report.same, report.cause) == (True, "routing") and 0 < report.rerouted < 0.05
    assert report.logits_routed_alike.max_kl < report.logits.max_kl / 2
    assert named(report) == {("rope", "rounded")}
    folder = make_reference(tmp_path / "dense", "qwen2").folder
    assert LiveModel(reloom.torch.load(folder)).verify(folder).cause == "arithmetic"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("fault", ["rope", "logits", "router"])
def test_a_runtime_that_departs_from_its_config(references, fault, dtype):
    folder = references["gpt-oss-square"].folder
    model = reloom.torch.load(folder, dtype=dtype)

    def choose_the_worst(_, __, output):
        worst = (-output[0]).topk(2).indices
        return output[0], output[0].gather(1, worst).softmax(-1), worst

    if fault == "rope":
        model.model.rotary_emb.inv_freq *= 1.1
    for layer in model.model.layers:
        if fault == "logits":
            layer.mlp.experts.limit = 1.0
        elif fault == "router":
            layer.mlp.router.register_forward_hook(choose_the_worst)
    report = LiveModel(model.train()).verify(folder)
    assert not report and named(report) == {(fault, "config")}
    assert model.model.layers[0].training


def test_a_config_that_does_not_fit_its_weights_is_named(references, tmp_path):
    folder = folders.copy(references["qwen3-moe-mixed"].folder, tmp_path / "saved")
    live = LiveModel(load_model(folder))
    edit_config(folder, moe_intermediate_size=8)
    assert named(live.verify(folder)) == {("moe_intermediate_size", "config")}
    edit_config(folder, num_key_value_heads=3)
    assert named(live.verify(folder)) == {("config.json", "config")}
    (folder / "config.json").unlink()
    assert named(live.verify(folder)) == {("config.json", "config")}


def test_lost_training_and_nan_do_not_pass(fixtures, tmp_path):
    folder = fixtures / "hf/gpt-oss-mxfp4-square"
    model = reloom.torch.load(folder, dtype="f32", experts="decoded")
    live = LiveModel(model)
    noise = torch.rand(8, 64, 64, generator=torch.Generator().manual_seed(0)) - 0.5
    model.model.layers[0].mlp.experts.down_proj.data *= 1 + noise / 50
    report = live.verify(folder, scratch=tmp_path)
    assert not report and named(report) == {("layers.0.experts.down", "quantized")}
    model.model.norm.weight.data[0] = torch.nan
    saved = reloom.convert(model, tmp_path / "nan", "hf").path
    for each in (live, LiveModel(model.state_dict(), model.config)):  # A dict has no logits.
        report = each.verify(saved)
        assert not report and named(report) == {("final_norm", "non_finite")}


def test_late_changes_to_the_config(references, tmp_path):
    model = load_model(references["qwen3-moe-mixed"].folder)
    live = LiveModel(model)
    live.save(tmp_path / "early")
    model.config.eos_token_id = model.generation_config.eos_token_id = 77
    reloaded = load_model(live.save(tmp_path / "late").path)
    assert reloaded.config.eos_token_id == reloaded.generation_config.eos_token_id == 77
    model.config.norm_topk_prob = False
    with pytest.raises(reloom.Error, match="norm_topk_prob"):
        live.save(tmp_path / "other")


def test_a_sharded_model_syncs_to_an_engine(start_engine, generations):
    first, second, _ = generations("gpt-oss-square")
    engine = start_engine(first)
    launch(
        "judges.fsdp_jobs:run", 2, cases={"sync": ("sync", {"folder": second, "url": engine.url})}
    )
    assert engine.holds(second) and engine.status == ("running", "1")


def test_models_that_cannot_be_live(references, fixtures):
    reference = references["gpt-oss-square"]
    model = load_model(reference.folder)
    for arguments, words in [
        ((model, reference.config | {"sliding_window": 7}), "'sliding_window' is 6 in the model"),
        ((model.state_dict(),), "needs its Hugging Face config"),
        ((model.state_dict() | {"score.weight": torch.ones(1)}, model.config), "score.weight"),
        (({"lm_head.weight": model.lm_head.weight}, model.config), "no rank holds embedding"),
        ((reloom.torch.load(fixtures / "hf/gpt-oss-mxfp4"),), r"MXFP4.*reloom\.open"),
    ]:
        with pytest.raises(reloom.Error, match=words):
            LiveModel(*arguments)


def assert_experts_unchanged(out, source):
    before, after = read_tensors(source), read_tensors(out)
    frozen = [name for name in before if name.endswith(("_blocks", "_scales"))]
    assert frozen and before.keys() == after.keys()
    assert_same_bits({n: after[n] for n in frozen}, {n: before[n] for n in frozen})


@pytest.mark.parametrize("wrap", ["mlp", "block"])
def test_packed_experts_train_wrapped_and_export_unchanged(tmp_path, wrap):
    folder = save_mxfp4(tmp_path / "model", "gpt-oss", num_hidden_layers=2)
    plain, wrapped = (
        checkpointed(reloom.torch.load(folder, dtype="f32"), each) for each in (None, wrap)
    )
    gradients = [[], []]
    for model, seen in zip((plain, wrapped), gradients, strict=True):
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.register_hook(seen.append)
        losses, _ = train(model, 0)
        assert len(losses) == 50 and losses[-1] < losses[0] / 2
    assert gradients[0] and all(map(torch.equal, *gradients))
    assert len(gradients[0]) == len(gradients[1])

    reloom.convert(torch.compile(wrapped, backend="eager"), tmp_path / "out", "hf")
    assert_experts_unchanged(tmp_path / "out", folder)
    ids = torch.arange(20)[None]
    assert largest_kl(wrapped(ids).logits, load_model(tmp_path / "out")(ids).logits) < 1e-6


def test_packed_experts_train_under_fsdp2(ranks, references, home):
    found, ids = ranks("packed")[0], references["gpt-oss-square"].input_ids
    assert found["losses"][-1] < found["losses"][0]
    assert_experts_unchanged(home / "packed", home / "mxfp4")
    assert largest_kl(found["logits"], load_model(home / "packed")(ids).logits) < 1e-6


def test_packed_experts_run_compiled(fixtures):
    model = reloom.torch.load(fixtures / "hf/gpt-oss-mxfp4-square", dtype="f32")
    mlp, states = model.model.layers[0].mlp, torch.ones(1, 3, 64).cumsum(1).requires_grad_()
    outputs = [module(states)[0] for module in (mlp, torch.compile(mlp, backend="aot_eager"))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), states) for out in outputs))
