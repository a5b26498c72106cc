"""The reload check, on models that Automodel's own code runs."""

import pytest
import torch

from judges.hf_models import make_reference

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def assert_only_rounding(report):
    assert report.same, str(report)
    assert report.cause in ("arithmetic", "routing")
    assert 0 < report.logits_routed_alike.max_kl < 0.01


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe-mixed"])
@pytest.mark.parametrize(("dtype", "ep"), [(torch.bfloat16, 2), (torch.float32, 1)])
def test_a_clean_bf16_run_passes(launch, reference, tmp_path, name, dtype, ep):
    case = {"folder": reference(name).folder, "ep": ep, "dtype": dtype, "compute": torch.bfloat16}
    sharded, consolidated = launch("check", out=tmp_path, steps=3, recompute=True, **case)[-1]
    assert_only_rounding(sharded)
    assert_only_rounding(consolidated)


@pytest.mark.parametrize(("truncate", "cause"), [(False, "none"), (True, "config")])
def test_automodel_never_truncates_yarn(launch, tmp_path, truncate, cause):
    start, rope = tmp_path / "start", YARN | {"truncate": truncate}
    make_reference(start, "qwen3-moe-mixed", rope_scaling=rope, max_position_embeddings=8192)
    for reports in launch("check", folder=start, out=tmp_path / "run", steps=0):
        assert reports[0].cause == cause, str(reports[0])
