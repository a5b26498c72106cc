"""PEFT loads each family's converted adapters, and gives the logits of the trained model."""

import re
import shutil

import pytest
import torch

import reloom
from judges import families, family_models
from judges.adapters import TOWERS, everything, load_with_peft, read_adapter, train_experts_apart
from judges.lora import train

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.mark.parametrize("case", families.first_cases(), ids=str)
def test_peft_loads_it(case, tmp_path):
    built = family_models.build(case, tmp_path)
    (tmp_path / "base").mkdir()
    config = shutil.copy(built.folder / "config.json", tmp_path / "base")
    model = family_models.load(built.saved)
    settings = everything(model, skip="o_a_proj")
    trained = {"whole": train(model, tmp_path / "whole", **settings)}
    if any(name.endswith("down_proj") for name in settings["target_parameters"]):
        trained["apart"] = train_experts_apart(family_models.load(built.saved), tmp_path / "apart")

    for name, model in trained.items():
        out = tmp_path / f"{name}-peft"
        reloom.convert(tmp_path / name, out, "peft", config=config, fsync=False)
        assert reloom.verify(tmp_path / name, out, config=config)
        expected = family_models.logits_of(model, built.input_ids)
        assert (expected - built.logits).abs().max() > 10 * built.tolerance
        loaded = load_with_peft(family_models.load(built.saved), out)
        found = family_models.logits_of(loaded, built.input_ids)
        torch.testing.assert_close(found, expected, rtol=0, atol=built.tolerance)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_5_moe", "deepseek_v3", "qwen3_vl_moe"])
def test_sglang_is_told_of_the_modules_that_it_holds(kind, tmp_path):
    """Its loader joins tensors by their names, but takes its buffers from target_modules."""
    case = next(case for case in families.first_cases() if case.model_type == kind)
    built, adapter, out = family_models.build(case, tmp_path), tmp_path / "in", tmp_path / "out"
    model = family_models.load(built.saved)
    skip = rf"{TOWERS}|in_proj_[ab]$|gate$" + r"|mlp\.\w+_proj" * (kind == "qwen3_vl_moe")
    train(model, adapter, **everything(model, skip=skip))
    reloom.convert(adapter, out, "sglang", config=built.folder, fsync=False)
    assert reloom.verify(adapter, out, config=built.folder)
    config, tensors = read_adapter(out)
    known = r"(q|k|v|o|gate|up|down|out|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|in_proj_qkvz"
    assert all(re.fullmatch(known, name.split(".")[-1]) for name in config["target_modules"])
    assert {t.shape[key.endswith("B.weight")] for key, t in tensors.items()} == {config["r"]}
