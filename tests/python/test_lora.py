"""Merged adapters, judged by PEFT's own merge_and_unload."""

import re
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import reloom
from judges.hf_models import LARGE_FAMILIES, MODELS, load_model, random_model
from judges.lora import TOLERANCE, as_linear_layers, assert_merges_to, edit, edit_tensors, train
from judges.quantizers import decoded, in_fp8, in_mxfp4
from judges.tensors import assert_same_bits, read_config, read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EVERYTHING = {"target_modules": ATTENTION, "target_parameters": EXPERTS}
LAYER = "base_model.model.model.layers.0."


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Gives the folder of one of the tiny models."""
    home = tmp_path_factory.mktemp("bases")

    def folder(name):
        if not (home / name).exists():
            settings = (MODELS | LARGE_FAMILIES)[name] | {"num_hidden_layers": 2}
            random_model(settings).save_pretrained(home / name)
        return home / name

    return folder


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """Gives a copy of an adapter on attention and experts, and the model that PEFT merges it to."""
    made = {}

    def adapter(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("adapter")
            made[name] = (
                folder,
                train(load_model(base(name)), folder, **EVERYTHING).merge_and_unload(),
            )
        folder, merged = made[name]
        return shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "adapter"), merged

    return adapter


MOE = [
    f"{family}{shape}" for family in ["gpt-oss", "qwen3-moe"] for shape in ["", "-square", "-half"]
]


@pytest.mark.parametrize("name", MOE)
def test_attention_and_experts(name, base, trained):
    adapter, merged = trained(name)
    assert_merges_to(merged, base(name), adapter)
    before = dict(load_model(base(name)).named_parameters())
    for key, tensor in merged.named_parameters():
        if key.endswith(("_proj", "_proj.weight")):
            assert (tensor - before[key]).abs().max() > 0.01, key


SETTINGS = {
    "only-k": ("gpt-oss", {"target_modules": ["k_proj"], "layers_to_transform": [1]}),
    "only-down": ("gpt-oss-square", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "only-gate-up": ("qwen3-moe-half", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "one-layer-of-each": (
        "gpt-oss-half",
        {"target_modules": [], "target_parameters": [f"0.{EXPERTS[0]}", f"1.{EXPERTS[1]}"]},
    ),
    "router": ("gpt-oss", {"target_modules": [], "target_parameters": ["router.weight"]}),
    "all-linear": ("qwen3-moe-mixed", {"target_modules": "all-linear"}),
    **{name: (name, {"target_modules": "all-linear"}) for name in LARGE_FAMILIES},
    "rslora": ("qwen3-moe", EVERYTHING | {"use_rslora": True}),
    "patterns": (
        "gpt-oss",
        EVERYTHING
        | {
            "rank_pattern": {"[kv]_proj": 2, "model.layers.1.self_attn.q_proj": 7, "down_proj": 1},
            "alpha_pattern": {
                r"^model\.layers\.0\..*o_proj": 2.5,
                "experts.gate_up_proj": 1,
                "proj": 99,
            },
        },
    ),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
    "saved": (
        "gpt-oss",
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm", "router", "experts"]},
    ),
    "biases": ("gpt-oss", EVERYTHING | {"bias": "all"}),
    "own-biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "lora_only"}),
    "biases-and-saved": (
        "qwen2",
        {"target_modules": ["q_proj"], "bias": "all", "modules_to_save": ["k_proj"]},
    ),
    "lora-bias": ("qwen2", {"target_modules": ["v_proj"], "lora_bias": True}),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_settings(case, base, tmp_path):
    name, settings = SETTINGS[case]
    merged = train(load_model(base(name)), tmp_path, **settings).merge_and_unload()
    assert_merges_to(merged, base(name), tmp_path)


WRAPPED = {
    "names": ("llama", {"target_modules": ["q_proj", "mlp.down_proj", "embed_tokens", "lm_head"]}),
    "pattern": ("qwen2", {"target_modules": r"^(?!.*\.0\.mlp).*\.(q|up)_proj"}),
    "excluded": ("llama", {"target_modules": ATTENTION, "exclude_modules": ["0.self_attn.k_proj"]}),
    "excluded-pattern": ("llama", {"target_modules": ATTENTION, "exclude_modules": r".*\.1\..*"}),
    "one-layer": ("llama", {"target_modules": ATTENTION, "layers_to_transform": 0}),
    "layer-list": (
        "llama",
        {
            "target_modules": ["q_proj", "model.layers.0.mlp.up_proj"],
            "layers_to_transform": [1],
            "layers_pattern": ["blocks", "layers"],
        },
    ),
    "saved": ("qwen2", {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["mlp"]}),
    "lora-bias": ("qwen2", {"target_modules": ["v_proj"], "lora_bias": True}),
    "parameters": ("gpt-oss", EVERYTHING),
    "converted": ("deepseek-v3", {"target_modules": ["gate", "gate_proj", "up_proj", "o_proj"]}),
    "unresolved-all": ("deepseek-v3", {"target_modules": "all-linear"}),
    "unresolved-default": ("llama", {"target_modules": None}),
    "each-expert": ("qwen3-moe", {"target_modules": ["gate", "up_proj"]}),
    "expert-pattern": ("qwen3-moe", {"target_modules": r".*(experts\.[0-2]\.up|q)_proj"}),
}


@pytest.mark.parametrize("case", WRAPPED)
def test_all_that_peft_wraps_must_be_in_the_file(case, base, tmp_path):
    """What PEFT saved is whole, and is not without any one of its modules."""
    name, settings = WRAPPED[case]
    load = as_linear_layers if "expert" in case else load_model
    train(load(base(name)), tmp_path, **settings)
    if case.startswith("unresolved"):  # As other writers leave it.
        edit(tmp_path, **settings)
    reloom.open(base(name), lora=tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    whole = {key: tensor.clone() for key, tensor in load_file(file).items()}
    modules = {key: re.sub(r"\.lora_(embedding_)?[AB](\.weight)?$", "", key) for key in whole}
    # PEFT saves a wrapped embedding's own weights too, which the base has as well.
    for module in {each for each in modules.values() if not each.endswith("base_layer.weight")}:
        save_file({key: whole[key] for key in whole if modules[key] != module}, file)
        with pytest.raises(reloom.Error, match=r"incomplete|no place for .*lora_B.bias"):
            reloom.open(base(name), lora=tmp_path)


def test_an_absent_layer_is_named_with_the_way_out(base, trained, run, tmp_path):
    source, (adapter, _) = base("gpt-oss"), trained("gpt-oss")
    edit_tensors(adapter, lambda t: [t.pop(name) for name in list(t) if ".1.self_attn" in name])
    convert = ["convert", source, tmp_path / "out", "--to", "hf", "--lora", adapter]
    assert re.search("layers.1.self_attn.*layers_to_transform", run(*convert, code=2).stderr)
    assert not any(tmp_path.iterdir())
    edit(adapter, layers_to_transform=[0])
    run(*convert)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
@torch.no_grad()
def test_a_tied_model_computes_what_was_trained(settings, stays_tied, base, tmp_path):
    """PEFT's merge is no judge here: it adds a change of either side to both."""
    source, adapter = base("qwen3-tied"), tmp_path / "adapter"
    adapted = train(load_model(source), adapter, **{"target_modules": ["q_proj"]} | settings)
    reloom.convert(source, tmp_path / "out", "hf", lora=adapter, dtype="f32")
    assert read_config(tmp_path / "out")["tie_word_embeddings"] == stays_tied
    prompt = torch.arange(40).view(2, 20)
    error = load_model(tmp_path / "out")(prompt).logits - adapted(prompt).logits
    assert error.abs().max() < 1e-4


