"""What only the descendants of DeepSeek-V3 have: tables, long groups and two sets of keys."""

import dataclasses
import functools
import shutil

import pytest
import torch

import reloom
from judges import family_models
from judges.families.latent import CASES
from judges.family_models import load, logits_of, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors

TABLE = "layers.1.ffn.gate.tid2eid"
FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "group_size": 32, "strategy": "group", "type": "int"},
        }
    },
}


def case_named(name):
    return next(case for case in CASES if case.name == name)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return functools.cache(
        lambda name: family_models.build(case_named(name), tmp_path_factory.mktemp(name))
    )


@pytest.fixture
def edited(build, tmp_path):
    """A case's release with these tensors and keys. A key of ... is left out."""

    def edit(name, tensors=None, **keys):
        source = build(name).folder
        config = {k: v for k, v in (read_config(source) | keys).items() if v is not ...}
        folder = tmp_path / f"edit{len(list(tmp_path.iterdir()))}"
        return write_folder(folder, read_tensors(source) | (tensors or {}), config)

    return edit


def converted(source, folder, layout="hf", **options):
    reloom.convert(source, folder, layout, fsync=False, **options)
    return folder


def causes(verdict):
    return {(finding.parameter, finding.cause) for finding in verdict.findings}


def test_a_table_is_the_same_in_either_width(build, edited, tmp_path):
    source = build("deepseek-v4").folder
    narrow = edited("deepseek-v4", {TABLE: read_tensors(source)[TABLE].int()})
    assert reloom.verify(narrow, source).findings == []
    assert reloom.open(narrow).fingerprint() == reloom.open(source).fingerprint()
    assert_same_bits(converted(narrow, tmp_path / "out"), source)


def test_a_table_that_was_cast_is_refused(build, edited, tmp_path):
    table = read_tensors(build("deepseek-v4").folder)[TABLE]
    for wrong, message in [(table.bfloat16(), "must be i32 or i64"), (table + 0.5, "no index")]:
        with pytest.raises(reloom.Error, match=f"{TABLE} .*{message}"):
            converted(edited("deepseek-v4", {TABLE: wrong}), tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_logits_excuse_no_change_to_a_table(build, edited):
    source = build("deepseek-v4").folder
    table = read_tensors(source)[TABLE].clone()
    table[-1] = table[-1].flip(0)  # The same experts, so the same logits.
    other = edited("deepseek-v4", {TABLE: table})
    verdict = reloom.verify(other, source, logits=True)
    assert not verdict.same
    assert causes(verdict) == {("layers.1.router.table", "unrelated")}
    assert reloom.open(other).fingerprint() != reloom.open(source).fingerprint()


def test_a_table_may_name_an_expert_twice_but_none_that_is_absent(build, edited):
    built = build("deepseek-v4")
    table = read_tensors(built.folder)[TABLE].clone()
    table[:, 1] = table[:, 0]
    twice = edited("deepseek-v4", {TABLE: table})
    expected = family_models.expected_of(load(twice))
    expected.assert_logits(reloom.open(twice).logits(expected.input_ids))
    table[7, 2] = 8
    stray = edited("deepseek-v4", {TABLE: table})
    assert causes(reloom.verify(stray)) == {("layers.1.router.table", "out_of_range")}
    with pytest.raises(reloom.Error, match="token 7 expert 8"):
        reloom.open(stray).logits(torch.tensor([[7]]))


def test_groups_of_128_tokens_are_seen(edited):
    folder = edited("deepseek-v4", index_topk=70)
    input_ids = torch.randint(160, (1, 260), generator=torch.Generator().manual_seed(0))
    expected = family_models.Expected(input_ids, logits_of(load(folder), input_ids), 1e-4)
    expected.assert_logits(reloom.open(folder).logits(input_ids))


@pytest.mark.parametrize("name", ["glm-5", "deepseek-v4"])
def test_an_indexer_breaks_ties_as_torch_does(name, tmp_path):
    case = case_named(name)
    draw = family_models.Draw(0)
    few = dataclasses.replace(case, config=case.config | {"index_n_heads": 1})
    family_models.random_model(few, draw).save_pretrained(tmp_path)
    input_ids = torch.randint(160, (2, 30), generator=draw.generator)
    expected = family_models.Expected(input_ids, logits_of(load(tmp_path), input_ids), 1e-4)
    expected.assert_logits(reloom.open(tmp_path).logits(input_ids))


def test_yarn_scales_only_in_the_nested_spelling(build, edited, tmp_path):
    built = build("deepseek-v4")
    nested = read_config(built.saved)["rope_parameters"]
    del nested["compress"]["attention_factor"]
    scaled = edited("deepseek-v4", rope_scaling=..., rope_parameters=nested)
    expected = family_models.expected_of(load(scaled))
    expected.assert_logits(reloom.open(scaled).logits(expected.input_ids))
    expected.assert_logits(logits_of(load(converted(scaled, tmp_path / "out")), expected.input_ids))
    assert not reloom.verify(scaled, built.folder).same
    with pytest.raises(reloom.Error, match="attention_factor"):
        converted(scaled, tmp_path / "megatron", "megatron")


def test_engines_find_their_keys_in_what_transformers_saved(build, tmp_path):
    v4 = read_config(converted(build("deepseek-v4").saved, tmp_path / "v4"))
    assert (v4["compress_ratios"], v4["num_hash_layers"]) == ([0, 4, 128, 4], 2)
    glm = read_config(converted(build("glm-5-irregular").saved, tmp_path / "glm"))
    assert (glm["index_topk_pattern"], glm["indexer_rope_interleave"]) == ("FSFFS", True)
    kimi = read_config(converted(build("kimi-k2.5").saved, tmp_path / "kimi"))
    assert kimi["architectures"] == ["KimiK25ForConditionalGeneration"]
    tower = kimi["vision_config"]
    assert (tower["vt_hidden_size"], tower["init_pos_emb_width"]) == (24, 5)
    assert (tower["mm_hidden_size"], tower["text_hidden_size"]) == (24, 48)


def test_kimis_own_keys_describe_its_tower(build, edited, tmp_path):
    built = build("kimi-k2.5")
    tower = {
        "vt_hidden_size": 24,
        "vt_intermediate_size": 40,
        "vt_num_hidden_layers": 2,
        "vt_num_attention_heads": 3,
        "patch_size": 2,
        "init_pos_emb_height": 3,
        "init_pos_emb_width": 5,
        "init_pos_emb_time": 2,
        "merge_kernel_size": [1, 3],
        "projector_ln_eps": 1e-4,
    }
    outer = {"projection_hidden_size": ..., "projection_layer_norm_eps": ...}
    own = edited("kimi-k2.5", vision_config=tower, **outer)
    assert reloom.verify(own, built.in_memory).findings == []
    assert_same_bits(
        load(converted(own, tmp_path / "out")).state_dict(), load(built.saved).state_dict()
    )
    with pytest.raises(reloom.Error, match="'vt_hidden_size' is 24 but 'hidden_size' is 32"):
        reloom.open(edited("kimi-k2.5", vision_config=tower | {"hidden_size": 32}))


@pytest.mark.parametrize("name", ["kimi-k2.5", "deepseek-v4"])
def test_a_model_that_transformers_renames_is_given_its_names(build, name):
    built = build(name)
    tensors = dict(reloom.open(built.folder).tensors("transformers"))
    assert_same_bits(tensors, load(built.saved).state_dict())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm-5", "indexer_rope_interleave", False),
        ("glm-5", "rope_interleave", False),
        ("deepseek-v3.2", "indexer_rope_interleave", True),
        ("deepseek-v3.2", "index_topk_pattern", "FSFS"),
        ("deepseek-v4", "norm_topk_prob", False),
        ("deepseek-v4", "scoring_func", "softmax"),
    ],
)
def test_a_key_that_only_engines_obey_is_kept_and_not_computed(edited, tmp_path, name, key, value):
    source = edited(name, **{key: value})
    assert read_config(converted(source, tmp_path / "out"))[key] == value
    with pytest.raises(reloom.Error, match=key):
        reloom.open(source).logits(torch.tensor([[1]]))
    with pytest.raises(reloom.Error, match=key):
        converted(source, tmp_path / "megatron", "megatron")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hc_eps": 1e-4}, "hc_eps"),
        ({"rms_norm_eps": 1e-5}, "hc_eps"),
        ({"qk_rope_head_dim": 16, "head_dim": 16}, "rotates all"),
    ],
)
def test_megatron_is_refused_what_it_would_ignore(run, build, tmp_path, keys, message):
    config = read_config(build("deepseek-v4").folder) | keys
    run(
        "sample",
        tmp_path / "in",
        "--model",
        write_folder(tmp_path / "config", {}, config),
        "--no-fsync",
    )
    with pytest.raises(reloom.Error, match=message):
        converted(tmp_path / "in", tmp_path / "out", "megatron-bridge")


