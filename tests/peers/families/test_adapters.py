"""PEFT loads each family's converted adapters, and gives the logits of the trained model."""

import shutil

import pytest
import torch

import reloom
from judges import families, family_models
from judges.adapters import everything, load_with_peft, train_experts_apart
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
