"""The families of LARGE_FAMILIES, judged by transformers and by megatron-core."""

import argparse
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

import reloom
import reloom.torch
from judges import dcp, folders
from judges.hf_models import (
    LARGE_FAMILIES,
    TOLERANCE,
    Reference,
    assert_transformers_agrees,
    load_model,
    make_reference,
)
from judges.megatron import (
    Load,
    Parallel,
    assert_megatron_agrees,
    iteration_folder,
    save_with_megatron,
)
from judges.megatron_ranks import Spec, launch
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors
from reloom._core import Offer
from reloom._ranks import model_of
from reloom.distributed import LiveModel
from reloom.slime._assembly import Plan

SPREAD = Parallel(tp=2, ep=2)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CORRECTION = "model.layers.2.mlp.gate.e_score_correction_bias"
each_family = pytest.mark.parametrize("name", LARGE_FAMILIES)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    home = tmp_path_factory.mktemp("families")
    return {name: make_reference(home / name, name) for name in LARGE_FAMILIES}


@pytest.fixture(scope="module")
def in_core(references):
    """Those that SPREAD can hold. tests/peers/bridge judges OLMoE, which only Bridge builds."""
    return {name: each for name, each in references.items() if name not in ("mistral", "olmoe")}


def assert_logits(logits, reference):
    torch.testing.assert_close(logits, reference.logits, rtol=0, atol=TOLERANCE)


def assert_reloom_agrees(source, reference):
    assert_logits(reloom.open(source).logits(reference.input_ids), reference)


def converted(source, folder, layout, **options):
    reloom.open(source).save(folder, layout, fsync=False, **options)
    return folder


def with_tensors(source, folder, tensors, **settings):
    folder.mkdir()
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(read_config(source) | settings))
    return folder


def spec_of(reference):
    return Spec(
        reference.config, per_layer_keys=reference.config.get("first_k_dense_replace", 0) > 0
    )


@pytest.mark.parametrize("sliding", [(0, 2), ()])
def test_a_mistral_with_layer_types_slides_where_transformers_does(references, tmp_path, sliding):
    reference = references["mistral"]
    folder = folders.copy(reference.folder, tmp_path / "hf")
    types = ["sliding_attention" if n in sliding else "full_attention" for n in range(4)]
    edit_config(folder, layer_types=types)
    with torch.no_grad():
        logits = load_model(folder)(reference.input_ids).logits
    assert (logits - reference.logits).abs().max() > 100 * TOLERANCE
    expected = Reference(folder, reference.input_ids, logits)
    assert_reloom_agrees(folder, expected)
    assert_transformers_agrees(converted(folder, tmp_path / "out", "hf"), expected)
    assert_logits(reloom.torch.load(folder, dtype="f32")(reference.input_ids).logits, expected)


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("mistral", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "rope_scaling"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act"),
        ("olmoe", {"clip_qkv": 0.5}, "clip_qkv"),
        ("mistral", {"is_causal": False}, "is_causal"),
    ],
)
def test_foreign_maths_refuses_only_what_would_compute_it(tmp_path, name, settings, key):
    reference = make_reference(tmp_path / "hf", name, max_position_embeddings=8, **settings)
    out = converted(reference.folder, tmp_path / "out", "hf", max_shard_size="50KB")
    assert_transformers_agrees(out, reference)
    assert reloom.verify(out, reference.folder).same
    plain = make_reference(tmp_path / "plain", name, max_position_embeddings=8)
    found = reloom.verify(out, plain.folder).findings
    assert [(each.parameter, each.cause) for each in found] == [(key, "config")]
    weights = reloom.open(out)
    assert dict(weights.tensors("vllm")).keys() == read_tensors(out).keys()
    for layout in ("megatron", "hooked"):
        with pytest.raises(reloom.Error, match=f"'{key}' is .* not supported by"):
            weights.save(tmp_path / layout, layout)
    with pytest.raises(reloom.Error, match=f"'{key}' is .* forward pass"):
        weights.logits(reference.input_ids)
    with pytest.raises(reloom.Error, match=f"'{key}' is .* not supported by Megatron"):
        Plan(model_of(out))  # What slime's hooks start with.

    trained = converted(plain.folder, tmp_path / "trained", "megatron-bridge")
    (trained / "iter_0000000/hf/config.json").unlink()
    with pytest.raises(reloom.Error, match=f"{key} is .* --prefer config"):
        reloom.open(trained, out)
    reloom.open(trained, out, prefer="config").save(tmp_path / "back", "hf", fsync=False)
    assert_transformers_agrees(tmp_path / "back", reference)


