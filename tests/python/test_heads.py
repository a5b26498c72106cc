"""Critics, reward models and value heads. tests/peers/bridge has Megatron judge them."""

import json
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import reloom
import reloom.torch
from judges.family_models import Draw, write_folder
from judges.heads import load_by_its_class, scores_of
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors
from test_every_family import converted

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

IDS = torch.tensor([[5, 9, 3, 40, 7, 2], [8, 1, 30, 4, 0, 0]])
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
}


def saved(kind, folder, **settings):
    model = getattr(transformers, f"Qwen3For{kind}")(transformers.Qwen3Config(**SIZES | settings))
    draw = Draw(0)
    for tensor in model.state_dict().values():
        tensor.copy_(draw.like(tensor))
    model.eval().save_pretrained(folder)
    return model


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def variant(source, folder, changes, **settings):
    tensors = {k: v for k, v in (read_tensors(source) | changes).items() if v is not None}
    return write_folder(folder, tensors, read_config(source) | settings)


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def base(request, tmp_path):
    saved("CausalLM", tmp_path / "base", tie_word_embeddings=request.param)
    return tmp_path / "base"


@pytest.fixture
def value_head():
    return {"v_head.summary.weight": Draw(1).matrix(1, 32), "v_head.summary.bias": torch.ones(1)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SequenceClassification", {"num_labels": 1, "tie_word_embeddings": True}),
        ("SequenceClassification", {}),
        ("SequenceClassification", {"num_labels": 32}),
        ("TokenClassification", {"num_labels": 1}),
        ("TokenClassification", {"num_labels": 48}),
        ("TokenClassification", {"num_labels": 3, "token_classification_bias": False}),
    ],
)
def test_transformers_classifiers(kind, settings, tmp_path):
    source = tmp_path / "source"
    scores = scores_of(saved(kind, source, **settings), IDS)
    assert_close(reloom.open(source).logits(IDS), scores)
    assert_close(scores_of(reloom.torch.load(source), IDS), scores)
    assert "score" in reloom.open(source).fingerprint()["parameters"]
    root = converted(source, tmp_path / "megatron", "megatron")
    assert reloom.verify(source, root, logits=True).findings == []
    for number, start in enumerate([source, root]):
        out = converted(start, tmp_path / f"out{number}", "hf")
        assert_same_bits(out, source)
        assert read_config(out)["architectures"] == [f"Qwen3For{kind}"]
        assert_close(scores_of(load_by_its_class(out), IDS), scores)


