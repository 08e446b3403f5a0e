"""Intervention handlers: ours, which only marks its runtime, and the program's own, as steps."""

from typing import Any

from autogen_core import DefaultInterventionHandler, DropMessage

from stallwatch import Watchdog
from stallwatch.adapter import InternalStep, Mark, RunId, guarded, is_stopped, wrap_methods
from stallwatch_autogen.agentchat.base import Method, adapter, interventions_of
from stallwatch_autogen.agentchat.messages import DELIVERING, RuntimeState

_wrapped: set[type] = {DefaultInterventionHandler}


class StallwatchIntervention(DefaultInterventionHandler):
    """Watches the runtime that has it among its `intervention_handlers`. `run_id` as in `watch`."""

    def __init__(self, watchdog: Watchdog | None = None, *, run_id: RunId | None = None) -> None:
        self.mark = Mark(watchdog, run_id)
        adapter.attach()


def _only_marks(handler: object) -> bool:
    """Whether it is ours, with no hook of a subclass's own."""
    return isinstance(handler, StallwatchIntervention) and all(
        getattr(type(handler), hook) is getattr(DefaultInterventionHandler, hook)
        for hook in ("on_send", "on_publish", "on_response")
    )


def _without_ours(state: RuntimeState, handlers: list[Any]) -> list[Any]:
    """Mark a runtime that has ours among these handlers. Returns those that it is to call.

    The runtime gives each handler the original message and delivers what the last one returns,
    so by passing a message on, ours would undo another's rewrite.
    """
    if ours := [each for each in handlers if isinstance(each, StallwatchIntervention)]:
        adapter.marks.set(state.runtime, ours[0].mark)
    if handlers is not state.given and not any(map(_only_marks, handlers)):
        return handlers
    state.given, state.known = handlers, handlers[:]
    return [each for each in handlers if not _only_marks(each)]


def wrap_init(original: Method) -> Method:
    def init(self: Any, *args: Any, **options: Any) -> None:
        if handlers := options.get("intervention_handlers"):
            with guarded("reading the intervention handlers"):
                options["intervention_handlers"] = _without_ours(RuntimeState.of(self), handlers)
        original(self, *args, **options)

    return init


def update(state: RuntimeState) -> None:
    """Before a message is queued, since a program may change its list at any time."""
    changed = state.given != state.known
    handlers = state.given if changed else interventions_of(state.runtime)
    if changed or not _wrapped.issuperset(map(type, handlers)):
        handlers = state.runtime._intervention_handlers = _without_ours(state, handlers)
        for kind in set(map(type, handlers)) - _wrapped:
            wrap_methods(kind, {"on_send": _wrap_hook, "on_publish": _wrap_hook})
            if not issubclass(kind, StallwatchIntervention):
                _wrapped.add(kind)


def _wrap_hook(original: Method) -> Method:
    """A hook can hang, ask a person, or drop the message."""

    async def hook(self: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        tracked = DELIVERING.get()
        if tracked is None or tracked.parent is None or tracked.state.intercepting:
            return await original(self, message, *args, **kwargs)
        step = InternalStep(type(self).__name__, tracked.parent, "intervention")
        tracked.state.intercepting = step.name
        result: Any = DropMessage
        try:
            with step:
                result = await original(self, message, *args, **kwargs)
        except BaseException:
            if not is_stopped(step):
                raise
            # No handler starts in a run that is stopped, and raising would hang `stop_when_idle`.
            result = message
        finally:
            tracked.state.intercepting = None
            if result is DropMessage or isinstance(result, DropMessage):
                tracked.finish()
        return result

    return hook
