"""A wrong base, a wrong order, damage or a difference that no patch holds is an error that names
the cause, and nothing is written."""

import random

import pytest
import torch

import reloom
from judges import file_faults, folders, patches
from judges.encodings import encoded, original  # noqa: F401
from judges.folders import assert_refused
from judges.patches import trained
from judges.tensors import assert_same_bits, edit_config, read_tensors

# ruff: noqa: F811

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def steps(original, tmp_path_factory):
    """A folder with the versions v0 to v3, the patches p1 to p3, and `fork` from v0 to v2."""
    folder = tmp_path_factory.mktemp("steps")
    folders.copy(original, folder / "v0")
    for n in (1, 2, 3):
        trained(folder / f"v{n - 1}", folder / f"v{n}", seed=n)
        reloom.diff(folder / f"v{n - 1}", folder / f"v{n}", folder / f"p{n}", fsync=False)
    reloom.diff(folder / "v0", folder / "v2", folder / "fork", fsync=False)
    return folder


@pytest.mark.parametrize(
    ("base", "names", "cause"),
    [
        ("v0", "p2", "an earlier patch is missing"),
        ("v1", "p1", "p1 already"),
        ("v2", "p1 p2 p3", "p2 already"),
        ("v0", "p2 p1", "wrong order"),
        ("v0", "p1 p3 p2", "wrong order"),
        ("v0", "p1 p3", "between them is missing"),
        ("v0", "p1 p1", "given twice"),
        ("v0", "p1 fork", "from the same weights"),
        ("v0", "v1", "is a folder"),
        ("v0", "v1/config.json", "no patch"),
        ("v0", "absent", "No such file"),
    ],
)
def test_a_wrong_base_or_order_is_named(run, steps, base, names, cause, tmp_path):
    given = [word for name in names.split() for word in ("--patch", steps / name)]
    args = ["convert", steps / base, tmp_path / "out", "--to", "hf", *given]
    assert_refused(run, tmp_path, *args, naming=[cause])


