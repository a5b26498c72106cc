"""Keys, spellings and Megatron fields that only some families have."""

import functools
import json
import math
import re
import shutil

import pytest
import torch

import reloom
from judges import families, family_models, quantizers
from judges.family_models import load, logits_of, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors

ABSENT = object()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cases = {case.name: case for case in families.all_cases()}
    return functools.cache(
        lambda name: family_models.build(cases[name], tmp_path_factory.mktemp(name))
    )


@pytest.fixture
def edited(built, tmp_path):
    def edit(name, changes):
        folder = shutil.copytree(built(name).folder, tmp_path / "edited")
        config = {k: v for k, v in (read_config(folder) | changes).items() if v is not ABSENT}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return edit


def converted(source, folder, layout="hf", **options):
    reloom.convert(source, folder, layout, fsync=False, **options)
    return folder


def ids(value):
    return "-".join(value) if isinstance(value, dict) else None


LISTED = ["mamba", "moe", "attention", "mlp", "mamba", "moe"]
SAME = [
    ("minimax-m2", {"rotary_dim": ABSENT, "partial_rotary_factor": 0.25}),
    ("minimax-m2", {"rotary_dim": 8, "partial_rotary_factor": 0.25}),
    ("hy3", {"mlp_layer_types": ABSENT}),
    ("hy3", {"first_k_dense_replace": 1}),
    ("hy3", {"moe_intermediate_size": ABSENT}),
    ("nemotron-h", {"hybrid_override_pattern": ABSENT, "layers_block_type": LISTED}),
    ("nemotron-h", {"head_dim": ABSENT, "attention_head_dim": 16}),
    ("nemotron-h", {"n_groups": ABSENT, "mamba_n_groups": 4}),
    ("nemotron-h", {"conv_kernel": ABSENT}),
    ("nemotron-h", {"rope_theta": 5, "n_shared_experts": 3, "expand": 7}),
    *[
        ("nemotron-h", {"time_step_limit": limit})
        for limit in (ABSENT, None, [0, None], [0, 1e30], [0, {"__float__": "Infinity"}])
    ],
]


@pytest.mark.parametrize(("name", "changes"), SAME, ids=ids)
def test_other_spellings_are_the_same_model(built, edited, name, changes):
    assert reloom.verify(edited(name, changes), built(name).folder).findings == []


@pytest.mark.parametrize(("name", "changes"), SAME[:8], ids=ids)
def test_they_are_written_so_that_transformers_reads_them(built, edited, tmp_path, name, changes):
    model = load(converted(edited(name, changes), tmp_path / "out"))
    built(name).assert_logits(logits_of(model, built(name).input_ids))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("minimax-m2", {"rotary_dim": 4, "scoring_func": "sigmoid", "use_routing_bias": True}),
        ("hy3", {"first_k_dense_replace": 2, "expert_hidden_dim": 24, "route_norm": True}),
        ("nemotron-h", {"hybrid_override_pattern": "ME*-ME", "num_hidden_layers": 6}),
    ],
)
def test_keys_that_only_the_engines_read_are_added(built, tmp_path, name, keys):
    assert read_config(converted(built(name).saved, tmp_path / "out")).items() >= keys.items()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *[
            ("granite-moe", key, 0.125)
            for key in ("embedding_multiplier", "attention_multiplier", "residual_multiplier")
        ],
        ("granite-moe", "logits_scaling", 8),
        ("minimax-m2", "scoring_func", "softmax"),
        ("hy3", "route_norm", False),
        ("nemotron-h", "time_step_limit", [0.1, math.inf]),
        ("nemotron-h", "mlp_hidden_act", "relu"),
        ("nemotron-h", "mamba_hidden_act", "gelu"),
        ("nemotron-h", "sliding_window", 4),
    ],
)
def test_other_maths_is_a_finding(built, edited, name, key, value):
    [finding] = reloom.verify(edited(name, {key: value}), built(name).folder).findings
    assert key in str(finding)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("minimax-m2", {"use_qk_norm": False}),
        ("hy3", {"qk_norm": False}),
        ("nemotron-h", {"intermediate_size": [40]}),
        ("nemotron-h", {"attention_bias": True}),
        ("nemotron-h", {"mtp_hybrid_override_pattern": "M-"}),
    ],
    ids=ids,
)
def test_other_parameters_are_carried(edited, name, changes):
    assert reloom.open(edited(name, changes)).describe()["carried"]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"hybrid_override_pattern": "MEG-ME"}, "its letters should be"),
        ({"hybrid_override_pattern": ABSENT}, "hybrid_override_pattern"),
        ({"layers_block_type": LISTED[::-1]}, "also gives them as"),
        ({"time_step_limit": [2, 1]}, "leaves no time step"),
        ({"time_step_limit": 1}, "two numbers"),
        ({"n_groups": 3}, "not a multiple of 'n_groups'"),
    ],
    ids=ids,
)
def test_a_nemotron_that_is_no_model(edited, changes, error):
    with pytest.raises(reloom.Error, match=error):
        reloom.open(edited("nemotron-h", changes))


