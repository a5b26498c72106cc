"""Live transformers models with no family, judged by `save_pretrained` and `from_pretrained`."""

import functools
import json
import math

import pytest
import torch
import transformers
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming

import reloom
import reloom.torch
from judges import any_model, folders
from judges.any_model_trials import train_adapter
from judges.carried_jobs import blank, class_in
from judges.marks import slow
from judges.plain_ranks import launch
from judges.tensors import edit_config, read_tensors
from reloom.distributed import LiveModel
from reloom.sync import SGLang

# Three ranks divide few of the sizes.
RANKS = 3
SPREAD = [
    ("gpt2", "ddp"),
    ("flex_olmo", "inner axes"),
    *slow(
        ("gpt2", "fsdp"),
        ("flex_olmo", "fsdp"),
        ("granitemoeshared", "fsdp"),
        ("qwen2_5_vl", "fsdp"),
        ("resnet", "inner axes"),
    ),
]
TRAINED = [("resnet", "fsdp"), *slow(("resnet", "ddp"), ("flex_olmo", "fsdp"))]

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def loaded(folder):
    model, report = class_in(folder).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    home = tmp_path_factory.mktemp("types")

    @functools.cache
    def folder_of(kind):
        if kind != "resnet":
            (any_model.build(kind, home / kind) / "logits.safetensors").unlink()
            return home / kind
        # It has convolutions, and counts its batches in integers.
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[12, 20], depths=[1, 1])
        model = transformers.ResNetForImageClassification(config)
        model(torch.randn(2, 3, 16, 16))
        model.save_pretrained(home / kind)
        return home / kind

    return folder_of


@pytest.fixture(scope="module")
def ranks(folder_of, tmp_path_factory):
    """Runs a job once. Gives the folder that it wrote in, and what each rank saw."""

    @functools.cache
    def ranks(job, kind, how=None):
        case = {"folder": folder_of(kind), "out": tmp_path_factory.mktemp("out")}
        if how:
            case["how"] = how
        if job == "train":
            images, ids = torch.randn(RANKS, 2, 3, 16, 16), torch.randint(100, (RANKS, 2, 8))
            case["inputs"] = images if kind == "resnet" else ids
        return case["out"], launch("judges.carried_jobs:run", RANKS, name=job, case=case)

    return ranks


@pytest.mark.parametrize(("kind", "how"), SPREAD)
def test_ranks_give_what_save_pretrained_wrote(ranks, folder_of, kind, how):
    (out, seen), folder = ranks("round_trip", kind, how), folder_of(kind)
    assert isinstance(seen[0], dict), seen
    expected, state = read_tensors(folder), loaded(folder).state_dict()
    assert_equal(read_tensors(out / "saved"), expected)
    assert_equal(loaded(out / "saved").state_dict(), state)
    assert reloom.verify(folder, out / "saved").findings == []
    for each in seen:
        assert_equal(each["tensors"], expected)
        assert each["fingerprint"] == reloom.open(folder).fingerprint()
        assert [(report.cause, report.findings) for report in each["reports"]] == [("none", [])] * 2
        assert_equal(each["loaded"], state)
        assert_equal(each["resumed"], state)


@pytest.mark.parametrize(("kind", "how"), SPREAD)
def test_their_distributed_checkpoint_converts(ranks, folder_of, kind, how):
    out, folder = ranks("round_trip", kind, how)[0], folder_of(kind)
    reloom.convert(out / "dcp", out / "converted", "hf", config=folder, fsync=False)
    assert_equal(loaded(out / "converted").state_dict(), loaded(folder).state_dict())


@pytest.mark.parametrize(("kind", "how"), TRAINED)
def test_a_trained_model_is_saved_with_the_first_ranks_statistics(ranks, kind, how):
    out, seen = ranks("train", kind, how)
    assert isinstance(seen[0], dict), seen
    assert_equal(read_tensors(out / "saved"), read_tensors(out / "expected"))
    for name in [name for name in seen[0]["state"] if name.endswith("running_mean")][:1]:
        assert not torch.equal(seen[0]["state"][name], seen[1]["state"][name])
    for each in seen:
        assert each["fingerprint"] == reloom.open(out / "expected").fingerprint()
        assert [report.cause for report in each["reports"]] == ["none", "weights"]


