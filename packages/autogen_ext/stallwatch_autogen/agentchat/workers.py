"""The gRPC worker runtime. A request carries its run's id and a name for its handler's step, so
that processes with a store in common share the run, and the sender waits on that very step."""

from __future__ import annotations

import asyncio
import os
from typing import Any
from weakref import WeakValueDictionary

from stallwatch.adapter import Mark, RemoteWait, current, guarded
from stallwatch_autogen.agentchat.base import Method, adapter, requests_of
from stallwatch_autogen.agentchat.messages import (
    DELIVERING,
    SENDING,
    Message,
    MessageRun,
    RuntimeState,
)

RUN_ID, RUN_NAME, STEP = "stallwatch-run-id", "stallwatch-run", "stallwatch-step"

_sent: dict[str, Request] = {}  # by step name, for a recipient in this same process
_parts: WeakValueDictionary[tuple[object, str], MessageRun] = WeakValueDictionary()


class Remote(Message):
    """A message between workers, at either end. A process has one part of each run."""

    def open_run(self) -> MessageRun:
        assert self.mark is not None
        watchdog, given = self.mark.watchdog, self.mark.id_for(self.content)
        run_id = str(given or watchdog.settings.run_id or os.urandom(6).hex())
        self.mark = Mark(watchdog, run_id)
        part = super().open_run()
        if _open_part(self.mark) is None:
            _parts[watchdog, run_id] = part
        return part


def _open_part(mark: Mark) -> MessageRun | None:
    part = _parts.get((mark.watchdog, str(mark.run_id)))
    return None if part is None or part.run.closed else part


class Request(Remote):
    """The sender's end."""

    wait: RemoteWait | None = None
    finished = False

    def go_out(self, request: Any) -> None:
        assert self.parent is not None
        run, name = self.parent.run, f"{self.name}#{os.urandom(3).hex()}"
        self.future = (requests_of(self.state.runtime) or {}).get(request.request_id)
        request.metadata.update({RUN_ID: run.id, RUN_NAME: run.name, STEP: name})
        (wait := RemoteWait(self.parent, name, self.future)).__enter__()
        _sent[name], self.wait = self, wait

    def stop_waiting(self) -> None:
        wait, self.wait = self.wait, None
        if wait is not None:
            del _sent[wait.names[0]]
            wait.__exit__()

    def finish(self) -> None:
        self.finished = True
        self.stop_waiting()
        super().finish()

    def explain(self) -> tuple[str, str] | None:
        return None if self.wait is None else self.wait.explain(self.name)


def track(runtime: Any, content: object, to: Any, awaited: bool) -> Message | None:
    with guarded("following a message"):
        parent, mark = current(), adapter.mark_for(adapter.marks.get(runtime))
        if parent is not None:
            mark = Mark(parent.run.host.owner, parent.run.id)
        if mark is not None:
            request = Request(RuntimeState.of(runtime), mark, content, to.type)
            # Only a run that was given an id is shared. In any other the send gets one of its own.
            if parent is not None and (parent.run.shared or not mark.watchdog.settings.store):
                request.follow(parent, awaited=True)
            return request
    return None


def wrap_transmit(original: Method) -> Method:
    async def transmit(self: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(request := SENDING.get(), Request) and not request.finished:
            with guarded("following a message"):
                request.go_out(message.request)
        return await original(self, message, *args, **kwargs)

    return transmit


def _arrived(runtime: object, envelope: Any) -> Message | None:
    """For a request, or for a published event, which has no metadata."""
    metadata = getattr(envelope, "metadata", {})
    local = _sent.get(name := metadata.get(STEP, ""))
    if local and local.future and local.future.get_loop() is asyncio.get_running_loop():
        local.stop_waiting()  # its handler is a child of the sender, as on any other runtime
        return local
    if (mark := adapter.mark_for(adapter.marks.get(runtime))) is None:
        return None
    run_id = metadata.get(RUN_ID) or (None if callable(mark.run_id) else mark.run_id)
    mark, to = Mark(mark.watchdog, run_id), getattr(envelope, "target", envelope)
    message = Remote(RuntimeState.of(runtime), mark, None, metadata.get(RUN_NAME) or to.type)
    if (part := _open_part(mark)) is not None:
        message.parent, message.holding = part.run, part.hold()
    else:
        message.take()
    if to is not envelope:  # the reply is somebody's to wait for
        message.step_name, message.future = name, asyncio.Future()
    return message


def wrap_arrival(original: Method) -> Method:
    async def process(self: Any, envelope: Any) -> Any:
        message = None
        with guarded("following a message"):
            message = _arrived(self, envelope)
        DELIVERING.set(message)
        try:
            return await original(self, envelope)
        finally:
            if message is not None and not isinstance(message, Request):
                message.finish()

    return process
