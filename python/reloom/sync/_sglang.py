"""SGLang's update protocol."""

import json
import time
from collections.abc import Sequence
from concurrent import futures
from functools import partial
from typing import Any, Literal

import torch

from reloom._core import Offer
from reloom._error import Error
from reloom.sync._broadcasting import Transport
from reloom.sync._calls import start
from reloom.sync._engine import Engine
from reloom.sync._fleet import log
from reloom.sync._group import GlooGroup, TorchGroup
from reloom.sync._http import Server
from reloom.sync._nccl import TorchNcclGroup, match_cumem
from reloom.sync._served import Served

_FLUSH_RETRY_S = 0.1
_HELD_S = 0.5
# Every loader skips this name.
_TRIAL_TENSOR = "model.layers.0.self_attn.rotary_emb.inv_freq"
# A draft model is not ours to overwrite. Versions without selectors ignore this.
_TARGET = "target"
# Where there is no draft model, this selects nothing to unpack or load.
_NO_MODEL = "draft"
_PLUGIN = "reloom"
_FOR_USERS = ("/model_info", "/server_info", "/get_model_info", "/get_server_info", "/generate")


class SGLang(Engine):
    """SGLang servers, each by its own URL and not a router's.

    `backend` defaults to gloo for servers on the CPU, and otherwise to NCCL. `admin_api_key` and
    `api_key` are the servers' own, from the flags of those names.
    """

    _layout = "sglang"
    _direct_needs = "Reloom installed beside SGLang 1.0, and a launch that its plug-in supports"

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        backend: Literal["nccl", "gloo"] | None = None,
        admin_api_key: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(urls, **options)
        for server in self._servers if admin_api_key else []:
            server.use_admin_key(str(admin_api_key), except_for=_FOR_USERS)
        if backend not in (None, "nccl", "gloo"):
            raise Error(f"unknown backend {backend!r}; choose nccl or gloo")
        self._backend = backend
        self._obstacles: dict[Server, str | None] = {}
        # Whether the plug-in can hold back all of its new requests.
        self._has_gate: dict[Server, bool] = {}

    def _describe(self, server: Server) -> Served:
        model, launch = _info(server, "model_info"), _info(server, "server_info")
        if not isinstance(launch.get("tp_size"), int):
            raise Error(
                "it does not tell its tp_size; give each SGLang server's URL, not a router's"
            )
        quantization = launch.get("quantization") or launch.get("torchao_config")
        return Served(
            # Where the two differ, this one gave the config.
            model_path=launch.get("model_path") or model.get("model_path"),
            workers=launch["tp_size"] * _replicas(launch),
            direct=self._look_for_plugin(server, launch),
            overrides=json.loads(launch.get("json_model_override_args") or "{}"),
            model_type=model.get("model_type"),
            quantization=None if quantization == "unquant" else quantization,
            dtype=launch.get("dtype"),
            joins_while_serving=not launch.get("enable_dp_attention_local_control_broadcast"),
            details=launch | {"has_sessions": _has_sessions(server)},
        )

    def _look_for_plugin(self, server: Server, launch: dict[str, Any]) -> bool:
        """Whether it can take the direct route."""
        state = (launch.get("internal_states") or [{}])[0]
        plugin = state.get(_PLUGIN) if launch.get("frontend") == "python" else None
        obstacle = _obstacle(launch, plugin) if plugin else None
        if obstacle and obstacle != self._obstacles.get(server) and self._route is None:
            log.warning("%s cannot take the direct route, because of %s", server.url, obstacle)
        self._obstacles[server] = obstacle
        self._has_gate[server] = bool(plugin) and launch.get("tokenizer_worker_num", 1) == 1
        return bool(plugin) and not obstacle

    def _refuse_known_faults(self, served: Served, offer: Offer, direct: bool) -> None:
        launch = served.details
        if (
            offer.has_interleaved_experts
            and not offer.quantization
            and launch.get("ep_size", 1) > 1
        ):
            raise Error("SGLang cannot load bf16 GPT-OSS with ep_size above 1; launch it with TP")
        attention = [value for key, value in launch.items() if key.endswith("attention_backend")]
        fp8_cache = str(launch.get("kv_cache_dtype")).startswith("fp8")
        offer.require_sglang_settings(fused_fp8_attention="hpc_ops" in attention and fp8_cache)
        kernels, can_unpack = launch.get("moe_runner_backend"), launch["has_sessions"]
        if offer.quantization not in ("", "fp8-block") and not offer.packs_experts:
            raise Error(f"SGLang cannot load {offer.quantization} weights a second time")
        if offer.packs_experts and not (can_unpack and kernels == "deep_gemm"):
            raise Error(
                f"SGLang repacks MXFP4 experts for its {kernels!r} kernels, and cannot undo that "
                "to load new ones; launch it on a bf16 copy"
            )
        if kernels == "flashinfer_trtllm" and not can_unpack:
            raise Error(
                "this SGLang repacks experts for flashinfer_trtllm, and cannot undo that; upgrade, "
                "or launch it with --moe-runner-backend triton"
            )
        if offer.from_disk or direct:
            return
        # A worker's rank in the group is the offset plus its TP rank, so these would collide.
        for name, size in (("dp_size", _replicas(launch)), ("pp_size", launch.get("pp_size", 1))):
            if size > 1:
                raise Error(
                    f"with {name} {size}, SGLang cannot join an update group; use "
                    "update_from_disk, or launch servers with TP alone"
                )

    def _joined(self, offer: Offer) -> list[list[str]]:
        return offer.joined_tensors()

    def _state(self, server: Server) -> tuple[bool, str | None]:
        # Older versions lack /ready, and it also fails while a running server counts as unhealthy.
        paused = not server.request("GET", "/ready").ok and _holds_requests(server)
        return paused, _info(server, "model_info").get("weight_version")

    def _let_finish(self, server: Server) -> None:
        if self._has_gate[server]:
            return _ask_plugin(server, {"finish": True})
        # With no session open this is refused, but only once it has the lock that running requests
        # hold, and for which new ones then wait.
        if server.request("POST", "/end_weight_update", {}, patient=True).status == 404:
            raise Error("this SGLang cannot wait for its requests; upgrade it, or abort rollouts")

    def _call_workers(self, server: Server, request: str) -> None:
        _ask_plugin(server, {"request": request})

    def _pause(self, server: Server, keep: bool) -> None:
        server.post("/pause_generation", {"mode": "retract" if keep else "abort"})
        # It is refused until the aborted requests have drained.
        deadline = time.monotonic() + 0.9 * self._timeout
        while (reply := server.request("GET", "/flush_cache")).status == 400:
            if time.monotonic() > deadline:
                break
            time.sleep(_FLUSH_RETRY_S)
        server.accept("/flush_cache", reply)

    def _carries(self, served: Served, dtype: str) -> bool:
        return not (self._over_gloo([served]) and dtype.startswith(("float8", "float4")))

    def _over_gloo(self, served: list[Served]) -> bool:
        on_cpu = any(one.details.get("device") == "cpu" for one in served)
        return (self._backend or ("gloo" if on_cpu else "nccl")) == "gloo"

    def _listen(self, address: str, port: int, world: int, served: list[Served]) -> Transport:
        if self._over_gloo(served):
            return GlooGroup(address, port, world, self._timeout)
        launches = dict(zip(self._servers, (one.details for one in served), strict=True))
        self._each("preparing NCCL", lambda server: _match_cumem(server, launches[server]))
        return TorchNcclGroup(address, port, world, self._timeout)

    def _try_out(self, served: list[Served]) -> None:
        # Over NCCL, workers may connect only now. A session for a draft model would unpack it.
        drafts = any(one.details.get("speculative_algorithm") for one in served)
        if isinstance(self._transport, TorchNcclGroup) and not drafts:
            self._send([(_TRIAL_TENSOR, torch.zeros(1))], self._receive_trial)

    def _receive_trial(self, server: Server, names: Any, dtypes: Any, shapes: Any) -> None:
        def make_way() -> None:
            """Unless it is paused, a server takes each step only once it has no request."""
            if not self._found[server].paused:
                server.post("/abort_request", {"abort_all": True})

        make_way()
        self._begin(server, _NO_MODEL)
        try:
            make_way()
            self._receive(server, names, dtypes, shapes, _NO_MODEL)
        finally:
            make_way()
            _end_stale_session(server)

    def _join(self, server: Server, transport: TorchGroup, rank_offset: int) -> None:
        request = {
            "master_address": transport.address,
            "master_port": transport.port,
            "rank_offset": rank_offset,
            "world_size": transport.world,
            "group_name": transport.name,
            "backend": transport.backend,
        }
        server.post("/init_weights_update_group", request)

    def _leave(self, server: Server, transport: TorchGroup) -> None:
        server.post("/destroy_weights_update_group", {"group_name": transport.name})

    def _begin(self, server: Server, selector: str = _TARGET) -> None:
        path, request = "/begin_weight_update", {"selector": selector}
        reply = server.request("POST", path, request)
        if reply.status == 400:
            _end_stale_session(server)
            reply = server.request("POST", path, request)
        if reply.status != 404:
            server.accept(path, reply)

    def _receive(
        self,
        server: Server,
        names: list[str],
        dtypes: list[str],
        shapes: list[list[int]],
        selector: str = _TARGET,
    ) -> None:
        assert isinstance(self._transport, TorchGroup)
        request = {
            "names": names,
            "dtypes": dtypes,
            "shapes": shapes,
            "group_name": self._transport.name,
            "flush_cache": False,
            "selector": selector,
        }
        server.post("/update_weights_from_distributed", request)

    def _end(self, server: Server) -> None:
        if _has_sessions(server):
            server.post("/end_weight_update")

    def _clear(self, server: Server) -> None:
        _end_stale_session(server)

    def _load(self, server: Server, folder: str) -> None:
        _end_stale_session(server)
        # Otherwise it uses the launch's format, which may be "dummy".
        server.post("/update_weights_from_disk", {"model_path": folder, "load_format": "auto"})

    def _set_version(self, server: Server, version: str) -> None:
        # Requests that arrived during the pause have seen no old weights.
        server.post("/update_weight_version", {"new_version": version, "abort_all_requests": False})

    def _resume(self, server: Server) -> None:
        server.post("/continue_generation")

    def _log_probs(self, server: Server, sequences: list[list[int]]) -> list[list[float | None]]:
        replies = server.post("/generate", _scoring(sequences, new_tokens=1))
        rows = [one["meta_info"]["input_token_logprobs"] for one in replies]
        for row, tokens in zip(rows, sequences, strict=True):
            # It labels the vocabulary's last token 0.
            if any(entry[1] not in (token, 0) for entry, token in zip(row, tokens, strict=False)):
                raise Error("/generate scored other tokens than those sent")
        return [[entry[0] for entry in row[1:]] for row in rows]


