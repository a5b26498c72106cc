"""Value heads, and verl's folders, between Reloom and real Megatron-Bridge."""

import dataclasses
import enum
import json
import shutil

import bridge_models as bridge
import pytest
import torch
from megatron.bridge.training.utils.train_utils import LinearForLastLayer, make_value_model
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.utils import unwrap_model

import reloom
from judges import heads
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors
from test_every_family import converted

CRITICS = [("qwen3", "tp2-pp2"), ("qwen3-moe", "tp2-ep2"), ("llama", "1")]


def plain(value):
    if isinstance(value, torch.dtype | enum.Enum):
        return str(value)
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value if isinstance(value, str | int | float) else None


def write_transformer_config(config, folder):
    """As verl does: the dataclass's own fields, less functions and other objects."""
    values = {f.name: getattr(config, f.name, None) for f in dataclasses.fields(config)}
    kept = {k: plain(v) for k, v in values.items() if v is None or plain(v) is not None}
    (folder / "transformer_config.json").write_text(json.dumps(kept))


def critic(folder, bias):
    """By the hook that verl and NeMo-RL use. slime's layer is the same with a bias."""
    model = bridge.own_model(folder, builder=False, share_embeddings_and_output_weights=False)
    config = model.config
    make_value_model(config.hidden_size, config.sequence_parallel)([model])
    if bias and model.post_process:
        model.output_layer = LinearForLastLayer(
            config.hidden_size, 1, config.sequence_parallel, bias=True
        )
    return model


def assert_scores(model, expected):
    if (scores := bridge.logits_of(model, expected.input_ids)) is not None:
        expected.assert_logits(scores)


@pytest.mark.parametrize(("name", "split"), CRITICS)
def test_a_critic_loads_what_reloom_wrote(name, split, build, tmp_path):
    built = build(name)
    bare = heads.with_head(built, tmp_path / "bare")
    biased = heads.with_head(built, tmp_path / "biased", bias=True)
    loads = [
        (converted(tmp_path / "bare", tmp_path / "a", "megatron") / "release", False, bare),
        (converted(tmp_path / "biased", tmp_path / "b", "megatron") / "release", True, biased),
    ]
    if "moe" not in name:  # There slime asks for other keys than Bridge.
        loads.append(
            (converted(tmp_path / "bare", tmp_path / "c", "slime") / "release", True, bare)
        )

    def job():
        for iteration, bias, expected in loads:
            assert_scores(bridge.load_into(critic(built.folder, bias), iteration), expected)

    bridge.on_ranks(job, bridge.parallel_of(split))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("name", "split"), CRITICS)
def test_reloom_reads_a_step_as_verl_saves_it(name, split, bias, build, tmp_path):
    built, source, step = build(name), tmp_path / "source", tmp_path / "run/global_step_3"
    expected = heads.with_head(built, source, bias=bias)
    head = {k[6:]: v for k, v in read_tensors(source).items() if k.startswith("score.")}
    for role in ("actor", "critic"):
        (step / role / "model/dist_ckpt").mkdir(parents=True)
    (step.parent / "latest_checkpointed_iteration.txt").write_text("3")

    def job():
        actor = bridge.imported(built.folder, builder=False)
        value = bridge.emptied(critic(built.folder, bias))
        body = {k: v for k, v in bridge.tensors_of(actor).items() if "output_layer" not in k}
        value.load_state_dict(body, strict=False)
        if value.post_process:
            value.output_layer.load_state_dict(head)
        assert_scores(bridge.filled(value), expected)
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        for role, model in [("actor", actor), ("critic", value)]:
            state = unwrap_model(model).sharded_state_dict(metadata={"dp_cp_group": group})
            dist_checkpointing.save({"model": state}, str(step / role / "model/dist_ckpt"))
            if torch.distributed.get_rank() == 0:
                write_transformer_config(model.config, step / role)

    bridge.on_ranks(job, bridge.parallel_of(split))
    with pytest.raises(reloom.Error, match="--config"):  # Nothing names the activation.
        reloom.open(step.parent)
    assert any("critic" in note for note in reloom.open(step.parent, config=built.folder).notes)
    actor = converted(step.parent, tmp_path / "actor", "hf", config=built.folder)
    assert_same_bits(actor, built.folder)
    outputs = [converted(step / "critic", tmp_path / "bare", "hf", config=built.folder)]
    (own := step / "critic/model/huggingface").mkdir()
    shutil.copy(built.folder / "config.json", own)
    edit_config(own, tie_word_embeddings=False)
    outputs.append(converted(step / "critic", tmp_path / "told", "hf", config=built.folder))
    outputs.append(converted(step / "critic", tmp_path / "untold", "hf"))
    for out in outputs:
        assert_same_bits(out, source)
        assert read_config(out)["architectures"][0].endswith("ForTokenClassification")
        expected.assert_logits(heads.scores_of(heads.load_by_its_class(out), built.input_ids))


@pytest.mark.imports
def test_verls_settings_agree_with_the_config(built, tmp_path):
    try:
        provider = bridge.own_config(built.folder, builder=False)
    except NotImplementedError as error:
        pytest.skip(str(error))
    root = converted(built.folder, tmp_path / "root", "megatron-bridge")
    (actor := tmp_path / "actor").mkdir()
    (root / "iter_0000000/run_config.yaml").unlink()
    (root / "iter_0000000/hf").rename(actor / "huggingface")
    (root / "iter_0000000").rename(actor / "dist_ckpt")
    write_transformer_config(provider, actor)
    assert reloom.verify(actor, built.folder).same
    provider.layernorm_epsilon *= 3
    write_transformer_config(provider, actor)
    with pytest.raises(reloom.Error, match=r"eps.*transformer_config|transformer_config.*eps"):
        reloom.open(actor)
