"""A job that the user's code gives to a thread pool is part of the step that gives it.

A pool passes no context on, so a step whose calls all run in one would look stuck however many of
them finish. Only the step is passed on, and none of the program's own context variables. A
library's jobs and plain threads are left alone, since they may serve other runs for good. So may
the user's job, so one that outlives a stopped step goes on without it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from stallwatch.cpython.executors import context_of, queued_functions, wrapping_jobs
from stallwatch.cpython.frames import is_called_by_user
from stallwatch.cpython.patches import Patch
from stallwatch.tracking.steps import CURRENT, SUBMITTER, Step, current


def _with_step(job: Callable[..., Any], caller: FrameType) -> Callable[..., Any]:
    # What a step hands on while it is being stopped is clean-up, which must not be refused.
    if (step := current()) is None or step.stopping or context_of(job) is not None:
        return job
    return partial(_run_in, step, job) if is_called_by_user(caller) else job


def _run_in(step: Step, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token, submitter = CURRENT.set(step), SUBMITTER.set(step)
    try:
        return job(*args, **kwargs)
    finally:
        CURRENT.reset(token)
        SUBMITTER.reset(submitter)


def has_queued_job(step: Step) -> bool:
    """Whether a job from inside this step has yet to start."""
    ours = (each for each in queued_functions() if type(each) is partial and each.func is _run_in)
    return any(step in each.args[0].ancestry() for each in ours)


following = Patch(lambda: wrapping_jobs(_with_step))
