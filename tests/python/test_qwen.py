"""The spellings and refusals that only Qwen's newer families have."""

import copy
import dataclasses
import functools
import json
import shutil

import pytest
import torch

import reloom
from judges import family_models
from judges.families import qwen
from judges.tensors import assert_same_bits, read_config, read_tensors
from test_every_family import assert_reloom_agrees, assert_transformers_agrees, converted
from test_family_keys import rewrite_run

CASES = {case.name: case for case in qwen.CASES}
SHARE = "partial_rotary_factor"
EXPERTS = "model.language_model.layers.0.mlp.experts."


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(
        lambda name: family_models.build(CASES[name], tmp_path_factory.mktemp("qwen"))
    )


@pytest.fixture
def edited(tmp_path_factory):
    """A copy with other tensors, or with keys of its config changed. None removes a key."""

    def merge(config, changes):
        for key, value in changes.items():
            if value is None:
                config.pop(key, None)
            elif isinstance(value, dict):
                merge(config.setdefault(key, {}), value)
            else:
                config[key] = value
        return config

    def edited(folder, tensors=None, **changes):
        config = merge(read_config(folder), changes)
        home = tmp_path_factory.mktemp("edited") / "model"
        return family_models.write_folder(home, tensors or read_tensors(folder), config)

    return edited


def test_fused_mtp_experts_stay_fused(built, edited, tmp_path):
    """Qwen3.6 has them so, and Qwen3.5 one by one."""
    model = built("qwen3.5-moe")
    tensors = read_tensors(model.folder)
    qwen.fuse_experts(tensors, "mtp.")
    fused = edited(model.folder, tensors)
    assert reloom.verify(fused, model.folder).same
    assert_same_bits(converted(fused, tmp_path / "copy", "hf"), fused)
    assert_same_bits(converted(model.saved, tmp_path / "restored", "hf", config=fused), fused)

    root = converted(fused, tmp_path / "megatron", "megatron-bridge")
    back = converted(root, tmp_path / "back", "hf")
    assert_same_bits(back, fused)
    assert "mtp_fused_experts" not in read_config(back)["text_config"]
    shutil.rmtree(root / "iter_0000000/hf")
    assert_same_bits(converted(root, tmp_path / "told", "hf", config=fused), fused)


def test_qwen3_nexts_mtp_needs_no_count(built, edited, tmp_path):
    model = built("qwen3-next")
    release = edited(model.folder, num_nextn_predict_layers=None)
    assert reloom.verify(model.saved).same
    assert_same_bits(converted(release, tmp_path / "copy", "hf"), release)
    assert_same_bits(converted(model.saved, tmp_path / "restored", "hf", config=release), release)


def test_prefixes_that_transformers_nested_by_mistake(built, edited, tmp_path):
    folder = built("qwen3.5-moe").folder
    tensors = {
        name.replace("language_model.", "language_model." * 3).replace(
            ".visual", ".language_model.visual"
        ): tensor
        for name, tensor in read_tensors(folder).items()
    }
    assert_same_bits(converted(edited(folder, tensors), tmp_path / "out", "hf"), folder)


def test_the_shifted_norm_returns_in_its_own_dtype(built, edited, tmp_path):
    """Qwen3.5's releases hold it and A_log in f32, here with values that bf16 could hold."""
    folder = built("qwen3.5-moe").folder
    wide = ("A_log", "linear_attn.norm.weight")
    tensors = {
        name: tensor.bfloat16().float() if name.endswith(wide) else tensor.bfloat16()
        for name, tensor in read_tensors(folder).items()
    }
    root = converted(edited(folder, tensors), tmp_path / "megatron", "megatron")
    assert_same_bits(converted(root, tmp_path / "back", "hf"), tensors)


def test_a_shifted_norm_that_bf16_cannot_hold_is_not_rounded(built, edited, tmp_path):
    folder = built("qwen3-next").folder
    tensors = {
        name: tensor if name.endswith("linear_attn.norm.weight") else tensor.bfloat16()
        for name, tensor in read_tensors(folder).items()
    }
    root = converted(edited(folder, tensors), tmp_path / "megatron", "megatron")
    assert_same_bits(converted(root, tmp_path / "back", "hf"), tensors)