def test_a_group_that_lacks_a_rank_saves_nothing(ranks):
    out, seen = ranks("lack_a_rank", "gpt2")
    assert "a rank is missing" in seen[0] and seen[0] == seen[1]
    assert not list(out.iterdir())


# Transposed experts, rows permuted for RoPE, a hash router's integers, and keys that are not saved.
@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "kimi_k25", "deepseek_v4", "marian"])
def test_one_process(folder_of, tmp_path, kind):
    folder = folder_of(kind)
    model, expected = loaded(folder), read_tensors(folder)
    LiveModel(model, carry=True).save(tmp_path / "live", fsync=False)
    reloom.convert(model, tmp_path / "opened", "hf", carry=True, fsync=False)
    for out in (tmp_path / "live", tmp_path / "opened"):
        assert_equal(read_tensors(out), expected)
        assert_equal(loaded(out).state_dict(), model.state_dict())
    other = blank(folder)
    live = LiveModel(other.state_dict, folder, carry=True)
    live.load(folder)
    assert_equal(other.state_dict(), model.state_dict())
    carried = reloom.open(folder, carry=True)
    assert live.fingerprint() == carried.fingerprint()
    assert_equal(reloom.torch.load(carried).state_dict(), model.state_dict())


def test_a_checkpoint_loads_under_any_names_that_transformers_takes(folder_of, tmp_path):
    """GPT-2 was released with no prefix, and with its masks."""
    folder = folder_of("gpt2")
    old = folders.copy(folder, tmp_path / "old")
    tensors = read_tensors(folder)
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    folders.edit_tensors(old, dict.fromkeys(tensors) | bare | {"h.0.attn.bias": torch.ones(4, 4)})
    model = blank(folder)
    live = LiveModel(model)
    live.load(old)
    assert_equal(model.state_dict(), loaded(folder).state_dict())
    assert live.verify(old)


def test_tied_weights_follow_the_memory_and_the_config(folder_of, tmp_path):
    folder = folder_of("gpt2")
    untied, tied = loaded(folder), blank(folder)
    untied.lm_head.weight = torch.nn.Parameter(torch.randn_like(untied.lm_head.weight))
    LiveModel(untied).save(tmp_path / "untied")
    assert_equal(loaded(tmp_path / "untied").state_dict(), untied.state_dict())
    with pytest.raises(reloom.Error, match=r"lm_head\.weight.*differ"):
        LiveModel(tied).load(tmp_path / "untied")
    assert (tied.lm_head.weight == 3).all()
    LiveModel(untied).load(folder)
    assert_equal(untied.state_dict(), loaded(folder).state_dict())

    # save_pretrained would leave out the head, and it would load as random values.
    shared = loaded(folder)
    shared.config.tie_word_embeddings = False
    LiveModel(shared).save(tmp_path / "shared")
    assert_equal(loaded(tmp_path / "shared").state_dict(), shared.state_dict())


EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("changed", "weights", EXPERT.format(2)),
        ("missing", "weights", "model.norm.weight"),
        ("lost expert", "weights", EXPERT.format(1)),
        ("renumbered", "weights", EXPERT.format(1)),
        ("stray", "weights", "score.weight"),
        ("shape", "weights", "model.norm.weight"),
        ("config", "config", "rms_norm_eps"),
    ],
)
def test_a_faulty_checkpoint_is_named_and_not_loaded(folder_of, tmp_path, fault, cause, words):
    folder = folder_of("flex_olmo")
    bad = folders.copy(folder, tmp_path / "bad")
    edits = {
        "changed": {EXPERT.format(2): read_tensors(folder)[EXPERT.format(2)] + 1},
        "missing": {"model.norm.weight": None},
        "lost expert": {EXPERT.format(1): None},
        "renumbered": {
            EXPERT.format(1): None,
            EXPERT.format(99): read_tensors(folder)[EXPERT.format(1)],
        },
        "stray": {"score.weight": torch.ones(2)},
        "shape": {"model.norm.weight": torch.ones(2)},
    }
    folders.edit_tensors(bad, edits.get(fault, {}))
    edit_config(bad, pad_token_id=7, **({"rms_norm_eps": 0.5} if fault == "config" else {}))
    live = LiveModel(loaded(folder))
    report = live.verify(bad)
    assert report.cause == cause and [finding.parameter for finding in report.findings] == [words]
    if fault != "changed":
        with pytest.raises(reloom.Error, match=words):
            live.load(bad)


def _drop_layer(model):
    del model.model.layers[-1]


def _add_head(model):
    model.score = torch.nn.Linear(4, 1, bias=False)


def _widen_norm(model):
    model.model.norm.weight = torch.nn.Parameter(torch.ones(5))


def _rename_on_saving(model):
    model._weight_conversions = [WeightRenaming("elsewhere.weight", "lm_head.weight")]


def _compute_on_saving(model):
    class Doubling(Concatenate):
        def convert(self, tensors, target_patterns, **_):
            return {target_patterns[0]: next(iter(tensors.values()))[0] * 2}

        reverse_op = property(lambda self: self)

    model._weight_conversions = [WeightConverter("lm_head.weight", "lm_head.weight", [Doubling()])]


def _quantize(model):
    model.config.quantization_config = {"quant_method": "mine"}


def _spoil(model):
    model.lm_head.weight.data[1, 2] = math.inf


def _spoil_f64(model):
    _spoil(model.double())


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (_drop_layer, r"no tensor model\.layers\.3"),
        (_add_head, r"has no tensor score\.weight"),
        (_widen_norm, r"model\.norm\.weight has shape \[5\]"),
        (_rename_on_saving, r"would not load lm_head\.weight back"),
        (_compute_on_saving, "calls torch's mul"),
        (_quantize, "is quantized"),
        (_spoil, r"lm_head\.weight holds NaN or inf"),
        (_spoil_f64, r"lm_head\.weight holds NaN or inf"),
    ],
)
def test_what_would_not_load_is_not_saved(folder_of, tmp_path, edit, words):
    model = loaded(folder_of("flex_olmo"))
    edit(model)
    with pytest.raises(reloom.Error, match=words):
        LiveModel(model).save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_cast_leaves_integers_and_what_the_class_keeps_in_f32(folder_of, tmp_path):
    folder = folder_of("deepseek_v4")
    live = LiveModel(loaded(folder), carry=True)
    live.save(tmp_path / "out", dtype="bf16")
    class_in(folder).from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(tmp_path / "hf")
    expected = read_tensors(tmp_path / "hf")
    assert {t.dtype for t in expected.values()} == {torch.bfloat16, torch.float32, torch.int64}
    assert_equal(read_tensors(tmp_path / "out"), expected)
    assert live.verify(tmp_path / "out").cause == "arithmetic"


