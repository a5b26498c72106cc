"""What a server holds and computes, asked without Reloom's client."""

import dataclasses
import time

import sglang_server
import torch

import reloom.sync
from judges import folders
from judges.tensors import read_tensors
from reloom.sync._calls import start


def nudged(tensors, seed=0):
    """With 1% of the bf16 values one step further from zero."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (t.view(torch.int16) + (torch.rand(t.shape, generator=generator) < 0.01)).view(
            t.dtype
        )
        if t.dtype == torch.bfloat16
        else t
        for name, t in sorted(tensors.items())
    }


def edited(folder, destination, tensors):
    folders.edit_tensors(folders.copy(folder, destination), tensors)
    return destination


def with_a_transposed_expert(folder, destination):
    """Its experts must be square."""
    tensors = read_tensors(folder)
    if (name := "model.layers.0.mlp.experts.down_proj") in tensors:
        expert = tensors[name][1]
    else:
        expert = tensors[name := "model.layers.0.mlp.experts.1.down_proj.weight"]
    expert.copy_(expert.T.clone())
    return name, edited(folder, destination, tensors)


def client_of(*servers, **options):
    urls = [server.url for server in servers]
    return reloom.sync.SGLang(urls, **sglang_server.KEYS | {"timeout": 120} | options)


def raw_checksums(server):
    """SGLang's own SHA-256 of each parameter, for each worker."""
    reply = server.post("/weights_checker", {"action": "raw_checksum"})
    return [worker["checksums"] for worker in reply["ranks"]]


def mean_error(server, reference):
    """The mean distance of its log-probabilities from transformers' in fp32."""
    ids = reference.input_ids
    request = {
        "input_ids": ids.tolist(),
        "sampling_params": {"max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    rows = [one["meta_info"]["input_token_logprobs"] for one in server.post("/generate", request)]
    found = torch.tensor([[entry[0] for entry in row[1:]] for row in rows])
    expected = reference.logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return (found - expected).abs().mean().item()


def rollout(server, prompt, tokens):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return server.post("/generate", {"input_ids": prompt, "sampling_params": sampling})


def start_rollout(server, tokens):
    """Gives its future, once it runs."""
    future = start(lambda: rollout(server, [1, 2, 3], tokens))
    while not future.done() and not server.get("/v1/loads")["loads"][0]["num_running_reqs"]:
        time.sleep(0.01)
    return future


def ending(future):
    return future.result(120)["meta_info"]["finish_reason"]["type"]


def is_paused(server):
    return not server.request("GET", "/ready").ok


@dataclasses.dataclass
class Running:
    name: str
    server: object
    tolerance: float
    references: list
    """Three models that differ in every tensor. The server starts with the first."""
    fresh: list
    """The checksums of its parameters as it started."""
    route: str
    """The one that a client should choose for it."""

    def client(self, **options):
        return client_of(self.server, **options)

    def assert_holds(self, index, version):
        errors = [mean_error(self.server, reference) for reference in self.references]
        own = errors.pop(index)
        print(f"{self.name}: {own:.2g} from its weights, {min(errors):.2g} from others")
        assert own < self.tolerance and min(errors) > 0.3
        assert (raw_checksums(self.server) == self.fresh) == (index == 0)
        assert self.server.get("/model_info")["weight_version"] == str(version)
