"""The confusions of gated attention, DeltaNet and Mamba, planted with torch: named, and undone."""

import functools

import pytest
import torch

import reloom
from judges import families, family_models
from judges.faults import Stored, fine_tuned, named
from judges.tensors import read_tensors


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    cases = {case.name: case for case in families.all_cases()}
    return functools.cache(
        lambda name: family_models.build(cases[name], tmp_path_factory.mktemp(name)).folder
    )


def regrouped(sizes, held, wanted):
    """Sections of these sizes in `held` groups, cut and joined in `wanted` groups."""

    def change(tensor):
        groups = tensor.unflatten(0, (held, -1)).split([size // held for size in sizes], 1)
        shares = [part.flatten(0, 1).unflatten(0, (wanted, -1)) for part in groups]
        return torch.cat(shares, 1).flatten(0, 1)

    return change


def reordered(sizes, order, groups=1):
    def change(tensor):
        parts = tensor.unflatten(0, (groups, -1)).split([size // groups for size in sizes], 1)
        return torch.cat([parts[n] for n in order], 1).flatten(0, 1)

    return change


QUERIES, QKV, MAMBA = [192, 192], [32, 32, 72], [80, 80, 24, 24, 8]
GATED, DELTA = {"attention.q", "attention.gate"}, {"delta.q", "delta.k", "delta.v"}
Q, IN = "layers.1.self_attn.q_proj.weight", "layers.0.mixer.in_proj.weight"
LINEAR = "layers.0.linear_attn."
ORDER, OFF = "section_order", "norm_off_by_one"
# The case, the tensor, what is done to it, the cause, and some parameters that must be named.
FAULTS = {
    "q-and-gate-in-halves": ("qwen3.5-text", Q, regrouped(QUERIES, 8, 1), "qkv_order", GATED),
    "q-and-gate-by-kv-head": ("qwen3.5-text", Q, regrouped(QUERIES, 8, 2), "qkv_order", GATED),
    "gate-before-q": ("qwen3.5-text", Q, reordered(QUERIES, [1, 0], 8), "qkv_order", GATED),
    "delta-by-rank": (
        "qwen3.5-text", LINEAR + "in_proj_qkv.weight", regrouped(QKV, 1, 2), ORDER, DELTA,
    ),
    "convolution-by-rank": (
        "qwen3.5-text", LINEAR + "conv1d.weight", regrouped(QKV, 1, 2), ORDER, {"delta.conv_v"},
    ),
    "qkvz-end-to-end": (
        "qwen3-next", LINEAR + "in_proj_qkvz.weight", regrouped([*QKV, 72], 2, 1), ORDER, DELTA,
    ),
    "alpha-before-beta": (
        "qwen3-next", LINEAR + "in_proj_ba.weight", reordered([6, 6], [1, 0], 2), ORDER,
        {"delta.alpha", "delta.beta"},
    ),
    "mamba-by-rank": ("nemotron-h", IN, regrouped(MAMBA, 1, 2), ORDER, {"mamba.x", "mamba.z"}),
    "mamba-x-before-z": (
        "nemotron-h", IN, reordered(MAMBA, [1, 0, 2, 3, 4]), ORDER, {"mamba.x", "mamba.z"},
    ),
    "megatrons-norm": (
        "qwen3.5-text", LINEAR + "norm.weight", lambda w: w - 1, OFF, {"delta.out_norm"},
    ),
    "uncentred-norm": (
        "qwen3.5-text", "layers.1.input_layernorm.weight", lambda w: w + 1, OFF, {"attention.norm"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("fault", FAULTS)
def test_it_is_named_and_undone(base, tmp_path, fault, noise):
    case, ending, change, cause, parameters = FAULTS[fault]
    tuned = fine_tuned(Stored.read(base(case)), noise)
    [key] = [key for key in tuned.tensors if key.endswith(ending) and "mtp" not in key]
    broken = tuned.map(lambda name, tensor: change(tensor) if name == key else tensor)
    folder = broken.write(tmp_path / "broken")

    layer = ending[: len("layers.0.")]
    for pair in [(folder, base(case)), (base(case), folder)]:
        found = named(reloom.verify(*pair).findings, ["changed"] if noise else [])
        assert found >= {(layer + name, cause) for name in parameters}
        assert {(name[: len(layer)], why) for name, why in found} == {(layer, cause)}

    reloom.repair(folder, tmp_path / "out", base(case), fsync=False)
    # Adding 1 rounds.
    tolerance = 2e-7 if cause == OFF else 0
    mended = read_tensors(tmp_path / "out")
    torch.testing.assert_close(mended, tuned.tensors, rtol=0, atol=tolerance)


def test_an_offset_may_be_zero_but_not_infinite(base, tmp_path):
    model = Stored.read(base("deepseek-v4"))
    [key, *_] = [name for name in model.tensors if name.endswith("attn_sink")]
    model.tensors[key].zero_()
    assert reloom.verify(model.write(tmp_path / "zero")).same
    model.tensors[key][0] = torch.inf
    [finding] = reloom.verify(model.write(tmp_path / "infinite")).findings
    assert finding.cause == "non_finite"


def test_centred_norms_may_be_zero_and_train_from_there(base, tmp_path):
    model = Stored.read(base("qwen3.5-text"))
    fresh = model.map(lambda name, tensor: tensor * (not name.endswith("layernorm.weight")))
    folder = fresh.write(tmp_path / "fresh")
    assert reloom.verify(folder).same
    findings = reloom.verify(base("qwen3.5-text"), folder).findings
    assert {finding.cause for finding in findings} == {"changed"}
    lifted = fresh.map(lambda name, tensor: tensor + name.endswith("0.input_layernorm.weight"))
    assert named(reloom.verify(lifted.write(tmp_path / "lifted"), folder).findings) == {
        ("layers.0.attention.norm", OFF),
        ("layers.4.attention.norm", OFF),
    }