def test_experts_of_another_activation_are_never_packed(tmp_path):
    reference = make_reference(tmp_path / "hf", "olmoe", hidden_act="gelu")
    with pytest.raises(reloom.Error, match=r"'hidden_act' is .* packed experts"):
        reloom.torch.load(reference.folder, dtype="f32", experts="packed")
    model = reloom.torch.load(reference.folder, dtype="f32")
    assert_logits(model(reference.input_ids).logits, reference)


@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("glm-4.5", {"type": "dynamic", "factor": 2}),
        ("mistral", {"type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 6}),
    ],
)
def test_a_foreign_rope_is_the_same_once_transformers_has_saved_it(
    references, tmp_path, name, scaling
):
    first, second = (shutil.copytree(references[name].folder, tmp_path / each) for each in "ab")
    config = read_config(first) | {"rope_scaling": scaling}
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (first / "config.json").write_text(json.dumps(config))
    config["rope_scaling"] = json.loads(json.dumps(scaling), parse_int=float)
    (second / "config.json").write_text(json.dumps(config))
    AutoConfig.from_pretrained(second).save_pretrained(second)
    assert reloom.verify(first, second).findings == []


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        ({"rope_theta": 123.0}, ("dynamic", 2.0, 123.0)),
        ({"rope_scaling": {"factor": 8.0}}, ("dynamic", 8.0, 1e4)),
        ({"rope_parameters": {"factor": 8.0}}, ("dynamic", 8.0, 1e4)),
        ({"rope_scaling": None}, ("default", None, 1e4)),
    ],
)
def test_a_partial_config_changes_a_foreign_rope(references, tmp_path, change, wanted):
    folder = shutil.copytree(references["mistral"].folder, tmp_path / "hf")
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = read_config(folder) | {"rope_parameters": dynamic}
    (folder / "config.json").write_text(json.dumps(config))
    (tmp_path / "change.json").write_text(json.dumps(change))
    changed = reloom.open(folder, tmp_path / "change.json", prefer="config").config
    rope = AutoConfig.for_model(**changed).rope_parameters
    assert (rope["rope_type"], rope.get("factor"), rope["rope_theta"]) == wanted


def test_olmoe_has_no_flags_since_they_would_norm_each_head(references, tmp_path):
    weights = reloom.open(references["olmoe"].folder)
    assert not weights.save(tmp_path / "out", "megatron", fsync=False).megatron_args
    with pytest.raises(reloom.Error, match=r"across all heads\. --to megatron-bridge"):
        weights.save(tmp_path / "slime", "slime")


def test_kimi_k2_is_deepseek_v3_under_its_own_name(references, tmp_path):
    reference = references["deepseek-v3"]
    kimi = folders.copy(reference.folder, tmp_path / "kimi")
    edit_config(kimi, model_type="kimi_k2")
    assert_reloom_agrees(kimi, reference)
    out = converted(converted(kimi, tmp_path / "megatron", "megatron"), tmp_path / "out", "hf")
    assert read_config(out)["model_type"] == "kimi_k2"
    model = reloom.torch.load(out, dtype="f32")
    assert_logits(model(reference.input_ids).logits, reference)
    assert reloom.verify(kimi, model).same
    offer = Offer(LiveModel(model)._model)
    offer.to(json.dumps(read_config(kimi)), "kimi_k2")
    with pytest.raises(reloom.Error, match="serves a 'glm4_moe' model"):
        offer.to(json.dumps(read_config(kimi)), "glm4_moe")


