"""What a step can say about itself, under any framework. Outside a step these do nothing."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from stallwatch.model.durations import Duration
from stallwatch.tracking.steps import Wait, current


def heartbeat() -> None:
    """I am alive. Holds off `silent_after`, but not `stall_after`."""
    if (step := current()) is not None:
        step.heartbeat()


def mark_progress() -> None:
    """Real work got done. Starts both clocks again."""
    if (step := current()) is not None:
        step.progress()


def waiting_on(
    *names: str, any: bool = False, timeout: Duration | None = None
) -> AbstractContextManager[None]:
    """The block waits on steps or agents of this run: on all of them, or with `any` on one.

    Give `timeout` if the wait has one of its own. Such a wait is never part of a deadlock.
    """
    for name in names or [None]:
        if not isinstance(name, str):
            raise TypeError(f"waiting_on takes one or more step or agent names, got {name!r}")
    step = current()
    return nullcontext() if step is None else Wait(step, names, any, timeout is not None)


def waiting_for_human() -> AbstractContextManager[None]:
    """The block waits on a person, who may take as long as they like."""
    step = current()
    return nullcontext() if step is None else step.paused(human=True)
