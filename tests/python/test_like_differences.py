"""--like, where the trained model and the release do not have the same tensors."""

import json
import os

import pytest
import torch

import reloom
from judges import folders, releases
from judges.family_models import load
from judges.folders import assert_refused
from judges.releases import changed
from judges.tensors import assert_same_bits, read_config, read_tensors
from judges.tokenizer import chat_words, save_tokenizer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
either = pytest.mark.parametrize("carry", [False, True], ids=["family", "carried"])


@pytest.fixture(scope="module")
def release(run, tmp_path_factory):
    home = tmp_path_factory.mktemp("differences")
    folder = releases.quantized(releases.sampled(run, home), home / "release", "fp8-block")
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def start(release):
    return releases.decoded(release, release.parent / "start")


@pytest.fixture
def like(tmp_path):
    """Opens the source alone, so that saving has to take all that it needs from the release."""

    def like(source, release, carry=False):
        weights = reloom.open(source, carry=carry)
        return weights.save(tmp_path / "out", "hf", like=release, fsync=False)

    return like


@pytest.fixture
def refuses(run, tmp_path):
    def refuses(source, release, *options, naming):
        args = ("convert", source, tmp_path / "out", "--to", "hf", "--like", release, *options)
        assert_refused(run, tmp_path, *args, naming=naming)

    return refuses


def says(report, *words):
    return any(all(word in note for word in words) for note in report.notes)


@either
def test_a_grown_vocabulary(release, start, like, tmp_path, carry):
    tables = {name: torch.randn(101, 128).bfloat16() for name in (EMBEDDING, HEAD)}
    report = like(changed(start, tmp_path / "tuned", tables, vocab_size=101), release, carry)
    assert_same_bits(report.path, read_tensors(release) | tables)
    assert load(report.path).config.vocab_size == 101
    assert says(report, "number of rows", HEAD)


@either
@pytest.mark.parametrize("stores_head", [False, True])
def test_a_tied_head_is_stored_if_the_release_stores_it(
    release, start, like, tmp_path, carry, stores_head
):
    head = read_tensors(release)[EMBEDDING] if stores_head else None
    tied = changed(release, tmp_path / "tied", {HEAD: head}, tie_word_embeddings=True)
    trained = {EMBEDDING: torch.randn(96, 128).bfloat16(), HEAD: None}
    tuned = changed(start, tmp_path / "tuned", trained, tie_word_embeddings=True)
    tables = dict.fromkeys([EMBEDDING, HEAD][: 1 + stores_head], trained[EMBEDDING])
    assert_same_bits(like(tuned, tied, carry).path, read_tensors(tied) | tables)


@either
def test_a_head_that_was_untied(release, start, like, tmp_path, carry):
    tied = changed(release, tmp_path / "tied", {HEAD: None}, tie_word_embeddings=True)
    report = like(releases.decoded(release, tmp_path / "masters", "f32"), tied, carry)
    assert_same_bits(report.path, release)
    assert read_config(report.path)["tie_word_embeddings"] is False
    assert says(report, "the release lacks", HEAD)


@either
@pytest.mark.parametrize(
    ("scheme", "exceptions"),
    [("fp8-block", "modules_to_not_convert"), ("int4", "ignore"), ("nvfp4:modelopt", "ignore")],
)
def test_a_score_head_is_written_and_exempt(start, like, tmp_path, carry, scheme, exceptions):
    release = releases.quantized(start, tmp_path / "release", scheme)
    start = releases.decoded(release, tmp_path / "start")
    score = {"score.weight": torch.randn(1, 128).bfloat16()}
    settings = {"architectures": ["Qwen3MoeForSequenceClassification"], "num_labels": 1}
    report = like(changed(start, tmp_path / "rm", score | {HEAD: None}, **settings), release, carry)
    expected = read_tensors(release) | score
    del expected[HEAD]
    assert_same_bits(report.path, expected)
    assert "score" in read_config(report.path)["quantization_config"][exceptions]
    if scheme.endswith("modelopt"):
        beside = json.loads((report.path / "hf_quant_config.json").read_text())
        assert "score" in beside["quantization"]["exclude_modules"]
    assert says(report, "left out", HEAD)


