"""Adapters that are converted without merging, judged by PEFT's logits, and their comparison."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import reloom
from judges import family_models
from judges.adapters import ROOT, load_with_peft, read_adapter, train_experts_apart
from judges.hf_models import MODELS, load_model, random_model
from judges.lora import edit, edit_tensors, train
from judges.tensors import read_tensors
from test_lora import ATTENTION, EVERYTHING, SETTINGS, base  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

IDS = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))
LAYER = f"{ROOT}model.layers.1."
TARGETS = ["peft", "vllm", "sglang"]


@torch.no_grad()
def assert_same_logits(trained, model, folder):
    expected, before = trained(input_ids=IDS).logits, model(input_ids=IDS).logits
    assert (before - expected).abs().max() > 1e-2
    found = load_with_peft(model, folder)(input_ids=IDS).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def convert(adapter, to, config, name=None, **options):
    out = adapter.parent / (name or to)
    reloom.convert(adapter, out, to, config=config, fsync=False, **options)
    return out


def causes(a, b, config):
    return {found.parameter: found.cause for found in reloom.verify(a, b, config=config).findings}


@pytest.fixture(scope="module")
def moe(base, tmp_path_factory):  # noqa: F811
    """A base, and an adapter of its attention and its square experts."""
    folder = tmp_path_factory.mktemp("moe") / "adapter"
    train(load_model(base("qwen3-moe-square")), folder, **EVERYTHING)
    return base("qwen3-moe-square"), folder


@pytest.fixture
def copy(moe, tmp_path):
    return shutil.copytree(moe[1], tmp_path / "adapter")


MORE_SETTINGS = {
    "dora": (
        "qwen2",
        {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True},
    ),
    "tokens": (
        "llama",
        {"target_modules": ["v_proj"], "trainable_token_indices": IDS[0, :3].tolist()},
    ),
}


@pytest.mark.parametrize("case", SETTINGS | MORE_SETTINGS)
def test_pefts_own_keep_their_function_and_their_bits(case, base, tmp_path):  # noqa: F811
    name, settings = (SETTINGS | MORE_SETTINGS)[case]
    trained = train(load_model(base(name)), tmp_path / "adapter", **settings)
    out = convert(tmp_path / "adapter", "peft", base(name) / "config.json")
    assert_same_logits(trained, load_model(base(name)), out)
    assert reloom.verify(tmp_path / "adapter", out, config=base(name))
    before, after = read_adapter(tmp_path / "adapter")[1], read_adapter(out)[1]
    assert all(torch.equal(after[key], values) for key, values in before.items() if ".lora_" in key)


TIED = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both-alike": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "head-saved": {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    "saved-alike": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": IDS[0, :3].tolist()},
}


@pytest.mark.parametrize("case", TIED)
def test_a_tied_model(case, tmp_path):
    settings = MODELS["llama"] | {"num_hidden_layers": 1, "tie_word_embeddings": True}
    random_model(settings).save_pretrained(tmp_path / "base")
    trained = train(load_model(tmp_path / "base"), tmp_path / "adapter", **TIED[case])
    for carry in (False, True):
        out = convert(tmp_path / "adapter", "peft", tmp_path / "base", str(carry), carry=carry)
        assert_same_logits(trained, load_model(tmp_path / "base"), out)
        assert reloom.verify(tmp_path / "adapter", out, config=tmp_path / "base", carry=carry)


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-square", "qwen3-moe-half", "qwen3-moe-mixed"])
def test_experts_with_their_own_factors_become_blocks(name, shares, base, tmp_path):  # noqa: F811
    adapter = tmp_path / "adapter"
    trained = train_experts_apart(load_model(base(name)), adapter, shares=shares)
    out = convert(adapter, "peft", base(name) / "config.json")
    assert_same_logits(trained, load_model(base(name)), out)
    config, tensors = read_adapter(out)
    assert config["target_parameters"] == ["experts.down_proj", "experts.gate_up_proj"]
    assert (config["rank_pattern"], config["alpha_pattern"]) == (
        {"gate_up_proj": 4},
        {"gate_up_proj": 6},
    )
    old = torch.cat([values.flatten() for values in read_adapter(adapter)[1].values()])
    assert all(torch.isin(values[values != 0], old).all() for values in tensors.values())
    for engine in TARGETS[1:]:
        served = convert(adapter, engine, base(name))
        assert reloom.verify(served, out, config=base(name))
        back = convert(served, "peft", base(name), f"from-{engine}")
        assert_same_logits(trained, load_model(base(name)), back)


def test_a_classifier_and_added_tokens(base, tmp_path):  # noqa: F811
    def model():
        torch.manual_seed(0)
        kind = transformers.AutoModelForSequenceClassification
        made = kind.from_pretrained(base("qwen2"), dtype=torch.float32, pad_token_id=0)
        made.resize_token_embeddings(made.config.vocab_size + 3, mean_resizing=False)
        return made.eval()

    settings = {"task_type": "SEQ_CLS", "modules_to_save": ["embed_tokens"]}
    trained = train(model(), tmp_path / "adapter", **settings)
    report = reloom.convert(tmp_path / "adapter", tmp_path / "out", "peft", config=base("qwen2"))
    assert any("resize_token_embeddings(107)" in note for note in report.notes)
    assert_same_logits(trained, model(), tmp_path / "out")
    assert reloom.verify(tmp_path / "adapter", tmp_path / "out", config=base("qwen2"))


def test_a_classifier_differs_from_its_factors_alone(base, tmp_path):  # noqa: F811
    folder, adapter = base("llama"), tmp_path / "adapter"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    train(model, adapter, task_type="SEQ_CLS")
    bare = shutil.copytree(adapter, tmp_path / "bare")
    edit_tensors(bare, lambda tensors: tensors.pop(f"{ROOT}score.weight"))
    edit(bare, task_type="CAUSAL_LM", modules_to_save=None)
    assert causes(adapter, bare, folder) == causes(bare, adapter, folder) == {"score": "missing"}


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", None])
@pytest.mark.parametrize("name", ["llama", "qwen3-tied"])
@torch.no_grad()
def test_an_adapter_of_the_bare_model_stays_one(name, task, base, tmp_path):  # noqa: F811
    model = transformers.AutoModel.from_pretrained(base(name), dtype=torch.float32)
    settings = {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm"]}
    trained = train(model, tmp_path / "adapter", task_type=task, **settings)
    out = convert(tmp_path / "adapter", "peft", base(name))
    loader = peft.AutoPeftModelForFeatureExtraction if task else peft.AutoPeftModel
    found = loader.from_pretrained(out, dtype=torch.float32)(input_ids=IDS).last_hidden_state
    torch.testing.assert_close(found, trained(input_ids=IDS).last_hidden_state)
    assert reloom.verify(tmp_path / "adapter", out, config=base(name))


@pytest.mark.parametrize(
    ("file", "save"), [("value_head.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_a_value_head_goes_with_its_adapter(file, save, moe, copy):
    width = load_model(moe[0]).config.hidden_size
    head = {"v_head.summary.weight": torch.rand(1, width), "v_head.summary.bias": torch.rand(1)}
    save(head, copy / file)
    for _ in range(2):
        out = convert(copy, "peft", moe[0], overwrite=True)
    assert (out / file).read_bytes() == (copy / file).read_bytes()
    assert causes(copy, out, moe[0]) == {}
    assert causes(moe[1], out, moe[0]) == {"score": "missing"}
    merged = dict(reloom.open(moe[0], lora=out).tensors("hf", dtype="f32"))
    assert all(torch.equal(merged[name], values) for name, values in head.items())
    save(head | {"v_head.summary.bias": torch.ones(1)}, out / file)
    assert causes(copy, out, moe[0]) == {"score": "changed"}
    with pytest.raises(reloom.Error, match="value head, which vLLM cannot load"):
        convert(copy, "vllm", moe[0])


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
@torch.no_grad()
def test_the_config_leads_to_the_class_with_its_names(task, fixtures, tmp_path):
    """The adapter is of the language model alone, and the base has towers."""
    folder = fixtures / "families/qwen3_5_moe/hf"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    trained = train(model, tmp_path / "adapter", task_type=task, target_modules=["q_proj"])
    out = convert(tmp_path / "adapter", "peft", folder)
    found = peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    expected = trained(input_ids=IDS).logits
    torch.testing.assert_close(found(input_ids=IDS).logits, expected, rtol=0, atol=1e-4)


def test_an_empty_placeholder_is_no_value_head(moe, copy):
    (copy / "pytorch_model.bin").touch()
    assert causes(moe[1], copy, moe[0]) == {}


def test_routers_corrections_are_never_rounded(base, tmp_path):  # noqa: F811
    folder, adapter = base("deepseek-v3"), tmp_path / "adapter"
    train(load_model(folder), adapter, target_modules=["o_proj"], modules_to_save=["gate"])
    tensors = read_adapter(convert(adapter, "peft", folder, dtype="bf16"))[1]
    wide = {name.split(".")[-1] for name, x in tensors.items() if x.dtype == torch.float32}
    assert wide == {"e_score_correction_bias"}


def test_saved_values_of_multi_token_prediction_are_set_aside(fixtures, tmp_path):
    folder, adapter = fixtures / "families/qwen3_5_moe/hf", tmp_path / "adapter"
    train(family_models.load(folder), adapter, target_modules=["q_proj"])
    norm = read_tensors(folder)["mtp.norm.weight"]
    edit_tensors(adapter, lambda tensors: tensors.update({f"{ROOT}mtp.norm.weight": norm + 1}))
    report = reloom.convert(adapter, tmp_path / "out", "peft", config=folder)
    assert any("multi-token prediction" in note for note in report.notes)
    verdict = reloom.verify(adapter, tmp_path / "out", config=folder)
    assert verdict and [finding.cause for finding in verdict.findings] == ["set_aside"]


def test_a_frozen_embedding_that_an_engine_would_not_load(base, tmp_path):  # noqa: F811
    """Spare rows may be given new values before training, and only PEFT's copy has those."""
    model, adapter = load_model(base("llama")), tmp_path / "adapter"
    model.get_input_embeddings().weight.data[-1] = 1
    train(model, adapter, target_modules=["embed_tokens"])
    with pytest.raises(reloom.Error, match=r"embedding.*saved whole"):
        convert(adapter, "sglang", base("llama"))
    shutil.copy(base("llama") / "config.json", tmp_path)
    report = reloom.convert(adapter, tmp_path / "out", "sglang", config=tmp_path / "config.json")
    assert any("the frozen values of embedding" in note for note in report.notes)