@pytest.mark.parametrize("share", [{}, {"partial_rotary_factor": None}])
def test_glms_rotary_share_may_be_absent_or_null(references, tmp_path, share):
    reference = references["glm-4.5"]
    folder = folders.copy(reference.folder, tmp_path / "hf")
    edit_config(folder, ["partial_rotary_factor", "rope_parameters"], rope_theta=7e5, **share)
    with torch.no_grad():
        logits = load_model(folder)(reference.input_ids).logits
    expected = Reference(folder, reference.input_ids, logits)
    assert_reloom_agrees(folder, expected)
    assert_transformers_agrees(converted(folder, tmp_path / "out", "hf"), expected)


def test_a_load_that_would_round_the_correction_bias_is_refused(references, tmp_path):
    folder = references["glm-4.5"].folder
    live = LiveModel(load_model(folder).bfloat16())
    with pytest.raises(reloom.Error, match=r"e_score_correction_bias is bf16 .* make it f32"):
        live.load(folder)
    narrow = {name: each.bfloat16() for name, each in read_tensors(folder).items()}
    live.load(with_tensors(folder, tmp_path / "narrow", narrow))  # Nothing is left to round.


@each_family
@pytest.mark.parametrize("experts", ["decoded", "packed"])
def test_transformers_models_are_built_and_read(references, name, experts):
    reference = references[name]
    model = reloom.torch.load(reference.folder, dtype="f32", experts=experts)
    assert_logits(model(reference.input_ids).logits, reference)
    assert reloom.open(model).fingerprint() == reloom.open(reference.folder).fingerprint()


def test_a_bf16_model_has_the_dtypes_that_transformers_gives_it(references):
    folder = references["glm-4.5"].folder
    ours = reloom.torch.load(folder, dtype="bf16", n_layers=3).state_dict()
    theirs = type(load_model(folder)).from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    assert_same_bits(ours, {k: v for k, v in theirs.items() if ".layers.3." not in k})


def test_the_pass_follows_a_live_models_routing(references):
    folder = references["deepseek-v3"].folder
    model = load_model(folder)
    report = LiveModel(model).verify(folder)
    assert (report.cause, report.rerouted) == ("none", 0)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.topk_group = 3  # Other choices, each with its right weight.
    report = LiveModel(model).verify(folder)
    assert report.rerouted > 0.05
    assert report.logits_routed_alike.max_kl < 1e-7 < 1e-3 < report.logits.max_kl


def test_dtype_leaves_the_correction_bias_in_f32(references, tmp_path):
    folder = references["deepseek-v3"].folder
    found = read_tensors(converted(folder, tmp_path / "out", "hf", dtype="f16"))
    assert torch.equal(found[CORRECTION], read_tensors(folder)[CORRECTION])
    wide = {name.rpartition(".")[2] for name, each in found.items() if each.dtype != torch.float16}
    assert wide == {"e_score_correction_bias"}


def test_automodels_names_in_memory(references):
    reference = references["deepseek-v3"]
    model = load_model(reference.folder)
    for layer in model.model.layers[1:]:
        experts = layer.mlp.experts
        experts.gate_and_up_projs = torch.nn.Parameter(experts.gate_up_proj.mT.contiguous())
        experts.down_projs = torch.nn.Parameter(experts.down_proj.mT.contiguous())
        del experts.gate_up_proj, experts.down_proj
    assert_reloom_agrees(model, reference)


@pytest.mark.parametrize("name", [name for name in LARGE_FAMILIES if name != "mistral"])
@pytest.mark.parametrize("layout", ["openai", "hooked"])
def test_layouts_that_cannot_hold_a_family_refuse_it(references, tmp_path, name, layout):
    with pytest.raises(reloom.Error, match=r"GPT-OSS only|HookedTransformer cannot compute"):
        converted(references[name].folder, tmp_path / "out", layout)
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def for_megatron(references, tmp_path_factory):
    home = tmp_path_factory.mktemp("for-megatron")
    return {name: converted(r.folder, home / name, "megatron") for name, r in references.items()}


def test_megatron_loads_what_reloom_wrote(in_core, for_megatron):
    loads = [
        Load(for_megatron[name], reference, {"per_layer_keys": spec_of(reference).per_layer_keys})
        for name, reference in in_core.items()
    ]
    assert_megatron_agrees(loads, SPREAD)