def test_a_stored_tied_head_must_still_equal_the_embedding(base, tmp_path):
    source = shutil.copytree(base("qwen3-tied"), tmp_path / "source")
    train(load_model(source), tmp_path, target_modules=["embed_tokens"], ensure_weight_tying=True)
    tensors = read_tensors(source)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + 1
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(reloom.Error, match="lm_head"):
        reloom.convert(source, tmp_path / "out", "hf", lora=tmp_path)


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3-moe-square"])
@pytest.mark.parametrize(
    "settings",
    [
        {
            "target_modules": ["gate", "gate_proj", "up_proj", "down_proj"],
            "rank_pattern": {"2.up_proj": 1},
        },
        {"target_modules": ["experts.1.up_proj"], "modules_to_save": ["experts.2.up_proj"]},
    ],
)
def test_an_adapter_for_each_expert(name, settings, base, tmp_path):
    merged = train(as_linear_layers(base(name)), tmp_path, **settings).merge_and_unload()
    fused = tmp_path / "fused"
    load_model(base(name)).save_pretrained(fused, save_original_format=False)
    for source in [base(name), fused]:
        found = dict(reloom.open(source, lora=tmp_path).tensors("hf", dtype="f32"))
        torch.testing.assert_close(found, merged.state_dict(), atol=TOLERANCE, rtol=0)


