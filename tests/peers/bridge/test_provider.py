"""run_config.yaml against the config that Megatron-Bridge makes from the Hugging Face model."""

import bridge_models as bridge
import pytest
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.utils.instantiate_utils import InstantiationMode
from megatron.training.models.base import ModelConfig

import reloom

# Where the source lies.
_SOURCE = ("hf_model_id", "hf_model_path", "extra_checkpoint_metadata")


def test_run_config_equals_bridges_own(built, tmp_path):
    if built.case.bridge_refusal and not built.case.corrections:
        pytest.skip(built.case.bridge_refusal)
    source = tmp_path / "bf16"
    reloom.convert(built.folder, source, "hf", dtype="bf16", fsync=False)
    reloom.convert(source, tmp_path / "out", "megatron-bridge", fsync=False)

    def differences():
        ours = bridge.saved_config(tmp_path / "out/iter_0000000")
        own = bridge.own_config(source, builder=isinstance(ours, ModelConfig))
        assert type(ours) is type(own)
        written, expected = bridge.fields_of(ours), bridge.fields_of(own)
        return {
            name: f"{value} here, {expected[name]} in Bridge's"
            for name, value in written.items()
            if value != expected[name] and name not in _SOURCE
        }

    [different] = bridge.on_ranks(differences)
    assert sorted(different) == sorted(built.case.corrections), "\n".join(
        map(str, different.items())
    )


def test_whole_file_loads_as_trainers_load_it(built, tmp_path):
    reloom.convert(built.folder, tmp_path / "out", "megatron-bridge", fsync=False)
    iteration = tmp_path / "out/iter_0000000"

    def job():
        alone = bridge.saved_config(iteration)
        run = ConfigContainer.from_yaml(
            str(iteration / "run_config.yaml"), mode=InstantiationMode.STRICT
        )
        assert bridge.fields_of(run.model) == bridge.fields_of(alone)
        assert not run.checkpoint.save_optim
        assert not run.checkpoint.save_rng

    bridge.on_ranks(job)
