"""Verify, repair and fingerprints of models that have no family."""

import json
import math
import random

import numpy as np
import pytest
import torch

import reloom
from judges import folders
from judges.tensors import assert_same_bits, bits, edit_config, read_config, read_tensors
from test_fingerprint import digest, hashes_of_bits

CONFIG = {"model_type": "unheard_of", "width": 48, "inner": {"limits": [0.0, math.inf]}}
SQUARE, OBLONG, EMBEDDING = "net.0.square.weight", "net.0.oblong.weight", "net.embed_tokens.weight"
STACK, ROUTER, BALANCE = "net.1.experts.up_proj", "net.1.router.weight", "net.1.router.balance"
KERNEL, DEPTHWISE, NORM = "net.2.conv.weight", "net.2.depthwise.weight", "net.2.norm.weight"
CODES, TABLE = "net.3.codes", "net.3.table"


def make_tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {SQUARE: (48, 48), OBLONG: (80, 48), EMBEDDING: (100, 48), NORM: (48,)}
    shapes |= {STACK: (6, 32, 48), ROUTER: (6, 48), BALANCE: (6,), "scalar": (), "empty": (0, 3)}
    shapes |= {KERNEL: (12, 3, 2, 6, 6), DEPTHWISE: (96, 1, 4), "net.2.position": (1, 20, 48)}
    tensors = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    return tensors | {
        CODES: torch.randn(24, 24, generator=generator).to(torch.float8_e4m3fn),
        TABLE: torch.randint(-(2**40), 2**40, (10, 7), generator=generator),
        "net.3.flags": torch.arange(9) % 2 == 0,
        "net.3.shorts": torch.arange(-300, 300, dtype=torch.int16).view(3, 2, 100),
        "net.3.ints": torch.arange(-70000, 70000, dtype=torch.int32),
        "net.3.doubles": torch.tensor([-0.0, 1e300, -math.inf], dtype=torch.float64),
        "net.3.zeros.weight": torch.zeros(48),
        "net.3.unused.weight": torch.zeros(16, 16),
        "net.3.input_min": torch.tensor(-math.inf),
        "net.3.mask": torch.full((16, 16), -1e30).triu(1),
    }


BASE = make_tensors()


def trained(tensors):
    generator = torch.Generator().manual_seed(1)
    return tensors | {
        name: tensors[name] + torch.randn(tensors[name].shape, generator=generator) / 40
        for name in (SQUARE, OBLONG, EMBEDDING, STACK, ROUTER, KERNEL, DEPTHWISE, NORM)
    }


@pytest.fixture
def save(tmp_path):
    def save(name, tensors, **settings):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG | settings))
        folders.write_shards(folder, {k: v.clone() for k, v in tensors.items() if v is not None})
        return folder

    return save


@pytest.fixture
def causes(run):
    def causes(*args, code=1):
        findings = json.loads(run("verify", *args, "--json", code=code).stdout)["findings"]
        return {(each["parameter"], each["cause"]) for each in findings}

    return causes


def poked(tensor, value, place=5):
    result = tensor.clone()
    result.view(-1)[place % tensor.numel()] = value
    return result


def noise(tensor):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(2)) / 4


def test_zeros_bounds_and_masks_are_no_fault(save, causes):
    first, second = save("first", BASE), save("second", BASE)
    assert causes(first, code=0) == causes(first, second, code=0) == set()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, math.nan) for name in (NORM, KERNEL, "net.3.input_min", CODES, "net.3.doubles")],
        (SQUARE, math.inf),
        (STACK, -math.inf),
    ],
)
def test_nan_anywhere_and_infinity_in_a_matrix_are(save, causes, name, value):
    bad = save("bad", BASE | {name: poked(BASE[name], value)})
    assert causes(bad) == causes(bad, bad) == {(name, "non_finite")}


def test_a_position_is_given_in_the_declared_shape(run, save):
    kernel = BASE[KERNEL].clone()
    kernel[7, 2, 1, 4, 3] = math.nan
    assert "[7, 2, 1, 4, 3]" in run("verify", save("bad", BASE | {KERNEL: kernel}), code=1).stdout


