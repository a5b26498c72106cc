"""Hostile files are refused within a small address space, and their text stays text."""

import json
import resource
import struct
import zipfile

import pytest
import torch

from judges import folders

ESCAPES = "\x1b]0;title\x07\r\n\x9b\u202e'$(touch x)'"


@pytest.fixture
def qwen(fixtures, tmp_path):
    folder = folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "source")
    folders.edit_tensors(folder, {})
    return folder


@pytest.fixture
def megatron(run, fixtures, tmp_path):
    run("convert", fixtures / "hf/qwen3-moe", tmp_path / "saved", "--to", "megatron")
    return tmp_path / "saved/release"


@pytest.fixture
def refusal(run):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    return lambda *args: run("inspect", *args, code=2, preexec_fn=cap).stderr


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


HEADERS = {
    "more than 64 deep": lambda: b"[" * 10**7,
    "more values than the limit": lambda: b'{"a":[' + b"{}," * 30_000_000 + b"0]}",
    "axes": lambda: b'{"a":{"dtype":"F32","shape":[1,1,1,1,1,1,1],"data_offsets":[0,4]}}',
    "too large": lambda: b'{"a":{"dtype":"F32","shape":[4e12,4e12],"data_offsets":[0,4]}}',
}


@pytest.mark.parametrize("words", HEADERS)
def test_a_header(refusal, qwen, words):
    header = HEADERS[words]()
    next(qwen.glob("*.safetensors")).write_bytes(struct.pack("<Q", len(header)) + header)
    assert words in refusal(qwen)


def test_the_size_of_a_header(refusal, qwen):
    with next(qwen.glob("*.safetensors")).open("wb") as file:
        file.write(struct.pack("<Q", 2**33))
        file.truncate(2**34)
    assert "over the limit of 100000000" in refusal(qwen)


def test_the_number_of_tensors(refusal, qwen):
    homes = dict.fromkeys(map(str, range(2**19 + 1)), "a.safetensors")
    (qwen / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert "more tensors than the limit of 524288" in refusal(qwen)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 5000}, "over the limit of 4096"),
        ({"hidden_size": 2**24 + 1}, "outside 1 to"),
        ({"num_experts": 2**20, "num_local_experts": 2**20}, "experts are over the limit"),
        ({"num_attention_heads": 2**24, "num_key_value_heads": 2**24}, "heads are over the limit"),
        # As many as are allowed, which the files lack.
        ({"num_experts": 2**16, "num_local_experts": 2**16, "num_hidden_layers": 2}, "missing"),
    ],
)
def test_a_config(refusal, qwen, changes, words):
    edit_config(qwen, **changes)
    assert words in refusal(qwen)


@pytest.mark.parametrize(
    ("name", "size"), [(".metadata", 2**34), ("metadata.json", 2**34), ("run_config.yaml", 2**21)]
)
def test_the_size_of_a_file(refusal, megatron, name, size):
    with (megatron / name).open("wb") as file:
        file.truncate(size)
    assert "over the limit" in refusal(megatron)


@pytest.mark.parametrize(("opcode", "words"), [(b"(", "too deep"), (b"]", "too many values")])
def test_an_index(refusal, megatron, opcode, words):
    (megatron / ".metadata").write_bytes(b"\x80\x04" + opcode * 10**7)
    assert words in refusal(megatron)


def test_a_pickle_that_doubles_at_each_level(refusal, megatron):
    padding = b"B" + struct.pack("<I", 10**7) + bytes(10**7) + b"0"
    with zipfile.ZipFile(megatron / "common.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x04" + padding + b"N" + b"2\x86" * 40 + b".")
    assert "expands to far more" in refusal(megatron)


def test_yaml_that_doubles_at_each_level(refusal, megatron):
    lines = [f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40)]
    (megatron / "run_config.yaml").write_text("\n".join(["a0: &a0 x", *lines]))
    assert "too large" in refusal(megatron)


def assert_inert(result):
    text = result.stdout + result.stderr
    assert "title" in text
    assert not set(text) & set("\x1b\x07\r\x9b\u202e")


def test_a_tensors_name_is_escaped(run, fixtures, qwen):
    folders.edit_tensors(qwen, {ESCAPES: torch.zeros(1)})
    assert_inert(run("inspect", qwen, "--tensors", code=2))
    assert_inert(run("verify", fixtures / "hf/qwen3-moe", qwen, "--json", code=2))


def test_a_configs_text_is_escaped(run, qwen, tmp_path):
    (tmp_path / "more.json").write_text(json.dumps({ESCAPES: ESCAPES}))
    out = tmp_path / "out"
    assert_inert(run("convert", qwen, out, "--to", "hf", "--config", tmp_path / "more.json"))
    assert json.loads((out / "config.json").read_text())[ESCAPES] == ESCAPES
    assert (out / "config.json").read_text().replace("\n", "").isprintable()
    edit_config(qwen, model_type=ESCAPES)
    assert_inert(run("inspect", qwen))
    assert_inert(run("inspect", qwen, "--megatron-args", code=2))


@pytest.mark.parametrize("more", [[], ["--json"]])
def test_a_path_is_escaped(run, qwen, tmp_path, more):
    assert_inert(run("convert", qwen, tmp_path / ESCAPES, "--to", "hf", "--part", "0/2"))
    assert_inert(run("inspect", qwen.rename(tmp_path / f"a{ESCAPES}"), *more))
