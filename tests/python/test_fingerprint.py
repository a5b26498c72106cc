"""Fingerprints, judged by NumPy code that follows docs/fingerprint.md and reads no layout."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import reloom
from judges import folders
from judges.tensors import edit_config, read_config, read_tensors

TESTS = Path(__file__).resolve().parents[1]
DOC = (TESTS.parent / "docs/fingerprint.md").read_text()
GOLDEN = json.loads((TESTS / "fixtures/fingerprints.json").read_text())
MEGATRON = sorted(path.name for path in (TESTS / "fixtures/megatron").iterdir())

RENAMED = {
    "embed_tokens": "embedding",
    "lm_head": "head",
    r"^norm": "final_norm",
    "input_layernorm": "attention.norm",
    "post_attention_layernorm": "mlp.norm",
    "self_attn": "attention",
    "o_proj": "out",
    r"mlp\.(gate|router)\b": "router",
    r"mlp\.experts": "experts",
    "_proj": "",
    "_bias": ".bias",
}


def hashes(index, values):
    bits = np.where(values == 0, 0, values.view(np.uint32))
    return hashes_of_bits(index, np.where(np.isnan(values), 0x7FC00000, bits).astype(np.uint64))


def hashes_of_bits(index, bits):
    x = (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = ((x ^ (x >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)) ^ bits
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def digest(tensor):
    values = tensor.float().flatten().numpy()
    return f"{hashes(np.arange(values.size, dtype=np.uint64), values).sum():016x}"


def parameters_of(folder):
    """The logical parameters of an unquantized Hugging Face folder."""
    found, experts = {}, {}
    for key, tensor in read_tensors(folder).items():
        name = key.removeprefix("model.").removesuffix(".weight")
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if apart := re.fullmatch(r"(.*experts)\.(\d+)(.*)", name):
            experts.setdefault(apart[1] + apart[3], {})[int(apart[2])] = tensor
            continue
        value = tensor.mT if tensor.ndim == 3 else tensor  # GPT-OSS stores [expert, in, out].
        if "gate_up" in name:
            found[name.replace("gate_up", "gate")] = value[:, 0::2]
            found[name.replace("gate_up", "up")] = value[:, 1::2]
        else:
            found[name] = value
    for name, parts in experts.items():
        found[name] = torch.stack([parts[number] for number in sorted(parts)])
    return found


def expected_of(folder):
    digests = {name: digest(tensor) for name, tensor in parameters_of(folder).items()}
    return {"version": 1, "parameters": digests}


@pytest.fixture
def fingerprint(run):
    def fingerprint(*args):
        return json.loads(run("inspect", *args, "--fingerprint", "--json").stdout)["fingerprint"]

    return fingerprint


def test_the_documented_hashes():
    rows = re.findall(r"^\| (\d+) \| (\S+) \| `([0-9a-f]{16})` \|$", DOC, re.MULTILINE)
    assert len(rows) == 7
    for index, value, expected in rows:
        found = hashes(np.array([int(index)], np.uint64), np.array([float(value)], np.float32))
        assert f"{found[0]:016x}" == expected


def test_the_documented_torch_code_adds_shards_up():
    scope = {}
    exec(re.search(r"```python\n(import torch.*?)```", DOC, re.DOTALL)[1], scope)
    whole = torch.randn(3, 8, 10, generator=torch.Generator().manual_seed(0))
    whole[0, 0, :4] = torch.tensor([-0.0, -torch.nan, -torch.inf, 1e-45])
    index = torch.arange(whole.numel()).view_as(whole)
    shares = map(scope["share"], index.chunk(2, dim=2), whole.chunk(2, dim=2))
    assert f"{sum(shares).item() % 2**64:016x}" == digest(whole)


@pytest.mark.parametrize(
    ("name", "plain"),
    [("gpt-oss-mxfp4-square", "gpt-oss-mxfp4-square/expected"), ("qwen3-moe", "qwen3-moe")],
)
def test_golden_fingerprints(fixtures, fingerprint, name, plain):
    assert expected_of(fixtures / "hf" / plain) == GOLDEN[name]
    assert fingerprint(fixtures / "hf" / name) == GOLDEN[name]
    assert reloom.open(fixtures / "hf" / name).fingerprint() == GOLDEN[name]


@pytest.mark.parametrize("name", MEGATRON)
def test_sharding_does_not_show(fixtures, fingerprint, name):
    home = fixtures / "megatron" / name
    expected = expected_of(home / "hf")
    assert fingerprint(home / "hf") == expected
    assert fingerprint(home / "megatron", "--config", home / "hf") == expected


def test_encoding_and_threads_do_not_show(run, fixtures, fingerprint, tmp_path):
    packed = fixtures / "hf/gpt-oss-mxfp4"
    expected = expected_of(packed / "expected")
    run("convert", packed, tmp_path / "f32", "--to", "hf", "--dtype", "f32")
    for folder in packed, packed / "expected", fixtures / "hf/gpt-oss-original", tmp_path / "f32":
        for limits in ["--threads", 1, "--max-memory", "1MB"], ["--threads", 7]:
            assert fingerprint(folder, *limits) == expected, folder


def test_f16_widens_exactly(run, fixtures, fingerprint, tmp_path):
    run("convert", fixtures / "hf/gpt-oss-mxfp4", tmp_path / "f16", "--to", "hf", "--dtype", "f16")
    assert fingerprint(tmp_path / "f16") == expected_of(tmp_path / "f16")


def edited(matrices, values):
    result = matrices.clone()
    result[1, 2, : len(values)] = torch.tensor(values)
    return result


@pytest.mark.parametrize(
    ("before", "after", "shows"),
    [
        pytest.param([1.0], [1 + 2**-23], True, id="last bit"),
        pytest.param([1.0, 2.0], [2.0, 1.0], True, id="swap"),
        pytest.param([0.0, 0.0, 1.0], [0.0, 1.0, 0.0], True, id="zeros moved"),
        pytest.param([1.0, 2.0], [-1.0, -2.0], True, id="two signs"),
        pytest.param([1.0, -1.0], [-1.0, 1.0], True, id="opposite signs"),
        pytest.param([torch.inf], [torch.nan], True, id="infinity"),
        pytest.param([0.0, torch.nan], [-0.0, -torch.nan], False, id="canonical"),
        pytest.param(torch.clone, lambda x: x.mT, True, id="transpose"),
        pytest.param(torch.clone, lambda x: x.roll(1, 0), True, id="experts"),
    ],
)
def test_what_shows(fixtures, fingerprint, tmp_path, before, after, shows):
    folder = folders.copy(fixtures / "hf/gpt-oss-mxfp4-square/expected", tmp_path / "model")
    key = "model.layers.1.mlp.experts.down_proj"
    down, found = read_tensors(folder)[key].float(), []
    for change in before, after:
        folders.edit_tensors(
            folder, {key: change(down) if callable(change) else edited(down, change)}
        )
        found.append(fingerprint(folder))
        assert found[-1] == expected_of(folder)
    first, second = (each["parameters"] for each in found)
    differing = [name for name in first if first[name] != second[name]]
    assert differing == (["layers.1.experts.down"] if shows else [])


def test_a_tied_head_counts_once_and_must_be_equal(run, fixtures, fingerprint, tmp_path):
    folder = folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "model")
    edit_config(folder, tie_word_embeddings=True)
    assert "lm_head.weight" in run("inspect", folder, "--fingerprint", code=2).stderr
    embedding = read_tensors(folder)["model.embed_tokens.weight"]
    folders.edit_tensors(folder, {"lm_head.weight": embedding})
    untied = GOLDEN["qwen3-moe"]["parameters"]
    assert fingerprint(folder)["parameters"] == {k: v for k, v in untied.items() if k != "head"}


def test_the_table_of_names_is_what_the_families_have(run, fingerprint, tmp_path):
    table = DOC[DOC.index("| Within |") :].split("\n\n")[0].splitlines()[2:]
    documented = {
        within.strip(" `") + name
        for _, within, names, *_ in (row.split("|") for row in table)
        for name in re.findall(r"`(.+?)`", names)
    }
    found, types = set(), set()
    for preset in re.findall(r"tiny-[\w.-]*\w", run("sample", "--help").stdout):
        run("sample", tmp_path / preset, "--model", preset, "--no-fsync")
        config = read_config(tmp_path / preset)
        types.add(config["model_type"])
        found |= fingerprint(tmp_path / preset)["parameters"].keys()
        if "num_nextn_predict_layers" in config:
            edit_config(tmp_path / preset, num_nextn_predict_layers=1)
            deeper = tmp_path / f"{preset}-mtp"
            run("sample", deeper, "--model", tmp_path / preset / "config.json", "--no-fsync")
            found |= fingerprint(deeper)["parameters"].keys()
    owners = {re.sub(r"\.(bias|(in|out)put_(min|max))$", "", name) for name in found}
    assert {re.sub(r"\.\d+\.", ".N.", name) for name in owners} == documented
    # A family without a tiny preset would escape that.
    refusal = run("verify", tmp_path / preset, "--carry", "--logits", code=2).stderr
    assert set(refusal.split("The families are ")[1].strip().split(", ")) == types
