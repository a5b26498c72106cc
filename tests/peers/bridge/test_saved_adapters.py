"""Adapters that real Megatron-Bridge applied and saved, judged by the logits that it computes."""

import bridge_adapters as adapters  # isort: skip

import bridge_models as bridge
import peft
import pytest
import torch
from megatron.bridge.peft.canonical_lora import CanonicalLoRA
from megatron.bridge.peft.dora import DoRA
from megatron.bridge.peft.lora import LoRA

import reloom
from judges import family_models

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

COLUMNS = {"target_modules": ["linear_qkv", "linear_fc1"]}
EVERYTHING = {"target_modules": adapters.USUAL_LAYERS + adapters.OTHER_LAYERS}
SEQUENTIAL = {"moe_grouped_gemm": False}
OVERLAP = {"moe_shared_expert_overlap": True, "moe_token_dispatcher_type": "alltoall"}
# The class, its options and the model's.
FORMS = {
    "lora": (LoRA, EVERYTHING, {}),
    "columns": (LoRA, COLUMNS, {}),
    "head": (LoRA, {"target_modules": ["output_layer", "router"]}, {}),
    "each-expert": (LoRA, {"share_expert_adapters": False, "normalize_moe_lora": True}, {}),
    "shared-outer": (LoRA, {"experts_shared_outer_loras": True}, {}),
    "no-expert-axis": (LoRA, {}, {"prepare": adapters.save_without_expert_axis}),
    "sequential": (LoRA, {}, SEQUENTIAL),
    "overlap": (LoRA, {}, OVERLAP),
    "canonical": (CanonicalLoRA, {}, {}),
    "canonical-sequential": (CanonicalLoRA, {}, SEQUENTIAL),
    "dora": (DoRA, {}, {}),
    "dora-columns": (DoRA, COLUMNS, {}),
}
RUNS = [
    *(("qwen3-moe", "lora", each) for each in ("1", "tp2-ep2", "pp2", "tp2-etp2")),
    ("qwen3-moe", "head", "ep2"),
    ("qwen3-moe", "shared-outer", "1"),
    ("qwen3-moe", "no-expert-axis", "1"),
    ("qwen3-moe", "sequential", "tp2-etp2"),
    ("qwen3-moe", "canonical-sequential", "tp2-ep2"),
    ("qwen2", "canonical", "tp2"),
    ("qwen3", "dora", "1"),
    ("qwen3", "dora-columns", "tp2"),
    ("qwen3-yarn-magnitude", "head", "1"),  # It is tied.
    ("qwen3-next", "lora", "tp2-ep2"),
    ("qwen3.5-moe", "lora", "tp2-ep2"),
    ("qwen3-vl", "lora", "tp2"),
    ("gpt-oss-square", "lora", "tp2-ep2"),
    ("gpt-oss-square", "each-expert", "tp2-ep2"),
    ("deepseek-v3", "lora", "tp2-ep2"),
    ("deepseek-v4-square", "lora", "1"),
    ("glm-4.5", "each-expert", "tp2-etp2"),
    ("glm-4.5", "overlap", "tp2"),
    ("glm-5", "lora", "pp2"),
    ("gemma3", "columns", "tp2"),
    ("gemma4-moe", "columns", "1"),
    ("gemma4-text-sharing", "lora", "1"),
    ("mimo-v2-flash", "lora", "tp2-ep2"),
    ("minimax-m2", "lora", "tp2-ep2"),
    ("nemotron-h", "lora", "tp2-ep2"),
]


def train(built, form, ranks, root):
    kind, options, settings = FORMS[form]
    made = kind(dim=4, alpha=12, **options)
    return adapters.train(built, bridge.parallel_of(ranks), made, root, **settings)


def assert_computes(model, built, logits):
    found = family_models.logits_of(model.eval(), built.input_ids)
    torch.testing.assert_close(found, logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name,form,ranks", RUNS)
def test_merged_and_converted_compute_what_was_trained(build, name, form, ranks, tmp_path):
    built, run = build(name), tmp_path / "run"
    logits = train(built, form, ranks, run)
    assert (logits - built.logits).abs().max() > 0.1

    reloom.convert(built.folder, tmp_path / "merged", "hf", lora=run, fsync=False)
    assert_computes(family_models.load(tmp_path / "merged"), built, logits)
    if name == "nemotron-h":
        with pytest.raises(reloom.Error, match="Mamba's out_proj"):
            reloom.convert(run, tmp_path / "peft", "peft", config=built.folder)
        return
    reloom.convert(run, tmp_path / "peft", "peft", config=built.folder, fsync=False)
    base = family_models.load(built.folder)
    assert_computes(peft.PeftModel.from_pretrained(base, tmp_path / "peft"), built, logits)


@pytest.mark.parametrize(
    "name,form,ranks",
    [
        ("qwen3-moe", "lora", "tp2-ep2-pp2"),
        ("qwen3-moe", "canonical-sequential", "tp2-etp2"),
        ("qwen3-next", "lora", "tp2-ep2"),
        ("gpt-oss-square", "each-expert", "ep2"),
    ],
)
def test_skyrls_rank_files(build, name, form, ranks, tmp_path):
    built, saved = build(name), tmp_path / "skyrl"
    logits = train(built, form, ranks, tmp_path / "run")
    with pytest.raises(reloom.Error, match="holds an adapter"):
        reloom.open(saved)
    with pytest.raises(reloom.Error, match="depends on its alpha"):
        reloom.open(built.folder, lora=saved)
    stated = "{peft: {alpha: 12}, model: {moe_shared_expert_overlap: false}}"
    (saved / "run_config.yaml").write_text(stated)
    reloom.convert(built.folder, tmp_path / "merged", "hf", lora=saved, fsync=False)
    assert_computes(family_models.load(tmp_path / "merged"), built, logits)
    max(saved.glob("adapter_*")).unlink()
    with pytest.raises(reloom.Error, match="others are missing"):
        reloom.open(built.folder, lora=saved)


@pytest.mark.parametrize(
    "name,form,ranks,cause",
    [("gemma3-text", "lora", "1", "after the norm"), ("qwen3", "dora", "tp2", "first rank's")],
)
def test_what_no_weights_compute_is_refused(build, name, form, ranks, cause, tmp_path):
    train(build(name), form, ranks, tmp_path / "run")
    with pytest.raises(reloom.Error, match=cause):
        reloom.open(build(name).folder, lora=tmp_path / "run")