def test_a_carried_model_with_turned_matrices(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=104)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")

    def model():
        return transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base").eval()

    settings = {"target_modules": ["c_attn", "c_proj"], "modules_to_save": ["ln_f"]}
    trained = train(model(), tmp_path / "adapter", use_rslora=True, **settings)
    assert_same_logits(trained, model(), convert(tmp_path / "adapter", "peft", tmp_path / "base"))
    shutil.copy(tmp_path / "base/config.json", tmp_path)
    with pytest.raises(reloom.Error, match=r"carried.*only its weights"):
        convert(tmp_path / "adapter", "peft", tmp_path / "config.json", "other")
    with pytest.raises(reloom.Error, match="does not know which factors vLLM applies"):
        convert(tmp_path / "adapter", "vllm", tmp_path / "base")


def test_sglang_gets_one_rank_one_scale_and_whole_bundles(base, tmp_path):  # noqa: F811
    folder, adapter = base("qwen3-moe"), tmp_path / "adapter"
    settings = {
        "target_modules": ["v_proj", "o_proj"],
        "target_parameters": ["experts.down_proj"],
        "rank_pattern": {"o_proj": 5},
        "use_rslora": True,
    }
    trained = train(load_model(folder), adapter, **settings)
    config, tensors = read_adapter(convert(adapter, "sglang", folder))
    assert not (config["rank_pattern"] or config["alpha_pattern"] or config["use_rslora"])
    assert config["target_modules"] == sorted([*ATTENTION, "gate_proj", "up_proj", "down_proj"])
    assert {values.shape[key.endswith("B.weight")] for key, values in tensors.items()} == {5}

    def update(name):
        a, b = (tensors[f"{LAYER}{name}.lora_{side}.weight"] for side in "AB")
        return b @ a * config["lora_alpha"] / config["r"]

    layer = trained.base_model.model.model.layers[1]
    for name, expected in {
        "self_attn.v_proj": layer.self_attn.v_proj.get_delta_weight("default"),
        "self_attn.o_proj": layer.self_attn.o_proj.get_delta_weight("default"),
        "mlp.experts.2.down_proj": layer.mlp.experts.get_delta_weight("default")[2],
    }.items():
        torch.testing.assert_close(update(name), expected)
    assert not update("self_attn.q_proj").any() and not update("mlp.experts.2.up_proj").any()


