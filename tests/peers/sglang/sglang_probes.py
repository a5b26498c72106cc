"""What a server holds and computes, asked without Reloom's client."""

import dataclasses

import sglang_server
import torch

import reloom.sync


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

    @property
    def options(self):
        keys = {"api_key": sglang_server.API_KEY, "admin_api_key": sglang_server.ADMIN_KEY}
        return keys | {"urls": self.server.url, "timeout": 120}

    def client(self, **options):
        return reloom.sync.SGLang(**self.options | options)

    def assert_holds(self, index, version):
        errors = [mean_error(self.server, reference) for reference in self.references]
        own = errors.pop(index)
        print(f"{self.name}: {own:.2g} from its weights, {min(errors):.2g} from others")
        assert own < self.tolerance and min(errors) > 0.3
        assert (raw_checksums(self.server) == self.fresh) == (index == 0)
        assert self.server.get("/model_info")["weight_version"] == str(version)
