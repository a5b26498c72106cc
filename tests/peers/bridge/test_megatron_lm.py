"""The printed flags and release/, through Megatron-LM's parser, builder and load_checkpoint."""

import shlex
import sys

import cpu_stack
import pytest
import torch
from megatron.bridge.training.model_load_save import _CpuTorchDistSaveShardedStrategy
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import global_vars
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_args, validate_args
from megatron.training.checkpointing import load_checkpoint, save_checkpoint
from megatron.training.models.gpt import GPTModelBuilder

from judges import hf_models

# What a user adds: nothing here describes the model.
RUN_FLAGS = shlex.split(
    "--micro-batch-size 1 --seq-length 20 --train-iters 1 --lr 1e-4 --tokenizer-type NullTokenizer"
    " --transformer-impl local --use-cpu-initialization --no-rope-fusion --no-persist-layer-norm"
    " --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-one-logger"
)


def cpu_tensor(*args, make=torch.tensor, **options):
    return make(*args, **options | {"device": "cpu"})


@pytest.fixture
def launch(monkeypatch):
    """Starts Megatron-LM as far as a loaded model."""
    monkeypatch.setattr(torch.cuda, "get_rng_state", torch.get_rng_state)

    def start(flags, root):
        monkeypatch.setattr(sys, "argv", ["pretrain_gpt", *flags, *RUN_FLAGS, "--load", str(root)])
        args = validate_args(parse_args())
        run = pretrain_cfg_container_from_args(args)
        vars(run.model.transformer).update(cpu_stack.CPU_SETTINGS)
        global_vars.set_global_variables(args, run)
        run.model.transformer_layer_spec = cpu_stack.local_layers(run.model.transformer)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        model = GPTModelBuilder(run.model).build_model(groups, pre_process=True, post_process=True)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        # The tracker is read into a "cuda" tensor. A lasting patch would upset transformers.
        with monkeypatch.context() as patch:
            patch.setattr(torch, "tensor", cpu_tensor)
            load_checkpoint([model], None, None, restore_training_state=True)
        return model

    yield start
    global_vars.unset_global_variables()


def printed_flags(output):
    return shlex.split(output[output.index("--num-layers") :].replace("\\\n", " ").splitlines()[0])


def test_flags_build_the_model(flagged_model, reference, reloom, launch, tmp_path):
    source, root = reference(flagged_model), tmp_path / "out"
    output = reloom("convert", source.folder, root, "--to", "megatron", "--dtype", "f32")
    assert cpu_stack.logit_error(launch(printed_flags(output), root), source) < hf_models.TOLERANCE


@pytest.mark.parametrize(
    ("name", "layout"), [("gpt-oss", "megatron"), ("qwen3-moe", "slime"), ("qwen2", "megatron")]
)
def test_flags_load_per_layer_keys(name, layout, reference, reloom, launch, tmp_path):
    source, root = reference(name), tmp_path / "out"
    options = ["--dtype", "f32", "--layer-keys", "per-layer"]
    flags = printed_flags(reloom("convert", source.folder, root, "--to", layout, *options))
    flags += ["--make-vocab-size-divisible-by", "8"]
    assert cpu_stack.logit_error(launch(flags, root), source) < hf_models.TOLERANCE


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe-mixed", "llama", "qwen3-yarn-magnitude"])
def test_reloom_reads_what_megatron_lm_saved(name, reference, reloom, launch, tmp_path):
    source, root, saved = reference(name), tmp_path / "out", tmp_path / "saved"
    output = reloom("convert", source.folder, root, "--to", "megatron", "--dtype", "f32")
    flags = [*printed_flags(output), "--save", str(saved), "--save-interval", "1"]
    model = launch([*flags, "--no-save-optim", "--no-save-rng"], root)
    context = {"save_strategy": _CpuTorchDistSaveShardedStrategy("torch_dist", 1)}
    save_checkpoint(1, [model], None, None, 0, checkpointing_context=context)
    assert (saved / "iter_0000001" / "run_config.yaml").is_file()
    reloom("convert", saved, tmp_path / "back", "--to", "hf")
    hf_models.assert_transformers_agrees(tmp_path / "back", source)
