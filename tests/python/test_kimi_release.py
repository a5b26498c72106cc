"""Kimi-K2.5 as it is released: routed experts in INT4, by groups of 32, and the rest in bf16."""

import dataclasses
import shutil

import pytest
import torch

import reloom
from judges import family_models, integers, releases
from judges.families.latent import CASES
from judges.family_models import write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors

FORM = integers.form(group=32, actorder=None, dynamic=False, observer="minmax")
# The towers are not quantized, though the release's list does not spare them.
SPARED = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
SPARED += [r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
SETTINGS = integers.settings(FORM, ignore=SPARED, kv_cache_scheme=None)
EXPERT = "language_model.model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    home = tmp_path_factory.mktemp("plain")
    case = next(case for case in CASES if case.name == "kimi-k2.5")
    text = case.config["text_config"] | {"hidden_size": 64, "moe_intermediate_size": 32}
    case = dataclasses.replace(case, config=case.config | {"text_config": text})
    folder = family_models.build(case, home).folder
    tensors = {
        name: each if name.endswith("correction_bias") else each.bfloat16()
        for name, each in read_tensors(folder).items()
    }
    config = read_config(folder) | {"dtype": "bfloat16"}
    config["text_config"]["dtype"] = "bfloat16"
    return write_folder(home / "bf16", tensors, config)


@pytest.fixture(scope="module", params=["on top", "in text_config"])
def release(request, plain, tmp_path_factory):
    tensors = integers.encoded(read_tensors(plain), FORM, chosen=lambda name: ".experts." in name)
    tensors |= {name: each.int() for name, each in tensors.items() if name.endswith("_shape")}
    config = read_config(plain)
    holder = config if request.param == "on top" else config["text_config"]
    holder["quantization_config"] = SETTINGS
    folder = write_folder(tmp_path_factory.mktemp("kimi") / "release", tensors, config)
    return releases.scramble(folder, plain)


def converted(source, folder, layout="hf", **options):
    return reloom.convert(source, folder, layout, fsync=False, **options).path


def declared(folder):
    config = read_config(folder)
    return [part.get("quantization_config") for part in (config, config["text_config"])]


def test_it_is_decoded_with_its_family_and_kept(release, tmp_path):
    assert not reloom.open(release).describe().get("carried")
    wide = converted(release, tmp_path / "f32", dtype="f32")
    assert_same_bits(wide, integers.decoded(read_tensors(release), FORM))
    assert declared(wide) == [None, None]
    assert_same_bits(converted(release, tmp_path / "kept"), release)
    assert declared(tmp_path / "kept") == declared(release)


@pytest.mark.parametrize("layout", ["megatron", "megatron-bridge"])
def test_it_comes_back_from_megatron_byte_for_byte(release, tmp_path, layout):
    trained = converted(release, tmp_path / "bf16", dtype="bf16")
    run = converted(trained, tmp_path / "run", layout)
    shutil.rmtree(next(run.glob("*/hf")))
    out = converted(run, tmp_path / "out", like=release)
    assert_same_bits(out, release)
    assert declared(out) == declared(release)


def test_a_fine_tune_changes_only_the_groups_that_it_touched(release, tmp_path):
    start = releases.decoded(release, tmp_path / "start")
    trained = read_tensors(start)[EXPERT]
    trained[3, 32:] = torch.linspace(-2, 1, 32)
    tuned = releases.changed(start, tmp_path / "tuned", {EXPERT: trained})
    found, stored = (
        read_tensors(converted(tuned, tmp_path / "out", like=release)),
        read_tensors(release),
    )
    group = integers.decoded(found, FORM)[EXPERT][3, 32:]
    assert (group - trained[3, 32:]).abs().max() < 0.2
    found[f"{EXPERT}_packed"][3, 4:] = stored[f"{EXPERT}_packed"][3, 4:]
    found[f"{EXPERT}_scale"][3, 1] = stored[f"{EXPERT}_scale"][3, 1]
    assert_same_bits(found, stored)