@pytest.mark.parametrize("kind", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("own_config", ["none", "stale", "right"])
def test_under_the_config_of_the_base(kind, own_config, base, tmp_path):
    source = tmp_path / "source"
    tied = read_config(base)["tie_word_embeddings"]
    scores = scores_of(saved(kind, source, num_labels=1, tie_word_embeddings=tied), IDS)
    if own_config == "none":
        (source / "config.json").unlink()
    if own_config == "stale":
        edit_config(source, architectures=["Qwen3ForCausalLM"])
    out = converted(source, tmp_path / "out", "hf", config=base)
    assert read_config(out)["architectures"] == [f"Qwen3For{kind}"]
    assert_close(scores_of(load_by_its_class(out), IDS), scores)


def test_a_critics_head_under_the_name_of_the_language_models(base, tmp_path):
    weight = Draw(2).matrix(1, 32)
    source = variant(base, tmp_path / "source", {"lm_head.weight": weight})
    model = load_by_its_class(converted(source, tmp_path / "out", "hf"))
    assert isinstance(model, transformers.Qwen3ForTokenClassification)
    assert torch.equal(model.score.weight, weight) and model.score.bias is None


@pytest.mark.parametrize("form", ["plain", "wrapped", "dcp", "safetensors", "bin"])
def test_a_value_head_beside_the_language_models(form, base, value_head, tmp_path):
    body, source = read_tensors(base), tmp_path / "source"
    wrapped = {f"pretrained_model.{k}": v for k, v in body.items()} | value_head
    if form == "dcp":
        dcp.save({"model": wrapped}, checkpoint_id=source)
    else:
        tensors = {"plain": body | value_head, "wrapped": wrapped}.get(form, body)
        write_folder(source, tensors, read_config(base))
    apart = form in ("safetensors", "bin")
    if apart:
        (torch.save if form == "bin" else save_file)(value_head, source / f"value_head.{form}")
    out = converted(source, tmp_path / "out", "hf", config=base)
    assert_same_bits(out, body | value_head)
    assert [f.name for f in out.glob("value_head*")] == ["value_head.safetensors"] * apart
    root = converted(out, tmp_path / "megatron", "megatron")
    assert_same_bits(converted(root, tmp_path / "back", "hf"), out)
    assert not reloom.verify(out, base, logits=True).same

    told = tmp_path / "critic.json"
    told.write_text(json.dumps({"architectures": ["Qwen3ForTokenClassification"]}))
    for number, start in enumerate([out, root]):
        model = load_by_its_class(converted(start, tmp_path / str(number), "hf", config=told))
        assert_same_bits(model.score.state_dict(), {k[15:]: v for k, v in value_head.items()})


@pytest.mark.parametrize("name", ["score", "value_head"])
@pytest.mark.parametrize("architecture", ["CriticModel", "Qwen3ForCausalLM"])
def test_openrlhfs_and_skyrls(name, architecture, tmp_path):
    plain = tmp_path / "plain"
    scores = scores_of(saved("SequenceClassification", plain, num_labels=1), IDS)
    changes = {"score.weight": None} | {f"{name}.weight": read_tensors(plain)["score.weight"]}
    keys = {"architectures": [architecture], "normalize_reward": True, "mean": 0.5, "std": 2}
    source = variant(plain, tmp_path / "source", changes, **keys)
    assert_close(reloom.open(source).logits(IDS), scores)
    out = converted(converted(source, tmp_path / "megatron", "megatron"), tmp_path / "out", "hf")
    assert_same_bits(out, source)
    assert read_config(out).get("value_head_prefix", "score") == name
    assert reloom.verify(source, out).same
    assert [f.parameter for f in reloom.verify(source, plain).findings] == ["mean", "std"]


@pytest.mark.parametrize(
    ("names", "architecture"),
    [
        (["score.0.weight", "score.2.weight"], "Qwen2ForRewardModel"),
        (["score.0.weight", "score.2.weight"], "Qwen3ForCausalLM"),
        (["gating.weight"], "Qwen3ForRewardModelWithGating"),
        (["score.weight", "mean", "std"], "RewardModel"),
    ],
)
def test_other_heads_are_carried(names, architecture, base, tmp_path):
    head = {name: torch.randn(1, 32) for name in names}
    source = variant(base, tmp_path / "source", head, architectures=[architecture])
    assert reloom.open(source).describe()["carried"]
    out = converted(source, tmp_path / "out", "hf")
    assert_same_bits(out, source)
    assert read_config(out)["architectures"] == [architecture]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"score.weight": None, "score.bias": None}, "head was lost"),
        ({"score.bias": None}, "token_classification_bias"),
        ({"score.weight": torch.ones(2, 32)}, "score.weight"),
    ],
)
def test_a_damaged_head(changes, words, tmp_path):
    saved("TokenClassification", tmp_path / "whole", num_labels=1, tie_word_embeddings=True)
    source = variant(tmp_path / "whole", tmp_path / "source", changes)
    with pytest.raises(reloom.Error, match=words):
        reloom.open(source)


def test_scores_are_compared_though_there_is_one_label(tmp_path):
    source, file = tmp_path / "source", tmp_path / "recorded.safetensors"
    model = saved("SequenceClassification", source, num_labels=1)
    other = variant(source, tmp_path / "other", {"score.weight": Draw(5).matrix(1, 32)})
    verdict = reloom.verify(source, other, logits=True)
    assert not verdict.same and verdict.logits.max_kl > verdict.logits.max_kl_allowed
    assert reloom.verify(source, converted(source, tmp_path / "h", "hf", dtype="bf16"), logits=True)
    for logits in (scores_of(model, IDS), model(IDS).logits.detach()):
        save_file({"input_ids": IDS, "logits": logits}, file)
        assert reloom.verify(source, against=file).same
        assert not reloom.verify(other, against=file).same


