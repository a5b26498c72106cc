"""Runs a real vLLM server on the CPU, on loopback alone."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

from reloom import Error
from reloom.sync._http import Server

API_KEY = "not-a-secret"
_START_S = 600
_MAIN = "vllm.entrypoints.launchers.api_server.entry"
# Servers fork from a process that has imported these, which takes longer than all else.
_PRELOADED = [_MAIN, "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker"]
_PROCESSES = multiprocessing.get_context("forkserver")
_FLAGS = [
    "--host=127.0.0.1",
    "--enforce-eager",
    "--skip-tokenizer-init",
    "--max-model-len=256",
    "--kv-cache-memory-bytes=67108864",
    '--weight-transfer-config={"backend": "nccl"}',
    "--worker-extension-cls=reloom.sync.VLLMWorker",
    f"--api-key={API_KEY}",
]
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Each of these saves a process from importing vLLM.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CACHE_ROOT": str(Path(sys.prefix) / "vllm-cache"),
}


def _install_plugins(folder):
    info = folder / "test_shims-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: test-shims\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.general_plugins]\n"
        "gloo_for_nccl = judges.vllm_gloo:replace_nccl\n"
        "without_amx = judges.vllm_without_amx:allow_quantized_kernels\n"
        "sigmoid = judges.vllm_sigmoid:route_as_one_group\n"
        "expert_lora = judges.vllm_expert_lora:compute_in_torch\n"
        "encodings = judges.vllm_encodings:multiply_in_torch\n"
        "faults = judges.vllm_faults:add_methods\n"
        "parallel = judges.vllm_parallel:allow_on_cpu\n"
    )


def _without_numba(scan):
    """A new engine scans every module before any has imported Numba, on which the scan fails."""

    def narrowed(*arguments):
        kept = {k: v for k, v in sys.modules.items() if not k.startswith(("llvmlite", "numba"))}
        with mock.patch.dict(sys.modules, kept, clear=True):
            scan(*arguments)

    return narrowed


def _run(arguments, scratch, environment):
    os.setsid()
    os.chdir(scratch)
    os.environ.update(environment)
    sys.path.insert(0, str(scratch))
    with open("vllm.log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    from vllm.model_executor.models import registry
    from vllm.triton_utils import dispatcher
    from vllm.v1.engine import utils
    from vllm.v1.executor import multiproc_executor

    # vLLM would start a new interpreter for its engine, each worker, and to inspect the model.
    for starter in (utils, multiproc_executor):
        starter.get_mp_context = lambda: multiprocessing.get_context("fork")
    registry._run_in_subprocess = lambda function: function()
    dispatcher._rebind_kernels = _without_numba(dispatcher._rebind_kernels)
    sys.argv = ["vllm", *arguments]
    importlib.import_module(_MAIN).main()


def _wait_until_ready(server, process, log):
    deadline = time.monotonic() + _START_S
    while process.is_alive() and time.monotonic() < deadline:
        with contextlib.suppress(Error):
            return server.get("/health")
        time.sleep(0.2)
    raise AssertionError(f"vLLM did not start:\n{log.read_text()[-8000:]}")


@contextlib.contextmanager
def serve(model, scratch, flags, environment=None):
    """Gives a client for raw requests. The server's log is scratch/vllm.log."""
    _install_plugins(scratch)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    paths = [str(scratch), *map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep))]
    environment = _ENVIRONMENT | (environment or {}) | {"PYTHONPATH": os.pathsep.join(paths)}
    arguments = [f"--model={model}", f"--port={port}", *_FLAGS, *flags]
    process = _PROCESSES.Process(target=_run, args=(arguments, scratch, environment))
    _PROCESSES.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        process.start()
    try:
        server = Server(f"http://127.0.0.1:{port}", API_KEY, timeout=120)
        _wait_until_ready(server, process, scratch / "vllm.log")
        yield server
    finally:
        process.terminate()
        process.join(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