@pytest.mark.parametrize("bit", [0, 15])
def test_one_wrong_bit_is_found_where_the_patch_changes_nothing(steps, bit, tmp_path):
    """Also the sign of a zero, which `inspect --fingerprint` does not see."""

    def clear(tensors):
        tensors[NORM] = torch.zeros_like(tensors[NORM])

    def flip(tensors):
        tensors[NORM].view(torch.uint8)[bit // 8] ^= 1 << bit % 8

    old, new = (trained(steps / f"v{n}", tmp_path / f"v{n}", 0, change=clear) for n in (0, 1))
    reloom.diff(old, new, tmp_path / "patch", fsync=False)
    wrong = trained(old, tmp_path / "wrong", 0, change=flip)
    read, expected = {}, read_tensors(new)
    with pytest.raises(reloom.Error, match=r"not what the patch .* final_norm differs"):
        read.update(reloom.open(wrong, patch=tmp_path / "patch").tensors())
    assert read and NORM not in read
    assert_same_bits(read, {name: expected[name] for name in read})


def test_any_damage_is_found(steps, tmp_path):
    content, rng = (steps / "p1").read_bytes(), random.Random(0)
    damaged = [content[:size] for size in (0, 7, 59, 200, len(content) - 1)] + [content + b"\0"]
    for at in [*range(0, patches.HEADER.size, 3), *rng.sample(range(len(content)), 30)]:
        flipped = content[at] ^ 1 << rng.randrange(8)
        damaged.append(content[:at] + bytes([flipped]) + content[at + 1 :])
    for number, each in enumerate(damaged):
        file = tmp_path / str(number)
        file.write_bytes(each)
        with pytest.raises(reloom.Error, match=r"damaged|no patch|of version"):
            reloom.open(steps / "v0", patch=file).fingerprint()


def test_another_model_is_refused_on_opening(fixtures, steps, encoded):
    for base, options, cause in (
        (fixtures / "hf/qwen3-moe", {}, r"embedding has the shape \["),
        (steps / "v0", {"carry": True}, "--carry for both"),
        (encoded("int8"), {}, "is not what the patch"),
    ):
        with pytest.raises(reloom.Error, match=cause):
            reloom.open(base, patch=steps / "p1", **options)


def test_what_no_patch_holds_is_refused(run, steps, encoded, tmp_path):
    def edited(name, tensors=None, **settings):
        folder = folders.copy(steps / "v1", tmp_path / name)
        folders.edit_tensors(folder, tensors or {})
        edit_config(folder, **settings)
        return folder

    old, embedding = steps / "v0", read_tensors(steps / "v1")[EMBEDDING]
    partly = reloom.convert(
        old, tmp_path / "partly", "hf", quant="int8", quant_except="*.o_proj"
    ).path
    for first, second, options, naming in (
        (old, edited("eps", rms_norm_eps=0.5), [], ["rms_norm_eps", "weights alone"]),
        (old, edited("more", {"x": torch.ones(2)}), ["--carry"], ["has x, which", "lacks"]),
        (old, edited("less", {NORM: None}), ["--carry"], [f"has {NORM}, which", "lacks"]),
        (old, edited("cut", {EMBEDDING: embedding[1:]}), ["--carry"], ["has the shape"]),
        (old, edited("int", {NORM: torch.ones(128).int()}), ["--carry"], ["as bf16", "as i32"]),
        (old, edited("unknown", model_type="unknown"), [], ["--carry"]),
        (old, encoded("fp8-block"), [], ["as bf16", "fp8-block", "--like"]),
        (encoded("fp8-channel"), encoded("fp8-block"), [], ["fp8-channel", "fp8-block"]),
        (encoded("int8"), partly, [], ["as int8", "as bf16", "cannot change"]),
        (old, steps / "v1", ["--form", "other"], ["not a supported form"]),
        (old, steps / "v1", ["--like", old], ["sparse_disk"]),
    ):
        args = ["diff", first, second, tmp_path / "deep/patch", *options]
        assert_refused(run, tmp_path, *args, naming=naming)


def test_other_files_that_differ_are_named(steps, tmp_path):
    new = folders.copy(steps / "v1", tmp_path / "new")
    (new / "generation_config.json").write_text('{"temperature": 0.5}')
    report = reloom.diff(steps / "v0", new, tmp_path / "patch", dry_run=True)
    assert any(n.startswith("warning") and "generation_config.json" in n for n in report.notes)
    assert not reloom.diff(steps / "v0", steps / "v1", tmp_path / "patch", dry_run=True).notes


def test_only_a_patch_is_replaced_and_only_when_asked(run, steps, tmp_path):
    args = ["diff", steps / "v0", steps / "v2"]
    patch, other = tmp_path / "patch", tmp_path / "other"
    patch.write_bytes((steps / "p1").read_bytes())
    other.write_text("notes")
    assert_refused(run, tmp_path, *args, patch, naming=["--overwrite"])
    assert_refused(run, tmp_path, *args, other, "--overwrite", naming=["no patch"])
    assert_refused(run, tmp_path, *args, tmp_path, "--overwrite", naming=["is a folder"])
    assert_refused(run, tmp_path, *args, patch, "--patch", patch, "--overwrite", naming=["inputs"])
    run(*args, patch, "--overwrite")
    assert folders.snapshot(tmp_path) == {"patch": (steps / "fork").read_bytes(), "other": b"notes"}


def test_it_appears_whole_or_not_at_all(command, run, steps, tmp_path):
    args = ["diff", steps / "v0", steps / "v1", tmp_path / "patch"]
    calls = file_faults.run(command, args, tmp_path, on="pwrite").calls
    (tmp_path / "patch").unlink()
    for at in (1, calls // 2, calls):
        assert (
            file_faults.run(command, args, tmp_path, on="pwrite", kind="enospc", at=at).returncode
            == 2
        )
        assert not folders.snapshot(tmp_path)
    assert (
        file_faults.run(command, args, tmp_path, on="pwrite", kind="kill", at=calls).returncode < 0
    )
    assert not (tmp_path / "patch").exists()
    run(*args)
    assert folders.snapshot(tmp_path) == {"patch": (steps / "p1").read_bytes()}


def test_it_is_never_ignored(run, steps, tmp_path):
    old, patch = steps / "v0", steps / "p1"
    weights = reloom.open(old, patch=patch)
    for call in (
        lambda: reloom.verify(weights, patch=patch),
        lambda: reloom.verify(old, patch_b=patch),
        lambda: reloom.open(torch.nn.Linear(1, 1), patch=patch),
        lambda: reloom.convert(old, tmp_path / "out", "peft", patch=patch),
        lambda: reloom.convert(old, tmp_path / "out", "hf", like=weights),
        lambda: reloom.open(old, patch={patch, steps / "p2"}),
        lambda: reloom.open(old, patch=""),
    ):
        with pytest.raises(reloom.Error, match=r"patch(_b)? is|or patch"):
            call()
    args = ["convert", old, tmp_path / "out", "--to", "peft", "--patch", patch]
    assert_refused(run, tmp_path, *args, naming=["--patch is for a model"])
    assert_refused(run, tmp_path, "verify", old, "--patch-b", patch, naming=["second checkpoint"])