def _info(server: Server, name: str) -> dict[str, Any]:
    reply = server.request("GET", path := f"/{name}")
    if reply.status == 404:
        reply = server.request("GET", path := f"/get_{name}")
    info = server.accept(path, reply)
    if not isinstance(info, dict):
        raise Error(f"{path} did not give a JSON object; is this an SGLang server?")
    return info


def _replicas(launch: dict[str, Any]) -> int:
    return 1 if launch.get("enable_dp_attention") else launch.get("dp_size", 1)


def _obstacle(launch: dict[str, Any], plugin: dict[str, Any]) -> str | None:
    """What keeps a server that has the plug-in from the direct route."""
    if launch.get("pp_size", 1) > 1:
        return "--pp-size: its stages take a request one after another"
    if launch.get("enable_dp_attention_local_control_broadcast"):
        return "local control broadcast: its workers take a request at different steps"
    if launch.get("enable_eplb") or launch.get("elastic_ep_backend"):
        return "EPLB or elastic EP, which move experts between workers"
    if plugin.get("changes_shapes"):
        return "its MoE kernels, which keep weights in other shapes than its loader's"
    return None


def _ask_plugin(server: Server, payload: dict[str, Any]) -> None:
    server.post("/plugin_weight_update", {"handler": _PLUGIN, "payload": payload}, patient=True)


