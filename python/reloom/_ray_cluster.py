"""Finds a Ray cluster, or starts one that stays on this machine."""

import contextlib
import os
import site
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from reloom._error import Error


@contextlib.contextmanager
def connected(ray: Any) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        if _names_a_cluster():
            try:
                ray.init(address="auto")
            except ConnectionError as error:
                raise Error(f"{error} To start a local cluster, set RAY_ADDRESS=local") from error
        else:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="reloom-ray-"))
            with kept_local(Path(home)):
                ray.init(address="local", include_dashboard=False)
        stack.callback(ray.shutdown)
        yield


def _names_a_cluster() -> bool:
    """By the rule of a plain ray.init(). Asked for "auto", Ray would take any user's."""
    if address := os.environ.get("RAY_ADDRESS"):
        return address != "local"
    root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    return Path(root, "ray", "ray_current_cluster").exists()


@contextlib.contextmanager
def kept_local(home: Path) -> Iterator[None]:
    """A cluster that starts under this listens on loopback only, and calls nobody."""
    # Without this file in its home, Ray asks the clouds' metadata servers where it runs, even with
    # usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Some clusters would still report that they are off.
        "RAY_USAGE_STATS_REPORT_URL": "",
        # Otherwise Ray replaces a loopback address by the machine's own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    constants = import_module("ray._private.ray_constants")
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False, create=True),
    ):
        yield
