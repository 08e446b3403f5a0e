"""A message on its way through a runtime, and the steps that it leads to.

A handler runs in a task of the runtime's, so nothing links it to its sender. A `Letter` does: it
is made in the sender's call, rides on the envelope, and is current where that is delivered.
"""

from __future__ import annotations

from contextvars import Context, ContextVar
from typing import Any
from weakref import WeakValueDictionary

from stallwatch import Run, StallError, Step, default_watchdog
from stallwatch.adapter import CURRENT, Mark
from stallwatch_autogen import internals, marks

POSTING: ContextVar[Letter | None] = ContextVar("stallwatch_posting", default=None)
DELIVERING: ContextVar[Letter | None] = ContextVar("stallwatch_delivering", default=None)

_POST = "_stallwatch_post"


class Post:
    """What is known of one runtime."""

    def __init__(self, runtime: Any) -> None:
        self.runtime = runtime
        self.handlers: set[Step] = set()
        self.relaying = 0  # teams' own messages that are being handled
        self.given: list[Any] = []  # the user's list of intervention handlers, if ours is in it
        self.known: list[Any] = []  # a copy, to tell when they change theirs
        self.intercepting: str | None = None  # the intervention handler that has a message
        self.sending: dict[Step, Overlap] = {}
        self.chains: WeakValueDictionary[Step, Chain] = WeakValueDictionary()
        self.survey: Any = None
        self.untold: BaseException | None = None  # why a run with no caller was stopped

    @staticmethod
    def of(runtime: object) -> Post:
        post: Post | None = getattr(runtime, _POST, None)
        if post is None:
            setattr(runtime, _POST, post := Post(runtime))
        return post

    def depth(self) -> int:
        """The runtime's own count leaves out the messages that are being handled."""
        queued: int = getattr(self.runtime, "unprocessed_messages_count", 0)
        return queued + len(self.handlers) + self.relaying

    def is_idle(self) -> bool:
        if self.intercepting or self.runtime.unprocessed_messages_count:
            return False
        handlers = list(self.handlers)
        given_up_on = bool(handlers) and all(handler.closed for handler in handlers)
        return given_up_on or not internals.has_tasks(self.runtime)


class Tally:
    """Counts the letters and handlers that something still has in flight."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0

    def release(self) -> None:
        self.count -= 1


class Errand(Tally):
    """Keeps the run of a send or a publish open until all that it caused has ended.

    With no caller waiting the run is parked: its handlers are watched, but messages that lie in
    the queue of a runtime that nobody runs are no stall.
    """

    __slots__ = ("post", "run", "told")

    def __init__(self, run: Run, post: Post) -> None:
        self.count, self.run, self.post, self.told = 1, run, post, False
        run.notes, run.queue_depth = self, post.depth
        run.open()

    def release(self) -> None:
        self.count -= 1
        if not self.count:
            run = self.run
            if (order := run.order) is not None and run in order.struck:
                run.failed = True
                if not self.told and isinstance(error := order.error(run), StallError):
                    self.post.untold = error
            run.notes = None
            run.close()


class Overlap:
    """Sends of one step that are in flight together. They are one batch, not laps."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class Chain:
    """Messages that follow from one another, with nobody waiting for a reply.

    Their handlers overlap and finish in any order, so a lap is the first handler of each
    generation that passes something on. Like workers side by side never add up to a loop.
    """

    __slots__ = ("__weakref__", "generation")

    def __init__(self) -> None:
        self.generation = 0

    def reaches(self, generation: int) -> bool:
        first = generation > self.generation
        if first:
            self.generation = generation
        return first


