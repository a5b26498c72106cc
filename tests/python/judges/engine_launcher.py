"""Starts stand-in engines, and looks inside them."""

import contextlib
import dataclasses
import functools
import http.client
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from judges.engine_stand_in import rollout
from judges.hf_models import load_model

SGLANG = "judges.engine_sglang:SGLangStandIn"
# The status after a failed first update.
UNFINISHED = "paused", "reloom-unfinished:running:default"
PROMPT = torch.randint(100, (2, 12), generator=torch.Generator().manual_seed(0))


@functools.cache
def _fresh_rollout(folder):
    return rollout(load_model(folder), PROMPT)


def same_as_fresh_load(found, folder):
    (ids, logits), fresh = found, _fresh_rollout(folder)
    return torch.equal(ids, fresh[0]) and torch.allclose(logits, fresh[1], rtol=0, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class RunningEngine:
    pid: int
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def _control(self, name, **body):
        return self.post(f"/_{name}", **body)

    def post(self, path, /, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as link:
            link.request("POST", path, json.dumps(body))
            response = link.getresponse()
            reply = json.loads(response.read())
        assert response.status == 200, reply
        return reply

    def fail(self, path, how, after=0):
        """Spoils one request to `path`, once `after` have passed.

        `how` is "reject" (HTTP 400 at once), "fail-late" (400 after the work), "deny" (200, without
        success), "stall" (until `release`), "die", or a URL to redirect to.
        """
        self._control("fail", path=path, how=how, after=after)

    def release(self):
        self._control("release")

    @property
    def calls(self):
        return self._control("state")["calls"]

    @property
    def aborts(self):
        """How often it was told to abort its requests."""
        return self._control("state")["aborts"]

    @property
    def rollouts(self):
        """How each has ended, and at which version."""
        return self._control("state")["rollouts"]

    @property
    def status(self):
        """Whether it is paused, and its weights' version."""
        state = self._control("state")
        return ("paused" if state["paused"] else "running"), state["version"]

    def rollout(self):
        return [torch.tensor(part) for part in self._control("rollout", ids=PROMPT.tolist())]

    def holds(self, folder):
        """Whether its greedy rollouts and logits are those of a fresh load of `folder`."""
        return same_as_fresh_load(self.rollout(), folder)


class Launcher:
    def __init__(self):
        self._running = []
        self._parent = subprocess.Popen(
            [sys.executable, "-c", "import judges.engine_stand_in as s; s.fork_on_request()"],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def start(self, folder, kind=SGLANG, port=0, **options):
        """`kind` names a subclass of StandIn, which takes the options."""
        request = [kind, port, {"folder": str(folder), **options}]
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        reply = json.loads(self._parent.stdout.readline())
        assert "error" not in reply, reply
        self._running.append(RunningEngine(**reply))
        return self._running[-1]

    def stop_engines(self):
        while self._running:
            # Its parent never waits for it, so its number stays its own even if it has died.
            os.kill(self._running.pop().pid, signal.SIGKILL)

    def close(self):
        self._parent.communicate()