def test_slime_gets_the_bias_without_which_it_would_start_afresh(tmp_path):
    saved("SequenceClassification", tmp_path / "one", num_labels=1)
    root = converted(tmp_path / "one", tmp_path / "slime", "slime")
    state = {"output_layer.bias": torch.ones(1)}
    dcp.load(state, checkpoint_id=root / "release")
    assert state["output_layer.bias"] == 0
    assert_same_bits(converted(root, tmp_path / "back", "hf"), tmp_path / "one")
    saved("SequenceClassification", tmp_path / "two")
    with pytest.raises(reloom.Error, match="2 labels"):
        converted(tmp_path / "two", tmp_path / "refused", "slime")


def test_megatron_rows_that_nothing_explains(base, tmp_path):
    source = tmp_path / "source"
    saved("SequenceClassification", source, num_labels=3)
    root = converted(source, tmp_path / "megatron", "megatron")
    shutil.rmtree(root / "release/hf")
    with pytest.raises(reloom.Error, match=r"3 rows.*architectures"):
        reloom.open(root, config=base)
    assert_same_bits(converted(root, tmp_path / "out", "hf", config=source), source)


def test_verls_export_beside_a_save_of_the_optimizer_alone(base, tmp_path):
    actor = tmp_path / "global_step_2/actor"
    dcp.save({"optimizer.state.exp_avg.weight": torch.ones(2)}, checkpoint_id=actor / "dist_ckpt")
    (actor / "dist_ckpt/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    shutil.copytree(base, actor / "huggingface")
    assert_same_bits(converted(actor.parent, tmp_path / "out", "hf"), base)


def test_other_targets_keep_the_head_or_name_it(tmp_path):
    source = tmp_path / "source"
    saved("TokenClassification", source, num_labels=1, hidden_size=128, intermediate_size=128)
    out = converted(source, tmp_path / "fp8", "hf", quant="fp8-block")
    assert torch.equal(read_tensors(out)["score.weight"], read_tensors(source)["score.weight"])
    assert "score" in read_config(out)["quantization_config"]["modules_to_not_convert"]
    for layout in ("hooked", "openai"):
        with pytest.raises(reloom.Error, match="score head"):
            converted(source, tmp_path / layout, layout)


@pytest.mark.parametrize(("task", "kind"), [("SEQ_CLS", "Sequence"), ("TOKEN_CLS", "Token")])
def test_an_adapter_brings_its_head(task, kind, base, tmp_path):
    start = getattr(transformers, f"Qwen3For{kind}Classification").from_pretrained(
        base, num_labels=3
    )
    start.save_pretrained(tmp_path / "classifier")
    model = peft.get_peft_model(
        start,
        peft.LoraConfig(task_type=task, target_modules="all-linear" if task == "SEQ_CLS" else None),
    )
    for number, parameter in enumerate(p for p in model.parameters() if p.requires_grad):
        parameter.data = Draw(number).like(parameter.data) / 4
    model.save_pretrained(tmp_path / "adapter")
    scores = scores_of(model.merge_and_unload().eval(), IDS)
    for onto in (base, tmp_path / "classifier"):
        out = converted(onto, tmp_path / f"{onto.name}-out", "hf", lora=tmp_path / "adapter")
        assert_close(scores_of(load_by_its_class(out), IDS), scores)


def test_a_value_head_beside_an_adapter(base, value_head, tmp_path):
    start = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(start, peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    save_file(value_head, tmp_path / "adapter/value_head.safetensors")
    out = converted(base, tmp_path / "out", "hf", lora=tmp_path / "adapter")
    assert_same_bits(load_file(out / "value_head.safetensors"), value_head)
    assert_close(reloom.open(out).logits(IDS), model(IDS).logits.detach())


def test_logits_notice_a_head_that_is_not_the_embedding_it_is_tied_to(tmp_path):
    saved("CausalLM", tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    with pytest.raises(reloom.Error, match="tie_word_embeddings"):
        reloom.open(tmp_path).logits(IDS)


def test_nemo_rls_value_head_beside_the_iteration(base, value_head, tmp_path):
    root = converted(base, tmp_path / "weights", "megatron-bridge")
    torch.save({f"linear.{k[15:]}": v for k, v in value_head.items()}, root / "value_head.pt")
    assert_same_bits(converted(root, tmp_path / "out", "hf"), read_tensors(base) | value_head)


def test_a_classifier_in_memory_is_saved_with_its_head(base, tmp_path):
    model = transformers.AutoModelForTokenClassification.from_pretrained(base, num_labels=1)
    reloom.open(model).save(tmp_path / "out", "hf", fsync=False)
    assert_close(scores_of(load_by_its_class(tmp_path / "out"), IDS), scores_of(model, IDS))


@pytest.mark.parametrize("layout", ["hf", "megatron"])
def test_transformers_classes_get_the_head_under_their_own_name(layout, tmp_path):
    plain, told = tmp_path / "plain", tmp_path / "told.json"
    scores = scores_of(saved("SequenceClassification", plain, num_labels=1), IDS)
    changes = {"score.weight": None, "value_head.weight": read_tensors(plain)["score.weight"]}
    keys = {"architectures": ["CriticModel"], "value_head_prefix": "value_head"}
    source = converted(variant(plain, tmp_path / "sky", changes, **keys), tmp_path / "in", layout)
    told.write_text(json.dumps({"architectures": ["Qwen3ForTokenClassification"]}))
    out = converted(source, tmp_path / "out", "hf", config=told)
    assert_close(scores_of(load_by_its_class(out), IDS), scores)


def test_a_value_head_is_not_lost_in_silence(base, value_head, tmp_path):
    marked = variant(base, tmp_path / "marked", {}, has_value_head=True)
    assert any("no value head" in note for note in reloom.open(marked).notes)
    root = converted(base, tmp_path / "weights", "megatron-bridge")
    torch.save(value_head, file := root / "value_head.pt")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(reloom.Error, match=r"value_head\.pt is damaged"):
        reloom.open(root)
    state = {f"backbone.{k}": v for k, v in read_tensors(base).items()}
    dcp.save({"model": state | {"rank.weight": torch.ones(1, 32)}}, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(reloom.Error, match=r"unknown tensor rank\.weight"):
        reloom.open(tmp_path / "dcp", config=base)


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_a_carried_model_keeps_the_file_of_its_value_head(kind, base, value_head, tmp_path):
    source = variant(base, tmp_path / "source", {}, model_type="other")
    (torch.save if kind == "bin" else save_file)(value_head, source / f"value_head.{kind}")
    out = converted(source, tmp_path / "out", "hf")
    assert_same_bits(load_file(out / "value_head.safetensors"), value_head)
    assert_same_bits(load_file(out / "model.safetensors"), base)
    assert reloom.verify(source, out).same


def test_a_carried_critic_agrees_with_the_config_of_its_base(base, tmp_path):
    edit_config(base, model_type="other")
    head = {"lm_head.weight": None, "score.weight": Draw(3).matrix(1, 32)}
    keys = {"id2label": {"0": "value"}, "label2id": {"value": 0}, "summary_dropout_prob": 0.0}
    source = variant(base, tmp_path / "source", head, **keys)
    out = converted(source, tmp_path / "out", "hf", config=base)
    assert_same_bits(out, source)
    assert read_config(out)["id2label"] == keys["id2label"]


def test_a_head_of_two_layers_is_carried_from_inside_a_wrapper(base, tmp_path):
    tensors = read_tensors(base) | {f"score.{n}.weight": Draw(n).matrix(1, 32) for n in (0, 2)}
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    source = write_folder(tmp_path / "source", wrapped, read_config(base))
    assert_same_bits(converted(source, tmp_path / "out", "hf"), tensors)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_carried_critic_is_checked_against_its_base(prefix, base, tmp_path):
    edit_config(base, model_type="other")
    tensors = {k: v for k, v in read_tensors(base).items() if k != "lm_head.weight"}
    tensors["score.weight"] = Draw(3).matrix(1, 32)
    state, file = {prefix + k: v for k, v in tensors.items()}, tmp_path / "critic.pt"
    torch.save(state, file)
    assert_same_bits(converted(file, tmp_path / "out", "hf", config=base), tensors)
    del state[f"{prefix}model.layers.1.mlp.up_proj.weight"]
    torch.save(state, file)
    with pytest.raises(reloom.Error, match=r"lacks model\.layers\.1\.mlp\.up_proj"):
        reloom.open(file, config=base)
