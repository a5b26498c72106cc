"""Adapters that real Automodel trained and saved, judged by the logits that it computes."""

import peft
import pytest
import torch
from test_automodel_families import rounded

import reloom
from judges import families, family_models

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

EVERYTHING = {"target_modules": ["*_proj", "*.experts", "*in_proj*", "*_proj_with_mqa"]}
FORMS = {
    "everything": EVERYTHING,
    "scaled": {"target_modules": ["*_proj", "*.experts"], "moe_rank_scaling": True},
    "dora": {"target_modules": ["*_proj"], "use_dora": True},
    "linear": {"match_all_linear": True},
    "head": {"target_modules": ["*q_proj", "lm_head"]},
}
# These choose among the forms of experts, in the families that have several.
SAVES = {"run": {}, "v4": {"v4_compatible": True}, "legacy": {"legacy_paramwrapper_layout": True}}
RUNS = [
    ("qwen3-moe", "everything", 2, 2),
    ("llama", "dora", 2, 1),
    ("qwen2", "linear", 1, 1),
    ("qwen3", "head", 1, 1),
    ("gpt-oss", "scaled", 1, 1),  # Its LoRA experts fail on sharded biases.
    ("glm-4.5", "scaled", 1, 1),
    *(
        (name, "everything", 1, 1)
        for name in ("gemma4-text-moe", "hy3", "minimax-m2", "qwen3-vl-moe", "qwen3.5-moe")
    ),
]


@pytest.mark.parametrize("name,form,world,ep", RUNS)
def test_merged_and_converted_compute_what_was_trained(launch, tmp_path, name, form, world, ep):
    [case] = [case for case in families.all_cases() if case.name == name]
    built, base = family_models.build(rounded(case, 0), tmp_path / "built"), tmp_path / "base"
    reloom.convert(built.folder, base, "hf", fsync=False)
    options = {"folder": base, "ep": ep, "peft": FORMS[form], "saves": SAVES}
    before, after = launch("save_adapter", world, ids=built.input_ids, out=tmp_path, **options)[0]
    built.assert_logits(before)
    assert (after - before).abs().max() > 0.1

    def assert_computes_it(model):
        found = family_models.logits_of(model.eval(), built.input_ids)
        torch.testing.assert_close(found, after, rtol=0, atol=1e-4)

    for save in SAVES:
        merged, converted = tmp_path / f"{save}-merged", tmp_path / f"{save}-peft"
        reloom.convert(base, merged, "hf", lora=tmp_path / save, fsync=False)
        assert_computes_it(family_models.load(merged))
        reloom.convert(tmp_path / save, converted, "peft", config=base, fsync=False)
        assert_computes_it(peft.PeftModel.from_pretrained(family_models.load(base), converted))