def test_megatron_lm_builds_the_model_from_the_flags(references, for_megatron, tmp_path):
    flagless = ("deepseek-v3-plain", "olmoe")
    references = {name: each for name, each in references.items() if name not in flagless}
    cases = [
        {
            "spec": spec_of(reference),
            "checkpoint": iteration_folder(for_megatron[name]),
            "flags": reloom.open(for_megatron[name]).megatron_args(),
            "input_ids": reference.input_ids,
        }
        for name, reference in references.items()
    ]
    results = launch("judges.megatron_jobs:run_from_flags", cases, Parallel())
    for (name, reference), [(logits, args)] in zip(references.items(), results, strict=True):
        assert_logits(logits, reference)
        # A trainer's args alone give the model back.
        trained = folders.copy(iteration_folder(for_megatron[name]), tmp_path / name)
        (trained / "hf/config.json").unlink()
        torch.save({"args": argparse.Namespace(**args)}, trained / "common.pt")
        config = None
        if name == "deepseek-v3":  # But for the betas, which code may have set.
            with pytest.raises(reloom.Error, match=r"not state rope_scaling\.beta_fast, rope_sc"):
                reloom.open(trained)
            config = tmp_path / "betas.json"
            config.write_text(json.dumps({"rope_scaling": {"beta_fast": 1, "beta_slow": 1}}))
            assert reloom.open(trained, config).config["rope_scaling"]["beta_fast"] == 1
            config.write_text(json.dumps({"rope_scaling": {"beta_fast": 32, "beta_slow": 1}}))
        if name == "mistral":  # Settings alone never name it.
            with pytest.raises(reloom.Error, match="Pass --config"):
                reloom.open(trained)
            config = reference.folder
        reloom.open(trained, config).save(tmp_path / f"{name}-hf", "hf", fsync=False)
        assert_transformers_agrees(tmp_path / f"{name}-hf", reference)


@pytest.mark.parametrize(
    ("name", "provider"),
    [
        ("deepseek-v3", "deepseek.deepseek_provider.DeepSeekV3ModelProvider"),
        ("deepseek-v3", "kimi.kimi_provider.KimiK2Provider"),
        ("glm-4.5", "glm.glm45_provider.GLMMoEModelProvider"),
    ],
)
def test_bridges_providers_of_these_families_are_read(references, tmp_path, name, provider):
    out = converted(references[name].folder, tmp_path / "out", "megatron-bridge")
    [file] = out.rglob("run_config.yaml")
    text, count = re.subn(r"(mla|gpt)_provider\.\w+ModelProvider", provider, file.read_text())
    assert count == 1
    file.write_text(text)
    assert_reloom_agrees(out, references[name])


def test_reloom_reads_what_megatron_saved(in_core, tmp_path):
    references = in_core
    cases = [
        {
            "spec": spec_of(reference),
            "checkpoint": tmp_path / name,
            "twin": reference.folder,
            "input_ids": reference.input_ids,
        }
        for name, reference in references.items()
    ]
    for case in cases:
        case["checkpoint"].mkdir()
    results = launch("judges.megatron_jobs:fill_run_and_save", cases, SPREAD)
    for (name, reference), ranks in zip(references.items(), results, strict=True):
        assert_logits(ranks[0], reference)
        saved = reloom.open(tmp_path / name, reference.folder)
        assert_logits(saved.logits(reference.input_ids), reference)
        saved.save(tmp_path / f"{name}-hf", "hf", fsync=False)
        assert_same_bits(tmp_path / f"{name}-hf", reference.folder)


def test_live_megatron_ranks_are_exported_and_loaded(in_core):
    references = in_core
    cases = []
    for reference in references.values():
        case = {"spec": spec_of(reference), "twin": reference.folder}
        load = {"job": "load", "checkpoint": reference.folder, "input_ids": reference.input_ids}
        cases += [case | {"job": "exported"}, case | load]
    glm = references["glm-4.5"]
    cases.append({"job": "loaded_in_bf16", "spec": spec_of(glm), "twin": glm.folder})
    results = iter(launch("judges.live_jobs:run", cases, SPREAD))
    for reference in references.values():
        assert_same_bits(next(results)[0], reference.folder)
        assert_logits(next(results)[0][0], reference)
    assert_same_bits(next(results)[0], glm.folder)