@either
def test_the_releases_spelling(release, start, like, tmp_path, carry):
    names = {f"_orig_mod.{name}": tensor for name, tensor in read_tensors(release).items()}
    wrapped = releases.write(tmp_path / "wrapped", names, read_config(release))
    assert_same_bits(like(start, wrapped, carry).path, wrapped)


@either
def test_a_release_of_the_model_inside(release, start, like, tmp_path, carry):
    names = {name.removeprefix("model."): t for name, t in read_tensors(release).items()}
    config = read_config(release) | ({"model_type": "unheard_of"} if carry else {})
    inner = releases.write(tmp_path / "inner", names, config)
    source = changed(start, tmp_path / "source", model_type=config["model_type"])
    assert_same_bits(like(source, inner).path, inner)


def test_fused_experts_in_a_release_that_is_not_quantized(start, like, tmp_path):
    fused = dict(reloom.open(start).tensors("transformers", dtype="f16"))
    release = releases.write(tmp_path / "fused", fused, read_config(start) | {"dtype": "float16"})
    report = like(start, release)
    assert_same_bits(report.path, release)
    assert read_config(report.path)["dtype"] == read_config(report.path)["torch_dtype"] == "float16"
    assert says(report, "rounded to f16")


@either
@pytest.mark.parametrize("theta", [1e4, 5e5])
def test_rotary_tables_are_copied_unless_stale(release, start, like, tmp_path, carry, theta):
    tables = {
        "model.rotary_emb.inv_freq": torch.rand(32),
        "model.rotary_emb.cos_cached": torch.rand(9),
    }
    with_tables = changed(release, tmp_path / "release", tables)
    report = like(changed(start, tmp_path / "tuned", rope_theta=theta), with_tables, carry)
    assert_same_bits(report.path, with_tables if theta == 1e4 else release)
    assert says(report, "inv_freq", "copied" if theta == 1e4 else "left out")


@either
def test_calibration_comes_from_the_release(start, like, tmp_path, carry):
    release = releases.quantized(start, tmp_path / "release", "nvfp4:modelopt")
    modules = [name[:-13] for name in read_tensors(release) if name.endswith(".weight_scale")]
    scales = {f"{module}.input_scale": torch.rand(()) for module in modules}
    scales["model.layers.0.self_attn.k_proj.k_scale"] = torch.rand(())
    folders.edit_tensors(release, scales)
    report = like(releases.decoded(release, tmp_path / "start"), release, carry)
    assert_same_bits(report.path, release)
    assert says(report, "activations", "before training")


@either
def test_multi_token_prediction_is_restored(run, like, tmp_path, carry):
    run("sample", tmp_path / "plain", "--model", "tiny-deepseek-v3", "--no-fsync")
    release = releases.quantized(tmp_path / "plain", tmp_path / "release", "fp8-block")
    start = releases.decoded(release, tmp_path / "start")
    config = read_config(start)
    layer = f"model.layers.{config['num_hidden_layers']}."
    dropped = {name: None for name in read_tensors(start) if name.startswith(layer)}
    assert dropped
    tuned = changed(start, tmp_path / "tuned", dropped, num_nextn_predict_layers=0)
    by_convert = reloom.convert(tuned, tmp_path / "other", "hf", like=release, carry=carry)
    for report in (like(tuned, release, carry), by_convert):
        assert_same_bits(report.path, release)
        assert read_config(report.path)["num_nextn_predict_layers"] == 1
        assert says(report, "multi-token prediction", "before training")


def test_towers_are_restored(run, like, refuses, tmp_path):
    run("sample", tmp_path / "plain", "--model", "tiny-qwen3.5-moe", "--no-fsync")
    release = releases.quantized(tmp_path / "plain", tmp_path / "release", "fp8-block")
    start = releases.decoded(release, tmp_path / "start")
    dropped = {name: None for name in read_tensors(start) if ".visual." in name}
    text = changed(start, tmp_path / "text", dropped)
    refuses(text, release, "--carry", naming=["visual", "the model lacks"])
    report = like(text, release)
    assert_same_bits(report.path, release)
    assert says(report, "towers", "restored")