def test_mixtrals_saved_names(base, tmp_path):
    targets = ["gate", "w1", "w2", "w3"]
    merged = train(
        as_linear_layers(base("mixtral")), tmp_path, target_modules=targets
    ).merge_and_unload()
    found = dict(reloom.open(base("mixtral"), lora=tmp_path).tensors("hf", dtype="f32"))
    torch.testing.assert_close(found, merged.state_dict(), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("name", "version", "first_axis"),
    [
        ("gpt-oss-square", None, True),
        ("gpt-oss-square", "0.18.1", True),
        ("gpt-oss-square", "0.19.0", False),
        ("gpt-oss", "0.19.0", False),
        ("gpt-oss-square", "0.19.2.dev0@UNKNOWN", True),
        ("qwen3-moe-square", "0.18.0", True),
        ("qwen3-moe", "0.19.0", True),
        ("qwen3-moe-square", "0.19.1", False),
    ],
)
def test_older_versions_of_peft(name, version, first_axis, base, tmp_path):
    """With is_transposed, PEFT runs lora_A along the first axis, as those versions did."""
    model = load_model(base(name))
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = first_axis
    merged = train(model, tmp_path, **EVERYTHING).merge_and_unload()
    edit(tmp_path, peft_version=version)
    assert_merges_to(merged, base(name), tmp_path)


@pytest.mark.parametrize(("mark", "first_axis"), [("peft-0.18", True), ("peft-0.19.1", False)])
def test_automodel_marks_the_orientation_and_divides_the_rank(mark, first_axis, base, tmp_path):
    source, adapter = base("qwen3-moe-square"), tmp_path / "epoch_0_step_9/model"
    model = load_model(source)
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = first_axis
    ranks = {"gate_up_proj": 2, "down_proj": 2}
    merged = train(model, adapter, r=5, rank_pattern=ranks, **EVERYTHING).merge_and_unload()
    edit(adapter, peft_version=None, rank_pattern={})
    edit(adapter, "automodel_peft_config.json", paramwrapper_layout=mark, moe_rank_scaling=True)
    assert_merges_to(merged, source, tmp_path)


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-square"])
def test_automodels_own_expert_tensors(name, base, tmp_path):
    """It computes x @ W + x @ A @ B * alpha / rank for each expert."""
    expected = {key: value.data for key, value in load_model(base(name)).named_parameters()}
    tensors, generator = {}, torch.Generator().manual_seed(0)
    for ours, theirs in [("gate_up_proj", "gate_and_up"), ("down_proj", "down")]:
        weight = expected[f"model.layers.0.mlp.experts.{ours}"]
        experts, inputs, outputs = weight.shape
        a = (torch.randn(experts, inputs, 3, generator=generator) / 8).bfloat16()
        b = (torch.randn(experts, 3, outputs, generator=generator) / 8).bfloat16()
        weight += a.float() @ b.float() * 5 / 3
        tensors |= {
            f"{LAYER}mlp.experts.lora_{theirs}_A": a,
            f"{LAYER}mlp.experts.lora_{theirs}_B": b,
        }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    edit(tmp_path, peft_type="LORA", r=3, lora_alpha=5)
    assert_merges_to(expected, base(name), tmp_path)


@pytest.mark.parametrize(
    ("name", "quant", "encode"),
    [("gpt-oss", "mxfp4", in_mxfp4), ("qwen3-moe", "fp8-block", in_fp8)],
)
def test_a_quantized_base_is_encoded_again_only_on_request(name, quant, encode, base, tmp_path):
    source, plain, adapter = (tmp_path / part for part in ["source", "plain", "adapter"])
    reloom.convert(base(name), source, "hf", quant=quant)
    shutil.copytree(base(name), plain)
    save_file(
        {key: value.contiguous() for key, value in decoded(read_tensors(source)).items()},
        plain / "model.safetensors",
    )
    merged = train(load_model(plain), adapter, **EVERYTHING).merge_and_unload()
    assert_merges_to(merged, source, adapter)

    plain = reloom.convert(source, tmp_path / "default", "hf", lora=adapter).path
    in_bf16 = dict(reloom.open(source, lora=adapter).tensors("hf", dtype="bf16"))
    assert "quantization_config" not in read_config(plain)
    assert_same_bits(plain, in_bf16)
    assert_same_bits(dict(reloom.open(source, lora=adapter).tensors()), in_bf16)
    found, expected = load_model(plain).state_dict(), merged.state_dict()
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=2**-8)

    report = reloom.convert(source, tmp_path / "out", "hf", lora=adapter, quant="keep")
    assert report.quantization and all(0.5 < each.survived < 1.5 for each in report.quantization)
    exact = encode(dict(reloom.open(source, lora=adapter).tensors("hf", dtype="f32")))
    found = read_tensors(tmp_path / "out")
    assert_same_bits(found, {key: value.to(found[key].dtype) for key, value in exact.items()})
    assert {key: value.dtype for key, value in found.items()} == {
        key: value.dtype for key, value in read_tensors(source).items()
    }


