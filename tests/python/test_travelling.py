"""Which files of a folder travel with the weights, and which must not."""

import json
import os
import random
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import reloom
from judges import folders
from judges.model_files import CODE, COPIES, KNOWN, OTHER, others_in, update, write
from judges.tensors import assert_same_bits, read_tensors
from judges.tokenizer import save_tokenizer

PRIVATE = ["train.py", "launch.sh", "args.yaml", "data/train.jsonl", "readme.sh", "params.json"]


@pytest.fixture
def source(fixtures, tmp_path):
    folder = folders.copy(fixtures / "hf/gpt-oss-mxfp4", tmp_path / "source")
    save_tokenizer(folder)
    return write(folder, KNOWN)


def convert(source, out, to="hf", **options):
    return "\n".join(reloom.convert(source, out, to, fsync=False, **options).notes)


@pytest.mark.parametrize("layout", ["hf", "megatron", "megatron-bridge", "automodel", "openai"])
def test_every_file_of_a_plain_folder_travels(fixtures, source, tmp_path, layout):
    write(source, OTHER | CODE | {"tekken.json": "{}", "hf/notes.md": "", "head/config.json": "{}"})
    write(source, ["optimization/notes.md", "checkpoint-notes.md", "params.json"])
    save_file({"linear.weight": torch.ones(2)}, source / "head/model.safetensors")
    expected = others_in(source)
    staying = [*COPIES, ".env", "figures/.x", "__pycache__/a.pyc", "hf_token.txt", "dtypes.json"]
    said = convert(write(source, staying), tmp_path / "there", layout)
    assert [name for name in staying if name.split("/")[0] not in said] == []
    convert(tmp_path / "there", tmp_path / "back")
    assert others_in(tmp_path / "back") == expected
    assert reloom.verify(tmp_path / "back", fixtures / "hf/gpt-oss-mxfp4")


@pytest.mark.parametrize("sign", [[], ["trainer_state.json"]], ids=["plain", "run"])
def test_a_tokenizer_with_custom_code_loads(source, tmp_path, monkeypatch, sign):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    write(source, CODE | dict.fromkeys(sign, "{}"))
    auto_map = {"AutoTokenizer": [None, "tokenization_ours.OurTokenizer"]}
    update(source / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="OurTokenizer")
    convert(source, tmp_path / "megatron", "megatron")
    out = tmp_path / f"out{len(sign)}"
    convert(tmp_path / "megatron", out)
    assert (
        transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True).greet() == "HELLO"
    )


@pytest.mark.parametrize(
    "sign",
    [
        *("trainer_state.json", "training_args.bin", "optimizer.pt", "rng_state_0.pth", "latest"),
        *("checkpoint-5/x", "global_step3/x", "out/step_2/x", "wandb/x", "runs/a/events"),
        *("train.log", "slurm-12.out", "eval/events.out.tfevents.1", "trainer_log.jsonl"),
        *("optimizer.bin", "state/optimizer.pt", "checkpoint-last/x", "tmp_step_3/x", "step300/x"),
        *("train.log.1", "training_log.csv", "training_args.json", "stdout.txt"),
    ],
)
def test_only_known_files_travel_from_a_run(source, tmp_path, sign):
    expected = others_in(source)
    said = convert(write(source, [sign, *PRIVATE]), tmp_path / "out")
    assert others_in(tmp_path / "out") == expected
    assert [name for name in [sign, *PRIVATE] if name.split("/")[0] not in said] == []
    assert ("optimizer state" in said) == sign.startswith(("trainer_state", "optimizer", "global"))


def test_what_a_runs_custom_code_imports_travels(source, tmp_path):
    code = {
        "net.py": "from . import a, b as train\nfrom .pkg.c import (\n x, # )\n y,\n)\nimport d.e",
        "a.py": "import secrets\n# import train\n",
        "b.py": "def f():\r\n    from .a import \\\r\n  z; from .pkg import f\r\n",
        "pkg/__init__.py": "",
        "pkg/c.py": "from ..g import h\nfrom ...outside import i",
        "pkg/f.py": "",
        "g.py": "from .net import j",
        "d/e.py": "",
        "tokenization_x.py": "NAMES = {'vocab_file': 'words.bpe'}",
        "words.bpe": "",
    }
    update(source / "config.json", auto_map={"AutoModel": "net.Net"}, note="train.py")
    expected = others_in(write(source, code))
    write(source, ["train.log", "secrets.py", "pkg/job.py", "../outside.py", *PRIVATE])
    convert(source, tmp_path / "out")
    assert others_in(tmp_path / "out") == expected


