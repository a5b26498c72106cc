"""OLD with a patch is NEW bit for bit, as safetensors reads both, in every layout and encoding."""

import json
import random
import re
import shutil
import tarfile

import numpy as np
import pytest
import torch

import reloom
import reloom.torch
from judges import encodings, file_faults, folders, lora, patches, quantizers
from judges.encodings import encode, encoded, original  # noqa: F401
from judges.hf_models import load_model
from judges.mtp_models import make_mtp_reference, without_mtp, write_folder
from judges.patches import trained
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors
from reloom.distributed import LiveModel
from test_fingerprint import hashes_of_bits

# ruff: noqa: F811


def diff(old, new, file, **options):
    return reloom.diff(old, new, file, fsync=False, **options).path


def patched(source, patch, layout="hf", **options):
    return dict(reloom.open(source, patch=patch, **options).tensors(layout))


def converted(source, folder, layout="hf", **options):
    reloom.convert(source, folder, layout, fsync=False, **options)
    return folder


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("megatron/gptoss_tp2_pp2_ep2", ["megatron", "legacy"]),
        ("megatron/gptoss_h2i_tp2", ["megatron"]),
        ("megatron/gptoss_square_ep2", ["megatron"]),
        ("megatron/qwen3moe_tp2_pp2_ep2", ["megatron"]),
        ("megatron/qwen3moe_localspec_tp2_ep2", ["megatron"]),
        ("hf/automodel-gpt-oss", ["dcp-ep2-shard2", "safetensors-ep2"]),
        ("hf/automodel-qwen3-moe", ["dcp-ep2", "safetensors-ep2-shard2"]),
    ],
)
def test_any_two_layouts_give_one_patch_for_all(fixtures, model, layouts, tmp_path):
    old = fixtures / model / "hf"
    new = trained(old, tmp_path / "new")
    report = reloom.diff(old, new, tmp_path / "patch", fsync=False)
    assert report.changed == patches.count_changes(old, new) > 0
    assert report.bytes == report.path.stat().st_size
    expected = dict(reloom.open(new).tensors())
    assert_same_bits(patched(old, report.path), expected)
    for layout in layouts:
        other = fixtures / model / layout
        assert_same_bits(patched(other, report.path, config=old), expected)
        again = diff(other, new, tmp_path / layout, config=old, threads=3, max_memory="1MB")
        assert again.read_bytes() == report.path.read_bytes()
        back = diff(new, other, tmp_path / f"back-{layout}", config=old)
        assert_same_bits(patched(new, back), dict(reloom.open(old).tensors()))


def test_shifted_norms_and_mtp_cross_layouts(fixtures, tmp_path):
    old, saved = (fixtures / "families/qwen3_5_moe" / name for name in ("hf", "megatron"))
    old = converted(saved, tmp_path / "old", config=old)
    new = trained(old, tmp_path / "new")
    patch = diff(old, new, tmp_path / "patch")
    assert_same_bits(patched(saved, patch, config=old), new)


def test_mtp_tables_follow_what_they_repeat(tmp_path):
    make_mtp_reference(tmp_path / "old", "deepseek-v3")
    old = tmp_path / "old"
    own = trained(old, tmp_path / "own")
    assert_same_bits(patched(old, diff(old, own, tmp_path / "own.patch")), own)

    def repeat(tensors):
        for name in tensors:
            if name.endswith("shared_head.head.weight"):
                tensors[name] = tensors["lm_head.weight"].clone()
            if name.endswith("embed_tokens.weight"):
                tensors[name] = tensors["model.embed_tokens.weight"].clone()

    new = trained(old, tmp_path / "new", change=repeat)
    bare = folders.copy(old, tmp_path / "bare")
    tables = [
        name for name in read_tensors(old) if re.search(r"\d\.(embed|shared_head.head)", name)
    ]
    folders.edit_tensors(bare, dict.fromkeys(tables))
    patch = diff(bare, new, tmp_path / "patch")
    assert_same_bits(patched(old, patch), new)
    assert reloom.verify(bare, new, patch=patch)
    with pytest.raises(reloom.Error, match=r"mtp.embedding, which .* lacks"):
        reloom.open(bare, patch=tmp_path / "own.patch")

    config = read_config(old)
    main = write_folder(tmp_path / "main", without_mtp(read_tensors(old), config), config)
    weights = reloom.open(main, patch=patch)
    assert any("left out" in note for note in weights.notes)
    assert_same_bits(dict(weights.tensors()), without_mtp(read_tensors(new), config))
    with pytest.raises(reloom.Error, match=r"only .*old has"):
        diff(old, main, tmp_path / "lost")