def test_a_layout_that_holds_only_blocks_needs_them_named(fixtures, tmp_path):
    source = fixtures / "hf/gpt-oss-mxfp4"
    train(load_model(source), tmp_path, **EVERYTHING)
    with pytest.raises(reloom.Error, match="needs --quant mxfp4"):
        reloom.convert(source, tmp_path / "out", "openai", lora=tmp_path)
    assert reloom.convert(
        source, tmp_path / "out", "openai", lora=tmp_path, quant="mxfp4"
    ).published


def test_quantized_experts_that_the_adapter_leaves_keep_their_bytes(fixtures, tmp_path):
    source = fixtures / "hf/gpt-oss-mxfp4"
    train(load_model(source), tmp_path, target_modules=["k_proj"])
    reloom.convert(source, tmp_path / "out", "hf", lora=tmp_path)
    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    for name in [name for name in before if name.endswith("k_proj.weight")]:
        assert not torch.equal(after.pop(name), before.pop(name))
    assert_same_bits(after, before)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("gpt-oss-square", "megatron"), ("qwen3-moe", "slime"), ("qwen3-moe-square", "automodel")],
)
def test_any_layout_on_either_side_gives_the_same_bits(name, layout, base, trained, run, tmp_path):
    (adapter, merged), source = trained(name), base(name)
    exact, rounded, other = (tmp_path / part for part in ["exact", "rounded", "other"])
    run("convert", source, exact, "--to", "hf", "--lora", adapter, "--dtype", "f32")
    torch.testing.assert_close(
        load_model(exact).state_dict(), merged.state_dict(), atol=TOLERANCE, rtol=0
    )
    run("convert", source, other, "--to", layout)
    run("convert", other, rounded, "--to", "hf", "--lora", adapter, "--threads", 1)
    assert_same_bits(rounded, {key: value.bfloat16() for key, value in read_tensors(exact).items()})
    run(
        "convert", source, other, "--to", layout, "--lora", adapter, "--dtype", "f32", "--overwrite"
    )
    run("verify", other, exact)
    run("verify", source, exact, "--lora", adapter, "--logits")
    run("verify", source, exact, code=1)
    assert run("inspect", source, "--lora", adapter, "--fingerprint").stdout == (
        run("inspect", exact, "--fingerprint").stdout
    )


