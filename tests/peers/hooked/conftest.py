from pathlib import Path

import pytest

import reloom
from judges.hf_models import stored_reference

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(
    params=[
        "hf/gpt-oss-mxfp4",
        "hf/gpt-oss-mxfp4-square",
        "hf/gpt-oss-original",
        "megatron/gptoss_h2i_tp2/hf",
        "megatron/gptoss_square_ep2/megatron",
        "megatron/gptoss_tp2_pp2_ep2/megatron",
    ]
)
def gpt_oss_fixture(request):
    """Each kind of GPT-OSS checkpoint, open, with its stored logits."""
    path = FIXTURES / request.param
    if request.param.startswith("hf/"):
        twin = path.with_name(path.name.replace("original", "mxfp4"))
        return reloom.open(path), stored_reference(twin, twin / "logits.safetensors")
    twin = path.with_name("hf")
    return reloom.open(path, twin), stored_reference(twin, path.with_name("hf_logits.safetensors"))