class Letter:
    __slots__ = (
        "alias", "awaited", "chain", "future", "generation", "handler", "mark", "message", "name",
        "overlap", "parent", "post", "taken", "tally", "team",
    )  # fmt: skip

    def __init__(self, post: Post, mark: Mark | None, message: object, name: str) -> None:
        self.post, self.mark, self.message = post, mark, message
        self.name = name  # of a recipient or a topic
        self.alias: str | None = None  # the name that another process awaits its handler by
        self.parent: Step | None = None  # None until a publish from outside is taken off the queue
        self.tally: Tally | None = None
        self.team: Any = None  # the team's run, if this is one of a team's own messages
        self.chain: Chain | None = None
        self.generation = 0
        self.awaited = self.taken = False
        self.overlap: Overlap | None = None
        self.future: Any = None
        self.handler: Step | None = None  # a send's only one

    @property
    def has_sender(self) -> bool:
        """Whether somebody waits for its reply."""
        return self.future is not None and not self.future.done()

    def hold(self, tally: Tally) -> None:
        tally.count += 1
        self.tally = tally

    def open_run(self) -> Errand:
        """Make this letter the start of a run."""
        if (mark := self.mark) is None:
            run = default_watchdog().run(self.name)
        else:
            run = mark.watchdog.run(self.name, id=mark.id_for(self.message))
        self.parent = run
        self.tally = errand = Errand(run, self.post)
        return errand

    def open_apart(self) -> None:
        """A run with no caller. Not in the dispatcher's context, which is its starter's."""
        errand = self.open_run() if CURRENT.get() is None else Context().run(self.open_run)
        errand.run.parked = True

    def follow(self, parent: Step, *, awaited: bool) -> None:
        """Make this letter part of the work of an open step."""
        post, self.parent = self.post, parent
        if type(errand := parent.run.notes) is Errand:
            self.hold(errand)
        elif parent.run.queue_depth is None:
            parent.run.queue_depth = post.depth
        cause = CURRENT.get()
        while cause is not None and not isinstance(cause, Handler):
            cause = cause.parent
        if cause is None or cause.run is not parent.run:
            self.chain = post.chains.setdefault(parent, Chain())
        else:
            cause.chain = cause.chain or post.chains.setdefault(parent.run, Chain())
            self.chain, self.generation = cause.chain, cause.generation
            # A send from a task that has outlived its handler is awaited by no step.
            awaited = awaited and (not cause.closed or parent.depth > cause.depth)
            if not awaited:
                (cause.head or cause).passed_on = True
        if awaited:
            self.awaited = True
            self.overlap = post.sending.get(parent) or post.sending.setdefault(parent, Overlap())
            self.overlap.count += 1
        else:
            self.generation += 1

    def take(self) -> bool:
        """The runtime has taken it off the queue. False if it turns out to be unwatched."""
        self.taken = True
        if (parent := self.parent) is not None:
            if not parent.run.closed or self.team is not None or _has_say(parent.run):
                return True
            self.finish()  # its run has ended meanwhile
            self.awaited, self.generation = False, 0
            if marks.watchdog_of(self.mark) is None:
                return False
        self.open_apart()
        return True

    def finish(self) -> None:
        """It is answered, delivered to all, dropped, or given up on by its sender."""
        if (handler := self.handler) is not None:
            self.handler = None
            handler.run.futures.pop(handler, None)
        if (overlap := self.overlap) is not None and self.parent is not None:
            self.overlap = None
            overlap.count -= 1
            if not overlap.count:
                del self.post.sending[self.parent]
        if (tally := self.tally) is not None:
            self.tally = None
            tally.release()

    def explain(self) -> tuple[str, str] | None:
        """Why a send has no handler at work."""
        post, sent = self.post, f"its message to {self.name}"
        if self.taken:
            return None
        if post.intercepting:
            detail = f"{sent} is queued behind one that {post.intercepting} has not let through"
            return detail, "an intervention handler holds up the whole runtime, so keep it short"
        if internals.dispatcher(post.runtime) is None:
            return f"{sent} is not delivered: the runtime is not running", (
                "call runtime.start() before sending, and stop the runtime only after the reply"
            )
        return None


class Handler(Step):
    """One agent's handling of one message."""

    __slots__ = (
        "chain",
        "compared",
        "detached",
        "generation",
        "head",
        "passed_on",
        "post",
        "tally",
    )

    def __init__(self, letter: Letter, parent: Step, agent: str, message: object) -> None:
        if parent.depth:
            parent = _nearest_open(parent)
        Step.__init__(self, letter.alias or agent, parent, "handler", agent, message)
        self.post, self.chain, self.generation = letter.post, letter.chain, letter.generation
        self.detached = not letter.awaited
        self.compared = letter.awaited  # so the one send that starts a run has no laps
        self.batch = letter.overlap if letter.awaited else letter.generation
        self.tally: Errand | None = None
        # The handler of this generation that the awaited sends leading here began in.
        self.head: Handler | None = None
        if letter.awaited and isinstance(parent, Handler):
            self.head = parent.head or parent
        self.passed_on = letter.future is not None  # a send has no bystanders
        if self.passed_on:
            letter.handler = self
            self.run.futures[self] = letter.future

    def open(self) -> Handler:
        Step.open(self)
        self.post.handlers.add(self)
        if type(errand := self.run.notes) is Errand:
            errand.count += 1
            self.tally = errand
        return self

    def close(self, error: BaseException | None = None) -> None:
        if self.detached and self.chain is not None and self.parent is not None:
            self.parent = _nearest_open(self.parent)
            if self.passed_on:
                self.compared = self.chain.reaches(self.generation)
        Step.close(self, error)
        self.run.futures.pop(self, None)
        self.post.handlers.discard(self)
        if (tally := self.tally) is not None:
            self.tally = None
            tally.release()


class Aside(Step):
    """The framework's own work, which can hang but is no progress."""

    __slots__ = ()

    def close(self, error: BaseException | None = None) -> None:
        if not self.closed:
            self.forget()


def is_stopped(step: Step) -> bool:
    """Whether recovery is ending this step, or one around it."""
    return any(each.order is not None and each.order.fired for each in step.lineage())


def _has_say(step: Step) -> bool:
    """An open step does. So does one that was stopped: what it set off is stopped too."""
    return not step.closed or (step.order is not None and step.order.fired)


def _nearest_open(step: Step) -> Step:
    while not _has_say(step) and step.parent is not None:
        step = step.parent
    # Handlers that overlap would otherwise keep a line of all their forebears.
    while (above := step.parent) is not None and above.parent is not None and not _has_say(above):
        step.parent = above.parent
    return step