@pytest.mark.parametrize("encoding", encodings.ALL)
def test_codes_and_scales_are_patched(original, encoded, encoding, tmp_path):
    def move(tensors):
        for tensor in tensors.values():
            tensor.view(-1)[::97] *= -1

    old = encoded(encoding)
    new = encode(trained(original, tmp_path / "wide", 0, change=move), tmp_path / "new", encoding)
    for carry in (False, True):
        patch = diff(old, new, tmp_path / f"{carry}.patch", carry=carry)
        assert patch.stat().st_size < sum(f.stat().st_size for f in new.iterdir()) / 5
        out = converted(old, tmp_path / f"{carry}-out", patch=patch, carry=carry)
        plain = converted(new, tmp_path / f"{carry}-plain", carry=carry)
        assert folders.snapshot(out) == folders.snapshot(plain)
        if encoding in encodings.WRITTEN:
            assert_same_bits(out, new)


def test_a_patched_model_is_written_like_its_release(original, encoded, tmp_path):
    new = trained(original, tmp_path / "new", 0.3)
    release = encoded("fp8-block")
    expected = converted(new, tmp_path / "expected", like=release)
    for number, (old, later) in enumerate([(original, new), (release, new), (release, expected)]):
        patch = diff(old, later, tmp_path / f"{number}.patch")
        assert_same_bits(
            converted(old, tmp_path / str(number), patch=patch, like=release), expected
        )


@pytest.mark.parametrize("rows", [128, 256])
def test_fused_codes_are_patched(original, rows, tmp_path):
    """In blocks of 256 rows, gate and up share their scales, and cannot be parted."""

    def fused(source, folder):
        load_model(source).save_pretrained(folder, save_original_format=False)
        tensors = read_tensors(folder)
        for name in [name for name in tensors if name.endswith("_proj")]:
            pairs = [quantizers.encode_fp8(matrix, (rows, 128)) for matrix in tensors[name]]
            tensors[name], tensors[f"{name}_scale_inv"] = map(torch.stack, zip(*pairs, strict=True))
        folders.write_shards(folder, tensors)
        settings = {"quant_method": "fp8", "weight_block_size": [rows, 128]}
        edit_config(folder, quantization_config=settings)
        return folder

    old = fused(original, tmp_path / "old")
    new = fused(trained(original, tmp_path / "later", 0.5), tmp_path / "new")
    patch, expected = diff(old, new, tmp_path / "patch"), converted(new, tmp_path / "expected")
    assert_same_bits(patched(old, patch), expected)
    apart = converted(old, tmp_path / "apart")
    if rows == 128:
        assert_same_bits(patched(apart, patch), expected)
    else:
        with pytest.raises(reloom.Error, match="only where both hold them alike"):
            patched(apart, patch)


def test_calibrated_scales_are_patched(encoded, tmp_path):
    old = folders.copy(encoded("nvfp4:modelopt"), tmp_path / "old")
    scales = [name for name in read_tensors(old) if name.endswith("weight_scale_2")]
    scales = [name.replace("weight_scale_2", "input_scale") for name in scales]
    folders.edit_tensors(old, {name: torch.tensor(0.5) for name in scales})
    new = folders.copy(old, tmp_path / "new")
    folders.edit_tensors(new, {scales[1]: torch.tensor(0.75)})
    patch = diff(old, new, tmp_path / "patch")
    assert_same_bits(converted(old, tmp_path / "out", patch=patch), new)
    folders.edit_tensors(new, {scales[1]: None})
    with pytest.raises(reloom.Error, match=r"input_scale, which .* lacks"):
        diff(old, new, tmp_path / "other")


