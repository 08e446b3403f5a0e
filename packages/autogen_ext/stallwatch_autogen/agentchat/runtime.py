"""Follows a message through the single-threaded runtime: to its queue, and on to its handlers."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from autogen_core import _single_threaded_agent_runtime

from stallwatch import adapter as kit
from stallwatch.adapter import current, is_stopped
from stallwatch_autogen.agentchat import base, interventions, teams
from stallwatch_autogen.agentchat.base import Method, adapter
from stallwatch_autogen.agentchat.messages import (
    DELIVERING,
    SENDING,
    Handler,
    Message,
    RuntimeState,
)

_Queue: Any = _single_threaded_agent_runtime.Queue  # type: ignore[attr-defined]


class RuntimeQueue(_Queue):  # type: ignore[misc]
    """A watched runtime's queue gets this class, and the table wraps its methods. From Python 3.13
    on the base is asyncio's own, which the rest of the program shares."""


def _track(runtime: Any, content: object, to: Any, awaited: bool) -> Message | None:
    """The `Message` for a send or a publish, if that is watched."""
    try:
        state, parent = RuntimeState.of(runtime), current()
        if getattr(runtime, "_intervention_handlers", None) or state.given != state.known:
            interventions.update(state)
        mark = adapter.marks.get(runtime)
        if parent is None and mark is None and (mark := adapter.mark_for(None)) is None:
            return None
        if type(getattr(runtime, "_message_queue", None)) is not RuntimeQueue:
            if type(queue := base.queue_of(runtime)) is not _Queue:
                return None
            queue.__class__ = RuntimeQueue
        if type(content).__module__ == base.TEAM_MESSAGES:
            return teams.track(state, content, parent)
        message = Message(state, mark, content, to.type)
        if parent is not None and (mark is None or mark.joins(parent)):
            message.follow(parent, awaited=awaited)
        else:
            state.from_outside += 1
        return message
    except Exception as error:
        kit.fault("following a message", error)
        return None


def wrap_send(original: Method, track: Callable[..., Message | None] = _track) -> Method:
    async def send_message(self: Any, message: Any, recipient: Any, **options: Any) -> Any:
        if (tracked := track(self, message, recipient, True)) is None:
            return await original(self, message, recipient, **options)
        run = tracked.open_run() if tracked.parent is None else None
        sender: Any = tracked.parent
        sender.run.blocked_in[tracked] = sender
        SENDING.set(tracked)
        try:
            if run is None:
                return await original(self, message, recipient, **options)
            return await run.call((original, (self, message, recipient), options))
        finally:
            SENDING.set(None)
            del sender.run.blocked_in[tracked]
            tracked.finish()

    return send_message


def wrap_publish(original: Method) -> Method:
    async def publish_message(self: Any, message: Any, topic_id: Any, **options: Any) -> Any:
        if (tracked := _track(self, message, topic_id, False)) is None:
            return await original(self, message, topic_id, **options)
        SENDING.set(tracked)
        try:
            return await original(self, message, topic_id, **options)
        finally:
            if SENDING.get() is tracked:  # it never reached the queue
                SENDING.set(None)
                tracked.finish()

    return publish_message


def wrap_put(original: Method) -> Method:
    def put(self: Any, envelope: Any) -> Any:
        if (message := SENDING.get()) is not None:
            SENDING.set(None)
            try:
                envelope._stallwatch_message = message
                message.future = getattr(envelope, "future", None)
                if message.parent is None and (trace := envelope.metadata.traceparent):
                    message.ids = {"trace_id": trace.split("-")[1]}  # its run opens elsewhere
            except AttributeError as error:
                kit.fault("following a message", error)
                message.finish()
        return original(self, envelope)

    return put


def wrap_get(original: Method) -> Method:
    def get(self: Any) -> Any:
        envelope = original(self)
        message = getattr(envelope, "_stallwatch_message", None)
        # In the dispatcher's context, which the task that delivers this envelope starts from.
        DELIVERING.set(message if message is not None and message.take() else None)
        return envelope

    return get


def wrap_shutdown(original: Method) -> Method:
    """An immediate one discards what is queued."""

    def shutdown(self: Any, immediate: bool = False) -> Any:
        for envelope in list(base.envelopes_in(self) or ()) if immediate else ():
            message = getattr(envelope, "__dict__", {}).pop("_stallwatch_message", None)
            if message is not None and not message.has_sender:
                message.finish()
        return original(self, immediate)

    return shutdown


def wrap_delivery(original: Method) -> Method:
    async def finish_after(message: Message, runtime: Any, envelope: Any) -> Any:
        try:
            return await original(runtime, envelope)
        finally:
            message.finish()

    def deliver(self: Any, envelope: Any) -> Any:
        message = DELIVERING.get()
        if message is not None and not hasattr(envelope, "_stallwatch_message"):
            DELIVERING.set(message := None)  # left over in the context that started this runtime
        if message is None or message.has_sender:  # the sender finishes it
            return original(self, envelope)
        return finish_after(message, self, envelope)

    return deliver


def wrap_on_message(original: Method) -> Method:
    async def on_message(self: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        tracked = DELIVERING.get()
        if tracked is None or (step := tracked.parent) is None:
            return await original(self, message, *args, **kwargs)
        DELIVERING.set(None)  # a handler that calls another directly is still one step
        state, failure = tracked.state, None
        try:
            if tracked.team is not None:
                return await tracked.team.relay(original, self, message, *args, **kwargs)
            step = Handler(tracked, step, self.id.type, message)
            if tracked.chain is not None:  # or else it has no siblings to be compared with
                kit.distinct(step, self.id.key)  # another key is another agent
            return await step.acall(original, self, message, *args, **kwargs)
        except BaseException as error:
            if tracked.has_sender:
                raise
            if is_stopped(step):  # the runtime would log the error, or shut down for all
                return None
            failure = f"{step.name} has failed with {type(error).__name__}"
            raise
        finally:
            state.handlers.discard(step)
            state.failure = failure

    return on_message


def wrap_factory(original: Method) -> Method:
    """An agent is made when its first message comes, and that can hang too."""

    async def make_agent(self: Any, agent_factory: Any, agent_id: Any) -> Any:
        message = DELIVERING.get()
        parent = None if message is None or message.team is not None else message.parent
        step = parent and kit.InternalStep("factory", parent, "setup", agent_id.type)
        with step or nullcontext():
            agent = await original(self, agent_factory, agent_id)
        with kit.guarded("wrapping an agent"):  # it need not be a `BaseAgent`
            kit.wrap_methods(type(agent), {"on_message": wrap_on_message})
        return agent

    return make_agent
