"""reloom.lens on a device, judged by transformers on the CPU."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import reloom.lens
from judges.hf_models import TOLERANCE, load_model, stored_reference

pytestmark = pytest.mark.skipif(
    not find_spec("transformer_lens"), reason="only the GPU kit brings TransformerLens"
)


@pytest.fixture(scope="module", autouse=True)
def transformer_lens():
    """It imports two packages that are too large for the kit, and that no model uses."""
    submodules = [f"datasets.{name}" for name in ("arrow_dataset", "iterable_dataset", "load")]
    absent = [name for name in ("datasets", "pandas", *submodules) if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in absent})
    import transformer_lens.model_bridge  # noqa: F401

    for name in absent:
        del sys.modules[name]


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu(), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("experts", ["packed", "decoded"])
@pytest.mark.parametrize("hooked", [False, True], ids=["bridge", "hooked"])
@torch.no_grad()
def test_logits_and_an_ablation(fixtures, device, hooked, experts):
    folder = fixtures / "hf/gpt-oss-mxfp4"
    reference = stored_reference(folder, folder / "logits.safetensors")
    model = reloom.lens.load(folder, dtype="f32", device=device, hooked=hooked, experts=experts)
    ids = reference.input_ids.to(device)
    logits = model(ids)
    assert logits.device.type == device
    assert_close(logits, reference.logits)

    judge = load_model(folder / "expected")
    judge.model.layers[0].mlp.experts.down_proj[1] = 0
    expected = judge(reference.input_ids).logits
    assert (expected - reference.logits).abs().max() > 100 * TOLERANCE
    ablation = "blocks.0.mlp.experts.1.hook_post", lambda values, hook: values * 0
    assert_close(model.run_with_hooks(ids, fwd_hooks=[ablation]), expected)
