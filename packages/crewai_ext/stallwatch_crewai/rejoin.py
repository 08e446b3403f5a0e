"""Lets an agent go on after the thread of its tool or model call had to be abandoned.

An executor makes each call inside a pool job that also files the result. A stand-in thread does
that job again from its start, and the call's retry or fallback takes the place of the call.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

from stallwatch.adapter import current

# The executor's methods that change nothing before their first call, but what `redoable` resets.
_REDOABLE = frozenset(
    {"call_llm_and_parse", "call_llm_native_tools", "execute_tool_action", "execute_native_tool"}
)


@dataclass(slots=True)
class Job:
    thread: int
    again: Callable[[], Any]
    instead: Callable[[], Any] | None = None  # set in a stand-in
    fresh: bool = True  # after its first call it holds finished work

    def rejoin(self, instead: Callable[[], Any]) -> Any:
        return _do(Job(get_ident(), self.again, instead), self.again)


_job: ContextVar[Job | None] = ContextVar("stallwatch_executor_job", default=None)


def _do(job: Job, work: Callable[[], Any]) -> Any:
    token = _job.set(job)
    try:
        return work()
    finally:
        _job.reset(token)


def claim() -> Job | None:
    """The job on this thread, for the first call that it makes."""
    job = _job.get()
    if job is None or not job.fresh or job.thread != get_ident():
        return None
    job.fresh = False
    return job


def redoable(executor: Any, name: str, method: Any) -> Any:
    if name not in _REDOABLE:
        return method
    state = executor.state
    calls, said = list(state.pending_tool_calls), len(state.messages)

    def again() -> Any:
        state.pending_tool_calls = list(calls)
        del state.messages[said:]
        return method()

    return lambda: _do(Job(get_ident(), again), method)


def wrap_parallel_tool(original: Callable[..., Any]) -> Callable[..., Any]:
    """Each of several tool calls in one reply is the job of a thread of its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        work, around = partial(original, *args, **kwargs), _job.get()
        if around is None or around.thread == get_ident() or current() is None:
            return work()
        return _do(Job(get_ident(), work), work)

    return call
