"""Every causal and image-text type of the installed transformers, built tiny.

RELOOM_TYPES names a folder in which the checkpoints are kept from run to run.
"""

import os
from pathlib import Path

import pytest
import torch
import transformers

from judges import any_model
from judges.any_model_exceptions import NOT_BUILT
from judges.any_model_trials import assert_goes_through, assert_is_merge, reloom, train_adapter
from reloom._core import has_family

BUILT = [name for name in any_model.TYPES if name not in NOT_BUILT]
# Each as it opens by default, and one that has a family as carried too.
each_way = pytest.mark.parametrize(
    ("model_type", "options"),
    [pytest.param(name, [], id=name) for name in BUILT]
    + [pytest.param(name, ["--carry"], id=f"{name}-carried") for name in BUILT if has_family(name)],
)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    home = Path(os.environ.get("RELOOM_TYPES") or tmp_path_factory.mktemp("types"))

    def folder(model_type):
        if not (home / model_type / "logits.safetensors").exists():
            any_model.build(model_type, home / model_type)
        return home / model_type

    return folder


@each_way
def test_it_converts_loads_and_verifies(checkpoint, model_type, options, tmp_path):
    assert_goes_through(checkpoint(model_type), tmp_path, *options)


@pytest.mark.parametrize("model_type", NOT_BUILT)
def test_transformers_cannot_build_the_rest(model_type, tmp_path):
    with pytest.raises(any_model.NotBuilt):
        any_model.build(model_type, tmp_path)


def _everything(model):
    """Each linear layer and stack of experts."""
    stacks = [name for name, x in model.named_parameters() if x.ndim == 3 and ".experts." in name]
    linear = torch.nn.Linear, transformers.Conv1D
    head = model.get_output_embeddings()
    names = [n for n, m in model.named_modules() if isinstance(m, linear) and m is not head]
    return {"target_modules": names, "target_parameters": stacks}


def _embedding(model):
    embedding = model.get_input_embeddings()
    return {"target_modules": [n for n, m in model.named_modules() if m is embedding]}


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("targets", [_everything, _embedding])
@each_way
def test_a_merge_is_pefts_or_is_refused(checkpoint, model_type, options, targets, tmp_path):
    source, merged = checkpoint(model_type), tmp_path / "merged"
    model = any_model.load(source)
    try:
        adapted = train_adapter(model, tmp_path / "adapter", **targets(model))
    except (ValueError, NotImplementedError, AttributeError) as error:
        pytest.skip(f"PEFT cannot adapt it: {error}")
    result = reloom(
        "convert", source, merged, "--to", "hf", "--lora", tmp_path / "adapter", *options
    )
    if result.returncode == 0:
        assert_is_merge(merged, adapted)
    else:
        assert "merge_and_unload" in result.stderr
        assert not merged.exists()
        pytest.xfail(result.stderr)
