"""vLLM's update protocol."""

from collections.abc import Sequence
from typing import Any

from reloom._core import Offer
from reloom._error import Error
from reloom.sync._engine import Engine
from reloom.sync._found import Found
from reloom.sync._http import Server
from reloom.sync._served import Config, Served
from reloom.sync._vllm_group import NcclGroup

_EXTENSION = "reloom.sync.VLLMWorker"
# The first release in which GPT-OSS takes one expert at a time, as the extension hands them over.
_OLDEST_FOR_EXTENSION = (0, 29)
_MOST_LATE_REPLIES = 500


class VLLM(Engine):
    """vLLM servers that were launched with VLLM_SERVER_DEV_MODE=1, each by its own URL."""

    _layout = "vllm"
    _direct_needs = (
        f"vLLM 0.29 or later with --worker-extension-cls {_EXTENSION}, "
        "and no external load balancing"
    )

    def __init__(self, urls: str | Sequence[str], **options: Any) -> None:
        super().__init__(urls, **options)
        self._launches: dict[Server, Config] = {}
        # Those that may be in the middle of an update that nobody will finish.
        self._interrupted: set[Server] = set()

    def _describe(self, server: Server) -> Served:
        reply = server.request("GET", path := "/server_info?config_format=json")
        if reply.status == 404:
            raise Error("it has no /server_info; launch vLLM with VLLM_SERVER_DEV_MODE=1")
        if reply.status == 500:
            raise Error(
                f"/server_info failed with {server.quote(reply.text)}; it needs pip in the "
                "server's environment"
            )
        info = server.accept(path, reply)
        launch = info.get("vllm_config") if isinstance(info, dict) else None
        if not isinstance(launch, dict):
            raise Error(
                "/server_info did not give vllm_config as JSON; is this vLLM 0.22 or later?"
            )
        self._launches[server] = launch = launch | {
            "environment": info.get("vllm_env") or {},
            "release": _release(server),
            "workers": server.get("/get_world_size")["world_size"],
            "has_sessions": _has_route(server, "/start_weight_update"),
        }
        model = launch["model_config"]
        overrides = model.get("hf_overrides")
        quantization = model.get("quantization")
        return Served(
            model_path=model.get("hf_config_path") or model.get("model"),
            workers=launch["workers"],
            overrides=overrides if isinstance(overrides, dict) else {},
            quantization="mxfp4" if quantization == "gpt_oss_mxfp4" else quantization,
            dtype=model.get("dtype"),
            joins_while_serving=launch["parallel_config"].get("data_parallel_size", 1) == 1,
            direct=_has_extension(launch)
            and launch["release"] >= _OLDEST_FOR_EXTENSION
            and not _shares_ranks(launch),
            details=launch,
        )

    def _refuse_known_faults(self, served: Served, offer: Offer, direct: bool) -> None:
        launch = served.details
        parallel = launch["parallel_config"]
        if parallel.get("enable_eplb"):
            raise Error(
                "it moves experts between ranks as it runs; launch it without --enable-eplb"
            )
        if launch["device_config"].get("device") == "cpu":
            _require_repacking(launch)
        offer.require_vllm_settings()
        if offer.has_experts and launch.get("lora_config"):
            _require_experts_under_lora(launch)
        if offer.breaks_vllm_reload:
            _require_whole_reload(launch)
        if offer.from_disk:
            if launch["load_config"]["load_format"] == "dummy":
                raise Error("with --load-format dummy, vLLM cannot reload from disk; use update")
            return
        if direct:
            return
        if not launch["has_sessions"]:
            raise Error(
                "this vLLM has no /start_weight_update, and spoils a layer whose tensors arrive in "
                "two requests; upgrade to 0.22 or later, or use update_from_disk"
            )
        if (launch.get("weight_transfer_config") or {}).get("backend") != "nccl":
            raise Error(
                """launch it with --weight-transfer-config '{"backend": "nccl"}', """
                "or use update_from_disk"
            )
        if _shares_ranks(launch):
            raise Error(
                "it counts other servers' data-parallel ranks as its own; use update_from_disk, "
                "or launch it with vLLM's internal load balancing"
            )
        NcclGroup.require_usable()

    def _state(self, server: Server) -> tuple[bool, str | None]:
        info = server.request("GET", "/weight_info")
        version = info.body["weight_version"] if info.ok else None
        return server.get("/is_paused")["is_paused"], version

    def _recover(self, server: Server, found: Found) -> None:
        # Another client's broken update leaves no mark, and clearing up after none does no harm.
        if found.unfinished or found.paused:
            self._interrupted.add(server)
        self._catch_up(server, ignore_errors=True)

    def _let_finish(self, server: Server) -> None:
        server.post("/pause?mode=wait", patient=True)

    def _pause(self, server: Server, keep: bool) -> None:
        server.post(f"/pause?mode={'keep' if keep else 'abort'}")

    def _call_workers(self, server: Server, request: str) -> None:
        body = {"method": "reloom_direct", "kwargs": {"request": request}}
        results = server.post("/collective_rpc", body, patient=True)["results"]
        # A worker that has not reached rank 0 has no other way to say why.
        if failures := [each for each in map(str, results) if each.startswith("worker ")]:
            raise Error(server.quote(failures[0]))

    def _carries(self, served: Served, dtype: str) -> bool:
        return dtype == "float8_e4m3fn" or not dtype.startswith(("float8", "float4"))

    def _listen(self, address: str, port: int, world: int, served: list[Served]) -> NcclGroup:
        return NcclGroup(address, port, world, self._timeout)

    def _join(self, server: Server, transport: NcclGroup, rank_offset: int) -> None:
        # `packed` has moved between this request and the next, and is off by default in both.
        info = {
            "master_address": transport.address,
            "master_port": transport.port,
            "rank_offset": rank_offset,
            "world_size": transport.world,
        }
        server.post("/init_weight_transfer_engine", {"init_info": info})

    def _leave(self, server: Server, transport: NcclGroup) -> None:
        # Older versions lack this, and it is refused during an update. Joining again does as well.
        if server not in self._interrupted:
            server.request("POST", "/shutdown_weight_transfer_engine", {})

    def _begin(self, server: Server) -> None:
        self._prepare(server)
        server.post("/start_weight_update")

    def _receive(
        self, server: Server, names: list[str], dtypes: list[str], shapes: list[list[int]]
    ) -> None:
        info = {"names": names, "dtype_names": dtypes, "shapes": shapes}
        server.post("/update_weights", {"update_info": info})

    def _end(self, server: Server) -> None:
        server.post("/finish_weight_update")
        self._interrupted.discard(server)

    def _load(self, server: Server, folder: str) -> None:
        # Where there are no sessions, only a whole reload clears what an earlier one left.
        twice = server in self._interrupted and not self._takes_sessions(server)
        self._prepare(server)
        for _ in range(2 if twice else 1):
            _run_on_workers(server, "reload_weights", weights_path=folder)
        self._interrupted.discard(server)

    def _settle(self, server: Server) -> None:
        if _has_extension(self._launches[server]):
            _run_on_workers(server, "reloom_finish_reload")
        self._catch_up(server, ignore_errors=False)

    def _drop_caches(self, server: Server) -> None:
        path = "/reset_prefix_cache?reset_running_requests=true"
        if self._launches[server].get("kv_transfer_config"):
            path += "&reset_external=true"
        server.post(path)

    def _set_version(self, server: Server, version: str) -> None:
        if _has_route(server, "/update_weight_version"):
            server.post("/update_weight_version", {"new_version": version})

    def _resume(self, server: Server) -> None:
        server.post("/resume")

    def _log_probs(self, server: Server, sequences: list[list[int]]) -> list[list[float | None]]:
        request = {"prompt": sequences, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        choices = sorted(server.post("/v1/completions", request)["choices"], key=_index)
        try:
            return [
                [
                    scores[str(token)]["logprob"]
                    for scores, token in zip(choice["prompt_logprobs"][1:], tokens[1:], strict=True)
                ]
                for choice, tokens in zip(choices, sequences, strict=True)
            ]
        except (KeyError, TypeError, ValueError):
            raise Error("/v1/completions did not score the tokens that were sent") from None

    def _takes_sessions(self, server: Server) -> bool:
        launch = self._launches[server]
        return bool(launch["has_sessions"] and launch.get("weight_transfer_config"))

    def _clear(self, server: Server) -> None:
        if server in self._interrupted and self._takes_sessions(server):
            # vLLM keeps a broken update's tensors and counts them towards the next, so that a layer
            # would look complete too early. Finishing drops them, but needs an open session.
            server.request("POST", "/start_weight_update", {})
            server.request("POST", "/finish_weight_update", {})
            self._catch_up(server, ignore_errors=True)
        self._interrupted.discard(server)

    def _prepare(self, server: Server) -> None:
        self._clear(server)
        self._interrupted.add(server)
        if _has_extension(self._launches[server]):
            _run_on_workers(server, "reloom_prepare_reload")

    def _catch_up(self, server: Server, *, ignore_errors: bool) -> None:
        """At a worker's error, vLLM leaves the later workers' replies unread, and from then on
        takes each for the answer to a later call. This calls until all earlier ones are read."""
        if self._launches[server]["workers"] == 1:
            return
        # The second call pushes the first one's answers out, or they would fool the next catch-up.
        for method, marked in (("get_supported_tasks", True), ("check_health", False)):
            for _ in range(_MOST_LATE_REPLIES):
                reply = server.request("POST", "/collective_rpc", {"method": method})
                if reply.ok or not ignore_errors:
                    results = server.accept("/collective_rpc", reply)["results"]
                    if all(("generate" in str(result)) == marked for result in results):
                        break
            else:
                raise Error("its workers keep failing, or answer too late; restart it")


def _index(choice: Config) -> int:
    return int(choice["index"])


def _run_on_workers(server: Server, method: str, **arguments: str) -> None:
    server.post("/collective_rpc", {"method": method, "kwargs": arguments})


def _has_route(server: Server, path: str) -> bool:
    """A GET changes nothing, and gives 405 where the route exists."""
    return server.request("GET", path).status != 404


def _has_extension(launch: Config) -> bool:
    return bool(launch["parallel_config"].get("worker_extension_cls") == _EXTENSION)


def _shares_ranks(launch: Config) -> bool:
    parallel = launch["parallel_config"]
    return any(parallel.get(f"data_parallel_{kind}_lb") for kind in ("external", "hybrid"))


def _release(server: Server) -> tuple[int, ...]:
    """Major and minor, or less where a build from source does not say."""
    parts = str(server.get("/version")["version"]).split(".")[:2]
    return tuple(int(part) for part in parts if part.isdecimal())


def _require_whole_reload(launch: Config) -> None:
    # "auto" may fall back to the layerwise reload, and does not tell.
    if launch["environment"].get("VLLM_RELOAD_MODE") == "direct":
        return
    if _has_extension(launch) and launch["release"] >= _OLDEST_FOR_EXTENSION:
        return
    raise Error(
        "it would keep this model's old experts or attention sinks and report success, or stop at "
        f"its norms. Launch vLLM 0.29 or later with --worker-extension-cls {_EXTENSION}, or 0.34 "
        "or later with VLLM_RELOAD_MODE=direct"
    )


def _require_experts_under_lora(launch: Config) -> None:
    if not _has_extension(launch) and launch["release"] < (0, 36):
        raise Error(
            "with --enable-lora, it would keep its old experts and report success; launch vLLM "
            f"0.36 or later, or add --worker-extension-cls {_EXTENSION}"
        )


def _require_repacking(launch: Config) -> None:
    if not _has_extension(launch):
        raise Error(
            "on the CPU, vLLM reloads experts without packing them for its kernels, and reports "
            f"success; launch it with --worker-extension-cls {_EXTENSION}"
        )
    if launch["environment"].get("VLLM_RELOAD_MODE", "layerwise") != "layerwise":
        raise Error("on the CPU, launch it with VLLM_RELOAD_MODE=layerwise")