@pytest.mark.parametrize("layout", ["megatron", "megatron-bridge"])
@pytest.mark.parametrize(
    ("key", "value"), [("layer_norm_epsilon", 1e-3), ("time_step_limit", [0, 0.5])]
)
def test_what_megatrons_mamba_would_ignore_is_refused(edited, tmp_path, layout, key, value):
    with pytest.raises(reloom.Error, match=f"Megatron's Mamba .*{key}"):
        converted(edited("nemotron-h", {key: value}), tmp_path / "out", layout)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("field", "ours", "theirs"),
    [("layernorm_epsilon", "1.0e-05", "0.001"), ("position_embedding_type", "none", "rope")],
)
def test_a_mamba_run_that_no_config_can_state_is_refused(built, tmp_path, field, ours, theirs):
    source = built("nemotron-h").folder
    root = converted(source, tmp_path / "run", "megatron-bridge")
    run_config = root / "iter_0000000/run_config.yaml"
    text = run_config.read_text().replace(f'"{ours}"', ours)
    assert f"{field}: {ours}" in text
    run_config.write_text(text.replace(f"{field}: {ours}", f"{field}: {theirs}"))
    with pytest.raises(reloom.Error, match=field):
        reloom.open(root, config=source, prefer="checkpoint")


def rewrite_run(root, old, new):
    """As a trainer leaves it, with no config of Hugging Face's."""
    for carried in list(root.rglob("hf")):
        shutil.rmtree(carried)
    run_config = root / "iter_0000000/run_config.yaml"
    text, count = re.subn(old, new, run_config.read_text())
    assert count > 0
    run_config.write_text(text)


def test_another_hybrid_is_not_taken_for_nemotron(built, tmp_path):
    root = converted(built("nemotron-h").saved, tmp_path / "run", "megatron-bridge")
    rewrite_run(root, r"ME\*-ME", "GE*EGE")
    with pytest.raises(reloom.Error, match="hybrid") as refusal:
        reloom.open(root)
    assert "nemotron_h" not in str(refusal.value)


def test_an_indexers_rotation_is_not_guessed(built, tmp_path):
    source = built("deepseek-v3.2").saved
    root = converted(source, tmp_path / "run", "megatron-bridge")
    rewrite_run(root, r" *dsa_indexer_rope_interleaved: .*\n", "")
    with pytest.raises(reloom.Error, match="does not state indexer_rope_interleave"):
        reloom.open(root)
    assert reloom.verify(reloom.open(root, config=source), source).findings == []


@pytest.mark.parametrize("field", ["glu_linear_offset", "activation_func_clamp_value"])
def test_a_gated_gelu_that_no_config_can_state_is_refused(built, tmp_path, field):
    source = built("gemma3-text").saved
    root = converted(source, tmp_path / "run", "megatron-bridge")
    rewrite_run(root, r"( +)gated_linear_unit:", rf"\1{field}: 1.0\n\g<0>")
    with pytest.raises(reloom.Error, match=field):
        reloom.open(root, config=source, prefer="checkpoint")


def test_the_rotation_in_kimis_tower_is_a_setting(built, edited, tmp_path):
    source = built("kimi-k2.5").folder
    rope = {"rope_parameters": {"rope_type": "axial", "rope_theta": 500.0}}
    folder = edited("kimi-k2.5", {"vision_config": read_config(source)["vision_config"] | rope})
    [finding] = reloom.verify(converted(folder, tmp_path / "out"), source).findings
    assert "vision_config.rope_parameters.rope_theta" in str(finding)
    with pytest.raises(reloom.Error, match="tower rotates with a base"):
        converted(folder, tmp_path / "run", "megatron-bridge")


def test_half_a_change_to_kimis_tower_says_what_to_do(built, tmp_path):
    source, changes = built("kimi-k2.5").folder, tmp_path / "changes.json"
    changes.write_text(json.dumps({"vision_config": {"num_attention_heads": 1}}))
    with pytest.raises(reloom.Error, match=r"'vt_num_attention_heads' is 3.*set both"):
        reloom.open(source, config=changes, prefer="config")
    both = {"num_attention_heads": 1, "vt_num_attention_heads": 1}
    changes.write_text(json.dumps({"vision_config": both}))
    tower = reloom.open(source, config=changes, prefer="config").config["vision_config"]
    assert tower.items() >= both.items()