def quantized_v4(build, edited):
    weight = read_tensors(build("deepseek-v4").folder)["layers.0.attn.wkv.weight"]
    planes = {
        "layers.0.attn.wkv.weight": weight.to(torch.float8_e4m3fn),
        "layers.0.attn.wkv.scale": torch.ones(1, 1).to(torch.float8_e8m0fnu),
    }
    return edited("deepseek-v4", planes, quantization_config=FP8, expert_dtype="fp4")


def quantized_kimi(build, edited):
    rotated = INT4 | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}
    text = read_config(build("kimi-k2.5").folder)["text_config"] | {"quantization_config": rotated}
    packed = "language_model.model.layers.1.mlp.experts.0.up_proj.weight_packed"
    return edited("kimi-k2.5", {packed: torch.ones(12, 6, dtype=torch.int32)}, text_config=text)


@pytest.mark.parametrize(
    ("name", "quantized"), [("deepseek-v4", quantized_v4), ("kimi-k2.5", quantized_kimi)]
)
def test_a_quantized_release_is_copied_and_still_describes_a_run(
    build, edited, tmp_path, name, quantized
):
    source, release = build(name).folder, quantized(build, edited)
    assert ("carried" in reloom.open(release).describe()) == (name == "kimi-k2.5")
    assert_same_bits(converted(release, tmp_path / "copy"), release)

    root = converted(source, tmp_path / "run", "megatron-bridge")
    shutil.rmtree(root / "iter_0000000/hf")
    out = converted(root, tmp_path / "out", config=release)
    assert_same_bits(out, source)
    assert "quantization_config" not in (out / "config.json").read_text()
    assert "expert_dtype" not in read_config(out)


@pytest.mark.parametrize(
    "keys", [{"vision_n_layers": 2}, {"dspark_target_layer_ids": [1, 2]}, {"mlp_bias": True}]
)
def test_deepseek_v4_with_further_parts_is_carried(edited, keys):
    assert any("lacks" in note for note in reloom.open(edited("deepseek-v4", **keys)).notes)


@pytest.mark.parametrize("name", ["glm-4.7-flash-square", "kimi-k2.5-tied"])
def test_megatron_keeps_the_makers_epsilon(build, tmp_path, name):
    report = reloom.convert(build(name).folder, tmp_path / "out", "megatron-bridge", fsync=False)
    assert "reloom.megatron" not in (tmp_path / "out/iter_0000000/run_config.yaml").read_text()
    assert any("latent norms" in note for note in report.notes)