@pytest.mark.parametrize(
    ("to", "settings", "message"),
    [
        ("vllm", {"use_dora": True}, "attention.q.*no DoRA"),
        ("sglang", {"lora_bias": True}, "attention.q.*no lora_bias"),
        ("vllm", {"bias": "lora_only"}, "attention.q.bias.*saved whole"),
        ("sglang", {"modules_to_save": ["norm"]}, "final_norm.*saved whole"),
        ("vllm", {"trainable_token_indices": [3]}, "embedding.*no trainable tokens"),
        (
            "vllm",
            {"target_modules": ["q_proj", "lm_head"]},
            "head.*no factors to that in a gpt_oss",
        ),
        ("sglang", {"target_parameters": ["router.weight"]}, "router.*no factors to that"),
    ],
)
def test_what_an_engine_would_ignore_is_refused(to, settings, message, base, tmp_path):  # noqa: F811
    folder = base("gpt-oss")
    train(load_model(folder), tmp_path / "adapter", **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(reloom.Error, match=message):
        convert(tmp_path / "adapter", to, folder)
    assert not (tmp_path / to).exists()


def test_a_router_that_vllm_would_load_and_never_run(moe, tmp_path):
    train(load_model(moe[0]), tmp_path / "adapter", target_parameters=["gate.weight"])
    with pytest.raises(reloom.Error, match="router, which vLLM cannot load"):
        convert(tmp_path / "adapter", "vllm", moe[0])


def test_untrained_factors_are_left_out_where_they_cannot_go(base, tmp_path):  # noqa: F811
    folder, adapter = base("gpt-oss"), tmp_path / "adapter"
    train(load_model(folder), adapter, target_modules=["q_proj", "lm_head"])
    edit_tensors(adapter, lambda tensors: tensors[f"{ROOT}lm_head.lora_B.weight"].zero_())
    report = reloom.convert(adapter, tmp_path / "out", "vllm", config=folder)
    assert any("the factors of head, which change nothing" in note for note in report.notes)
    assert reloom.verify(adapter, tmp_path / "out", config=folder)


def test_the_command(moe, copy, run, tmp_path):
    out, options = tmp_path / "out", ["--config", moe[0]]
    (copy / "tokenizer.json").write_text("{}")
    assert "Would write" in run("convert", copy, out, "--to", "peft", "--dry-run", *options).stdout
    assert not out.exists()
    run("convert", copy, out, "--to", "peft", *options)
    assert (out / "tokenizer.json").read_text() == "{}"
    assert read_adapter(out)[0]["base_model_name_or_path"] == str(moe[0])
    assert "Same" in run("verify", copy, out, *options).stdout

    again = ["convert", copy, out, "--to", "vllm", "--dtype", "bf16", *options]
    assert "already exists" in run(*again, code=2).stderr
    assert "rounded to bf16" in run(*again, "--overwrite").stderr
    found = json.loads(run("verify", copy, out, "--json", *options, code=1).stdout)["findings"]
    assert {finding["cause"] for finding in found} == {"rounded"}

    assert "experts.down (2): rank 3, scale 1.66667" in run("inspect", copy, *options).stdout
    facts = json.loads(run("inspect", out, "--json", *options).stdout)
    assert facts["refusals"] == dict.fromkeys(TARGETS)

    model = shutil.copytree(moe[0], tmp_path / "model")
    for arguments, message in [
        ([copy, tmp_path / "x", "--to", "hf", *options], "--to peft"),
        ([copy, tmp_path / "x", "--to", "peft"], "--config"),
        ([moe[0], tmp_path / "x", "--to", "peft"], "holds a model"),
        ([copy, tmp_path / "x", "--to", "peft", "--quant", "mxfp4", *options], "is for a model"),
        ([copy, copy, "--to", "peft", "--overwrite", *options], "holds the source"),
        ([copy, model, "--to", "peft", "--overwrite", *options], "deletes only an adapter"),
    ]:
        assert message in run("convert", *arguments, code=2).stderr


def test_large_factors_are_the_same_on_any_threads(tmp_path):
    """Each of these spans several bands, whose ends fall within an expert."""
    sizes = {"hidden_size": 3000, "moe_intermediate_size": 700, "num_experts": 7}
    config = MODELS["qwen3-moe"] | sizes | {"num_hidden_layers": 1, "num_local_experts": 7}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stem, adapter = f"{ROOT}model.layers.0.mlp.experts.", tmp_path / "adapter"
    adapter.mkdir()
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{stem}lora_A.weight": torch.randn(7 * 120, 3000, generator=generator).bfloat16(),
        f"{stem}lora_B.weight": torch.randn(1400, 7 * 120, generator=generator).bfloat16(),
    }
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}
    edit(adapter, peft_type="LORA", peft_version="0.22.0", r=120, lora_alpha=1, **settings)
    apart = convert(adapter, "vllm", tmp_path, threads=3)
    up = read_adapter(apart)[1][f"{stem}5.up_proj.lora_B.weight"]
    assert torch.equal(up, tensors[f"{stem}lora_B.weight"][700:, 5::7])
    back = read_adapter(convert(apart, "peft", tmp_path, threads=1))[1]
    for key, values in tensors.items():
        assert torch.equal(back[key.replace("experts.", "experts.base_layer.")], values)