def test_nemotron_keeps_its_head_when_told_to_tie_it(built, edited, tmp_path):
    out = converted(edited("nemotron-h", {"tie_word_embeddings": True}), tmp_path / "out")
    assert read_config(out)["tie_word_embeddings"] is False
    assert_same_bits(out, built("nemotron-h").folder)


def test_a_zeroed_norm_is_not_off_by_one(built, tmp_path):
    source = built("nemotron-h").folder
    tensors = read_tensors(source)
    tensors["backbone.layers.0.norm.weight"].zero_()
    broken = write_folder(tmp_path / "broken", tensors, read_config(source))
    assert {finding.cause for finding in reloom.verify(broken, source).findings} == {"all_zero"}
    with pytest.raises(reloom.Error):
        reloom.repair(broken, tmp_path / "out", like=source, fsync=False)


def test_minimax_as_it_is_released_in_fp8(built, tmp_path):
    source, block = built("minimax-m2").folder, (16, 16)
    tensors = quantizers.in_fp8(read_tensors(source), block)
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name], tensors[f"{name}_scale_inv"] = quantizers.encode_fp8(tensors[name], block)
    quantization = {
        "activation_scheme": "dynamic",
        "fmt": "float8_e4m3fn",
        "quant_method": "fp8",
        "weight_block_size": block,
        "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
    }
    config = read_config(source) | {"quantization_config": quantization}
    released = write_folder(tmp_path / "fp8", tensors, config)
    assert_same_bits(converted(released, tmp_path / "kept"), tensors)

    decoded = quantizers.decoded(tensors, block)
    narrow = {
        name: t if "_moe.gate" in name or "_bias" in name else t.bfloat16()
        for name, t in decoded.items()
    }
    root = converted(released, tmp_path / "megatron", "megatron-bridge", dtype="bf16")
    assert_same_bits(converted(root, tmp_path / "back"), narrow)
    plain = load(write_folder(tmp_path / "plain", decoded, read_config(source)))
    expected = family_models.expected_of(plain)
    expected.assert_logits(reloom.open(released).logits(expected.input_ids))


@pytest.mark.parametrize(
    ("spelling", "old", "new"),
    [
        ("saved", "embeddings", "embedding"),
        ("saved", "backbone.", "model."),
        ("in_memory", "model.", "backbone."),
    ],
)
def test_nemotrons_mixed_spellings(built, tmp_path, spelling, old, new):
    source = getattr(built("nemotron-h"), spelling)
    tensors = {name.replace(old, new): tensor for name, tensor in read_tensors(source).items()}
    folder = write_folder(tmp_path / "mixed", tensors, read_config(source))
    assert_same_bits(converted(folder, tmp_path / "out"), built("nemotron-h").saved)


@pytest.mark.parametrize("name", ["hy3", "nemotron-h"])
def test_multi_token_prediction_is_restored_from_the_base(built, tmp_path, name):
    root = converted(built(name).saved, tmp_path / "run", "megatron-bridge")
    assert_same_bits(
        converted(root, tmp_path / "out", config=built(name).folder), built(name).folder
    )


def test_mambas_b_and_c_swapped_are_named_and_mended(built, tmp_path):
    source = built("nemotron-h").folder
    tensors, name = read_tensors(source), "backbone.layers.4.mixer.in_proj.weight"
    zx, b, c, dt = tensors[name].split([160, 24, 24, 8])
    tensors[name] = torch.cat([zx, c, b, dt])
    broken = write_folder(tmp_path / "broken", tensors, read_config(source))
    assert {finding.cause for finding in reloom.verify(broken, source).findings} == {
        "section_order"
    }
    reloom.repair(broken, tmp_path / "out", like=source, fsync=False)
    assert_same_bits(tmp_path / "out", source)


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16], ids=str)
def test_a_router_is_neither_rounded_nor_widened(built, tmp_path, held):
    source = built("nemotron-h").folder
    dtypes = {"e_score_correction_bias": torch.float32, "gate.weight": held}
    tensors = {
        name: tensor.to(
            next((t for end, t in dtypes.items() if name.endswith(end)), torch.bfloat16)
        )
        for name, tensor in read_tensors(source).items()
    }
    folder = write_folder(tmp_path / "bf16", tensors, read_config(source))
    assert_same_bits(converted(folder, tmp_path / "out", dtype="bf16"), tensors)