def test_packed_experts_are_patched_in_either_layout(fixtures, tmp_path):
    def move(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("_blocks", "_scales")):
                tensor.view(-1)[::101] ^= 1

    old = fixtures / "hf/gpt-oss-mxfp4"
    new = trained(old, tmp_path / "new", change=move)
    patch = diff(old, new, tmp_path / "patch")
    assert_same_bits(patched(fixtures / "hf/gpt-oss-original", patch, config=old), new)
    prompt = torch.arange(8)[None]
    models = reloom.torch.load(old, patch=patch), reloom.torch.load(new)
    assert torch.equal(*(model(prompt).logits for model in models))


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize(
    ("first", "second"), [("bf16", "f32"), ("f32", "bf16"), ("bf16", "f16"), ("fp8-block", "bf16")]
)
def test_the_result_has_the_newer_dtype(original, encoded, first, second, carry, tmp_path):
    old = encoded(first) if "-" in first else converted(original, tmp_path / "old", dtype=first)
    new = trained(converted(old, tmp_path / "cast", dtype=second), tmp_path / "new")
    report = reloom.diff(old, new, tmp_path / "patch", carry=carry, fsync=False)
    assert report.changed == patches.count_changes(tmp_path / "cast", new)
    out = converted(old, tmp_path / "out", patch=report.path, carry=carry)
    assert_same_bits(out, new)
    assert read_config(out) == read_config(new)
    assert reloom.verify(old, new, patch=report.path, carry=carry)


def test_a_decoded_model_loses_the_files_about_its_encoding(original, encoded, tmp_path):
    old = encoded("nvfp4:modelopt")
    assert (old / "hf_quant_config.json").exists()
    patch = diff(old, original, tmp_path / "patch", carry=True)
    out = converted(old, tmp_path / "out", patch=patch, carry=True)
    assert folders.snapshot(out) == folders.snapshot(
        converted(original, tmp_path / "plain", carry=True)
    )


def test_a_patch_in_the_models_folder_does_not_travel(original, tmp_path):
    new = trained(original, tmp_path / "new")
    patch = diff(original, new, new / "step")
    (new / "code.patch").write_text("diff --git")
    (new / "empty").touch()
    [note] = reloom.diff(original, new, patch, overwrite=True, fsync=False).notes
    assert note.endswith(": code.patch, empty")
    report = reloom.convert(new, tmp_path / "out", "hf", fsync=False)
    assert {"step", "code.patch", "empty"} - set(folders.snapshot(report.path)) == {"step"}
    assert any("step in" in note and "other weights" in note for note in report.notes)


def test_a_chain_may_change_dtypes_and_takes_an_adapter(original, tmp_path):
    versions = [original, trained(original, tmp_path / "1"), trained(original, tmp_path / "2", 1)]
    versions += [trained(converted(versions[2], tmp_path / "wide", dtype="f32"), tmp_path / "3")]
    chain = []
    for version in versions[1:]:
        chain.append(diff(original, version, tmp_path / f"{version.name}.patch", patch=chain))
        assert_same_bits(patched(original, chain), version)
    assert_same_bits(patched(versions[1], chain[1:]), versions[3])
    lora.train(load_model(original), tmp_path / "lora", target_modules=["q_proj"])
    assert_same_bits(
        patched(original, chain, lora=tmp_path / "lora"),
        patched(versions[3], None, lora=tmp_path / "lora"),
    )
    merged = reloom.open(original, lora=tmp_path / "lora")
    result = patched(original, diff(original, merged, tmp_path / "merged.patch"))
    exact = {name: t for name, t in merged.tensors(dtype="f32") if "q_proj" in name}
    assert_same_bits(result, read_tensors(original) | exact)


