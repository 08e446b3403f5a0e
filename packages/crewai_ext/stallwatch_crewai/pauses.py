"""Waits that CrewAI makes on purpose: for a person, and for a rate limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from stallwatch import Step
from stallwatch.adapter import current


@contextmanager
def asking(parent: Step, *args: Any) -> Iterator[None]:
    """A step that is never the current one. The calls that act on a person's answer, and a
    flow's other branches, are then beside it, and have no share in its pause."""
    step = Step("human input", parent, "human").open()
    try:
        with step.paused(human=True):
            yield
    finally:
        step.close()


def rate_limited(step: Step, limiter: Any) -> AbstractContextManager[None]:
    step.heartbeat()  # one that is being stopped doesn't sit out the minute
    return step.paused()


def wrap_backoff(original: Callable[..., float]) -> Callable[..., float]:
    """The delay before CrewAI tries again after a provider's 429."""

    def delay(*args: Any, **kwargs: Any) -> float:
        seconds = original(*args, **kwargs)
        if (step := current()) is not None:
            step.excuse(seconds)
        return seconds

    return delay
