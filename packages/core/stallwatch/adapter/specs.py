"""Specs: how a kind of call of a framework becomes a step.

A spec is a class. Each watched call is one instance of it, which is the step's `origin` and holds
whatever the adapter needs to remember. A call goes through these hooks, in this order:

    find_mark   only if the spec `starts_runs`: did the user ask for this call to be watched?
    begin       makes the step, or returns None to leave the call alone
    attempt     makes the framework's call, inside `around`; again for each retry
    on_item     for each item of a stream, or else
    on_result   for the result, which may come `from_fallback`
    on_end      as the step closes
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, TypeVar

from stallwatch.adapter.marks import Mark, Marks
from stallwatch.model.ids import chosen
from stallwatch.tracking.calls import Call
from stallwatch.tracking.repeats import start_over
from stallwatch.tracking.steps import Step

Shape = Literal["call", "async call", "stream", "async stream"]
C = TypeVar("C", bound=Call)


class Spec(Call):
    kind: ClassVar[str] = "step"
    shape: ClassVar[Shape | None] = None  # for a function whose definition doesn't show it
    starts_runs: ClassVar[bool] = False  # outside a run it starts one, if it is marked
    needs_mark: ClassVar[bool] = False  # and then `install` doesn't count as a mark
    repeatable: ClassVar[bool] = True  # recovery may run it again, or replace its result
    # A call on the object whose step is current is part of that step, as when a subclass calls
    # its base or `invoke` calls `stream`.
    merges: ClassVar[bool] = True
    winds_down: ClassVar[bool] = False  # after an abort, it waits for the steps inside it to stop

    marks: Marks
    original: Callable[..., Any]
    args: tuple[Any, ...]  # the first is the `owner`, unless `begin` names another
    kwargs: dict[str, Any]
    parent: Step | None
    mark: Mark | None = None

    def find_mark(self, *args: Any, **kwargs: Any) -> Mark | None:
        """The user's mark on this call. It gets the call's arguments."""
        return self.marks.get(self.owner)

    def begin(self, *args: Any, **kwargs: Any) -> Step | None:
        """The step for this call, not yet open. It gets the call's arguments."""
        raise NotImplementedError

    def new_step(
        self,
        name: str,
        input: object = None,
        *,
        agent: str | None = None,
        ids: Mapping[str, object] | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> Step:
        """A step of the run that this call is made in, or else a new run.

        `ids` find its conversation again. Of `metadata`, only the user's `metadata_keys` are kept.
        """
        parent, mark = self.parent, self.mark
        if mark is None or (parent is not None and mark.joins(parent)):
            assert parent is not None
            step = Step(name, parent, self.kind, agent, input)
        else:
            step = mark.watchdog.run(name, id=self.run_id(input))
            step.input, step.agent = input, agent
        if ids or metadata:
            self.ids = chosen(ids, metadata, step.run.host.settings.metadata_keys)
            if step.parent is None:
                step.run.ids = self.ids
        return step

    def run_id(self, input: Any) -> Any:
        """The id for the run that this call starts, or None to have one made."""
        return self.mark and self.mark.id_for(input)

    def proceed(self) -> Any:
        """Make the framework's call."""
        return self.original(*self.args, **self.kwargs)

    def attempt(self, step: Step) -> Any:
        """One attempt at the call. Returns its result, an awaitable of that, or its stream."""
        return self.proceed()

    def around(self, step: Step) -> AbstractContextManager[object]:
        """Entered for each attempt at a call that is no stream."""
        return nullcontext()

    def merged(self, step: Step) -> Any:
        """In place of `attempt`, for a call that `merges` with the current step."""
        return self.proceed()

    def on_item(self, step: Step, item: Any) -> None:
        """See an item of a stream before its reader does."""

    def after_abort(self, step: Step) -> Any:
        """Once a call that `winds_down` has: leave its owner fit for the next. May be async."""


class Entry(Spec):
    """A whole graph, crew, flow or team. It holds finished work, so it is never run again."""

    kind = "entry"
    starts_runs = winds_down = True
    repeatable = False

    def on_result(self, step: Step, result: Any) -> None:
        step.output = result


class Work(Spec):
    """A node, a task or an agent's turn."""


class _ToolOrModel(Spec):
    def new_step(self, name: str, input: object = None, **details: Any) -> Step:
        step = super().new_step(name, input, **details)
        step.kind = self.kind  # also where the call is a run of its own
        return step


class Tool(_ToolOrModel):
    kind = "tool"

    def content(self, result: Any) -> object:
        """What the model sees of a result."""
        return result

    def has_failed(self, result: Any) -> bool:
        """For a framework that returns a tool's error as its result, and flags it."""
        return False

    def on_result(self, step: Step, result: Any) -> None:
        step.output, step.failed = self.content(result), self.has_failed(result)

    def on_item(self, step: Step, item: Any) -> None:
        step.output = item
        step.streamed()


class Model(_ToolOrModel):
    kind = "model"

    def reply(self, result: Any) -> object:
        """What the model said, without ids, times and counts."""
        return result

    def asks_for_tools(self, result: Any) -> bool:
        return False

    def usage(self, result: Any) -> int | None:
        """The tokens, in and out, that a result or an item of a stream reports."""
        return None

    def text_of(self, item: Any) -> str | bool | None:
        """The new text in an item of a stream, or True for new content of another kind."""
        return None

    def add_note(self, note: str) -> None:
        """Make the call with a copy of its prompt, whose last message ends in the note."""

    def on_result(self, step: Step, result: Any) -> None:
        step.output = None if self.asks_for_tools(result) else self.reply(result)
        self.tokens += self.usage(result) or 0

    def on_item(self, step: Step, item: Any) -> None:
        self.tokens += self.usage(item) or 0
        if content := self.text_of(item):
            step.streamed(None if content is True else content)


class InternalStep(Step):
    """The framework's own work, which can hang but is no progress."""

    __slots__ = ()

    def close(self, error: BaseException | None = None) -> None:
        if not self.closed:
            self.forget()
            # Its context holds it in turn, and that cycle would keep the call's arguments alive.
            self.job = self.context = self.task = self.greenlet = self.io = self.output = None
            if not self.stopping:
                self.origin = None


class Internal(Spec):
    """A call whose step is an `InternalStep`."""

    kind = "internal"
    repeatable = False

    def new_step(self, name: str, input: object = None, **details: Any) -> Step:
        assert self.parent is not None
        return InternalStep(name, self.parent, self.kind, details.get("agent"))


class _Try(Step):
    __slots__ = ()
    compared = False


def next_try(step: Step, error: BaseException, pause: float = 0.0) -> None:
    """An attempt at this step has failed, and the framework makes another after `pause` seconds.

    The attempt counts as a finished step, so that short tries don't add up to a stall.
    """
    start_over(step)
    if step.io is not None:
        step.io.failed(error)
    if step.parent is not None and not step.stopping and not step.run.stopping:
        finished = _Try(step.name, step.parent, step.kind, step.agent).open()
        finished.started = max(step.started, step.excused)
        finished.close(error)
    step.excuse(pause)


def call_of(step: Step | None, kind: type[C]) -> C | None:
    """The call that a step stands for, if it is of this kind."""
    return step.origin if step is not None and isinstance(step.origin, kind) else None
