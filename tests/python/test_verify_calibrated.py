"""GPTQ and AWQ move weights further than rounding does. Faults must not pass for that."""

import pytest
import torch

import reloom
from judges import encodings, read_only
from judges.encodings import encode, original  # noqa: F401
from judges.faults import Stored, fine_tuned, named
from judges.hf_models import MODELS, random_model

# ruff: noqa: F811

LAYER = "model.layers.0."
O_PROJ, OUT = f"{LAYER}self_attn.o_proj.weight", "layers.0.attention.out"
QKV = [f"self_attn.{part}_proj.weight" for part in "qkv"]
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 1, "vocab_size": 104}
CANCEL = "to int4, under channel scales that cancel"


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def compensated(source, folder):
    columns = Stored.read(source).tensors[O_PROJ].shape[1]
    inputs = random(columns, columns)
    hessian = inputs @ inputs.T / columns + torch.eye(columns) / 10
    factor = torch.linalg.cholesky(hessian.inverse()).T
    spread = factor / factor.diagonal()[:, None]

    def planes(name, weight):
        return encodings.gptq(weight, spread=spread if name == O_PROJ else None)

    read_only.quantized_copy(source, folder, encodings.GPTQ, planes)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose o_proj is too wide for a few columns to move its sums, and its GPTQ."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "head_dim": 512, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 1}
    random_model(MODELS["llama"] | sizes).bfloat16().save_pretrained(folder / "model")
    return folder / "model", compensated(folder / "model", folder / "gptq")


def test_compensated_errors_are_told_from_training(wide, tmp_path):
    source, gptq = wide
    findings = reloom.verify(gptq, source).findings
    assert {finding.cause for finding in findings} == {"rounded"}
    assert [each.parameter for each in findings if "errors compensated" in each.detail] == [OUT]
    tuned = fine_tuned(Stored.read(source), 0.1).write(tmp_path / "tuned")
    assert {finding.cause for finding in reloom.verify(gptq, tuned).findings} == {"changed"}


@pytest.mark.parametrize("fault", ["another's column", "a shifted group"])
def test_compensation_hides_no_fault(wide, tmp_path, fault):
    source, gptq = wide
    model = Stored.read(source)
    weight = model.tensors[O_PROJ]
    if fault == "another's column":
        weight[:, 700] = weight[:, 701]
    else:
        weight[9, 640:672] += weight.std()
    findings = reloom.verify(gptq, model.write(tmp_path / "other")).findings
    assert named(findings, ["rounded"]) == {(OUT, "changed")}


@pytest.mark.parametrize("encoding", ["int4:group=32", "gptq"])
def test_stale_ranks_are_not_taken_for_compensation(original, tmp_path, encoding):
    model = Stored.read(original)
    model.tensors[O_PROJ][:, 16:] = fine_tuned(model, 0.1).tensors[O_PROJ][:, 16:]
    folder = encode(model.write(tmp_path / "stale"), tmp_path / "encoded", encoding)
    assert named(reloom.verify(folder, original).findings, ["rounded"]) == {(OUT, "changed")}


def test_scaled_columns_are_not_taken_for_compensation(original, tmp_path):
    model = Stored.read(original)
    model.tensors[O_PROJ][:, 1:] *= (random(127) / 5).exp()
    folder = encode(model.write(tmp_path / "scaled"), tmp_path / "gptq", "gptq")
    assert named(reloom.verify(folder, original).findings, ["rounded"]) == {(OUT, "changed")}


def folded_findings(source, tmp_path, folds, carry=False):
    """Each fold divides the outputs of its givers, and multiplies the columns of its takers."""
    model, generator = Stored.read(source), torch.Generator().manual_seed(0)
    for givers, takers in folds:
        factors = (torch.randn(128, generator=generator) / 2).exp()
        for given in (model.tensors[LAYER + name] for name in givers):
            given.copy_(given / (factors if given.ndim == 1 else factors[:, None]))
        for taken in (model.tensors[LAYER + name] for name in takers):
            taken.copy_(taken * factors)
    folder = encode(model.write(tmp_path / "folded"), tmp_path / "awq", "awq")
    return reloom.verify(folder, source, carry=carry).findings


def cancel(findings):
    all_rounded = {finding.cause for finding in findings} == {"rounded"}
    assert all_rounded == any(finding.detail.startswith(CANCEL) for finding in findings)
    return all_rounded


def expert(number, part):
    return f"mlp.experts.{number}.{part}_proj.weight"


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize(
    "forgotten",
    [None, QKV[1], "mlp.gate.weight", expert(1, "down"), expert(0, "gate"), expert(1, "gate")],
)
def test_folded_channel_scales_must_cancel(original, tmp_path, forgotten, carry):
    parts = [expert(n, part) for n in (0, 1) for part in ("gate", "up")]
    folds = [
        ("input_layernorm.weight", QKV),
        (QKV[2], ["self_attn.o_proj.weight"]),
        ("post_attention_layernorm.weight", [*parts, "mlp.gate.weight"]),
        *((expert(n, "up"), [expert(n, "down")]) for n in (0, 1)),
    ]
    folds = [([giver], [name for name in takers if name != forgotten]) for giver, takers in folds]
    assert cancel(folded_findings(original, tmp_path, folds, carry)) == (forgotten is None)


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize(
    "folds",
    [
        [([expert(n, "gate")], [expert(n, "down")]) for n in (0, 1)],
        [([QKV[0]], ["self_attn.o_proj.weight"])],
        [(["input_layernorm.weight", "post_attention_layernorm.weight"], QKV)],
    ],
    ids=["through the activation", "through the softmax", "into a second norm"],
)
def test_scales_that_only_seem_to_cancel(original, tmp_path, folds, carry):
    assert not cancel(folded_findings(original, tmp_path, folds, carry))


def small(settings, folder):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    random_model(settings | sizes).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("norm", ["pre_feedforward", "post_attention"])
def test_gemmas_post_norm_is_not_llamas(tmp_path, norm):
    source = small(GEMMA, tmp_path / "source")
    model, factors = Stored.read(source), (random(128) / 2).exp()
    name = f"{LAYER}{norm}_layernorm.weight"
    model.tensors[name] = ((1 + model.tensors[name].float()) / factors - 1).bfloat16()
    for part in ("gate", "up"):
        model.tensors[f"{LAYER}mlp.{part}_proj.weight"] *= factors
    folder = encode(model.write(tmp_path / "folded"), tmp_path / "awq", "awq")
    assert cancel(reloom.verify(folder, source).findings) == (norm == "pre_feedforward")


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize("biases", ["v", "", "qv"])
def test_a_fold_takes_its_own_bias_along(tmp_path, biases, carry):
    givers = [QKV[2], *(f"self_attn.{part}_proj.bias" for part in biases)]
    source = small(MODELS["qwen2"], tmp_path / "source")
    findings = folded_findings(source, tmp_path, [(givers, ["self_attn.o_proj.weight"])], carry)
    assert cancel(findings) == (biases == "v")
