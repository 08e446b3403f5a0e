"""Lets an agent go on after the thread of its tool or model call had to be abandoned.

An executor makes each call inside a pool job that also files the result. A new thread does that
job again from its start, and the call's retry or fallback takes the place of the call.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any

from stallwatch.adapter import Spec

# The executor's methods that change nothing before their first call, but what `as_job` resets.
JOBS = {
    "call_llm_and_parse",
    "call_llm_native_tools",
    "execute_tool_action",
    "execute_native_tool",
}


@dataclass(slots=True)
class Job:
    again: Callable[[], Any]
    instead: Callable[[], Any] | None = None  # in the new thread: what stands for the call
    thread: int | None = field(default_factory=get_ident)  # None once it holds finished work


_job: ContextVar[Job | None] = ContextVar("stallwatch_executor_job", default=None)


def _do(work: Callable[[], Any], again: Callable[[], Any], instead: Any = None) -> Any:
    token = _job.set(Job(again, instead))
    try:
        return work()
    finally:
        _job.reset(token)


def is_replaced(call: Spec) -> bool:
    """Tie the first call of a job to it. True in the new thread, where the call is not made."""
    job = _job.get()
    if job is None or job.thread != get_ident():
        return False
    job.thread, call.rejoin = None, partial(_do, job.again, job.again)
    if (instead := job.instead) is not None:
        call.original = lambda *args, **kwargs: instead()
    return instead is not None


def as_job(executor: Any, method: Any) -> Any:
    state = executor.state
    calls, said = list(state.pending_tool_calls), len(state.messages)

    def again() -> Any:
        state.pending_tool_calls = list(calls)
        del state.messages[said:]
        return method()

    return partial(_do, method, again)


def parallel_call(original: Callable[..., Any]) -> Callable[..., Any]:
    """Each of several tool calls in one reply is the job of a thread of its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        work, around = partial(original, *args, **kwargs), _job.get()
        return work() if around is None or around.thread in (None, get_ident()) else _do(work, work)

    return call
