"""Every type that transformers builds tiny, as a live model in one process."""

import os
from pathlib import Path

import pytest
import torch

import reloom
from judges import any_model
from judges.any_model_exceptions import NOT_BUILT
from judges.tensors import assert_same_bits
from reloom._core import has_family
from reloom.distributed import LiveModel

BUILT = [name for name in any_model.TYPES if name not in NOT_BUILT]


@pytest.fixture
def model(model_type, tmp_path):
    folder = Path(os.environ.get("RELOOM_TYPES") or tmp_path, model_type)
    if not (folder / "logits.safetensors").exists():
        any_model.build(model_type, folder)
    return any_model.load(folder)


@pytest.mark.parametrize("model_type", [name for name in BUILT if has_family(name)])
def test_one_with_a_family_is_saved_and_loaded_by_default(model, tmp_path):
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    live = LiveModel(model)
    live.save(tmp_path / "live", fsync=False)
    assert_same_bits(any_model.load(tmp_path / "live").state_dict(), expected)
    model.save_pretrained(tmp_path / "theirs")
    assert live.fingerprint() == reloom.open(tmp_path / "theirs").fingerprint()
    for tensor in model.state_dict().values():
        tensor.zero_()
    live.load(tmp_path / "theirs")
    assert_same_bits(model.state_dict(), expected)


@pytest.mark.parametrize("model_type", BUILT)
def test_it_is_saved_as_by_transformers_and_loaded(model, tmp_path):
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    live = LiveModel(model, carry=True)
    live.save(tmp_path / "live", fsync=False)
    model.save_pretrained(tmp_path / "theirs")
    assert_same_bits(tmp_path / "live", tmp_path / "theirs")
    assert_same_bits(any_model.load(tmp_path / "live").state_dict(), expected)
    assert live.fingerprint() == reloom.open(tmp_path / "theirs", carry=True).fingerprint()
    assert live.verify(tmp_path / "theirs").findings == []

    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name not in (model._keys_to_ignore_on_save or ()):
                tensor.zero_()
    live.load(tmp_path / "theirs")
    assert_same_bits(model.state_dict(), expected)
