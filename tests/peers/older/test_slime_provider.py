"""slime's model provider on megatron-core 0.15, the last release before the commit that it pins."""

import pytest

from judges.hf_models import TOLERANCE, make_reference
from judges.megatron_ranks import Parallel, launch


@pytest.mark.parametrize("parallel", [Parallel(), Parallel(tp=2, pp=2, ep=2)], ids=str)
def test_it_gives_transformers_logits_beyond_the_window(tmp_path, parallel):
    reference = make_reference(tmp_path, "gpt-oss")
    assert reference.input_ids.shape[1] > 3 * reference.config["sliding_window"]
    case = {"folder": reference.folder, "input_ids": reference.input_ids}
    [ranks] = launch("judges.slime_jobs:provide_and_run", [case], parallel)
    assert (ranks[-1]["logits"] - reference.logits).abs().max() < TOLERANCE
