"""The gRPC worker runtime. A request carries its run's id and a name for its handler's step, so
that processes with a store in common share the run, and the sender waits on that very step."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from stallwatch import Watchdog
from stallwatch.adapter import Wait, current, guarded, wrap_methods
from stallwatch_autogen import internals, marks
from stallwatch_autogen.families import belongs_to
from stallwatch_autogen.letters import DELIVERING, POSTING, Errand, Letter, Post
from stallwatch_autogen.runtime import wrap_factory, wrap_send
from stallwatch_autogen.survey import Survey

Method = Callable[..., Any]

RUN_ID, RUN_NAME, STEP = "stallwatch-run-id", "stallwatch-run", "stallwatch-step"

_sent: dict[str, Request] = {}  # by step name, for a recipient in this same process
_errands: dict[tuple[Watchdog, str], Errand] = {}  # a process has one part of each run


class Crossing(Letter):
    """A message between workers, at either end."""

    watchdog: Watchdog
    run_id: str | None = None

    def open_run(self) -> Errand:
        watchdog = self.watchdog
        run_id = str(self.run_id or watchdog.settings.run_id or os.urandom(6).hex())
        self.parent = run = watchdog.run(self.name, id=run_id)
        self.tally = errand = _Part(run, self.post)
        _errands.setdefault((watchdog, run_id), errand)
        return errand


class _Part(Errand):
    def release(self) -> None:
        key = (self.run.host.owner, self.run.id)
        if self.count == 1 and _errands.get(key) is self:
            del _errands[key]
        super().release()


class Request(Crossing):
    """The sender's end."""

    step_name = ""
    wait: Wait | None = None
    was_taken = finished = False

    def post_in(self, request: Any) -> None:
        assert self.parent is not None
        run = self.parent.run
        self.step_name = f"{self.name}#{os.urandom(3).hex()}"
        self.future = internals.reply_future(self.post.runtime, request.request_id)
        request.metadata.update({RUN_ID: run.id, RUN_NAME: run.name, STEP: self.step_name})
        # As if it had a timeout, until the survey has seen that its handler can't do without it.
        wait = Wait(self.parent, (self.step_name,), any=False, timed=True)
        wait.__enter__()
        _sent[self.step_name], self.wait = self, wait
        survey = Survey.of(self.post)
        survey.requests.add(self)
        survey.begin()

    def note_if_taken(self) -> None:
        self.was_taken |= self.parent is not None and self.step_name in self.parent.run.elsewhere

    def stop_waiting(self) -> None:
        _sent.pop(self.step_name, None)
        Survey.of(self.post).requests.discard(self)
        if (wait := self.wait) is not None:
            self.wait = None
            wait.__exit__()
            wait.step.run.awaited.pop(self.step_name, None)  # no name comes twice

    def finish(self) -> None:
        self.finished = True
        self.stop_waiting()
        super().finish()

    def explain(self) -> tuple[str, str] | None:
        if self.parent is None or self.wait is None:
            return None
        run, sent = self.parent.run, f"its message to {self.name}"
        if not run.host.settings.store:
            return f"has no reply to {sent}", "give all workers one store, to see what it does"
        if self.step_name in run.elsewhere:
            return f"waits for the worker that has {sent}", "look at that worker's alert"
        if self.was_taken:
            detail = f"the worker that took {sent} is gone, or its reply was lost"
            return detail, "check on that worker; the host tells no sender when one goes"
        return f"no watched worker has taken {sent}", (
            f'check that a worker has registered "{self.name}"; the host drops what it can\'t route'
        )


def _address(runtime: Any, message: object, to: Any, *, awaited: bool) -> Letter | None:
    with guarded("following a message"):
        parent, mark = current(), marks.mark_on(runtime)
        watchdog = parent.run.host.owner if parent else marks.watchdog_of(mark)
        if watchdog is None:
            return None
        letter = Request(Post.of(runtime), mark, message, to.type)
        letter.watchdog = watchdog
        if parent is None:
            letter.run_id = None if mark is None else mark.id_for(message)
        elif parent.run.shared or not watchdog.settings.store:
            letter.follow(parent, awaited=True)
        else:  # only a run that was given an id is shared, so the send gets one inside it
            letter.run_id = parent.run.id
        return letter
    return None


def _wrap_transmit(original: Method) -> Method:
    async def transmit(self: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        letter = POSTING.get()
        if isinstance(letter, Request) and not letter.finished:
            with guarded("following a message"):
                letter.post_in(message.request)
        return await original(self, message, *args, **kwargs)

    return transmit


def _arrival(runtime: object, name: str, metadata: Any) -> Crossing | None:
    mark = marks.mark_on(runtime)
    if (watchdog := marks.watchdog_of(mark)) is None:
        return None
    letter = Crossing(Post.of(runtime), mark, None, metadata.get(RUN_NAME) or name)
    letter.watchdog, letter.run_id = watchdog, metadata.get(RUN_ID)
    if letter.run_id is None and mark is not None and not callable(mark.run_id):
        letter.run_id = mark.id_for(None)
    if (errand := _errands.get((watchdog, str(letter.run_id)))) is not None:
        letter.parent = errand.run
        letter.hold(errand)
    else:
        letter.open_apart()
    Survey.of(letter.post).begin()
    return letter


def _request(runtime: object, request: Any) -> Letter | None:
    name = request.metadata.get(STEP)
    local = _sent.get(name)
    if local and local.future and local.future.get_loop() is asyncio.get_running_loop():
        local.stop_waiting()  # its handler is a child of the sender, as on any other runtime
        return local
    if (letter := _arrival(runtime, request.target.type, request.metadata)) is not None:
        letter.alias, letter.future = name, asyncio.Future()  # the reply is somebody's to wait for
    return letter


def _event(runtime: object, event: Any) -> Letter | None:
    return _arrival(runtime, event.type, {})


def _wrap_arrival(read: Callable[[object, Any], Letter | None], original: Method) -> Method:
    async def process(self: Any, message: Any) -> Any:
        letter = None
        with guarded("following a message"):
            letter = read(self, message)
        DELIVERING.set(letter)
        try:
            return await original(self, message)
        finally:
            if letter is not None and not isinstance(letter, Request):
                letter.finish()

    return process


_WRAPPERS: dict[str, Callable[[Method], Method]] = {
    "send_message": partial(wrap_send, address=_address),
    "_send_message": _wrap_transmit,
    "_process_request": partial(_wrap_arrival, _request),
    "_process_event": partial(_wrap_arrival, _event),
    "_invoke_agent_factory": wrap_factory,
}


def wrap_runtime(kind: type) -> None:
    if kind.__name__ == "GrpcWorkerAgentRuntime" and belongs_to(kind, kind.__name__):
        found = {name: internals.has_method(kind, name, "watching workers") for name in _WRAPPERS}
        wrap_methods(kind, {name: wrap for name, wrap in _WRAPPERS.items() if found[name]})
