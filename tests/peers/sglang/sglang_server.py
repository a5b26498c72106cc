"""Runs real SGLang servers on the CPU, on loopback alone.

Importing SGLang takes longer than all else, so servers fork from one process that has done so.
"""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
import tomllib

from reloom import Error
from reloom.sync._http import Server

API_KEY, ADMIN_KEY = "not-a-secret", "nor-is-this"
KEYS = {"api_key": API_KEY, "admin_api_key": ADMIN_KEY}
_FOR_USERS = ["/generate", "/model_info", "/server_info", "/v1/loads"]
_START_S = 600
_PROJECT = Path(__file__).parents[3] / "pyproject.toml"
_PLUGINS = "sglang.srt.plugins"
_MODELS = {"glm4_moe", "gpt_oss", "llama", "mixtral", "qwen3", "qwen3_moe"}
_FLAGS = [
    "--host=127.0.0.1",
    "--device=cpu",
    "--skip-tokenizer-init",
    "--skip-server-warmup",
    "--context-length=2048",
    "--max-total-tokens=8192",
    "--max-running-requests=8",
    "--attention-backend=triton",
    "--grammar-backend=none",
    "--disable-overlap-schedule",
    "--sleep-on-idle",
    f"--api-key={API_KEY}",
    f"--admin-api-key={ADMIN_KEY}",
]
_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # It insists on a list, and binds only with AMX.
    "SGLANG_NCCL_SO_PATH": "absent",  # As with a build of torch for CPUs.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def _install_reloom(folder):
    """The entry point that installing Reloom's wheel would give."""
    entries = tomllib.loads(_PROJECT.read_text())["project"]["entry-points"][_PLUGINS]
    (info := folder / "reloom-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: reloom\nVersion: 0\n")
    lines = [f"[{_PLUGINS}]", *(f"{name} = {target}" for name, target in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def _run(arguments, scratch, environment):
    os.setsid()
    os.environ.update(environment)
    os.chdir(scratch)
    sys.path.insert(0, scratch)
    with open("sglang.log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.argv = ["sglang", *arguments]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _fork_on_request():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    unused = {module.name for module in pkgutil.iter_modules([models])} - _MODELS
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
    importlib.import_module("sglang_kernels").supply()
    importlib.import_module("sglang.srt.entrypoints.http_server")
    importlib.import_module("sglang.srt.models.registry")
    # SGLang would start a new interpreter for each worker.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, file=replies, flush=True)
            continue
        try:
            _run(*json.loads(line))
        except BaseException:
            traceback.print_exc()
        os._exit(1)


class Launcher:
    def __init__(self):
        self._parent = subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self._parent.communicate()

    @contextlib.contextmanager
    def serve(self, model, scratch, flags, with_reloom=True, **environment):
        """Gives a client for raw requests. The server's log is scratch/sglang.log."""
        scratch.mkdir()
        if with_reloom:
            _install_reloom(scratch)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        arguments = [f"--model-path={model}", f"--port={port}", *_FLAGS, *flags]
        request = json.dumps([arguments, str(scratch), environment])
        print(request, file=self._parent.stdin, flush=True)
        # Its parent never waits for it, so its number stays its own even if it has died.
        process = psutil.Process(int(self._parent.stdout.readline()))
        try:
            server = Server(f"http://127.0.0.1:{port}", API_KEY, timeout=120)
            server.use_admin_key(ADMIN_KEY, except_for=_FOR_USERS)
            deadline = time.monotonic() + _START_S
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                with contextlib.suppress(Error):
                    server.get("/ready")
                    break
                time.sleep(0.2)
            else:
                log = (scratch / "sglang.log").read_text()
                raise AssertionError(f"SGLang did not start:\n{log[-8000:]}")
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    _fork_on_request()
