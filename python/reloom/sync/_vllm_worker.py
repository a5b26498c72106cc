"""Runs in vLLM's workers, which call it by name."""

from collections.abc import Sequence
from typing import Any

from reloom.sync import _vllm_mends
from reloom.sync._direct.holding import TracedHolding
from reloom.sync._direct.protocols import Header
from reloom.sync._direct.worker import Worker


class VLLMWorker:
    """For vLLM's `--worker-extension-cls`. It changes nothing until `VLLM` sends an update."""

    _reloom_worker: Worker | None = None
    _reloom_host: Any = None
    _reloom_holding: TracedHolding | None = None

    def reloom_direct(self: Any, request: str) -> str:
        """A call of the direct route."""
        if self._reloom_worker is None:
            parallel = self.parallel_config
            rank = parallel.data_parallel_index * parallel.world_size + self.rank
            self._reloom_worker = Worker(rank, self._reloom_hold)
        return str(self._reloom_worker.handle(request))

    def reloom_prepare_reload(self: Any) -> None:
        """This and the next go around a reload that vLLM runs itself."""
        if holding := self._reloom_holding:
            self._reloom_host.unwatch()
        _vllm_mends.prepare_reload(self)
        if holding:
            self._reloom_host.observe(holding.begin_observing(), holding.observed)

    def reloom_finish_reload(self: Any) -> None:
        if holding := self._reloom_holding:
            self._reloom_host.unwatch()
        _vllm_mends.finish_reload(self)
        if holding:
            holding.end_observing()

    def _reloom_hold(self: Any, headers: Sequence[Header]) -> TracedHolding:
        from reloom.sync._vllm_host import VLLMHost  # It imports vLLM.

        host = self._reloom_host = self._reloom_host or VLLMHost(self)
        host.unwatch()
        self._reloom_holding = None
        holding = self._reloom_holding = TracedHolding(host, headers)
        return holding
