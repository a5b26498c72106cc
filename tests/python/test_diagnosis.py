"""`verify` names each planted fault, for just the right parameters, and none in a fine-tune."""

import random

import huggingface_hub
import pytest
import torch

import reloom
from judges import faults
from judges.faults import DOWN, GATE, GPT_OSS, MOE_MODELS, OUT, UP, broken, fine_tuned, named
from judges.tensors import assert_same_bits

each_noise = pytest.mark.parametrize("noise", [0, 0.1])
one_of_each_family = pytest.mark.parametrize("name", ["gpt-oss-square", "qwen3-moe"])


@pytest.fixture
def check(tmp_path, request):
    """Asserts the findings. Other values may differ if `trained`.

    To halve the time, a case takes one order of arguments, drawn from its name.
    """
    order = random.Random(request.node.name).choice([1, -1])

    def check(model, base, expected, trained):
        pair = [model.write(tmp_path / "model"), base.write(tmp_path / "base")]
        verdict = reloom.verify(*pair[::order])
        assert not verdict
        assert named(verdict.findings, ["changed"] if trained else []) == expected

    return check


@each_noise
@pytest.mark.parametrize("name", MOE_MODELS)
@pytest.mark.parametrize("fault", faults.ARRANGEMENTS)
def test_each_fault_of_arrangement(check, fault, name, noise):
    base = faults.base(name)
    model, expected = broken(fine_tuned(base, noise), fault)
    check(model, base, expected, trained=noise)


@each_noise
@pytest.mark.parametrize("name", MOE_MODELS)
@pytest.mark.parametrize(("names", "factor"), [((DOWN,), 2), ((GATE, UP), 0.5), ((OUT,), -1)])
def test_a_scale(check, names, factor, name, noise):
    base = faults.base(name)
    model, expected = broken(fine_tuned(base, noise), faults.scaled(names, factor))
    check(model, base, expected, trained=noise)


@each_noise
@one_of_each_family
@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("down-transposed", {"layers": [1], "experts": [2]}),
        ("swapped", {"layers": [0], "experts": [3]}),
        ("interleaved", {"experts": [0]}),
        ("qkv-grouped", {"layers": [1]}),
        ("experts", {"layers": [1], "experts": [1, 2]}),
        ("experts-and-router", {"layers": [0], "experts": [0, 3]}),
    ],
)
def test_a_fault_in_one_expert_or_layer(check, fault, where, name, noise):
    base = faults.base(name)
    model, expected = broken(fine_tuned(base, noise), fault, **where)
    check(model, base, expected, trained=noise)


@each_noise
@pytest.mark.parametrize(
    "fault", ["swapped", "deinterleaved", "qkv-grouped", "rotary-pairs", "experts-and-router"]
)
def test_biases_that_were_left_behind_are_not_named(check, fault, noise):
    base = faults.base("gpt-oss")
    model, expected = broken(fine_tuned(base, noise), fault, biases=False)
    assert not any("bias" in parameter for parameter, _ in expected)
    check(model, base, expected, trained=noise)


@each_noise
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe-square"])
@pytest.mark.parametrize("pair", faults.PAIRS, ids="+".join)
def test_two_faults_at_once(check, pair, name, noise):
    base = faults.base(name)
    model, expected = broken(fine_tuned(base, noise), *pair)
    check(model, base, expected, trained=noise)


@pytest.mark.parametrize("name", GPT_OSS)
@pytest.mark.parametrize("fault", faults.IN_BYTES)
def test_faults_in_mxfp4_bytes(check, fault, name):
    base = faults.quantized(faults.base(name))
    model, expected = broken(base, fault)
    check(model, base, expected, trained=False)


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-square"])
@pytest.mark.parametrize("fault", ["down-transposed", "swapped", "experts", "down-nibbles"])
def test_fine_tuned_then_quantized(check, fault, name):
    base = faults.base(name)
    model, expected = broken(fine_tuned(base), fault)
    check(faults.quantized(model), base, expected, trained=True)


@each_noise
@pytest.mark.parametrize("fixture", ["gptoss_square_ep2", "qwen3moe_tp2_pp2_ep2"])
@pytest.mark.parametrize("fault", faults.IN_MEGATRON)
def test_faults_in_what_megatron_saved(fixtures, tmp_path, fault, fixture, noise):
    home = fixtures / "megatron" / fixture
    model, expected = broken(fine_tuned(faults.StoredByMegatron.read(home), noise), fault)
    verdict = reloom.verify(model.write(tmp_path / "model"), home / "hf", config=home / "hf")
    assert named(verdict.findings, ["changed"] if noise else []) == expected


@each_noise
@pytest.mark.parametrize("name", MOE_MODELS)
def test_missing_non_finite_and_config(check, name, noise):
    base = faults.base(name)
    model = fine_tuned(base, noise)
    model.views((DOWN,), 1, 2)[0]["weight"][5, 7] = torch.nan
    model.tensors["model.norm.weight"][3] = -torch.inf
    del model.tensors["model.layers.0.self_attn.k_proj.weight"]
    model.config["rms_norm_eps"] = 0.01
    expected = {
        ("layers.1.experts.down", "non_finite"),
        ("final_norm", "non_finite"),
        ("layers.0.attention.k", "missing"),
        ("rms_norm_eps", "config"),
    }
    check(model, base, expected, trained=noise)