@pytest.mark.parametrize("width", [20, 24, 48], ids=["oblong", "square-gate-up", "square-down"])
def test_qwen3_vls_experts_in_either_orientation(edited, tmp_path, width):
    case = CASES["qwen3-vl-moe"]
    config = copy.deepcopy(case.config)
    config["text_config"] |= {"moe_intermediate_size": width, "num_hidden_layers": 2}
    model = family_models.build(dataclasses.replace(case, config=config), tmp_path)
    assert reloom.verify(model.folder, model.saved).same
    assert_reloom_agrees(model.folder, model)
    # transformers 5 would not turn a square tensor of the released form.
    assert_transformers_agrees(converted(model.folder, tmp_path / "out", "hf"), model)
    assert_same_bits(dict(reloom.open(model.saved).tensors("vllm")), model.folder)


def test_experts_of_mixed_orientations_are_refused(built, edited):
    folder = built("qwen3-vl-moe").folder
    tensors = read_tensors(folder)
    tensors[EXPERTS + "down_proj"] = tensors[EXPERTS + "down_proj"].transpose(1, 2)
    with pytest.raises(reloom.Error, match=r"down_proj.* has shape"):
        reloom.open(edited(folder, tensors))


def test_qwen3_vls_transposed_fp8_experts(built, edited, tmp_path):
    folder = built("qwen3-vl-moe").folder
    coded, decoded = read_tensors(folder), read_tensors(folder)
    draw = family_models.Draw(0)
    for name in [name for name in coded if ".experts." in name]:
        experts, rows, columns = coded[name].shape
        scales = draw.vector(experts, rows // 4, columns // 4, around=1)
        coded[name] = coded[name].to(torch.float8_e4m3fn)
        coded[name + "_scale_inv"] = scales
        decoded[name] = coded[name].float() * scales.repeat_interleave(4, 1).repeat_interleave(4, 2)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 4]}
    release = edited(folder, coded, quantization_config=settings)
    assert_same_bits(converted(release, tmp_path / "kept", "hf"), coded)
    assert_same_bits(converted(release, tmp_path / "plain", "hf", dtype="f32"), decoded)


@pytest.mark.parametrize("interval", [None, 2])
def test_layer_types_follow_from_the_interval(built, edited, interval):
    model = built("qwen3-next")
    source = edited(model.folder, layer_types=None, full_attention_interval=interval)
    if interval:
        assert_reloom_agrees(source, model)
        return
    with pytest.raises(reloom.Error, match=r"layers\.1\.linear_attn"):
        reloom.open(source)


def test_lists_of_whole_numbers_with_a_point(built, edited):
    folder = built("qwen3-vl-moe").folder
    source = edited(
        folder,
        text_config={"rope_parameters": {"mrope_section": [4.0, 3.0, 1.0]}},
        vision_config={"deepstack_visual_indexes": [0.0, 2.0]},
    )
    assert reloom.verify(source, folder).same


def test_the_share_among_the_rope_settings_wins(built, edited, tmp_path):
    """transformers 5.18 and 5.19 save their default beside it."""
    model = built("qwen3.5-moe")
    rope = read_config(model.folder)["text_config"]["rope_parameters"]
    assert rope[SHARE] != 0.25
    stale = edited(model.folder, text_config={SHARE: 0.25})
    model.assert_logits(family_models.logits_of(family_models.load(stale), model.input_ids))
    assert reloom.verify(stale, model.folder).same
    written = read_config(converted(stale, tmp_path / "out", "hf"))["text_config"]
    assert written[SHARE] == written["rope_parameters"][SHARE] == rope[SHARE]


