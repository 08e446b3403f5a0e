"""The calls of functional `@task`s: which are laps, and which need not run again.

All calls share one superstep. A call starts a new batch only if the caller has taken the result of
the call before it; until then they are a fan-out.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stallwatch.adapter import Step, current, guarded

BATCH: ContextVar[int] = ContextVar("stallwatch_task_batch", default=0)


@dataclass
class _Calls:
    batch: int = 0
    results: dict[str, Any] = field(default_factory=dict)  # by task id, for a retry of the caller

    def next_batch(self, *_: object) -> None:
        self.batch += 1


def note_call(step: Step, caller: Step, task_id: str) -> None:
    step.batch = BATCH.get()
    if type(calls := caller.notes) is _Calls:
        step.review = partial(calls.results.__setitem__, task_id)


def kept_result(step: Step, task_id: str) -> tuple[Any, ...]:
    results = step.parent.notes.results if step.parent else {}
    return (results[task_id],) if task_id in results else ()


def wrap_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (caller := current()) is None or caller.kind != "node":
            return original(*args, **kwargs)
        calls = caller.notes = caller.notes or _Calls()
        token = BATCH.set(calls.batch)  # the task runs in a copy of this context
        try:
            future = original(*args, **kwargs)
        finally:
            BATCH.reset(token)
        with guarded("following a task's result"):
            _on_taken(future, calls.next_batch)
        return future

    return call


def _on_taken(future: Any, then: Callable[..., None]) -> None:
    if asyncio.isfuture(future):  # it can't finish before its caller awaits
        future.add_done_callback(then)
        return

    def result(timeout: float | None = None, take: Any = future.result) -> Any:
        then()
        return take(timeout)

    future.result = result