def test_the_config_is_followed_until_it_would_change_the_model(folder_of, tmp_path):
    model = loaded(folder_of("gpt2"))
    live = LiveModel(model)
    model.config.eos_token_id = 9
    live.save(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == 9
    model.config.n_layer = 1
    with pytest.raises(reloom.Error, match="'n_layer' was 4 and is now 1"):
        live.save(tmp_path / "again")


def test_a_known_type_can_be_carried(fixtures, tmp_path):
    folder = fixtures / "hf/qwen3-moe"
    expected = reloom.open(folder, carry=True).fingerprint()
    assert expected["parameters"].keys() == read_tensors(folder).keys()
    model = blank(folder).to(next(iter(read_tensors(folder).values())).dtype)
    live = LiveModel(model, carry=True)
    live.load(folder)
    assert live.fingerprint() == expected == reloom.open(model, carry=True).fingerprint()
    model.save_pretrained(tmp_path)
    assert reloom.verify(model, tmp_path, carry=True)
    with pytest.raises(reloom.Error, match="carry=True"):
        live.load(reloom.open(folder))


def test_what_needs_a_family_says_so(folder_of, start_engine, generations):
    folder = folder_of("flex_olmo")
    weights, live = reloom.open(folder), LiveModel(loaded(folder))
    engine = SGLang(start_engine(generations("qwen3-moe-mixed")[0]).url)
    for call in [
        lambda: weights.logits([1, 2]),
        weights.megatron_args,
        lambda: weights.tensors("sglang"),
        lambda: weights.tensors("transformers"),
        lambda: list(live.tensors("vllm")),
        lambda: live.verify(folder, input_ids=[1, 2]),
        lambda: engine.update(weights),
        lambda: engine.update(live),
        lambda: engine.update_from_disk(folder),
        lambda: reloom.from_megatron_ranks([{}], folder),
        lambda: reloom.torch.load(folder, experts="packed"),
        lambda: reloom.torch.load(folder, n_layers=1),
    ]:
        with pytest.raises(reloom.Error, match="family"):
            call()


class Odd(transformers.PreTrainedModel):
    config_class = transformers.GPT2Config

    def __init__(self, config):
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.randn(3, 2, 5, 4, 2))
        self.none = torch.nn.Parameter(torch.empty(0, 3))
        self.register_buffer("lowest", torch.tensor(-math.inf))
        self.register_buffer("mask", torch.rand(4, 3) > 0.5)
        self.register_buffer("exact", torch.randn(5, dtype=torch.float64))
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.post_init()


def test_empty_tensors_bounds_and_masks(tmp_path):
    model, other = (Odd(transformers.GPT2Config()) for _ in range(2))
    model.save_pretrained(tmp_path / "theirs")
    live = LiveModel(model)
    live.save(tmp_path / "live")
    assert_equal(read_tensors(tmp_path / "live"), read_tensors(tmp_path / "theirs"))
    assert live.fingerprint() == reloom.open(tmp_path / "theirs").fingerprint()
    LiveModel(other).load(tmp_path / "theirs")
    assert_equal(other.state_dict(), model.state_dict())
    other.mask = other.mask.float()
    with pytest.raises(reloom.Error, match="mask is f32 in the model, but bool"):
        LiveModel(other).load(tmp_path / "theirs")
    model.lowest.fill_(math.nan)
    with pytest.raises(reloom.Error, match="lowest holds NaN"):
        live.save(tmp_path / "spoiled")


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("targets", [["c_attn"], ["c_attn", "lm_head"]])
def test_an_adapter_is_merged_into_a_load(folder_of, tmp_path, targets):
    folder = folder_of("gpt2")
    train_adapter(loaded(folder), tmp_path / "adapter", target_modules=targets)
    weights = reloom.open(folder, lora=tmp_path / "adapter")
    expected = loaded(weights.save(tmp_path / "merged", "hf").path).state_dict()
    model = blank(tmp_path / "merged")
    LiveModel(model).load(weights)
    assert_equal(model.state_dict(), expected)


def test_experts_with_an_unknown_activation_are_never_packed(fixtures, tmp_path):
    folder = folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "gelu")
    edit_config(folder, hidden_act="gelu")
    with pytest.raises(reloom.Error, match=r"hidden_act.*packed experts"):
        reloom.torch.load(folder, experts="packed")
    reloom.convert(folder, tmp_path / "fp8", "hf", quant="fp8-block")
    ids = torch.arange(8)[None]
    found = reloom.torch.load(tmp_path / "fp8", dtype="f32")(ids).logits
    reloom.convert(tmp_path / "fp8", tmp_path / "f32", "hf", dtype="f32")
    torch.testing.assert_close(found, loaded(tmp_path / "f32")(ids).logits)