def test_the_trained_config_and_tokenizer_win(run, release, start, tmp_path):
    tuned = changed(start, tmp_path / "tuned", rope_theta=5e5, eos_token_id=7)
    save_tokenizer(tuned, greeting="second")
    run("convert", tuned, tmp_path / "out", "--to", "hf", "--like", release, "--no-fsync")
    config = load(tmp_path / "out").config
    assert (config.rope_parameters["rope_theta"], config.eos_token_id) == (5e5, 7)
    assert chat_words(tmp_path / "out") == chat_words(tuned) != chat_words(release)


@pytest.mark.parametrize("carry", [[], ["--carry"]], ids=["family", "carried"])
@pytest.mark.parametrize(
    ("change", "naming"),
    [
        ({"num_hidden_layers": 3}, "2 layers"),
        ({"moe_intermediate_size": 128}, "shape"),
        ({"num_experts": 3}, "shape"),
        ({"model_type": "qwen3"}, "qwen3_moe"),
    ],
)
def test_another_models_release(run, release, refuses, tmp_path, change, naming, carry):
    (tmp_path / "config.json").write_text(json.dumps(releases.QWEN | change))
    run("sample", tmp_path / "other", "--model", tmp_path / "config.json", "--no-fsync")
    refuses(tmp_path / "other", release, *carry, naming=["not this model's release", naming])


def test_a_tensor_that_the_model_lacks(release, start, refuses, tmp_path):
    source = changed(start, tmp_path / "source", {"model.norm.weight": None})
    refuses(source, release, "--carry", naming=["model.norm.weight", "lacks"])


def test_scales_of_the_models_own(release, start, refuses, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    source = changed(start, tmp_path / "source", {name: read_tensors(release)[name]})
    refuses(source, release, "--carry", naming=[name, "of its own"])


def test_a_quantization_that_cannot_be_decoded(release, start, refuses, tmp_path):
    other = changed(release, tmp_path / "other", quantization_config={"quant_method": "unheard"})
    refuses(start, other, naming=["cannot decode", "--quant"])
    refuses(other, release, naming=["f8", "cannot decode"])


@pytest.mark.parametrize(
    "option",
    [("--quant", "keep"), ("--dtype", "bf16"), ("--quant-only", "*"), ("--quant-except", "*.mlp")],
)
def test_what_the_release_decides_is_no_choice(release, start, refuses, option):
    refuses(start, release, *option, naming=[f"leave out {option[0]}"])


def test_other_layouts_and_releases_in_them(release, start, tmp_path):
    for layout in ("megatron", "automodel"):
        with pytest.raises(reloom.Error, match="needs --to hf"):
            reloom.convert(start, tmp_path / "out", layout, like=release)
    assert not list(tmp_path.iterdir())
    megatron = reloom.convert(start, tmp_path / "megatron", "megatron").path
    with pytest.raises(reloom.Error, match="no Hugging Face folder"):
        reloom.open(start).tensors(like=megatron)


def test_the_release_is_never_overwritten(release, start, tmp_path):
    release = folders.copy(release, tmp_path / "release")
    before = folders.snapshot(tmp_path)
    with pytest.raises(reloom.Error, match="source"):
        reloom.open(start).save(release, "hf", like=release, overwrite=True)
    assert folders.snapshot(tmp_path) == before


@pytest.mark.parametrize("file", ["model.safetensors.index.json", "config.json"])
def test_a_file_stands_for_its_release(release, start, tmp_path, file):
    shards = reloom.convert(release, tmp_path / "shards", "hf", max_shard_size="300kB").path
    out = reloom.convert(start, tmp_path / "out", "hf", like=shards / file, fsync=False).path
    assert_same_bits(out, release)
    assert read_config(out) == read_config(release)


def test_a_hub_id(run, release, start, tmp_path):
    repository = tmp_path / "hub/models--org--model"
    folders.copy(release, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    source = releases.write(tmp_path / "bare", read_tensors(start))
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    run("convert", source, tmp_path / "out", "--to", "hf", "--like", "org/model", env=env)
    assert_same_bits(tmp_path / "out", release)
    assert chat_words(tmp_path / "out") == chat_words(release)