def _scoring(sequences: list[list[int]], new_tokens: int) -> dict[str, Any]:
    return {
        "input_ids": sequences,
        "sampling_params": {"max_new_tokens": new_tokens, "temperature": 0},
        "return_logprob": True,
        "logprob_start_len": 0,
    }


def _holds_requests(server: Server) -> bool:
    """A paused server holds even an invalid request, which a busy one turns down at once."""
    reply = start(partial(server.request, "POST", "/generate", _scoring([[0]], new_tokens=-1)))
    # The same loop answers both, so a slow server is not taken for a paused one.
    for _ in range(2):
        if futures.wait([reply], _HELD_S).done:
            break
        _info(server, "model_info")
    if not reply.done():
        return True
    reply.result()
    return False


def _match_cumem(server: Server, launch: dict[str, Any]) -> None:
    if server.is_on_this_host():
        needs_it = launch.get("enable_symm_mem") or launch.get("moe_a2a_backend") == "deepep_v2"
        match_cumem(bool(needs_it))


def _has_sessions(server: Server) -> bool:
    """A GET changes nothing, and gives 405 where the route exists."""
    status = server.request("GET", "/begin_weight_update").status
    if status in (401, 403):
        raise Error(
            f"it denies updates with HTTP {status}; launch it with --admin-api-key, and pass that "
            "key as admin_api_key"
        )
    return status != 404


def _end_stale_session(server: Server) -> None:
    """A failed update leaves one open. Ending it may report missing tensors, but does close it."""
    server.request("POST", "/end_weight_update", {})