@pytest.mark.parametrize("seed", range(6))
def test_any_bits_of_any_carried_tensors(seed, tmp_path):
    """Random bits have NaNs, infinities and both zeros. Some tensors span several pages."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8]
    shapes = [(), (0, 3), (1,), (7, 1), (300, 700), (2, 70001), (3, 5, 2, 4), (9, 64, 257)]

    def draw(dtype, shape):
        size = (*shape, dtype.itemsize)
        drawn = torch.randint(256, size, dtype=torch.uint8, generator=generator)
        return drawn.view(dtype).reshape(shape)

    tensors = {f"t{n}": draw(rng.choice(dtypes), shape) for n, shape in enumerate(shapes)}
    versions, chain = [], []
    for number in range(3):
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / "config.json").write_text('{"model_type": "unknown"}')
        folders.write_shards(folder, tensors)
        if versions:
            chain.append(diff(versions[-1], folder, tmp_path / f"{number}.patch"))
        versions.append(folder)
        for name, tensor in tensors.items():
            moves = torch.rand(tensor.shape, generator=generator) < rng.choice([0, 1e-4, 0.1, 1])
            tensors[name] = tensor.clone()
            tensors[name][moves] = draw(tensor.dtype, tensor.shape)[moves]
    options = {"threads": rng.randint(1, 4), "max_memory": rng.choice(["1MB", "64MB"])}
    assert_same_bits(converted(versions[0], tmp_path / "out", patch=chain, **options), versions[2])


@pytest.fixture(scope="module")
def large(run, fixtures, tmp_path_factory):
    """A bf16 GPT-OSS whose transposed, interleaved experts span pages, and its next version."""
    folder = tmp_path_factory.mktemp("large")
    config = read_config(fixtures / "megatron/gptoss_square_ep2/hf")
    config.update(hidden_size=704, intermediate_size=512, num_local_experts=4, vocab_size=1000)
    (folder / "config.json").write_text(json.dumps(config))
    run("sample", folder / "old", "--model", folder / "config.json", "--layers", 1, "--no-fsync")
    trained(folder / "old", folder / "new", 0.002)
    diff(folder / "old", folder / "new", folder / "patch")
    yield folder / "old", folder / "new", folder / "patch"
    shutil.rmtree(folder)


def test_a_changed_value_takes_at_most_two_and_a_half_bytes(large):
    old, new, patch = large
    assert patch.stat().st_size <= 2.5 * patches.count_changes(old, new)


def test_a_patch_is_never_much_larger_than_the_model(large, tmp_path):
    def redraw(tensors):
        for tensor in tensors.values():
            tensor.view(torch.int16).random_(-(2**15), 2**15)

    new = trained(large[0], tmp_path / "new", change=redraw)
    patch = diff(large[0], new, tmp_path / "patch", threads=4, max_memory="40MB")
    assert patch.stat().st_size < 1.001 * sum(t.nbytes for t in read_tensors(new).values())
    assert_same_bits(patched(large[0], patch), new)


def test_pages_are_read_in_any_order_and_arrangement(large, tmp_path):
    old, new, patch = large
    saved = converted(old, tmp_path / "saved", "megatron")
    for source, memory in ((old, "1MB"), (saved, "1MB"), (old, None)):
        out = converted(source, tmp_path / "out", patch=patch, max_memory=memory, overwrite=True)
        assert_same_bits(out, new)
    assert reloom.open(saved, patch=patch).fingerprint() == reloom.open(new).fingerprint()


@pytest.mark.parametrize("quant", ["mxfp4", "fp8-block"])
def test_cells_span_pages_and_ragged_blocks(large, quant, tmp_path):
    options = {"quant": quant, "carry": quant != "mxfp4"}
    if options["carry"]:
        options["quant_only"] = "*.self_attn.*_proj"
    old, new = (converted(each, tmp_path / each.name, **options) for each in large[:2])
    patch = diff(old, new, tmp_path / "patch")
    assert_same_bits(converted(old, tmp_path / "out", patch=patch, max_memory="1MB"), new)


def page_digest(page):
    keys = hashes_of_bits(np.arange(1024, dtype=np.uint64), np.uint64(0)).astype(np.uint32)
    words = np.frombuffer(page + bytes(-len(page) % 4096), np.uint32).reshape(-1, 1024) + keys
    sums = (words[:, ::2].astype(np.uint64) * words[:, 1::2]).sum(axis=1)
    return int(hashes_of_bits(np.arange(len(sums), dtype=np.uint64), sums).sum())


def test_the_file_is_as_documented(large):
    old, new, patch = large
    content = patch.read_bytes()
    (magic, version, _, size, before, after, changed, *_), series = patches.parse(content)
    assert (magic, version, size) == (b"\x89RLPATCH", 1, len(content))
    assert changed == patches.count_changes(old, new)
    embedding = series[0]
    assert (embedding["name"], embedding["shape"]) == ("embedding", "[1000, 704]")
    for side, (folder, fingerprint) in enumerate(((old, before), (new, after))):
        held = read_tensors(folder)["model.embed_tokens.weight"].view(torch.uint8).numpy().tobytes()
        page = embedding["page"]
        digests = [page_digest(held[at : at + page]) for at in range(0, len(held), page)]
        assert [entry[side] for entry in embedding["entries"]] == digests
        pages = [
            ((each["key"] << 32) + number, entry[side])
            for each in series
            for number, entry in enumerate(each["entries"])
        ]
        indices, bits = np.array(pages, np.uint64).T
        assert int(hashes_of_bits(indices, bits).sum()) == fingerprint


def test_stored_patches_open_for_ever(fixtures, tmp_path):
    with tarfile.open(fixtures / "patches-version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for case in sorted(tmp_path.iterdir()):
        assert_same_bits(patched(case / "old", case / "patch"), case / "new")


def test_every_command_takes_it(run, large, tmp_path):
    old, new, patch = large
    printed = run("diff", old, new, tmp_path / "again", "--no-fsync").stdout
    assert f"{patches.count_changes(old, new):,} of" in printed
    facts = json.loads(run("inspect", patch, "--json").stdout)
    assert f"From {facts['before']} to {facts['after']}" in printed
    assert facts["after"] in run("inspect", old, "--patch", patch).stdout
    assert facts["after"] in run("inspect", patch).stdout
    listed = run("inspect", old, "--patch", patch, "--fingerprint").stdout
    assert listed == run("inspect", new, "--fingerprint").stdout
    run("verify", old, "--patch", patch)
    run("verify", old, new, "--patch", patch)
    run("verify", new, old, "--patch-b", patch)
    run("repair", old, tmp_path / "mended", "--like", new, "--patch", patch, "--no-fsync")
    assert_same_bits(tmp_path / "mended", new)
    printed = run("diff", old, new, tmp_path / "none", "--patch", patch, "--dry-run").stdout
    assert ": 0 of" in printed and not (tmp_path / "none").exists()


def test_models_in_memory_take_it_and_give_it(original, tmp_path):
    new = trained(original, tmp_path / "new")
    patch = diff(original, new, tmp_path / "patch")
    expected = load_model(new).state_dict()
    model = reloom.torch.load(original, patch=patch, dtype="f32")
    assert_same_bits(model.state_dict(), expected)
    assert not model.name_or_path
    model = load_model(original)
    LiveModel(model).load(original, patch=[patch])
    assert_same_bits(model.state_dict(), expected)
    assert diff(original, model.bfloat16(), tmp_path / "live").read_bytes() == patch.read_bytes()


def test_resuming_and_parts_know_of_it(command, run, original, tmp_path):
    new = trained(original, tmp_path / "new")
    there, back = diff(original, new, tmp_path / "there"), diff(new, original, tmp_path / "back")
    out = tmp_path / "work" / "out"
    out.parent.mkdir()
    args = ["convert", original, out, "--to", "hf", "--max-shard-size", "10kB", "--threads", 1]
    args += ["--patch", there, "--patch", back]
    whole = file_faults.run(command, [*args, "--patch", there], out.parent, on="pwrite")
    shutil.rmtree(out)
    kill = {"on": "pwrite", "kind": "kill", "at": whole.calls * 9 // 10}
    assert file_faults.run(command, [*args, "--patch", there], out.parent, **kill).returncode < 0
    # The same files, and other weights.
    assert "--patch was '3, from" in run(*args, "--resume", code=2).stderr
    assert "resumed" in run(*args, "--patch", there, "--resume").stderr
    assert_same_bits(out, new)
    shutil.rmtree(out)
    for part in range(2):
        run(*args, "--patch", there, "--part", f"{part}/2", "--no-fsync")
    assert_same_bits(out, new)
