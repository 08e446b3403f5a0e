"""The single-threaded runtime's sends, publishes and handlers, as steps."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from stallwatch import StallError, Step
from stallwatch.adapter import CURRENT, current, fault, guarded, joins, wrap_methods
from stallwatch_autogen import internals, interventions, marks, teams
from stallwatch_autogen.idle import Idle
from stallwatch_autogen.letters import (
    DELIVERING,
    POSTING,
    Aside,
    Handler,
    Letter,
    Post,
    is_stopped,
)

Method = Callable[..., Any]

_LETTER = "_stallwatch_letter"


def _address(runtime: Any, message: object, to: Any, *, awaited: bool) -> Letter | None:
    """The letter for a message, if it is watched. A name is a type: keys may hold user ids."""
    try:
        post = Post.of(runtime)
        if internals.intervention_handlers(runtime) or post.given != post.known:
            interventions.review(post)
        parent = current()
        if type(message).__module__ == teams.OWN_MESSAGES:
            return teams.letter_for(runtime, message, parent)
        mark = marks.mark_on(runtime)
        if parent is None:
            watched = mark is not None or marks.watch_everything
            return Letter(post, mark, message, to.type) if watched else None
        letter = Letter(post, mark, message, to.type)
        if mark is None or joins(parent, mark.watchdog):
            letter.follow(parent, awaited=awaited)
        return letter
    except Exception as error:
        fault("following a message", error)
        return None


def wrap_send(original: Method, address: Callable[..., Letter | None] = _address) -> Method:
    async def send_message(self: Any, message: Any, recipient: Any, **options: Any) -> Any:
        letter = address(self, message, recipient, awaited=True)
        if letter is None:
            return await original(self, message, recipient, **options)
        errand = letter.open_run() if letter.parent is None else None
        sender: Any = letter.parent
        sender.run.hints[sender] = letter.explain
        POSTING.set(letter)
        token = None if errand is None else sender.bind()
        try:
            if errand is None:
                return await original(self, message, recipient, **options)
            return await sender.aattempt((original, (self, message, recipient), options))
        except BaseException as error:
            if errand is not None:
                sender.failed, errand.told = True, isinstance(error, StallError)
            raise
        finally:
            if token is not None:  # the run may go on without its caller
                sender.parked, sender.task, sender.thread = True, None, None
                if CURRENT.get() is sender:  # not so while this coroutine is being collected
                    CURRENT.reset(token)
            POSTING.set(None)
            sender.run.hints.pop(sender, None)
            letter.finish()

    return send_message


def wrap_publish(original: Method) -> Method:
    async def publish_message(self: Any, message: Any, topic_id: Any, **options: Any) -> Any:
        letter = _address(self, message, topic_id, awaited=False)
        if letter is None:
            return await original(self, message, topic_id, **options)
        POSTING.set(letter)
        try:
            return await original(self, message, topic_id, **options)
        finally:
            if POSTING.get() is letter:  # it never reached the queue
                POSTING.set(None)
                letter.finish()

    return publish_message


def wrap_put(original: Method) -> Method:
    def put(self: Any, envelope: Any) -> Any:
        if (letter := POSTING.get()) is not None:
            POSTING.set(None)
            try:
                setattr(envelope, _LETTER, letter)
                letter.future = getattr(envelope, "future", None)
            except AttributeError as error:
                fault("following a message", error)
                letter.finish()
        return original(self, envelope)

    return put


def wrap_get(original: Method) -> Method:
    def get(self: Any) -> Any:
        envelope = original(self)
        letter = getattr(envelope, _LETTER, None)
        if letter is not None and not letter.take():
            letter = None
        # In the dispatcher's context, which the task that delivers this envelope starts from.
        DELIVERING.set(letter)
        return envelope

    return get


def wrap_shutdown(original: Method) -> Method:
    def shutdown(self: Any, immediate: bool = False) -> Any:
        for envelope in internals.queued_in(self) if immediate else ():  # these are discarded
            if (letter := getattr(envelope, _LETTER, None)) is not None:
                setattr(envelope, _LETTER, None)
                if not letter.has_sender:
                    letter.finish()
        return original(self, immediate)

    return shutdown


def wrap_delivery(original: Method) -> Method:
    async def finish_after(letter: Letter, runtime: Any, envelope: Any) -> Any:
        try:
            return await original(runtime, envelope)
        finally:
            letter.finish()

    def deliver(self: Any, envelope: Any) -> Any:
        letter = DELIVERING.get()
        if letter is None or letter.has_sender:  # who finishes it
            return original(self, envelope)
        return finish_after(letter, self, envelope)

    return deliver


def wrap_on_message(original: Method) -> Method:
    async def on_message(self: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        letter = DELIVERING.get()
        if letter is None or (step := letter.parent) is None:
            return await original(self, message, *args, **kwargs)
        DELIVERING.set(None)  # a handler that calls another directly is still one step
        try:
            if letter.team is not None:
                return await letter.team.relay(original, self, message, *args, **kwargs)
            step = Handler(letter, step, self.id.type, message)
            step.digest = hash(self.id.key)  # another key is another agent
            return await step.acall(original, self, message, *args, **kwargs)
        except BaseException:
            # With nobody to hand it to, the runtime would log the error or shut down for all.
            if not letter.has_sender and is_stopped(step):
                return None
            raise

    return on_message


def wrap_factory(original: Method) -> Method:
    """An agent is made when its first message comes, and that can hang too."""

    async def make_agent(self: Any, agent_factory: Any, agent_id: Any) -> Any:
        letter = DELIVERING.get()
        parent = None if letter is None or letter.team is not None else letter.parent
        with nullcontext() if parent is None else Aside("factory", parent, "setup", agent_id.type):
            agent = await original(self, agent_factory, agent_id)
        with guarded("wrapping an agent"):  # it has to follow a protocol, not to be a `BaseAgent`
            wrap_methods(type(agent), {"on_message": wrap_on_message})
        return agent

    return make_agent


def wrap_stop_when_idle(original: Method) -> Method:
    """This is the call that waits for what was published, and so the one that gets its error.
    It also hangs by itself, after any message that an intervention handler has dropped."""

    async def stop_when_idle(self: Any) -> Any:
        post = Post.of(self)
        if (step := current()) is not None:
            await _drain(original, post, step)
            if teams.around(step, self) is None:
                step.heartbeat()  # raises if the handlers ended because this run was stopped
        elif (watchdog := marks.watchdog_of(marks.mark_on(self))) is not None:
            with watchdog.run("stop_when_idle") as run, run.paused():  # handlers have their own
                run.queue_depth = post.depth
                await _drain(original, post, run)
        else:
            await original(self)
        error, post.untold = post.untold, None
        if error is not None:
            raise error

    return stop_when_idle


async def _drain(stop_when_idle: Method, post: Post, step: Step) -> None:
    dispatcher = internals.dispatcher(post.runtime)
    team = teams.around(step, post.runtime)
    if team is not None:
        team.closer = asyncio.current_task()
    else:
        step.run.idle[step] = Idle(post.is_idle)
    try:
        await stop_when_idle(post.runtime)
    except asyncio.CancelledError:
        if dispatcher is not None and is_stopped(step):
            await dispatcher.stop()  # the runtime has forgotten it, and it would run for ever
        raise
    finally:
        if team is None:
            step.run.idle.pop(step, None)