FAULTS = [
    *[(name, lambda x: x.mT, "transposed") for name in (SQUARE, OBLONG, STACK, CODES, TABLE)],
    (OBLONG, lambda x: x.T.reshape(x.shape), "transposed"),
    (STACK, lambda x: x[[1, 0, 2, 3, 5, 4]], "experts_permuted"),
    (STACK, lambda x: x[[0, 1, 2, 0, 1, 2]], "experts_copied"),
    *[(name, lambda x: x * 3, "scaled") for name in (SQUARE, STACK, KERNEL, NORM)],
    *[(name, torch.Tensor.bfloat16, "rounded") for name in (OBLONG, KERNEL, "net.3.mask")],
    *[(name, torch.zeros_like, "all_zero") for name in (SQUARE, NORM, KERNEL, TABLE)],
    *[(name, noise, "unrelated") for name in (SQUARE, STACK, KERNEL, DEPTHWISE, NORM)],
    (NORM, lambda x: poked(x, -math.inf), "non_finite"),
    ("net.3.input_min", torch.zeros_like, "non_finite"),
    ("net.3.input_min", torch.neg, "non_finite"),
    (SQUARE, lambda x: poked(x, 1e9), "out_of_range"),
    ("net.3.mask", lambda x: poked(x, 0.5, place=0), "changed"),
    (TABLE, lambda x: poked(x, x[0, 5] + 1), "changed"),
    ("net.3.doubles", lambda x: poked(x, 0.0, place=0), "changed"),
    ("net.3.flags", torch.logical_not, "changed"),
    ("net.3.ints", lambda x: poked(x, 0, place=-1), "changed"),
    ("net.3.ints", torch.Tensor.long, "config"),
    ("net.3.ints", lambda x: x.view(torch.float32), "config"),
    (CODES, lambda x: x.view(torch.uint8), "config"),
    (OBLONG, lambda x: x[:-1], "config"),
    (OBLONG, lambda x: noise(x).T, "config"),
    (KERNEL, lambda x: x.flatten(1), "config"),
    ("scalar", lambda x: x[None], "config"),
    ("empty", lambda x: x.T, "config"),
    *[(name, lambda x: None, "missing") for name in (NORM, TABLE, "empty")],
]


@pytest.mark.parametrize(("name", "spoil", "cause"), FAULTS)
def test_each_fault_is_named_on_either_side(save, causes, name, spoil, cause):
    good, bad = save("good", BASE), save("bad", BASE | {name: spoil(BASE[name])})
    assert causes(bad, good) == causes(good, bad) == {(name, cause)}


def test_any_changed_bit_is_found(save, causes):
    good, chooser = save("good", BASE), random.Random(0)
    for name, tensor in BASE.items():
        if tensor.numel() == 0 or name == "net.3.input_min":
            continue
        changed = bits(tensor.clone())
        changed[chooser.randrange(tensor.numel()) * tensor.element_size()] ^= 1
        bad = save(name, BASE | {name: changed.view(tensor.dtype).view(tensor.shape)})
        assert {found for found, _ in causes(good, bad)} == {name}
        before, after = (reloom.open(x).fingerprint()["parameters"] for x in (good, bad))
        assert [key for key in before if before[key] != after[key]] == [name]


def test_a_fine_tune_is_only_changed(save, causes):
    found = causes(save("tuned", trained(BASE)), save("base", BASE))
    assert {cause for _, cause in found} == {"changed"}


def test_config_keys(save, causes):
    old = {"rope_theta": 5.0, "rope_scaling": None, "torch_dtype": "float32", "nan": math.nan}
    new = {"rope_parameters": {"rope_theta": 5, "rope_type": "default"}, "nan": math.nan}
    first, second = save("first", BASE, **old), save("second", BASE, **new, use_cache=False)
    assert causes(first, second, code=0) == set()
    edit_config(second, remove=["width"], inner={"limits": [0.0, 1.0]}, model_type="other")
    assert causes(first, second) == {(k, "config") for k in ("width", "inner.limits", "model_type")}


def test_a_tied_head_may_be_stored_on_one_side(save, causes):
    twice = BASE | {"lm_head.weight": BASE[EMBEDDING]}
    once = save("once", BASE)
    assert causes(save("twice", twice), once, code=0) == set()
    lone = {("lm_head.weight", "missing")}
    assert causes(once, save("apart", BASE | {"lm_head.weight": noise(BASE[EMBEDDING])})) == lone
    untied = {"tie_word_embeddings": False}
    assert causes(save("a", twice, **untied), save("b", BASE, **untied)) == lone


