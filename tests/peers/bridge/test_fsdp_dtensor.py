"""What Megatron-FSDP saves through Megatron-Bridge and Megatron-LM, before and after real steps."""

import os

import bridge_models as bridge
import megatron_fsdp as fsdp
import pytest
import torch
from megatron.training.checkpointing import save_checkpoint
from megatron_fsdp import Sharded
from test_megatron_lm import started

import reloom
from judges import family_models
from judges.tensors import assert_same_bits

THREE, MIXED = Sharded(dp=3), Sharded(tp=2, ep=2, etp=2)
TWO_BY_TWO = Sharded(dp=2, tp=2, etp=2)


def converted(root, out, **options):
    reloom.convert(root, out, "hf", fsync=False, **options)
    return out


def save(model, root):
    bridge.model_load_save.save_megatron_model([model], root, ckpt_format="fsdp_dtensor")


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3-moe", MIXED),
        ("gpt-oss-square", Sharded(dp=2, tp=2)),
        ("gemma3-text", TWO_BY_TWO),  # Its gate and up are saved as one tensor.
        ("deepseek-v3", THREE),
        ("glm-4.5", MIXED),
        ("qwen3.5-moe-text", THREE),
        ("qwen3.5", THREE),
        ("nemotron-h", THREE),
        ("qwen3.5-text", Sharded(tp=2)),
        ("nemotron-h-dense", Sharded(tp=2)),
    ],
    ids=str,
)
def test_bridges_save_holds_the_weights_that_it_imported(name, ranks, build, tmp_path):
    built = build(name)
    bridge.on_ranks(
        lambda: save(fsdp.sharded(bridge.imported(built.folder)), tmp_path / "run"), ranks
    )
    out = converted(tmp_path / "run", tmp_path / "out", config=built.folder)
    assert_same_bits(out, built.folder)


def test_after_steps_it_gives_the_trained_weights(build, tmp_path):
    built = build("qwen3-moe")

    def job():
        model = fsdp.sharded(bridge.imported(built.folder))
        fsdp.take_steps(model, built.input_ids)
        save(model, tmp_path / "run")
        exporter = bridge.AutoBridge.from_hf_pretrained(built.folder)
        weights = {name: each.clone() for name, each in exporter.export_hf_weights([model])}
        return weights, fsdp.output_of(model, built.input_ids)

    weights, logits = bridge.on_ranks(job, THREE)[0]
    logits = logits[..., : built.logits.shape[-1]]
    assert (logits - built.logits).abs().max() > 0.1
    out = converted(tmp_path / "run", tmp_path / "out", config=built.folder)
    assert_same_bits(out, weights)
    found = family_models.logits_of(family_models.load(out), built.input_ids)
    torch.testing.assert_close(found, logits, rtol=0, atol=built.tolerance)


def test_megatron_lms_save_describes_itself(build, tmp_path):
    built, start, run = build("qwen3-moe"), tmp_path / "start", tmp_path / "run"
    flags = reloom.convert(built.folder, start, "megatron", fsync=False).megatron_args
    flags += ["--save", str(run), "--save-interval", "1", "--no-save-optim"]

    def job():
        os.environ.update(WORLD_SIZE=str(THREE.world), RANK=str(torch.distributed.get_rank()))
        model = fsdp.sharded(started(flags, start))
        save_checkpoint(7, [model], None, None, 0, ckpt_format="fsdp_dtensor")

    bridge.on_ranks(job, THREE)
    assert_same_bits(converted(run, tmp_path / "out"), built.folder)
    (run / "iter_0000007/run_config.yaml").unlink()  # Older versions have only their args.
    assert_same_bits(converted(run, tmp_path / "by-args"), built.folder)


def test_biases_that_expert_ranks_overwrote_are_refused(build, tmp_path):
    built = build("gpt-oss-square")
    bridge.on_ranks(
        lambda: save(fsdp.sharded(bridge.imported(built.folder)), tmp_path / "run"), Sharded(ep=2)
    )
    with pytest.raises(reloom.Error, match="biases under the same names"):
        converted(tmp_path / "run", tmp_path / "out", config=built.folder)
