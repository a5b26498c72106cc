"""How much of an adapter's update survives rounding, judged by torch on every value."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import reloom
import reloom.torch
from judges.hf_models import MODELS, random_model
from judges.quantizers import decoded, in_fp8, in_mxfp4
from judges.tensors import assert_same_bits, read_config, read_tensors
from reloom._form import Form
from reloom.sync._sources import Checkpoint

# Each has too many values to be measured whole, so the estimate samples.
SIZES = {
    "llama": {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2},
    "gpt-oss": {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_local_experts": 16,
        "num_hidden_layers": 2,
    },
}
RANK = 4
LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    home = tmp_path_factory.mktemp("bases")
    for name, sizes in SIZES.items():
        random_model(MODELS[name] | sizes).save_pretrained(home / name)
    reloom.convert(home / "gpt-oss", home / "mxfp4", "hf", quant="mxfp4")
    reloom.convert(home / "llama", home / "fp8", "hf", quant="fp8-block")
    return home


class Adapter:
    """Random factors for every MLP or expert matrix, whose update is `size` times its weights."""

    def __init__(self, source, size, seed=0):
        self.base = decoded(read_tensors(source))
        self.factors, self.saved = {}, {}
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.base.items():
            if ".mlp." in name and name.endswith(("_proj", "_proj.weight")):
                *experts, first, second = weight.shape
                left = torch.randn(*experts, first, RANK, generator=generator)
                right = torch.randn(*experts, RANK, second, generator=generator)
                self.factors[name] = [left * size * weight.std() / RANK**0.5, right]

    def save(self, folder):
        tensors = dict(self.saved)
        for name, (left, right) in self.factors.items():
            module = name.rpartition(".")[0]
            if left.ndim == 2:
                tensors |= {f"{module}.lora_B.weight": left, f"{module}.lora_A.weight": right}
            else:  # In Automodel's own form.
                stem = f"{module}.lora_{'down' if 'down' in name else 'gate_and_up'}"
                tensors |= {f"{stem}_A": left, f"{stem}_B": right}
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": []}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return folder

    def survival(self, encode=lambda tensors: {k: v.bfloat16() for k, v in tensors.items()}):
        updates = {name: left @ right for name, (left, right) in self.factors.items()}
        updates |= {name: values - self.base[name] for name, values in self.saved.items()}
        before = decoded(encode({name: self.base[name] for name in updates}))
        after = decoded(encode({name: self.base[name] + updates[name] for name in updates}))
        left = sum(((after[k] - before[k]) * u).double().sum() for k, u in updates.items())
        return float(left / sum(update.double().square().sum() for update in updates.values()))


def percent_in(text):
    return int(re.search(r"about (\d+)% of the adapter's update", str(text))[1])


def test_a_lost_update_is_refused_unless_its_rounding_is_named(bases, run, tmp_path):
    adapter = Adapter(bases / "llama", 1e-3)
    folder, out = adapter.save(tmp_path / "adapter"), tmp_path / "out"
    share = 100 * adapter.survival()
    assert 40 < share < 70
    convert = ["convert", bases / "llama", out, "--lora", folder, "--to"]
    for more in ["hf", "megatron", "hf --dry-run", "hf --quant none", "hf --part 1/2"]:
        errors = run(*convert, *more.split(), code=2).stderr
        assert abs(percent_in(errors) - share) < 3
        assert "--dtype f32" in errors
        assert list(tmp_path.iterdir()) == [folder]
    weights = reloom.open(bases / "llama", lora=folder)
    for refused in [weights.tensors, lambda: reloom.torch.load(weights)]:
        with pytest.raises(reloom.Error, match="survives rounding to bf16"):
            refused()

    assert re.search("warning: about", run(*convert, "hf", "--dtype", "bf16").stderr)
    assert_same_bits(dict(weights.tensors(dtype="bf16")), out)
    assert_same_bits(dict(weights.tensors("vllm", quant="keep")), out)
    assert_same_bits(reloom.torch.load(weights, dtype="bf16").state_dict(), out)
    assert percent_in(weights.save(tmp_path / "f32", "hf", dtype="f32", dry_run=True).notes) == 100
    assert weights.save(tmp_path / "fp8", "hf", quant="fp8-block").quantization


def estimate(weights, dtype, quant):
    return Checkpoint(weights).survival(Form("vllm", dtype, quant), held_in=[])


def test_an_update_of_zero_passes_and_one_too_small_for_f32_does_not(bases, tmp_path):
    weights = reloom.open(bases / "llama", lora=Adapter(bases / "llama", 0).save(tmp_path / "zero"))
    assert_same_bits(weights.save(tmp_path / "out", "hf").path, bases / "llama")
    assert estimate(weights, None, "keep") is None
    tiny = Adapter(bases / "llama", 1e-25).save(tmp_path / "tiny")
    with pytest.raises(reloom.Error, match="about 0%"):
        reloom.open(bases / "llama", lora=tiny).tensors()


def in_few_rows(adapter):
    adapter.factors[LAST][0][[7, 300]] *= 1000


def in_one_column(adapter):
    adapter.factors[LAST][1][:, 5] *= 1000


def in_one_tensor_alone(adapter):
    """All else is still zero, as PEFT starts it."""
    for name, (left, _) in adapter.factors.items():
        left *= 8 if name == LAST else 0


def under_ranks_that_cancel(adapter):
    """As in an adapter that was converted from PiSSA."""
    in_few_rows(adapter)
    for left, right in adapter.factors.values():
        left[:, 0], right[0] = 0.25, right[0].sign()
        left[:, 1], right[1] = -0.25, right[0]


def in_a_saved_head(adapter):
    adapter.saved["lm_head.weight"] = adapter.base["lm_head.weight"].clone()
    adapter.saved["lm_head.weight"][3] += 0.01


def in_one_expert(adapter):
    adapter.factors["model.layers.0.mlp.experts.gate_up_proj"][0][11] *= 30


def in_one_row_of_one_expert(adapter):
    adapter.factors["model.layers.1.mlp.experts.down_proj"][0][3, 200] *= 1000


def evenly(adapter):
    pass


@pytest.mark.parametrize(
    ("name", "size", "shape"),
    [
        *[("llama", size, evenly) for size in [3e-4, 2e-3, 1e-2]],
        *[("llama", 2e-4, shape) for shape in [in_few_rows, in_one_column, in_a_saved_head]],
        ("llama", 2e-4, in_one_tensor_alone),
        ("llama", 2e-4, under_ranks_that_cancel),
        ("gpt-oss", 1e-3, evenly),
        ("gpt-oss", 2e-4, in_one_expert),
        ("gpt-oss", 2e-4, in_one_row_of_one_expert),
        ("mxfp4", 2e-3, evenly),
        ("fp8", 1e-3, evenly),
    ],
)
def test_the_estimate_finds_the_update_wherever_it_lies(name, size, shape, bases, tmp_path):
    adapter = Adapter(bases / name, size)
    shape(adapter)
    weights = reloom.open(bases / name, lora=adapter.save(tmp_path))
    share = adapter.survival()
    assert estimate(weights, "bf16", None) == pytest.approx(share, abs=0.02)
    assert abs(share - 0.9) > 0.02
    if share > 0.9:
        weights.tensors()
        return
    refusals = set()
    for threads in (1, 3):
        with pytest.raises(reloom.Error, match="survives") as refusal:
            weights.tensors(threads=threads)
        refusals.add(str(refusal.value))
    assert len(refusals) == 1


@pytest.mark.parametrize(
    ("name", "quant", "encode", "size"),
    [
        ("mxfp4", None, in_mxfp4, 0.07),
        ("gpt-oss", "mxfp4", in_mxfp4, 0.07),
        ("fp8", None, in_fp8, 0.01),
    ],
)
def test_the_estimate_for_an_engines_blocks(name, quant, encode, size, bases, tmp_path):
    adapter = Adapter(bases / name, size)
    adapter.factors = {key: each for key, each in adapter.factors.items() if ".0." in key}
    weights = reloom.open(bases / name, lora=adapter.save(tmp_path))
    share = adapter.survival(encode)
    assert estimate(weights, None, quant or "keep") == pytest.approx(share, abs=0.03)


def test_a_packed_model_keeps_the_update_and_saves_by_the_same_rule(bases, tmp_path):
    def packed(size):
        weights = reloom.open(source, lora=Adapter(source, size).save(tmp_path / str(size)))
        return weights, reloom.torch.load(weights)

    source = bases / "mxfp4"
    weights, model = packed(1e-4)  # Packed experts run in f32.
    with pytest.raises(reloom.Error, match=r'survives.*dtype="f32"'):
        reloom.torch.load(weights, experts="decoded")
    with pytest.raises(reloom.Error, match="survives"):
        model.save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "f32", dtype="f32")
    assert_same_bits(tmp_path / "f32", dict(weights.tensors(dtype="f32")))

    weights, model = packed(0.03)
    model.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in read_config(tmp_path / "out")
    assert_same_bits(tmp_path / "out", dict(weights.tensors(dtype="bf16")))


def test_finite_factors_whose_product_is_not_are_refused(bases, tmp_path):
    adapter = Adapter(bases / "llama", 0.01)
    adapter.factors[LAST][0][9, 0] = adapter.factors[LAST][1][0, 9] = 1e30
    with pytest.raises(reloom.Error, match="not finite"):
        reloom.convert(bases / "llama", tmp_path / "out", "hf", lora=adapter.save(tmp_path / "a"))
    assert not (tmp_path / "out").exists()