def test_mistral_goes_to_and_from_megatron(references, for_megatron, tmp_path):
    reference, spread = references["mistral"], Parallel(tp=2)
    assert_megatron_agrees([Load(for_megatron["mistral"], reference)], spread)
    saved = reloom.open(save_with_megatron(tmp_path / "saved", reference, spread), reference.folder)
    saved.save(tmp_path / "out", "hf", fsync=False)
    assert_same_bits(tmp_path / "out", reference.folder)


def test_transformer_engines_norm_keys_are_written_too(for_megatron):
    keys = dcp.read_index(iteration_folder(for_megatron["deepseek-v3"])).state_dict_metadata
    for module in ("self_attention.linear_q_up_proj", "self_attention.linear_kv_up_proj"):
        assert f"decoder.layers.1.{module}.layer_norm_weight" in keys
    assert "decoder.layers.0.mlp.linear_fc1.layer_norm_weight" in keys


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_interleave": False}, "rope_interleave is false"),
        ({"norm_topk_prob": False}, "norm_topk_prob is false"),
        ({"topk_group": 1}, "by its best 4"),
        ({"rope_scaling": YARN | {"truncate": False}, "rope_theta": 2e4}, "truncate is false"),
        ({"scoring_func": "softmax"}, "'scoring_func' is"),
        ({"n_group": 5}, "equal groups"),
        ({"topk_group": 4}, "'n_group' is 3"),
        ({"num_key_value_heads": 2}, "'num_key_value_heads' is 2"),
    ],
)
def test_what_would_compute_something_else_is_refused(references, tmp_path, settings, message):
    folder = folders.copy(references["deepseek-v3"].folder, tmp_path / "hf")
    edit_config(folder, **settings)
    with pytest.raises(reloom.Error, match=message):
        converted(folder, tmp_path / "out", "megatron")


def test_a_trainers_yarn_rotated_whole_heads_whatever_its_rotary_percent(tmp_path):
    source = make_reference(tmp_path / "hf", "glm-4.5", rope_scaling=YARN, partial_rotary_factor=1)
    out = converted(source.folder, tmp_path / "out", "megatron-bridge")
    (out / "iter_0000000/hf/config.json").unlink()
    [file] = out.rglob("run_config.yaml")
    file.write_text(file.read_text().replace("\nmodel:\n", "\nmodel:\n  rotary_percent: 0.5\n"))
    assert "rotary_percent: 0.5" in file.read_text()
    assert_reloom_agrees(out, source)


def swap(tensors, first, second):
    tensors[first], tensors[second] = tensors[second], tensors[first]


def test_faults_in_the_new_parameters_are_named_and_repaired(references, tmp_path):
    base = references["deepseek-v3"].folder
    tensors = read_tensors(base)
    mlp, attention = "model.layers.2.mlp.", "model.layers.1.self_attn."
    swap(tensors, mlp + "shared_experts.gate_proj.weight", mlp + "shared_experts.up_proj.weight")
    for matrix in ("gate", "up", "down"):
        swap(tensors, *(f"{mlp}experts.{expert}.{matrix}_proj.weight" for expert in (0, 7)))
    for name in (mlp + "gate.weight", CORRECTION):
        tensors[name][[0, 7]] = tensors[name][[7, 0]]
    halves = [0, 2, 4, 6, 1, 3, 5, 7]
    queries = tensors[attention + "q_b_proj.weight"].view(8, 18, 40)[:, 10:]
    keys = tensors[attention + "kv_a_proj_with_mqa.weight"][28:]
    queries.copy_(queries[:, halves])
    keys.copy_(keys[halves])
    broken = with_tensors(base, tmp_path / "broken", tensors)

    found = {finding.parameter: finding.cause for finding in reloom.verify(broken, base).findings}
    moved = ["experts.gate", "experts.up", "experts.down", "router", "router.correction"]
    assert found == {f"layers.2.{name}": "experts_permuted" for name in moved} | {
        "layers.2.shared.gate": "gate_up_swapped",
        "layers.2.shared.up": "gate_up_swapped",
        "layers.1.attention.q_up": "qkv_order",
        "layers.1.attention.kv_down": "qkv_order",
    }
    reloom.repair(broken, tmp_path / "mended", like=base)
    assert_same_bits(tmp_path / "mended", base)
