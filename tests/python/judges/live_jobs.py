"""What a real Megatron rank does with a LiveModel."""

import judges.megatron_cpu  # isort: skip  # noqa: F401

import dataclasses
from functools import partial
from unittest import mock

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.module import Float16Module

from judges import megatron_model, megatron_weights
from judges.plain_jobs import error_of
from judges.tensors import read_tensors
from reloom.distributed import LiveModel

SMALL_BUCKET = 40_000  # Less than a layer's experts, and enough for a few other tensors.


def run(parallel, job, **case):
    """Lets one launch mix jobs."""
    return globals()[job](parallel, **case)


def _filled(parallel, spec, twin):
    chunks = megatron_model.build(spec, parallel)
    megatron_weights.fill(chunks, read_tensors(twin), spec.config)
    return chunks


def export(parallel, spec, twin, out):
    chunks = _filled(parallel, spec, twin)
    chunks[0].config.bf16 = True
    live = LiveModel([Float16Module(chunk.config, chunk) for chunk in chunks], twin)
    as_dicts = LiveModel([chunk.state_dict() for chunk in chunks], spec.config)
    last = torch.distributed.get_world_size() - 1
    results = {
        "engine": dict(live.tensors("sglang")),
        "everywhere": dict(live.tensors(dst=None, bucket_size=SMALL_BUCKET)),
        "f32 on the last": dict(as_dicts.tensors(dtype="f32", dst=last)),
        "fingerprint": live.fingerprint(),
        "report": live.save(out, bucket_size=SMALL_BUCKET, fsync=False),
    }
    if spec.config["model_type"] == "gpt_oss":
        results["out-in"] = dict(live.tensors("vllm", down_proj="out-in"))
    results["hf"] = dict(live.tensors())
    # A step that moves the storage too. Tensors that were handed out must not follow it.
    for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
        parameter.data = parameter.data.neg_().clone()
    return results | {"stepped": dict(live.tensors())}


def load(parallel, spec, twin, checkpoint, input_ids):
    chunks = megatron_model.build(spec, parallel)
    live = LiveModel(chunks, spec.config)
    live.load(checkpoint)
    for chunk in chunks:
        expected = megatron_weights.local_tensors(chunk, read_tensors(twin), spec.config, 0.0)
        wrong = [n for n, p in chunk.named_parameters() if not torch.equal(p, expected[n].float())]
        assert not wrong, f"{checkpoint} differs from {twin} in {wrong}"
    logits = megatron_model.forward(chunks, input_ids, spec.config["vocab_size"])
    return logits, live.fingerprint()


def exported(parallel, spec, twin):
    return dict(LiveModel(_filled(parallel, spec, twin), spec.config).tensors(dtype="bf16"))


def loaded_in_bf16(parallel, spec, twin):
    """What a mixed-precision model holds after a load, and after what its first step does."""
    [chunk] = megatron_model.build(spec, parallel)
    chunk.config.bf16 = True
    live = LiveModel(Float16Module(chunk.config, chunk), twin)
    live.load(twin)
    chunk.decoder.layers[-1].mlp.router._maintain_float32_expert_bias()
    return dict(live.tensors())


def with_mtp(parallel, spec, twin, input_ids, lacking, out):
    """`lacking` is `twin` without its multi-token prediction layers."""
    chunks = _filled(parallel, spec, twin)
    live = LiveModel(chunks, twin)
    found = {
        "hf": dict(live.tensors(dtype="bf16")),
        "as dicts": LiveModel([chunk.state_dict() for chunk in chunks], twin).fingerprint(),
        "engine": dict(live.tensors("sglang", dtype="bf16")),
        "reports": [live.verify(path) for path in (twin, lacking)],
        "lacking": error_of(lambda: live.load(lacking)),
    }
    live.save(out, dtype="bf16", fsync=False)
    if hasattr(last := chunks[-1], "mtp"):
        last.embedding.word_embeddings.weight[1] += 1
    found["drifted"] = error_of(lambda: list(live.tensors()))

    chunks = megatron_model.build(spec, parallel)
    LiveModel(chunks, spec.config).load(twin)
    found["logits"] = megatron_model.forward_with_mtp(chunks, input_ids, spec.config["vocab_size"])

    without = dataclasses.replace(spec, config=spec.config | {"num_nextn_predict_layers": 0})
    live = LiveModel(megatron_model.build(without, parallel), twin)
    live.load(twin)
    return found | {"without": live.fingerprint(), "report without": live.verify(twin)}


def mtp_on_its_own_stage(parallel, spec, twin):
    layout = f"E{'t' * spec.config['num_hidden_layers']}|mL"
    config = megatron_model._transformer_config(spec, parallel)
    config = dataclasses.replace(config, pipeline_model_parallel_layout=layout)
    # As Megatron-LM does for a stage with no layers, whose own spec is empty.
    layer = gpt_layer_specs.get_gpt_decoder_layer_specs(config, False, normalization="RMSNorm")[-1]
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, False)
    with mock.patch.object(megatron_model, "get_gpt_mtp_block_spec", return_value=mtp):
        [chunk] = megatron_model.build(spec, parallel, config)
    LiveModel(chunk, twin).load(twin)
    assert not any(parameter.isnan().any() for parameter in chunk.parameters())
    if chunk.pre_process:  # The final norm goes with the last layer.
        assert chunk.decoder.final_layernorm.weight.equal(
            read_tensors(twin)["model.norm.weight"].float()
        )
    return [
        dict(LiveModel(given, twin).tensors(dtype="bf16")) for given in (chunk, chunk.state_dict())
    ]


def drift(parallel, spec, twin, rank, name, out):
    """One rank's copy of a parameter differs. Returns what each call says."""
    chunks = _filled(parallel, spec, twin)
    live = LiveModel(chunks, twin)
    if torch.distributed.get_rank() == rank:
        chunks[0].get_parameter(name).view(-1)[3] += 1
    calls = [live.fingerprint, lambda: next(live.tensors(), None), lambda: live.save(out)]
    return [error_of(call) for call in calls]


def misconfigure(parallel, spec, settings, config):
    chunks = megatron_model.build(spec, parallel)
    vars(chunks[0].config).update(settings)
    dicts = [chunk.state_dict() for chunk in chunks]
    return [error_of(partial(LiveModel, given, spec.config | config)) for given in (chunks, dicts)]