def test_random_trees_arrive_whole(source, tmp_path):
    draw = random.Random(0)
    for number in range(40):
        parts = draw.choices(["a", "b c", "é", "model", "release", "hf"], k=draw.randrange(4))
        write(source, {"/".join([*parts, f"file {number}.dat"]): str(draw.random())})
    (source / os.fsdecode(b"latin-\xe9")).write_bytes(draw.randbytes(3_000_000))
    convert(source, tmp_path / "megatron", "megatron")
    convert(tmp_path / "megatron", tmp_path / "back")
    assert others_in(tmp_path / "back") == others_in(source)
    assert "LICENSE" in reloom.open(source).describe()["companions"]


def test_a_base_gives_its_files_but_a_lone_config_gives_only_known_ones(fixtures, tmp_path):
    pair = fixtures / "megatron/gptoss_h2i_tp2"
    base = write(folders.copy(pair / "hf", tmp_path / "base"), KNOWN | OTHER)
    convert(pair / "megatron", tmp_path / "all", config=base)
    assert others_in(tmp_path / "all") == others_in(base)
    for file in base.glob("model*"):
        file.unlink()
    assert "notes" in convert(pair / "megatron", tmp_path / "some", config=base / "config.json")
    assert KNOWN.keys() <= others_in(tmp_path / "some").keys()
    assert not OTHER.keys() & others_in(tmp_path / "some").keys()


def test_weights_that_are_read_are_not_said_to_stay(fixtures, tmp_path):
    home = fixtures / "hf/automodel-qwen3-moe"
    said = convert(home / "dcp-ep2", tmp_path / "out", config=home / "hf")
    assert "distcp" not in said and ".metadata" not in said and "safetensors" not in said


def test_links_and_odd_files_smuggle_nothing_and_stop_nothing(source, tmp_path):
    expected = others_in(source) | {"alias": b"terms"}
    write(tmp_path, {"home/diary": "mine", "source/.env": "mine"})
    write(source, {"logo.png": "version https://git-lfs.github.com/spec/v1\n"})
    links = {"diary": "../home/diary", "home": "../home", "env": ".env", "loop": ".", "no": "none"}
    for name, target in (links | {"alias": "LICENSE"}).items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "pipe")
    said = convert(source, tmp_path / "out")
    assert others_in(tmp_path / "out") == expected
    assert [name for name in [*links, "pipe", "logo.png"] if name not in said] == []


@pytest.mark.parametrize("name", ["letters.py", "tekken.json"])
def test_a_link_to_what_a_tokenizer_needs_is_followed_or_refused(source, tmp_path, name):
    expected = others_in(write(source, CODE | {"tekken.json": "{}"}))
    (source / name).symlink_to((source / name).rename(tmp_path / name))
    convert(source, tmp_path / "out")
    assert others_in(tmp_path / "out") == expected
    (tmp_path / name).symlink_to((tmp_path / name).rename(tmp_path / "diary"))
    with pytest.raises(reloom.Error, match=f"{name} is a link that leads out"):
        reloom.open(source)


def test_a_folder_of_links_to_another_model(source, tmp_path):
    (tmp_path / "links").mkdir()
    for entry in write(source, OTHER).iterdir():
        (tmp_path / "links" / entry.name).symlink_to(entry)
    convert(tmp_path / "links", tmp_path / "out")
    assert others_in(tmp_path / "out") == others_in(source)


def test_output_inside_the_source_does_not_travel(source):
    expected = others_in(source)
    for layout in ["megatron-bridge", "automodel", "hf"]:
        convert(source, source / layout, layout)
    assert convert(source, source / "hf", overwrite=True).count("megatron-bridge/") == 1
    assert others_in(source / "hf") == expected


def test_shards_in_a_subfolder_are_not_copied_too(source, tmp_path):
    expected, tensors = others_in(source), read_tensors(source)
    index = source / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    (source / "parts").mkdir()
    for file in set(homes.values()):
        (source / file).rename(source / "parts" / file[6:])
    update(index, weight_map={name: f"parts/{file[6:]}" for name, file in homes.items()})
    convert(source, tmp_path / "out")
    assert others_in(tmp_path / "out") == expected
    assert_same_bits(tmp_path / "out", tensors)


def test_editing_other_files_wastes_no_finished_part(source, tmp_path):
    write(source, ["notes"])
    convert_part = {"to": "hf", "max_shard_size": 50_000}
    reloom.convert(source, tmp_path / "out", part=(0, 2), **convert_part)
    (source / "notes").rename(source / "CHANGES")
    reloom.convert(write(source, ["README.md"]), tmp_path / "out", part=(1, 2), **convert_part)
    assert others_in(tmp_path / "out") == others_in(source)
