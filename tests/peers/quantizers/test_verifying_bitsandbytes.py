"""bitsandbytes chooses codes before it quantizes their scales, and is still a rounding."""

import pytest
from test_quantizers import in_four_bits, plain  # noqa: F401

import reloom
from judges.faults import Stored, fine_tuned


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_double_quantization(plain, tmp_path, kind):  # noqa: F811
    in_four_bits(plain, quant_type=kind, use_double_quant=True).save_pretrained(tmp_path / "coded")
    tuned = fine_tuned(Stored.read(plain), 0.05).write(tmp_path / "tuned")
    for other, cause in ((plain, "rounded"), (tuned, "changed")):
        assert {each.cause for each in reloom.verify(tmp_path / "coded", other).findings} == {cause}