def test_long_lines_and_factors_of_several_blocks(tmp_path):
    """The transposition reads parts of lines, and neither side's factors fit in one block."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 2100, "hidden_size": 24}
    source, adapter = tmp_path / "source", tmp_path / "adapter"
    random_model(MODELS["gpt-oss"] | sizes | {"num_local_experts": 3}).save_pretrained(source)
    ranks = {"r": 252, "rank_pattern": {"down_proj": 240}}
    merged = train(load_model(source), adapter, **ranks, **EVERYTHING).merge_and_unload()
    reloom.convert(source, tmp_path / "turned", "megatron")
    assert_merges_to(merged, source, adapter)
    assert_merges_to(merged, tmp_path / "turned", adapter)
    options = {"lora": adapter, "dtype": "f32", "max_memory": "4MiB"}
    reloom.convert(source, tmp_path / "out", "megatron", **options)
    assert reloom.verify(tmp_path / "out", reloom.open(tmp_path / "turned", lora=adapter))


def test_damage_to_the_base_is_found_under_a_merge(base, trained, tmp_path):
    source = tmp_path / "source"
    reloom.convert(base("gpt-oss"), source, "megatron")
    row = read_tensors(base("gpt-oss"))["model.layers.1.self_attn.o_proj.weight"][5, :8]
    wanted = row.view(torch.uint8).numpy().tobytes()
    (file,) = (path for path in source.rglob("*.distcp") if wanted in path.read_bytes())
    file.write_bytes(file.read_bytes().replace(wanted, bytes(len(wanted))))
    with pytest.raises(reloom.Error, match="damaged"):
        reloom.convert(source, tmp_path / "out", "hf", lora=trained("gpt-oss")[0])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"use_dora": True}, "use_dora.*fused experts"),
        ({"layer_replication": [[0, 1]]}, "'layer_replication' is .*merge_and_unload"),
        ({"trainable_token_indices": [3]}, "trainable tokens.*incomplete"),
        ({"trainable_token_indices": [3, 3]}, "each once"),
        ({"lora_B_layout": "mixed"}, "lora_B_layout"),
        ({"init_lora_weights": "pissa_niter_4"}, "altered base"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"from_the_future": 0.5}, "from_the_future"),
        ({"r": 6}, "have rank 3 but the config gives 6"),
        ({"r": None}, "'r'"),
        ({"lora_alpha": 0}, "alpha of .* is 0"),
        ({"lora_alpha": -0.0, "use_rslora": True}, "alpha of .* is -?0"),
        ({"alpha_pattern": {"1.mlp.experts.down_proj": 0}}, "alpha of .*down_proj is 0"),
        ({"target_modules": "(?<=x+)q_proj"}, "cannot be used"),
        ({"alpha_pattern": {"q_proj": 1, "self_attn.q_proj": 2}}, "both 1 and 2"),
        ({"alpha_pattern": {"(": 1}}, "cannot be used"),
        ({"alpha_pattern": {"q_{,2}proj": 1}}, "only Python"),
        ({"alpha_pattern": {"(a?){9999}": 1}}, "too large"),
        ({"alpha_pattern": {r"(.*.*)*\s": 1}}, "match limit exceeded on 'model"),
        ({"alpha_pattern": {".*q_proj": 1, ".*_proj": 2}}, "both 2 and 1"),
        ({"lora_alpha": float("nan")}, "'lora_alpha' should be a finite number"),
        ({"peft_version": None}, "which way round"),
        ({"peft_version": "0.19.1.dev0@UNKNOWN"}, "which way round"),
        ({"peft_version": "0.18.0"}, "other way round"),
        ({"target_parameters": None}, "no place for .*experts"),
        ({"target_parameters": ["norm.weight"]}, "no matrix"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(settings, message, base, trained):
    adapter, _ = trained("qwen3-moe")
    edit(adapter, **settings)
    with pytest.raises(reloom.Error, match=message):
        reloom.open(base("qwen3-moe"), lora=adapter)


Q = f"{LAYER}self_attn.q_proj.lora_"
INNER = f"{LAYER}mlp.experts.base_layer.lora_"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({f"{Q}extra": torch.ones(3)}), "no place for .*lora_extra"),
        (lambda t: t.pop(f"{Q}B.weight"), "missing tensor .*q_proj.lora_B"),
        (lambda t: [t.pop(f"{INNER}{side}.weight") for side in "AB"], "incomplete"),
        (lambda t: [t.pop(name) for name in list(t) if ".experts." in name], "incomplete"),
        (lambda t: t.update({f"{Q}B.weight": t[f"{Q}B.weight"][1:]}), "has shape"),
        (lambda t: t.update({f"{Q}B.weight": t[f"{Q}B.weight"].long()}), "must be bf16"),
        (lambda t: t[f"{INNER}A.weight"][-1, -1].fill_(torch.nan), "NaN"),
        (
            lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(105, 64)}),
            "vocabulary",
        ),
        (lambda t: t.update({name: torch.ones(0) for name in t}), "no values. ZeRO-3"),
        (lambda t: t.clear(), "no tensors"),
    ],
)
def test_faulty_tensors_are_refused(change, message, base, trained, tmp_path):
    adapter, _ = trained("qwen3-moe")
    edit_tensors(adapter, change)
    with pytest.raises(reloom.Error, match=message):
        reloom.convert(base("qwen3-moe"), tmp_path / "out", "hf", lora=adapter)
    assert not (tmp_path / "out").exists()


def test_the_wrong_folder_is_named_with_the_way_out(base, trained, run, tmp_path):
    source, (adapter, _) = base("gpt-oss"), trained("gpt-oss")
    run("convert", source, tmp_path, "--to", "megatron-bridge")
    assert "holds no adapter" in run("inspect", source, "--lora", tmp_path, code=2).stderr
    assert "not a PEFT adapter" in run("inspect", source, "--lora", source, code=2).stderr
    assert "--lora" in run("inspect", adapter, code=2).stderr
    run("convert", source, adapter, "--to", "hf", "--lora", adapter, "--overwrite", code=2)
    assert (adapter / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("pickled", [False, True])
def test_an_adapter_by_its_hub_id(pickled, base, trained, tmp_path, monkeypatch):
    adapter, merged = trained("gpt-oss")
    if pickled:
        file = adapter / "adapter_model.safetensors"
        torch.save(load_file(file), file.with_suffix(".bin"))
        file.unlink()

    def snapshot_download(repository, *, revision, allow_patterns):
        assert repository == "org/adapter" and revision in ("main", tmp_path.name)
        names = [path.name for path in adapter.iterdir()]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(adapter / name, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [])
    assert_merges_to(merged, base("gpt-oss"), "org/adapter")
