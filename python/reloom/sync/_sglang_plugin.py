"""Runs in SGLang's processes, which find it by the entry point `sglang.srt.plugins`.

It answers the handler "reloom" of /plugin_weight_update. SGLang's own table of handlers is for
hardware platforms, and calls them only inside an update and once every request has finished.
Workers must also say what they hold while they serve, so this takes the request by hooks.
"""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from reloom.sync._direct.holding import TracedHolding
from reloom.sync._direct.protocols import Header
from reloom.sync._direct.worker import Worker
from reloom.sync._sglang_host import SGLangHost, changes_shapes

NAME = "reloom"

_MANAGERS = "sglang.srt.managers"
_FRONT = f"{_MANAGERS}.tokenizer_control_mixin.TokenizerControlMixin"
_UPDATER = f"{_MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_REPLY = f"{_MANAGERS}.io_struct.PluginWeightUpdateReqOutput"

Original = Callable[..., Any]


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks: dict[str, Original] = {
        f"{_MANAGERS}.scheduler.Scheduler.get_internal_state": _announce,
        f"{_FRONT}.plugin_weight_update": _pass_on,
        f"{_UPDATER}.plugin_weight_update": _answer,
        f"{_UPDATER}.update_weights_from_disk": _observe,
        f"{_UPDATER}.begin_weight_update": _forget,
        f"{_UPDATER}.update_weights_from_ipc": _forget,
    }
    # SGLang would apply those that it can, and the server would announce what it cannot do.
    try:
        for target in hooks:
            pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        logging.getLogger("reloom.sync").warning("Reloom cannot plug into this SGLang: %s", error)
        return
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


class _Receiver:
    """One for the life of a scheduler."""

    def __init__(self, updater: Any) -> None:
        parallel = pkgutil.resolve_name("sglang.srt.runtime_context.get_parallel")()
        replica = 0 if parallel.attn_dp_enabled else parallel.dp_rank or 0
        self.host = SGLangHost(updater.tp_worker.model_runner, updater.scheduler.feed_watchdog)
        self.holding: TracedHolding | None = None
        self.worker = Worker(replica * parallel.tp_size + parallel.tp_rank, self._hold)
        self.changes_shapes = changes_shapes(self.host.model)

    def _hold(self, headers: Sequence[Header]) -> TracedHolding:
        self.holding = None
        self.holding = TracedHolding(self.host, headers)
        return self.holding


def _receiver(updater: Any) -> _Receiver:
    if NAME not in updater._plugin_state:
        updater._plugin_state[NAME] = _Receiver(updater)
    receiver: _Receiver = updater._plugin_state[NAME]
    return receiver


def _holding(updater: Any) -> TracedHolding | None:
    return _receiver(updater).holding if NAME in updater._plugin_state else None


def _announce(original: Original, scheduler: Any, request: Any) -> Any:
    """For /server_info. An error here would end the scheduler."""
    reply = original(scheduler, request)
    try:
        told = {"changes_shapes": _receiver(scheduler.weight_updater).changes_shapes}
    except Exception:
        logging.getLogger("reloom.sync").exception("Reloom cannot plug into this SGLang")
    else:
        reply.internal_state[NAME] = told
    return reply


async def _pass_on(original: Original, front: Any, request: Any, *others: Any) -> Any:
    if request.handler != NAME:
        return await original(front, request, *others)
    reply = pkgutil.resolve_name(_REPLY)
    front.auto_create_handle_loop()
    if not request.payload.get("finish"):
        replies = await front.plugin_weight_update_communicator(request)
        return reply.merged(replies)
    # As a pause that neither aborts nor stops the scheduler. Running requests hold the lock.
    async with front.is_pause_cond:
        front.is_pause = True
    async with front.model_update_lock.writer_lock:
        return reply(success=True, message="")


def _answer(original: Original, updater: Any, request: Any) -> Any:
    if request.handler != NAME:
        return original(updater, request)
    if "weights" in updater.offload_tags:
        failure = "its weights' memory is released; call /resume_memory_occupation first"
    else:
        failure = updater.tp_worker.model_runner.weight_updater.load_rejection("Reloom's update")
    if not failure:
        updater.scheduler.wait_for_launched_forward()
        failure = _receiver(updater).worker.handle(request.payload.get("request"))
    return pkgutil.resolve_name(_REPLY)(success=not failure, message=failure)


def _observe(original: Original, updater: Any, request: Any) -> Any:
    if (holding := _holding(updater)) is None:
        return original(updater, request)
    with _receiver(updater).host.observing(holding.begin_observing(), holding.observed):
        reply = original(updater, request)
    if reply.success:
        holding.end_observing()
    else:
        holding.forget()
    return reply


def _forget(original: Original, updater: Any, request: Any) -> Any:
    if holding := _holding(updater):
        holding.forget()
    return original(updater, request)
