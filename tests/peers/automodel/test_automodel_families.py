"""Automodel's loader and checkpointer agree with Reloom on each family's names, at two ranks."""

import dataclasses

import pytest
import torch

import reloom
from judges import families, family_models


def rounded(case, seed):
    """Some of Automodel's models pass through bf16 whatever their dtype."""

    def adjust(model, draw):
        if case.adjust:
            case.adjust(model, draw)
        for tensor in model.state_dict().values():
            tensor.copy_(tensor.bfloat16())

    return dataclasses.replace(case, seed=seed, adjust=adjust)


def assert_holds(found, folder, built):
    """Multi-token prediction may be left out, since Automodel has it for only some families."""
    found, whole = found["parameters"], reloom.open(folder).fingerprint()["parameters"]
    assert found in (whole, reloom.open(built.saved).fingerprint()["parameters"])


@pytest.mark.parametrize("case", families.first_cases(unless="not_in_automodel"), ids=str)
def test_weights_go_both_ways(launch, tmp_path, case):
    first, second = (family_models.build(rounded(case, n), tmp_path / str(n)) for n in (0, 1))
    folder = tmp_path / "hf"
    reloom.convert(first.folder, folder, "hf", fsync=False)
    reloom.convert(first.folder, tmp_path / "step", "automodel", fsync=False)
    has_experts = reloom.open(folder).describe()["moe_layers"] > 0
    seen, _ = launch(
        "exchange", folder=folder, other=second.folder, out=tmp_path, has_experts=has_experts
    )
    assert_holds(seen["loaded"], folder, first)
    assert_holds(reloom.open(tmp_path / "run").fingerprint(), folder, first)
    assert_holds(reloom.open(tmp_path / "filled").fingerprint(), second.folder, second)
    assert_holds(seen["resumed"], folder, first)


def test_its_qwen3_next_leaves_the_one_out_of_the_final_norm(launch, tmp_path):
    """On transformers' own folder, so no conversion is to blame."""
    [case] = [case for case in families.first_cases() if case.model_type == "qwen3_next"]
    built = family_models.build(rounded(case, 0), tmp_path)
    [(plain, raised)] = launch("with_final_norm_raised", 1, ids=built.input_ids, folder=built.saved)
    assert (plain - built.logits).abs().max() > 0.1
    torch.testing.assert_close(raised, built.logits, rtol=0, atol=1e-3)
