"""--overwrite deletes only weights and what it replaces, and opens nothing to anyone."""

import errno
import os
import shutil
import struct

import pytest

from judges import file_faults, folders
from judges.model_files import CODE, KNOWN, OTHER, others_in, update, write
from judges.tensors import assert_same_bits
from judges.tokenizer import chat_words, save_tokenizer

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
NOBODY = 65534


@pytest.fixture
def bare(fixtures, tmp_path):
    return folders.copy(fixtures / "hf/gpt-oss-mxfp4", tmp_path / "bare")


@pytest.fixture
def full(bare, tmp_path):
    save_tokenizer(folders.copy(bare, tmp_path / "full"))
    return write(tmp_path / "full", KNOWN | {"modeling_ours.py": ""})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(run, out):
    return lambda source, to="hf", **options: run(
        "convert", source, out, "--to", to, "--overwrite", "--no-fsync", **options
    )


def test_its_own_output_is_replaced_in_every_layout(convert, full, out):
    write(full, OTHER | CODE | {"hf/config.json": {}})
    for layout in ["hf", "hf", "megatron", "megatron-bridge", "automodel", "openai", "hf"]:
        convert(full, layout)
    assert others_in(out) == others_in(full)


@pytest.mark.parametrize("before", ["hf", "megatron", "automodel"])
def test_the_same_models_tokenizer_is_kept(convert, bare, full, out, before):
    assert "no tokenizer" in convert(bare, before).stderr
    convert(full, before)
    said = convert(bare).stderr
    assert "no tokenizer" not in said and "keeping the tokenizer" in said
    assert others_in(out) == others_in(full)
    assert chat_words(out) == ["first", "hello", "wörld"]
    assert_same_bits(out, bare)


def test_another_models_tokenizer_is_in_the_way(run, convert, fixtures, full, out, tmp_path):
    convert(full)
    args = ["convert", fixtures / "hf/qwen3-moe", out, "--to", "hf", "--overwrite"]
    for more in ([], ["--dry-run"]):
        folders.assert_refused(run, tmp_path, *args, *more, naming=["LICENSE", "move them"])


def test_two_tokenizers_or_templates_are_not_mixed(run, convert, full, out, tmp_path):
    convert(full)
    args = ["convert", full, out, "--to", "hf", "--overwrite"]
    (full / "chat_template.jinja").unlink()
    shutil.rmtree(full / "additional_chat_templates")
    update(full / "tokenizer_config.json", chat_template="new")
    folders.assert_refused(run, tmp_path, *args, naming=["chat_template.jinja"])
    write(out, ["merges.txt"])
    folders.assert_refused(run, tmp_path, *args, naming=["merges.txt"])


def test_a_template_inside_a_replaced_file_is_not_lost(run, bare, out, tmp_path):
    write(folders.copy(bare, out), {"tokenizer_config.json": {"chat_template": "mine"}})
    args = ["convert", write(bare, {"tokenizer_config.json": {}}), out, "--to", "hf", "--overwrite"]
    folders.assert_refused(run, tmp_path, *args, naming=["chat template"])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_kill_at_any_step_loses_no_kept_file(command, run, bare, out, tmp_path, in_place):
    args = ["convert", bare, out, "--to", "hf", "--overwrite", "--no-fsync"]
    cwd = out if in_place else None

    def attempt(**faults):
        shutil.rmtree(out, ignore_errors=True)
        write(folders.copy(bare, out), ["tokenizer.json"])
        return file_faults.run(command, args, tmp_path, cwd, on="rename", **faults)

    for at in range(1, attempt().calls + 1):
        attempt(kind="kill", at=at)
        run(*args, "--resume", cwd=cwd)
        assert others_in(out) == {"tokenizer.json": b"x"}, at


def deny_nobodys_group(path, name, others=5):
    """user::rwx, group::r-x, group:nobody:---, mask::r-x, in the kernel's format."""
    no_id = 0xFFFFFFFF
    entries = [(1, 7, no_id), (4, 5, no_id), (8, 0, NOBODY), (16, 5, no_id), (32, others, no_id)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        pytest.skip("this file system has no ACLs")


def access(path):
    acls = {name: os.getxattr(path, name) for name in os.listxattr(path) if "acl" in name}
    return path.stat().st_uid, path.stat().st_gid, path.stat().st_mode, acls


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("owner", [None, NOBODY])
def test_a_destination_keeps_its_acls_and_owner(convert, bare, out, empty, owner):
    if owner and os.geteuid():
        pytest.skip("only root can give a folder away")
    out.mkdir() if empty else convert(bare)
    for name in (ACL, DEFAULT_ACL):
        deny_nobodys_group(out, name)
    if owner:
        os.chown(out, owner, owner)
    before = access(out)
    convert(bare)
    assert access(out) == before
    assert ACL in os.listxattr(out / "model.safetensors")


def test_a_destination_gains_no_acl_from_its_parent(convert, bare, out):
    convert(bare)
    before = access(out)
    deny_nobodys_group(out.parent, DEFAULT_ACL)
    convert(bare)
    assert access(out) == before


def test_private_files_stay_private(convert, full, out):
    folders.copy(full, out)
    for file in out.glob("model*"):
        file.chmod(0o600)
    deny_nobodys_group(out / "tokenizer.json", ACL, others=4)
    before = access(out / "tokenizer.json")
    convert(full)
    assert (out / "model.safetensors").stat().st_mode & 0o777 == 0o600
    assert access(out / "tokenizer.json") == before
