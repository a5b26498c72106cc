"""The keys, spellings and refusals that only Gemma 3, Gemma 4 and MiMo-V2-Flash have."""

import shutil

import pytest
import torch
from transformers import AutoConfig

import reloom
from judges.families.gemma import FULL, SLIDING, with_unused_keys
from judges.family_models import Draw, load, logits_of, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors
from test_family_keys import ABSENT, built, converted, edited, ids  # noqa: F401

# ruff: noqa: F811

LINEAR = {"rope_type": "linear", "factor": 4.0}
MAKERS_ALONE = dict.fromkeys(
    ["layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps", "sliding_window"], ABSENT
)

USE_HEAD = "vision_use_head"


def rope(full, sliding=None):
    plain = {"rope_type": "default", "rope_theta": 300.0}
    return {"rope_parameters": {FULL: plain | full, SLIDING: plain | (sliding or {})}}


@pytest.mark.parametrize(
    "name,changes",
    [
        ("gemma3-text", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("gemma3-text", {"hidden_activation": "gelu_new", "sliding_window_pattern": ABSENT}),
        ("gemma4-text-moe", {"layer_types": [SLIDING, FULL, SLIDING, SLIDING]}),
        ("gemma4-text-moe", {"moe_intermediate_size": ABSENT, "expert_intermediate_size": 20}),
        ("mimo-v2-flash-makers", MAKERS_ALONE),
        (
            "mimo-v2-flash-makers",
            {
                "rope_theta": ABSENT,
                "rope_parameters": {"rope_type": "default", "rope_theta": 20000},
            },
        ),
    ],
    ids=ids,
)
def test_other_spellings_of_one_model(built, edited, tmp_path, name, changes):
    source, expected = edited(name, changes), built(name)
    assert reloom.verify(source, expected.folder).findings == []
    out = converted(source, tmp_path / "out")
    expected.assert_logits(logits_of(load(out), expected.input_ids))


@pytest.mark.parametrize(
    "name,changes",
    [
        ("gemma3-text", {"use_bidirectional_attention": True}),
        ("gemma3-text", {"hidden_activation": "gelu"}),
        ("gemma3-text", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("gemma4-text-moe", {"use_bidirectional_attention": "all"}),
        ("mimo-v2-flash", {"swa_rope_theta": 77}),
        ("mimo-v2-flash", {"hybrid_layer_pattern": [0, 0, 1, 1]}),
    ],
    ids=ids,
)
def test_unknown_maths_is_kept_and_never_computed(edited, tmp_path, name, changes):
    source, [key] = edited(name, changes), changes
    assert read_config(converted(source, tmp_path / "out"))[key] == changes[key]
    with pytest.raises(reloom.Error, match=key):
        reloom.open(source).logits([[3, 4]])
    with pytest.raises(reloom.Error, match=key):
        converted(source, tmp_path / "megatron", "megatron-bridge")


@pytest.mark.parametrize(
    "name,changes,naming",
    [
        ("gemma3-text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3-text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3-text", {"rms_norm_eps": 1e-4}, "rms_norm_eps"),
        ("gemma3-text", {"rope_scaling": LINEAR | {"rope_type": "yarn"}}, "yarn"),
        ("gemma3-text", {"rope_scaling": None} | rope({}, LINEAR), "sliding layers' RoPE"),
        ("gemma4-text-moe", rope(LINEAR), "linear"),
        (
            "mimo-v2-flash",
            {"rope_theta": 300, "partial_rotary_factor": ABSENT}
            | rope({"partial_rotary_factor": 0.5}),
            "own partial_rotary_factor",
        ),
    ],
    ids=ids,
)
def test_what_megatron_bridge_would_ignore(edited, tmp_path, name, changes, naming):
    with pytest.raises(reloom.Error, match=f"would ignore .*{naming}"):
        converted(edited(name, changes), tmp_path / "out", "megatron-bridge")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name,changes",
    [
        ("gemma3-text", {"architectures": ["Gemma3TextModel"]}),
        ("gemma4-text-moe", {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 8}}}),
        ("mimo-v2-flash", {"add_full_attention_sink_bias": True}),
        ("mimo-v2-flash", {"swa_head_dim": 8}),
    ],
    ids=ids,
)
def test_what_no_module_describes_is_carried(edited, name, changes):
    assert reloom.open(edited(name, changes)).describe()["carried"]


@pytest.mark.parametrize(
    "field,value",
    [
        ("softmax_scale", 0.5),
        ("activation_func_clamp_value", 7.0),
        ("seq_len_interpolation_factor", 2),
    ],
)
def test_a_trainers_other_maths_is_refused(built, tmp_path, field, value):
    root = converted(built("gemma4-text-moe").folder, tmp_path / "out", "megatron-bridge")
    file = root / "iter_0000000/run_config.yaml"
    file.write_text(file.read_text().replace("\nmodel:\n", f"\nmodel:\n  {field}: {value}\n"))
    with pytest.raises(reloom.Error, match=field):
        reloom.open(root)


def test_unused_keys_are_set_aside(built, run, tmp_path):
    expected = built("gemma4")
    config = read_config(expected.folder)
    tensors = with_unused_keys(read_tensors(expected.folder), config, Draw(1))
    release = write_folder(tmp_path / "release", tensors, config)
    result = run("convert", release, tmp_path / "out", "--to", "hf", "--no-fsync")
    assert "9 tensors are set aside" in result.stdout + result.stderr
    assert_same_bits(tmp_path / "out", expected.folder)
    assert reloom.verify(release, expected.folder).same
    expected.assert_logits(reloom.open(release).logits(expected.input_ids))
    coded = converted(release, tmp_path / "fp8", quant="fp8-block")
    assert not reloom.open(coded).describe().get("carried")


