"""Weights that Gemma never uses, of which Hugging Face and Megatron-Bridge keep different ones."""

import bridge_models as bridge
import pytest

import reloom
from judges.families.gemma import with_unused_keys
from judges.family_models import Draw, load, logits_of, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors
from test_every_family import converted


@pytest.mark.parametrize("sharding_name", ["1", "tp2"])
def test_keys_of_layers_that_share_anothers(build, tmp_path, sharding_name):
    built = build("gemma4")
    config = read_config(built.folder)
    tensors = with_unused_keys(read_tensors(built.folder), config, Draw(1))
    release = write_folder(tmp_path / "release", tensors, config)
    ours = converted(release, tmp_path / "ours", "megatron-bridge") / "iter_0000000"

    def job():
        bridge.assert_runs(bridge.load_into(bridge.own_model(release), ours), built)
        model = bridge.imported(release)
        bridge.assert_runs(model, built)
        bridge.save(model, tmp_path / "saved")

    bridge.on_ranks(job, bridge.parallel_of(sharding_name))
    assert_same_bits(converted(tmp_path / "saved", tmp_path / "back", "hf"), built.folder)


def test_siglips_head(build, tmp_path):
    built = build("gemma3-square-with-head")
    ours = converted(built.folder, tmp_path / "ours", "megatron-bridge") / "iter_0000000"

    def job():
        model = bridge.loaded(ours)
        bridge.assert_runs(model, built)
        bridge.save(model, tmp_path / "saved")

    bridge.on_ranks(job)
    back = converted(tmp_path / "saved", tmp_path / "back", "hf", config=built.folder)
    assert_same_bits(back, built.folder)
    bare = converted(
        tmp_path / "saved", tmp_path / "bare", "hf", config=built.folder / "config.json"
    )
    assert_same_bits(
        bare, {k: v for k, v in read_tensors(built.folder).items() if ".head." not in k}
    )
    built.assert_logits(logits_of(load(bare), built.input_ids))
    assert not reloom.verify(bare, built.folder).same