def test_a_wrong_scale_is_named(moe, copy):
    edit(copy, alpha_pattern={"layers.1.self_attn.k_proj": 5.001, "0.mlp.experts.down_proj": 10})
    first, second = reloom.verify(moe[1], copy, config=moe[0]).findings
    assert (first.parameter, first.cause) == ("layers.0.experts.down", "scaled")
    assert (second.parameter, second.cause) == ("layers.1.attention.k", "scaled")
    assert "is 2 times" in first.detail and "is 1.0002 times" in second.detail


def test_faults_of_the_experts_are_named(moe, copy):
    stem = f"{LAYER}mlp.experts."
    count = read_adapter(copy)[1][f"{stem}lora_A.weight"].shape[0] // 3

    def spoil(tensors):
        both = tensors[f"{stem}base_layer.lora_B.weight"]
        both.copy_(both.roll(len(both) // 2, 0))
        tensors[f"{ROOT}model.layers.0.mlp.experts.lora_A.weight"][2 * 3, 5] += 1e-4
        a, b = tensors[f"{stem}lora_A.weight"], tensors[f"{stem}lora_B.weight"]
        a.copy_(a.roll(3, 0))
        b.copy_(b.unflatten(1, (3, count)).roll(1, 2).flatten(1))
        tensors[f"{LAYER}self_attn.o_proj.lora_B.weight"].zero_()

    edit_tensors(copy, spoil)
    found = {f.parameter: f for f in reloom.verify(moe[1], copy, config=moe[0]).findings}
    assert {name: finding.cause for name, finding in found.items()} == {
        "layers.0.experts.down": "changed",
        "layers.1.attention.out": "missing",
        "layers.1.experts.gate": "gate_up_swapped",
        "layers.1.experts.up": "gate_up_swapped",
        "layers.1.experts.down": "experts_permuted",
    }
    assert found["layers.0.experts.down"].detail.startswith("expert 2:")


def test_factors_of_the_other_orientation_are_named(moe, copy):
    edit_tensors(copy, lambda found: [found.pop(k) for k in list(found) if "base_layer" in k])
    edit(copy, target_parameters=["experts.down_proj"])
    other = shutil.copytree(copy, copy.parent / "other")
    edit(other, peft_version="0.19.0")
    assert set(causes(copy, other, moe[0]).values()) == {"transposed"}


@pytest.mark.parametrize("seed", range(4))
def test_other_factors_of_one_update_are_the_same(seed, moe, copy):
    """They are mixed, rescaled and padded with two huge terms that cancel."""
    draw, name = random.Random(seed), f"{LAYER}self_attn.q_proj.lora_"
    generator = torch.Generator().manual_seed(seed)

    def refactor(tensors):
        a, b = tensors[f"{name}A.weight"].double(), tensors[f"{name}B.weight"].double()
        turn = torch.linalg.qr(torch.randn(3, 3, generator=generator).double()).Q
        size = draw.uniform(0.1, 10)
        extra_a, extra_b = a[:1] * 10 ** (2 * seed), b[:, 1:2]
        tensors[f"{name}A.weight"] = torch.cat([extra_a, turn @ a * size, extra_a]).float()
        tensors[f"{name}B.weight"] = torch.cat([extra_b, b @ turn.T / size, -extra_b], 1).float()

    edit_tensors(copy, refactor)
    key = "layers.1.self_attn.q_proj"
    edit(copy, rank_pattern={key: 5}, alpha_pattern={key: 25 / 3})
    assert causes(moe[1], copy, moe[0]) == {}
    edit_tensors(copy, lambda tensors: tensors[f"{name}A.weight"][2, 7].add_(1e-3))
    assert causes(moe[1], copy, moe[0]) == {"layers.1.attention.q": "changed"}


def test_all_but_the_factors_is_compared_too(base, tmp_path):  # noqa: F811
    folder, adapter = base("llama"), tmp_path / "adapter"
    settings = {"modules_to_save": ["norm"], "trainable_token_indices": [4, 9], "use_dora": True}
    train(load_model(folder), adapter, target_modules=["q_proj"], **settings)
    other = shutil.copytree(adapter, tmp_path / "other")

    def spoil(tensors):
        tensors[f"{ROOT}model.norm.weight"][3] += 1e-6
        tensors[f"{ROOT}model.embed_tokens.token_adapter.trainable_tokens_delta"][1, 2] += 1e-6
        tensors[f"{LAYER}self_attn.q_proj.lora_magnitude_vector"][5] += 1e-6

    edit_tensors(other, spoil)
    expected = dict.fromkeys(["final_norm", "embedding", "layers.1.attention.q"], "changed")
    assert causes(adapter, other, folder) == expected

    bare = shutil.copytree(adapter, tmp_path / "bare")
    edit_tensors(bare, lambda tensors: tensors.pop(f"{ROOT}model.norm.weight"))
    edit(bare, modules_to_save=None)
    assert causes(adapter, bare, folder) == {"final_norm": "changed"}
    assert causes(adapter, bare, folder / "config.json") == {"final_norm": "changed"}
    shutil.copy(folder / "config.json", tmp_path)
    assert causes(adapter, bare, tmp_path) == {"final_norm": "missing"}