@pytest.mark.parametrize(("key", "value"), [(SHARE, 0.25), ("rope_theta", 123.0)])
def test_a_supplied_key_is_not_hidden_by_the_rope_settings(built, tmp_path, key, value):
    folder, changes = built("qwen3.5-moe").folder, tmp_path / "changes.json"
    changes.write_text(json.dumps({"text_config": {key: value}}))
    with pytest.raises(reloom.Error, match=f"{key}.*--prefer"):
        reloom.open(folder, config=changes)
    config = reloom.open(folder, config=changes, prefer="config").config
    assert config["text_config"]["rope_parameters"][key] == value


def test_only_the_outer_key_ties_the_head(built, edited):
    model = built("qwen3.5-moe")
    source = edited(model.saved, text_config={"tie_word_embeddings": True})
    assert_transformers_agrees(source, model)
    assert_reloom_agrees(source, model)


@pytest.mark.parametrize(
    ("changes", "setting", "refused"),
    [
        (
            {"text_config": {"rope_parameters": {"mrope_section": [2, 2, 2]}}},
            "mrope_section",
            False,
        ),
        (
            {"text_config": {"rope_parameters": {"mrope_interleaved": False}}},
            "mrope_interleaved",
            True,
        ),
        ({"text_config": {"norm_topk_prob": False}}, "norm_topk_prob", True),
        ({"text_config": {"output_gate_type": "sigmoid"}}, "output_gate_type", True),
        ({"text_config": {"is_causal": False}}, "is_causal", True),
        ({"vision_config": {"num_heads": 4}}, "num_heads", False),
        ({"vision_config": {"hidden_act": "gelu"}}, "hidden_act", True),
        ({"vision_config": {"rope_parameters": {"rope_theta": 500.0}}}, "rope_theta", True),
        ({"image_token_id": 7}, "image_token_id", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_no_shape_shows(built, edited, tmp_path, changes, setting, refused):
    folder = built("qwen3.5-moe").folder
    source = edited(folder, **changes)
    [finding] = reloom.verify(source, folder).findings
    assert setting in str(finding)
    if refused:
        with pytest.raises(reloom.Error, match=setting):
            converted(source, tmp_path / "out", "megatron-bridge")
        return
    root = converted(source, tmp_path / "out", "megatron-bridge")
    shutil.rmtree(root / "iter_0000000/hf")
    assert reloom.verify(root, source).same
    with pytest.raises(reloom.Error, match=setting):
        reloom.open(root, config=folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["Qwen3_5MoeForQuestionAnswering"]},
        {"vision_config": None},
        {"text_config": {"attn_output_gate": False}},
        {"text_config": {"mtp_num_hidden_layers": 2}},
        {"text_config": {"shared_expert_intermediate_size": 0}},
        {"text_config": {"num_experts": 0}},
    ],
    ids=["other-head", "no-tower", "no-gate", "deeper-mtp", "no-shared-expert", "no-experts"],
)
def test_other_forms_are_carried(built, edited, changes):
    assert reloom.open(edited(built("qwen3.5-moe").folder, **changes)).describe()["carried"]


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3-vl-moe", "qwen2-moe"])
def test_the_width_of_no_layer_may_be_left_out(run, edited, tmp_path, name):
    folder = tmp_path / "model"
    run("sample", folder, "--model", f"tiny-{name}", "--no-fsync")
    absent = {"intermediate_size": None}
    source = edited(folder, **({"text_config": absent} if "vl" in name else absent))
    assert reloom.verify(source, folder).findings == []


def test_scaling_that_bridges_multimodal_rope_ignores_is_not_read(built, tmp_path):
    folder = built("qwen3-vl-moe").folder
    root = converted(folder, tmp_path / "run", "megatron-bridge")
    rewrite_run(root, r"\n  rope_scaling: false", "\n  rope_scaling: true")
    assert reloom.verify(root, folder).findings == []


def test_a_sample_of_fewer_layers(run, tmp_path):
    run("sample", tmp_path / "out", "--model", "tiny-qwen3.5-moe", "--layers", "5", "--no-fsync")
    config = read_config(tmp_path / "out")["text_config"]
    assert (len(config["layer_types"]), config["mtp_num_hidden_layers"]) == (5, 0)
