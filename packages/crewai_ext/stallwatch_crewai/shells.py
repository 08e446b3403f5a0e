"""Runs a call of CrewAI's, sync or async, as the step that a `begin` function makes for it."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stallwatch import StallError, Step, adapter
from stallwatch.adapter import Begin, begun, current
from stallwatch_crewai.private import event_scopes

WIND_DOWN_PAUSE, WIND_DOWN_PAUSES = 0.05, 200  # longer than it takes to abandon a thread


@dataclass(slots=True)
class Work:
    """A step's `notes`."""

    owner: Any  # the crew, flow, agent, tool or model that does it
    task: Any = None
    turn: int = 0  # an agent's model calls, or a crew's sync tasks: what follows each is a batch
    tools_turn: int = -1  # the latest turn in which a tool ran
    started: set[object] = field(default_factory=set)  # a crew's tasks, or a flow's methods
    unanswered: bool = False  # a retry would run its tools again, until it has an answer to keep
    answer: tuple[int, Any] | None = None  # the agent's answer to a task, and in which attempt


def work_of(step: Step | None) -> Work | None:
    return step.notes if step is not None and type(step.notes) is Work else None


def is_at_work(owner: object) -> bool:
    """Whether this object's step is the current one, as when one of its methods calls another."""
    work = work_of(current())
    return work is not None and work.owner is owner


class closing_events:
    """A stopped call never emits its end event, and CrewAI would pair all later ones wrongly."""

    __slots__ = ("before",)

    def __enter__(self) -> None:
        self.before = event_scopes().get()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is not None and (step := current()) is not None and step.order is not None:
            event_scopes().set(self.before)


def _attempt(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with closing_events():
        return fn(*args, **kwargs)


async def _aattempt(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with closing_events():
        return await fn(*args, **kwargs)


def as_step(begin: Begin, original: Callable[..., Any]) -> Callable[..., Any]:
    awaited = inspect.iscoroutinefunction(original)
    attempt = partial(_aattempt if awaited else _attempt, original)
    call: Callable[..., Any] = adapter.as_step(begin, awaited=awaited)(attempt)
    return call


def _winding_down(step: Step) -> Iterator[float]:
    """Pauses until the branches of an aborted step have stopped.

    CrewAI raises the first branch's error at once, and an agent that is still being stopped would
    refuse the next kickoff.
    """
    for _ in range(WIND_DOWN_PAUSES):
        if step.order is None or not any(each.parent is step for each in list(step.run.steps)):
            return
        yield WIND_DOWN_PAUSE


def as_scope(begin: Begin, original: Callable[..., Any]) -> Callable[..., Any]:
    """For a whole crew or flow, which is never run again: it holds finished work."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if (step := begun(begin, *args, **kwargs)) is None:
            return original(*args, **kwargs)
        with step, closing_events():
            try:
                step.output = result = original(*args, **kwargs)
            except StallError:
                for pause in _winding_down(step):
                    time.sleep(pause)
                raise
        return result

    async def acall(*args: Any, **kwargs: Any) -> Any:
        if (step := begun(begin, *args, **kwargs)) is None:
            return await original(*args, **kwargs)
        with step, closing_events():
            try:
                step.output = result = await original(*args, **kwargs)
            except StallError:
                for pause in _winding_down(step):
                    await asyncio.sleep(pause)
                raise
        return result

    return acall if inspect.iscoroutinefunction(original) else call