def test_values_beside_keys_that_are_the_values(built, tmp_path):
    """They show that the config is another model's."""
    folder = built("gemma4-text-moe").folder
    tensors, start = read_tensors(folder), "model.layers.1.self_attn."
    tensors[start + "v_proj.weight"] = tensors[start + "k_proj.weight"]
    with pytest.raises(reloom.Error, match=r"unknown tensor .*v_proj"):
        reloom.open(write_folder(tmp_path / "in", tensors, read_config(folder)))


def test_gemma4s_experts_one_by_one(built, tmp_path):
    folder = built("gemma4-text-moe").folder
    tensors = read_tensors(folder)
    for name in [name for name in tensors if ".experts." in name]:
        start, fused = name.rsplit(".", 1)
        parts = ["down"] if fused == "down_proj" else ["gate", "up"]
        for number, expert in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{start}.{number}.{part}_proj.weight"] = matrix
    source = write_folder(tmp_path / "in", tensors, read_config(folder))
    assert_same_bits(converted(source, tmp_path / "out"), folder)


def test_mimos_window_keeps_its_spelling(built, edited, tmp_path):
    """transformers sees one token more than `sliding_window_size`, and engines do not."""
    own = converted(built("mimo-v2-flash").folder, tmp_path / "own")
    assert "sliding_window_size" not in read_config(own)
    source = edited("mimo-v2-flash", {"sliding_window_size": 6, "sliding_window": 6})
    expected = built("mimo-v2-flash")
    expected.assert_logits(reloom.open(source).logits(expected.input_ids))
    root = converted(source, tmp_path / "megatron", "megatron-bridge")
    assert "  window_size: 6\n" in (root / "iter_0000000/run_config.yaml").read_text()
    assert read_config(converted(root, tmp_path / "back"))["sliding_window_size"] == 6


def test_mimos_released_scales_are_carried(built, tmp_path):
    coded = converted(built("mimo-v2-flash").folder, tmp_path / "fp8", quant="fp8-block")
    assert not reloom.open(coded).describe().get("carried")
    tensors, name = read_tensors(coded), "model.layers.0.self_attn.k_proj.weight_scale_inv"
    tensors[name] = torch.cat([tensors[name]] * 2)
    release = write_folder(tmp_path / "release", tensors, read_config(coded))
    assert reloom.open(release).describe()["carried"]
    assert_same_bits(converted(release, tmp_path / "out"), tensors)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_towers_come_back_from_the_base(built, tmp_path, name):
    base = built(name).folder
    config = read_config(base)
    text = {
        "model." + key.split("language_model.")[1].removeprefix("model."): tensor
        for key, tensor in read_tensors(base).items()
        if "language_model." in key
    }
    alone = write_folder(tmp_path / "alone", text, config["text_config"])
    root = converted(alone, tmp_path / "megatron", "megatron-bridge")
    for number, source in enumerate([alone, root]):
        assert_same_bits(converted(source, tmp_path / f"out{number}", config=base), base)


def test_siglips_head_comes_back_from_the_base(built, tmp_path):
    base = built("gemma3-square-with-head").folder
    tensors = {key: t for key, t in read_tensors(base).items() if ".head." not in key}
    trained = write_folder(tmp_path / "trained", tensors, read_config(base))
    assert not read_config(converted(trained, tmp_path / "bare"))["vision_config"][USE_HEAD]
    root = converted(trained, tmp_path / "run", "megatron-bridge")
    shutil.rmtree(root / "iter_0000000/hf")  # As Bridge saves it.
    for number, source in enumerate([trained, root]):
        out = converted(source, tmp_path / f"out{number}", config=base)
        assert_same_bits(out, base)
        assert getattr(AutoConfig.from_pretrained(out).vision_config, USE_HEAD, True)
    # A base that has none lends none.
    assert_same_bits(converted(root, tmp_path / "still", config=trained), trained)


@pytest.mark.parametrize(
    ("name", "key", "setting"),
    [
        ("gemma3", "image_token_index", "image_token_id"),
        ("gemma3", "image_token_id", "image_token_id"),
        ("gemma4", "image_token_id", "image_token_id"),
        ("gemma4", "video_token_id", "video_token_id"),
        ("gemma4", "audio_token_id", "audio_token_id"),
    ],
)
def test_the_tokens_that_a_tower_fills_are_settings(built, edited, tmp_path, name, key, setting):
    source = edited(name, {key: 7})
    [finding] = reloom.verify(source, built(name).folder).findings
    assert setting in str(finding)
    root = converted(source, tmp_path / "run", "megatron-bridge")
    shutil.rmtree(root / "iter_0000000/hf")
    back = converted(root, tmp_path / "back")
    assert getattr(AutoConfig.from_pretrained(back), setting) == 7
    with pytest.raises(reloom.Error, match=setting):
        reloom.open(root, config=built(name).folder)


@pytest.mark.parametrize("name", ["gemma3-text", "gemma4-text-moe", "mimo-v2-flash"])
def test_attention_that_is_not_causal_is_a_finding(built, edited, name):
    [finding] = reloom.verify(edited(name, {"is_causal": False}), built(name).folder).findings
    assert "is_causal" in str(finding)