def causes(tmp_path, model, base):
    """Each parameter that differs, and its cause, which must not depend on the arguments' order."""
    pair = [model.write(tmp_path / "model"), base.write(tmp_path / "base")]
    found = named(reloom.verify(*pair).findings)
    assert named(reloom.verify(*pair[::-1]).findings) == found
    return found


@pytest.mark.parametrize("name", MOE_MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounded_to_a_narrower_type(tmp_path, dtype, name):
    exact = fine_tuned(faults.base(name).map(lambda _, tensor: tensor.float()))
    found = causes(tmp_path, exact.map(lambda _, tensor: tensor.to(dtype)), exact)
    everything = reloom.open(tmp_path / "base").fingerprint()["parameters"]
    assert found == {(parameter, "rounded") for parameter in everything}


@pytest.mark.parametrize("name", GPT_OSS)
@pytest.mark.parametrize("round_scale_up", [False, True])
@pytest.mark.parametrize("packed", [True, False])
def test_rounded_to_mxfp4(check, packed, round_scale_up, name):
    base = faults.base(name)
    model = faults.quantized(base, round_scale_up)
    expected = {(f"layers.{n}.{part}", "rounded") for n in base.layers for part in faults.EXPERTS}
    check(model if packed else faults.decoded(model), base, expected, trained=False)


@pytest.mark.parametrize("name", [*MOE_MODELS, "llama-biased-tied"])
def test_a_clean_copy_has_no_finding(tmp_path, name):
    base = faults.base(name)
    assert not causes(tmp_path, base.map(lambda _, tensor: tensor.float()), base)


@pytest.mark.parametrize("name", [*MOE_MODELS, "llama-biased-tied"])
@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1, 0.3, 0.6, 1])
def test_a_fine_tune_is_changed_and_nothing_else(tmp_path, noise, name):
    base = faults.base(name)
    folder = base.write(tmp_path / "base")
    for seed in range(3):
        model = fine_tuned(base, noise, seed + int(1000 * noise), decay=0.02 * seed)
        findings = reloom.verify(model.write(tmp_path / str(seed)), folder).findings
        assert findings
        assert not named(findings, ["changed"]), f"seed {seed}"


@one_of_each_family
def test_an_expert_that_no_token_reached_has_only_decayed(check, name):
    base = faults.base(name)
    model, idle = fine_tuned(base, decay=0.02), fine_tuned(base, noise=0, decay=0.02)
    for names in [(GATE, UP), (DOWN,)]:
        for view, decayed in zip(model.views(names, 1, 2), idle.views(names, 1, 2), strict=True):
            view["weight"].copy_(decayed["weight"])
    check(model, base, set(), trained=True)


@pytest.mark.parametrize("seed", range(8))
def test_vectors_that_began_as_constants(check, seed):
    def initial(name, tensor):
        if name.endswith(("bias", "sinks")):
            return torch.zeros_like(tensor)
        return torch.ones_like(tensor) if "norm" in name else tensor

    trained = faults.base("gpt-oss")
    check(fine_tuned(trained, seed=seed), trained.map(initial), set(), trained=True)


@one_of_each_family
@pytest.mark.parametrize("spread", [0, 0.001, 0.03])
@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
def test_upcycled_experts_that_are_nearly_identical(check, noise, spread, name):
    dense = faults.base(name)
    for layer in dense.layers:
        for names in [(GATE, UP), (DOWN,)]:
            for views in zip(*[dense.views(names, layer, e) for e in dense.experts], strict=True):
                for plane, first in views[0].items():
                    for view in views[1:]:
                        view[plane].copy_(first)
    base = fine_tuned(dense, spread, seed=1)
    check(fine_tuned(base, noise), base, set(), trained=True)


def test_tiny_vectors_that_moved_far(tmp_path):
    """Four router biases or eight sinks can look permuted or scaled by chance."""
    base = faults.base("gpt-oss-half")
    folder = base.write(tmp_path / "base")
    for seed in range(40):
        far = fine_tuned(base, 1, seed).tensors
        model = faults.Stored(
            base.config, base.tensors | {k: v for k, v in far.items() if v.numel() <= 24}
        )
        findings = reloom.verify(model.write(tmp_path / str(seed)), folder).findings
        assert findings
        assert not named(findings, ["changed"]), f"seed {seed}"


def test_real_weights(tmp_path):
    """Trained matrices have outliers and heads that resemble each other, as random ones do not."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    real, layers = faults.Stored.read(folder), [0, 1, 15, 29]
    tensors = {key: value[:4096] for key, value in real.tensors.items() if "layers" not in key}
    for new, old in enumerate(layers):
        for key, value in real.tensors.items():
            if f".{old}." in key:
                tensors[key.replace(f".{old}.", f".{new}.")] = value
    sizes = {"num_hidden_layers": len(layers), "vocab_size": 4096, "head_dim": 64}
    base = faults.Stored(real.config | sizes, tensors)
    folder = base.write(tmp_path / "base")

    for noise in [0.5, 0.1]:
        tuned = fine_tuned(base, noise)
        findings = reloom.verify(tuned.write(tmp_path / str(noise)), folder).findings
        assert [finding.cause for finding in findings] == ["changed"] * len(tensors)
    for fault in ["rotary-pairs", "qkv-grouped", "out-transposed"]:
        model, expected = broken(tuned, fault)
        source = model.write(tmp_path / fault)
        report = reloom.repair(source, tmp_path / f"{fault}-out", folder, fsync=False)
        assert named(report.repaired) == expected
        assert_same_bits(report.saved.path, tuned.tensors)
