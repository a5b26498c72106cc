"""What every family must do, judged by transformers. tests/peers/bridge has Megatron judge it."""

import os
import re
import shutil
import subprocess

import pytest
import torch
import transformers

import reloom
from judges import families, family_models
from judges.family_models import is_mtp, load, logits_of
from judges.faults import Stored, fine_tuned
from judges.patches import trained
from judges.tensors import assert_same_bits, read_config, read_tensors
from reloom import _core


def converted(source, folder, layout, **options):
    reloom.convert(source, folder, layout, fsync=False, **options)
    return folder


def assert_reloom_agrees(source, expected):
    expected.assert_logits(reloom.open(source).logits(expected.input_ids))


def assert_transformers_agrees(folder, expected):
    expected.assert_logits(logits_of(load(folder), expected.input_ids))


def assert_reads_back(root, source, built, tmp_path, generic=False):
    """From a Megatron checkpoint that carries no config, when given one and when not."""
    assert_same_bits(converted(root, tmp_path / "told", "hf", config=source), source)
    try:
        untold = converted(root, tmp_path / "untold", "hf")
    except reloom.Error as error:
        may_ask = built.case.needs_config or (generic and built.case.generic_needs_config)
        if may_ask and "--config" in str(error):
            return
        raise
    if built.case.read_as:
        assert read_config(untold)["model_type"] == built.case.read_as
    else:
        assert_same_bits(untold, source)
    if source == built.folder:
        assert_reloom_agrees(root, built)
        assert_transformers_agrees(untold, built)


@pytest.fixture(scope="module", params=families.first_cases(), ids=str)
def built(request, tmp_path_factory):
    return family_models.build(request.param, tmp_path_factory.mktemp(request.param.name))


class TestCase:
    """tests/peers/families runs these on the variants."""

    def test_the_forward_pass(self, built):
        assert not reloom.open(built.folder).describe().get("carried")
        assert_reloom_agrees(built.folder, built)

    def test_the_released_spelling_is_written(self, built, tmp_path):
        out = converted(built.folder, tmp_path / "out", "hf", max_shard_size="200KB")
        assert_same_bits(out, built.folder)
        assert_transformers_agrees(out, built)
        assert reloom.verify(out).same

    @pytest.mark.parametrize("spelling", ["saved", "in_memory"])
    def test_transformers_spellings_are_read(self, built, tmp_path, spelling):
        source, config = getattr(built, spelling), read_config(built.folder)
        assert_reloom_agrees(source, built)
        released = read_tensors(built.folder).items()
        main = {name: tensor for name, tensor in released if not is_mtp(name, config)}
        assert_same_bits(converted(source, tmp_path / "out", "hf"), main)

    def test_bf16_spares_what_transformers_spares(self, built, tmp_path):
        out = converted(built.folder, tmp_path / "out", "hf", dtype="bf16")
        ours, theirs = (load(each, torch.bfloat16).state_dict() for each in (out, built.saved))
        # transformers widens some routers, which their makers release in bf16.
        for name in [name for name in theirs if name.endswith((".gate.weight", ".router.weight"))]:
            ours[name], theirs[name] = ours[name].bfloat16(), theirs[name].bfloat16()
        assert_same_bits(ours, theirs)

    @pytest.mark.parametrize("dtype", ["f32", "bf16"])
    def test_megatron_and_back(self, built, tmp_path, dtype):
        source = built.folder
        if dtype != "f32":
            source = converted(source, tmp_path / "source", "hf", dtype=dtype)
        if refusal := built.case.megatron_refusal:
            for layout in ("megatron", "megatron-bridge", "slime"):
                with pytest.raises(reloom.Error, match=refusal):
                    converted(source, tmp_path / layout, layout)
            assert set(tmp_path.iterdir()) <= {source}
            return
        for layout in ("megatron", "megatron-bridge"):
            root = converted(source, tmp_path / layout, layout)
            assert reloom.verify(root, source).findings == []
            assert_same_bits(converted(root, tmp_path / f"from-{layout}", "hf"), source)

        shutil.rmtree(root / "iter_0000000/hf")  # As a trainer saves it.
        assert_reads_back(root, source, built, tmp_path)

    def test_a_fine_tune_has_no_fault_and_repair_copies_it(self, built, tmp_path):
        base = Stored.read(built.folder)
        noisy = fine_tuned(base, 0.05).tensors
        tuned = base.map(lambda name, tensor: noisy[name] if tensor.numel() > 1 else tensor)
        folder = tuned.write(tmp_path / "tuned")
        assert {found.cause for found in reloom.verify(folder, built.folder).findings} == {
            "changed"
        }
        reloom.repair(folder, tmp_path / "out", built.folder, fsync=False)
        assert_same_bits(tmp_path / "out", folder)

    def test_a_patch_crosses_layouts(self, built, tmp_path):
        old = converted(built.folder, tmp_path / "old", "hf", dtype="bf16")
        new = trained(old, tmp_path / "new", 0.05)
        layout = "automodel" if built.case.megatron_refusal else "megatron"
        saves = [converted(each, tmp_path / f"{each.name}-save", layout) for each in (old, new)]
        for number, (pair, base) in enumerate([((old, new), saves[0]), (saves, old)]):
            patch = reloom.diff(*pair, tmp_path / f"{number}.patch", fsync=False).path
            out = converted(base, tmp_path / f"{number}-out", "hf", patch=patch, dtype="bf16")
            assert_same_bits(out, new)

    def test_it_can_still_be_carried(self, built, tmp_path):
        assert reloom.open(built.folder, carry=True).describe()["carried"]
        out = converted(built.folder, tmp_path / "out", "hf", carry=True)
        assert_same_bits(out, built.folder)
        assert read_config(out) == read_config(built.folder)


def tiny_presets():
    command = os.environ.get("RELOOM_COMMAND", "build/reloom")
    usage = subprocess.run(
        [command, "sample", "--help"], capture_output=True, text=True, check=True
    )
    # transformers does not know kimi_k2, which test_families.py judges as deepseek_v3.
    return sorted(set(re.findall(r"tiny-[\w.-]*\w", usage.stdout)) - {"tiny-kimi-k2"})


@pytest.mark.parametrize("preset", tiny_presets())
def test_transformers_runs_the_sample(run, tmp_path, preset):
    sample = tmp_path / "sample"
    run("sample", sample, "--model", preset, "--no-fsync")
    if "quantization_config" in read_config(sample):
        sample = converted(sample, tmp_path / "decoded", "hf", quant="none")
    assert_reloom_agrees(sample, family_models.expected_of(load(sample)))


def test_every_family_has_a_case():
    known = set(filter(_core.has_family, transformers.CONFIG_MAPPING.keys()))
    assert known == {case.model_type for case in families.all_cases()}
