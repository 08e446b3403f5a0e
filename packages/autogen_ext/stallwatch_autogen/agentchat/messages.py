"""Messages on their way through a runtime, and the steps of their handlers.

A handler runs in a task of the runtime's, so nothing links it to its sender. A `Message` does: it
is made in the sender's call, rides on the envelope, and is current where that is delivered.

A message from outside any run starts a `MessageRun`. Every message and handler that follows from
it holds that run open, and the last one to end closes it.
"""

from __future__ import annotations

from contextvars import Context, ContextVar
from typing import Any
from weakref import WeakValueDictionary

from stallwatch.adapter import CURRENT, Call, DetachedStep, Mark, OpenEndedRun, Step
from stallwatch_autogen.agentchat.base import adapter, deliveries_of, dispatcher_of

SENDING: ContextVar[Message | None] = ContextVar("stallwatch_sending", default=None)
DELIVERING: ContextVar[Message | None] = ContextVar("stallwatch_delivering", default=None)


class Group:
    """Messages of one step that are in flight together, and so no repeats of one another."""

    generation = 1  # of those that follow from one another: the latest that has been compared

    def __init__(self) -> None:
        self.key = object()


class RuntimeState:
    """What is known of one runtime."""

    def __init__(self, runtime: Any) -> None:
        self.runtime = runtime
        self.handlers: set[Step] = set()
        self.groups: WeakValueDictionary[tuple[Step, bool], Group] = WeakValueDictionary()
        self.given: list[Any] = []  # the user's list of intervention handlers, if ours is in it
        self.known: list[Any] = []  # a copy, to tell when they change theirs
        self.intercepting: str | None = None  # the intervention handler that has a message
        self.from_outside = 0  # how many messages have come from outside any run
        self.abort: BaseException | None = None  # the error of a stopped run that had no caller
        self.failure: str | None = None  # the last handler, if it has failed with nobody waiting

    @staticmethod
    def of(runtime: Any) -> RuntimeState:
        state: RuntimeState | None = getattr(runtime, "_stallwatch_state", None)
        if state is None:
            state = runtime._stallwatch_state = RuntimeState(runtime)
        return state

    def depth(self) -> int:
        """The runtime's own count leaves out the messages that are being handled."""
        if (queued := getattr(self.runtime, "unprocessed_messages_count", None)) is None:
            return len(self.handlers)
        return int(queued) + len(deliveries_of(self.runtime) or ())

    def is_idle(self) -> bool:
        if self.intercepting or self.runtime.unprocessed_messages_count:
            return False
        if handlers := list(self.handlers):  # recovery closes one that ignores cancellation
            return all(handler.closed for handler in handlers)
        return bool(deliveries_of(self.runtime) == set())

    def group_of(self, step: Step, *, awaited: bool) -> Group:
        return self.groups.setdefault((step, awaited), Group())


class MessageRun(OpenEndedRun):
    state: RuntimeState

    def on_abort(self, error: BaseException) -> None:
        self.state.abort = error


