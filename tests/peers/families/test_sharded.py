"""Every family's transformers model under FSDP2, as a LiveModel and in a distributed checkpoint."""

import pytest

import reloom
from judges import families, family_models, plain_ranks
from judges.tensors import assert_same_bits


@pytest.mark.parametrize("case", families.first_cases(), ids=str)
def test_shards_are_saved_and_loaded(case, tmp_path):
    built = family_models.build(case, tmp_path / "case")
    job = {"folder": built.in_memory, "how": "inner axes", "out": tmp_path}
    ranks = plain_ranks.launch("judges.carried_jobs:run", 2, name="round_trip", case=job)
    expected = family_models.load(built.saved).state_dict()
    for seen in ranks:
        assert isinstance(seen, dict), seen
        assert seen["fingerprint"] == reloom.open(built.saved).fingerprint()
        assert_same_bits(seen["tensors"], tmp_path / "saved")
        assert_same_bits(seen["loaded"], expected)
        assert_same_bits(seen["resumed"], expected)
        assert all(seen["reports"]), seen["reports"]
    assert_same_bits(family_models.load(tmp_path / "saved").state_dict(), expected)
