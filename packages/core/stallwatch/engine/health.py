"""Whether this process needs a restart. A stalled run is no reason: its cause is mostly outside."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from stallwatch.cpython.abandoning import abandoned_count
from stallwatch.engine.cases import Case
from stallwatch.engine.engine import Engine
from stallwatch.engine.scheduler import scheduler

MAX_ABANDONED = 10
MAX_PROBLEMS = 10


@dataclass(frozen=True)
class Health:
    """True if nothing is wrong. `problems` has a line for each thing that is."""

    problems: tuple[str, ...] = ()

    @property
    def healthy(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.healthy

    def __str__(self) -> str:
        return f"unhealthy: {'; '.join(self.problems)}" if self.problems else "healthy"


def health_of(engine: Engine) -> Health:
    """Takes no lock and waits for nothing, so it answers when the watchdog can't."""
    return Health(tuple(dict.fromkeys(_problems(engine)))[:MAX_PROBLEMS])


def _blocks_a_loop(case: Case) -> bool:
    """A loop off the main thread that waits for an API is mostly one call's own, as a flow's is.
    An outage blocks those in every process, and a restart wouldn't help."""
    main = threading.main_thread().ident
    on_main = any(step.thread == main for finding in case.findings for step in finding.steps)
    culprits = case.incident.culprits
    return any(each.blocks_loop and (on_main or each.blocked_on != "http") for each in culprits)


def _problems(engine: Engine) -> Iterator[str]:
    if engine.threaded and scheduler.is_stuck:
        yield "the watchdog's thread is stuck"
    if engine.threaded and scheduler.lacks_thread:
        yield "the process has no room for the watchdog's thread"
    if (count := abandoned_count()) >= MAX_ABANDONED:
        yield f"{count} abandoned threads are still running"
    for case in list(engine.cases.open):
        if not case.is_warning and _blocks_a_loop(case):
            yield f'an event loop is blocked, in "{case.incident.run}"'
    if engine.cases.failed_recoveries:
        yield "a recovery has failed, and its step is still running"
