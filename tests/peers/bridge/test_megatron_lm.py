"""The printed flags and release/, through Megatron-LM's parser, builder and load_checkpoint."""

import shlex
import sys
from unittest import mock

import bridge_models as bridge
import pytest
import torch
from megatron.bridge.training.model_load_save import _CpuTorchDistSaveShardedStrategy
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import global_vars
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_args, validate_args
from megatron.training.checkpointing import load_checkpoint, save_checkpoint

import reloom
from judges.tensors import assert_same_bits
from reloom.distributed import LiveModel
from test_every_family import assert_reads_back

# What a user adds: nothing here describes the model.
RUN_FLAGS = shlex.split(
    "--micro-batch-size 1 --seq-length 24 --train-iters 1 --lr 1e-4 --tokenizer-type NullTokenizer"
    " --use-cpu-initialization --no-rope-fusion --no-persist-layer-norm --no-one-logger"
    " --no-gradient-accumulation-fusion --no-masked-softmax-fusion"
)


def cpu_tensor(*args, make=torch.tensor, **options):
    return make(*args, **options | {"device": "cpu"})


def started(flags, root):
    """Starts Megatron-LM as far as a loaded model."""
    sys.argv = ["pretrain", *flags, *RUN_FLAGS, "--load", str(root)]
    run = pretrain_cfg_container_from_args(args := validate_args(parse_args()))
    bridge.change(run.model, bridge.kernel_settings(run.model))
    global_vars.set_global_variables(args, run)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    builder = run.model.get_builder_cls()(run.model)
    model = bridge.emptied(builder.build_model(groups, pre_process=True, post_process=True))
    with mock.patch.object(torch, "tensor", cpu_tensor):  # The tracker is read into "cuda".
        load_checkpoint([model], None, None, restore_training_state=True)
    return bridge.filled(model)


def test_flags_build_the_model_and_its_save_is_read(built, tmp_path):
    root, saved = tmp_path / "out", tmp_path / "saved"
    report = reloom.convert(built.folder, root, "megatron", fsync=False)
    if not report.megatron_args:
        assert any("no launch flags" in note for note in report.notes), report.notes
        return
    saving = ["--save", str(saved), "--save-interval", "1", "--no-save-optim", "--no-save-rng"]

    def job():
        model = started([*report.megatron_args, *saving], root)
        bridge.assert_runs(model, built)
        context = {"save_strategy": _CpuTorchDistSaveShardedStrategy("torch_dist", 1)}
        save_checkpoint(1, [model], None, None, 0, checkpointing_context=context)

    bridge.on_ranks(job)
    assert (saved / "iter_0000001/run_config.yaml").is_file()
    assert_reads_back(saved, built.folder, built, tmp_path, generic=True)


@pytest.mark.parametrize(
    ("name", "layout"), [("gpt-oss", "megatron"), ("qwen3-moe", "slime"), ("qwen2", "megatron")]
)
def test_flags_load_per_layer_keys(name, layout, build, tmp_path):
    built, root = build(name), tmp_path / "out"
    flags = reloom.convert(built.folder, root, layout, layer_keys="per-layer").megatron_args
    flags += ["--make-vocab-size-divisible-by", "8"]
    bridge.on_ranks(lambda: bridge.assert_runs(started(flags, root), built))


@pytest.mark.parametrize("name", ["qwen3.5-moe-text", "glm-5"])
def test_a_hybrid_family_runs_and_is_live_as_a_gpt_model_too(name, build, tmp_path):
    built, root = build(name), tmp_path / "out"
    flags = reloom.convert(built.folder, root, "megatron", layer_keys="undoubled").megatron_args

    def job():
        model = started(flags, root)
        assert type(model).__name__ == "GPTModel"
        bridge.assert_runs(model, built)
        assert_same_bits(dict(LiveModel(model, built.folder).tensors()), built.folder)

    bridge.on_ranks(job)