def test_what_needs_a_family_says_so(run, save, fixtures, tmp_path):
    model = save("model", BASE)
    assert "family" in run("verify", model, model, "--logits", code=2).stderr
    recorded = fixtures / "hf/qwen3-moe/logits.safetensors"
    assert "family" in run("verify", model, "--against", recorded, code=2).stderr


def test_a_carried_side_against_a_known_one(run, causes, fixtures, tmp_path):
    known = fixtures / "hf/qwen3-moe"
    renamed = folders.copy(known, tmp_path / "renamed")
    edit_config(renamed, model_type="unheard_of")
    for sides in (known, renamed), (renamed, known):
        assert "--carry" in run("verify", *sides, code=2).stderr
        assert causes(*sides, "--carry") == {("model_type", "config")}
    arguments = ["repair", renamed, tmp_path / "out", "--like", known]
    folders.assert_refused(run, tmp_path, *arguments, naming=["--carry"])


ORDER = [3, 0, 1, 2, 5, 4]
MENDED = {
    "transposes": lambda t: {name: t[name].mT for name in (SQUARE, OBLONG, STACK, CODES, TABLE)},
    "viewed": lambda t: {OBLONG: t[OBLONG].T.reshape(80, 48)},
    "slices": lambda t: {STACK: t[STACK][ORDER]},
    "slices-and-router": lambda t: {STACK: t[STACK][ORDER].mT, ROUTER: t[ROUTER][ORDER]},
    "nothing": lambda t: {},
}


@pytest.mark.parametrize("fault", MENDED)
def test_repair_restores_a_fine_tune_bit_for_bit(run, save, fault, tmp_path):
    tuned = trained(BASE) | {"net.3.zeros.weight": noise(BASE[NORM])}
    tuned[SQUARE] = tuned[SQUARE].bfloat16()
    broken = save("broken", tuned | MENDED[fault](tuned))
    run("repair", broken, tmp_path / "mended", "--like", save("base", BASE))
    assert_same_bits(tmp_path / "mended", tuned)
    assert read_config(tmp_path / "mended").items() >= CONFIG.items()


REFUSED = {
    "unrelated": ({KERNEL: noise(BASE[KERNEL])}, KERNEL),
    "zeroed": ({NORM: torch.zeros(48)}, "all_zero"),
    "shape": ({OBLONG: noise(BASE[OBLONG]).T}, "shape"),
    "missing": ({TABLE: None}, "missing"),
    "codes": ({CODES: BASE[CODES].view(torch.uint8).flip(0).view(BASE[CODES].dtype)}, CODES),
    # The three together compute what the base does. Moving back two of them would not.
    "partner": ({name: BASE[name][ORDER] for name in (STACK, ROUTER, BALANCE)}, BALANCE),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_repair_refuses_what_is_not_certain(run, save, fault, tmp_path):
    changes, word = REFUSED[fault]
    arguments = [save("broken", BASE | changes), tmp_path / "out", "--like", save("base", BASE)]
    folders.assert_refused(run, tmp_path, "repair", *arguments, naming=[word])


def expected_digest(tensor):
    if tensor.dtype in (torch.float32, torch.bfloat16, torch.float16):
        return digest(tensor)
    elements = bits(tensor).numpy().view(f"<u{tensor.element_size()}").astype(np.uint64)
    return f"{hashes_of_bits(np.arange(elements.size, dtype=np.uint64), elements).sum():016x}"


def test_a_fingerprint_covers_every_tensor(run, save, tmp_path):
    narrow = {k: v.bfloat16() if v.dtype == torch.float32 else v for k, v in BASE.items()}
    expected = {"version": 1, "parameters": {k: expected_digest(v) for k, v in narrow.items()}}
    source, wide = save("source", narrow), tmp_path / "wide"
    run("convert", source, wide, "--to", "hf", "--dtype", "f32", "--max-shard-size", "20kB")
    assert read_tensors(wide)[SQUARE].dtype == torch.float32
    for folder in source, wide:
        printed = run("inspect", folder, "--fingerprint", "--json", "--max-memory", "1MB").stdout
        assert json.loads(printed)["fingerprint"] == expected
