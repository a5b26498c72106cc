"""The client's defaults and options on real vLLM: served encodings, and running rollouts."""

import http.client
import json
import time
from concurrent import futures
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import vllm_server
from vllm_encoded import IN_TORCH, save

import reloom
import reloom.sync

TOKENS = 240


def client_of(server, **options):
    return reloom.sync.VLLM(server.url, api_key=vllm_server.API_KEY, timeout=120, **options)


def answers(server):
    request = {"prompt": list(range(1, 60)), "max_tokens": 1, "prompt_logprobs": 0}
    scores = server.post("/v1/completions", request)["choices"][0]["prompt_logprobs"]
    return [entry["logprob"] for token in scores[1:] for entry in token.values()]


@pytest.mark.parametrize(
    ("quant", "environment"),
    [("int8:activations", None), ("fp8-channel", None), ("int4:group=32", IN_TORCH)],
)
def test_a_quantized_server_is_sent_its_own_encoding(tmp_path, gloo_for_nccl, quant, environment):
    first, second = (save(tmp_path / str(seed), seed=seed) for seed in range(2))
    options = {"quant": quant, "quant_except": "layers.1.self_attn"}
    served, other = (
        reloom.convert(plain, plain.with_suffix(".out"), "hf", **options).path
        for plain in (first, second)
    )
    with vllm_server.serve(served, tmp_path, ["--dtype=bfloat16"], environment) as server:
        fresh = answers(server)
        client_of(server).check(reloom.open(first), tolerance=1.0)
        print(client_of(server).update_from_disk(other))
        loaded = answers(server)
        assert loaded != fresh
        for route, serves in [("stock", None), (None, None), (None, served)]:
            with client_of(server, route=route, serves=serves) as client:
                report = client.update(reloom.open(first))
                assert report.route == (route or "direct") and answers(server) == fresh
                print(report, client.check(reloom.open(served)))
                client.update(reloom.open(other if serves else second))
                assert answers(server) == loaded


def rollout(server, begun):
    """Gives the number of its tokens, and why it ended."""
    request = {"prompt": [1, 2, 3], "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {vllm_server.API_KEY}"}
    tokens, reason = 0, None
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)) as link:
        body = json.dumps(request | {"return_token_ids": True})
        link.request("POST", "/v1/completions", body, headers)
        for line in link.getresponse():
            if line.startswith(b"data: {"):
                [choice] = json.loads(line[6:])["choices"]
                tokens, reason = tokens + len(choice["token_ids"] or []), choice["finish_reason"]
                if not begun.done():
                    begun.set_result(None)
    return tokens, reason


def test_a_rollout_is_aborted_finished_or_continued(tmp_path, monkeypatch):
    first, second = (save(tmp_path / str(seed), seed=seed) for seed in range(2))
    stop, publish = reloom.sync.VLLM._stop, reloom.sync.VLLM._publish
    seen = {}

    def stop_in_a_rollout(client, pulse):
        seen["rollout"] = pool.submit(rollout, server, begun := futures.Future())
        begun.result(120)
        return stop(client, pulse)

    def note_and_publish(client, *arguments):
        time.sleep(0.5)  # For the reply of a request that has ended.
        seen["ended before"] = seen["rollout"].done()
        publish(client, *arguments)

    monkeypatch.setattr(reloom.sync.VLLM, "_stop", stop_in_a_rollout)
    monkeypatch.setattr(reloom.sync.VLLM, "_publish", note_and_publish)
    with (
        vllm_server.serve(first, tmp_path, ["--dtype=bfloat16"]) as server,
        futures.ThreadPoolExecutor(1) as pool,
    ):
        for options, folder, ended_before, reason in [
            ({}, second, True, "abort"),
            ({"rollouts": "finish"}, first, True, "length"),
            ({"rollouts": "continue"}, second, False, "length"),
        ]:
            with client_of(server, **options) as client:
                assert client.update(reloom.open(folder)).cut_short == []
                tokens, why = seen["rollout"].result(120)
                assert (seen["ended before"], why) == (ended_before, reason)
                assert (tokens == TOKENS) == (reason == "length")
                assert client.check(reloom.open(folder))[0].verified