class Message(Call):
    """It is the `origin` of its handlers' steps. A send's `future` is completed by the reply."""

    framework = adapter.traits
    step_name: str | None = None  # the name that another process awaits its handler by
    taken = False

    def __init__(self, state: RuntimeState, mark: Mark | None, content: object, name: str) -> None:
        self.state, self.mark, self.content = state, mark, content
        self.name = name  # the type of a recipient or a topic; keys and sources may hold user ids
        self.parent: Step | None = None  # None until a message from outside has opened its run
        self.holding: Any = None  # the `MessageRun` or `TeamRun` that counts it as in flight
        self.team: Any = None  # the team's run, if this is one of a team's own messages
        self.sends: Group | None = None  # set while a step waits for the reply
        self.chain: Group | None = None  # what follows from one step, with nobody awaiting a reply
        self.generation = 0  # how many such messages have led to it

    @property
    def has_sender(self) -> bool:
        """Whether somebody waits for its reply."""
        return self.future is not None and not self.future.done()

    def open_run(self) -> MessageRun:
        """Make this message the start of a run."""
        assert self.mark is not None
        run_id = None if self.mark.run_id is None else self.mark.id_for(self.content)
        self.parent = run = self.mark.watchdog.run(self.name, id=run_id, ids=self.ids)
        run.queue_depth = self.state.depth
        holding = self.holding = MessageRun(run)
        holding.state = self.state
        return holding

    def follow(self, parent: Step, *, awaited: bool) -> None:
        """Make this message part of the work of an open step."""
        state, run, self.parent = self.state, parent.run, parent
        if isinstance(run.origin, MessageRun):
            self.holding = run.origin.hold()
        run.queue_depth = run.queue_depth or state.depth
        cause = CURRENT.get()
        while cause is not None and not isinstance(cause, Handler):
            cause = cause.parent
        if cause is None or cause.run is not run:
            self.chain = state.group_of(parent, awaited=False)
        else:
            self.chain = cause.chain = cause.chain or state.group_of(run, awaited=False)
            self.generation = cause.generation
            # A send from a task that has outlived its handler is awaited by no step.
            awaited = awaited and (not cause.closed or parent.depth > cause.depth)
            if not awaited:
                (cause.first or cause).passed_on = True
        if awaited:
            self.sends = state.group_of(parent, awaited=True)
        else:
            self.generation += 1

    def take(self) -> bool:
        """The runtime has taken it off the queue. False if it turns out to be unwatched."""
        if (parent := self.parent) and parent.run.closed and not (parent.run.stopped or self.team):
            self.finish()  # its run has ended meanwhile
            self.parent, self.mark, self.generation = None, adapter.mark_for(self.mark), 0
        if self.parent is None and self.mark is not None:
            # Not in the dispatcher's context, which is that of whoever started the runtime.
            Context().run(self.open_run).leave()
        self.taken, self.content = True, None  # an idle dispatcher's context keeps this object
        return self.parent is not None

    def finish(self) -> None:
        """It is answered, delivered to all, dropped, or given up on by its sender."""
        holding, self.holding, self.sends, self.future = self.holding, None, None, None
        if holding is not None:
            holding.release()

    def explain(self) -> tuple[str, str] | None:
        """Why a send has no handler at work."""
        state, sent = self.state, f"its message to {self.name}"
        if not self.taken and state.intercepting:
            detail = f"{sent} is queued behind one that {state.intercepting} has not let through"
            return detail, "an intervention handler holds up the whole runtime, so keep it short"
        if not self.taken and dispatcher_of(state.runtime) is None:
            advice = "call runtime.start() before sending, and stop it only after the reply"
            return f"{sent} is not delivered: the runtime is not running", advice
        return None


class Handler(DetachedStep):
    """One agent's handling of one message.

    Handlers of published messages overlap and finish in any order. So only those of the latest
    generation that pass something on are compared, as one batch: like workers are no loop.
    """

    __slots__ = ("chain", "compared", "first", "generation", "passed_on", "state")

    def __init__(self, message: Message, parent: Step, agent: str, content: object) -> None:
        DetachedStep.__init__(self, message.step_name or agent, parent, "handler", agent, content)
        self.origin, self.state, sends = message, message.state, message.sends
        self.chain, self.generation = message.chain, message.generation
        self.detached, self.compared = sends is None, sends is not None
        self.batch = message.generation if sends is None else sends.key
        self.passed_on = message.future is not None  # a send has no bystanders
        # The handler of this generation that the awaited sends leading here began in.
        self.first: Handler | None = None
        if sends is not None and isinstance(parent, Handler):
            self.first = parent.first or parent
        self.state.handlers.add(self)

    def close(self, error: BaseException | None = None) -> None:
        chain = self.chain
        if self.detached and self.passed_on and chain and self.generation >= chain.generation:
            self.compared, chain.generation = True, self.generation
        DetachedStep.close(self, error)
