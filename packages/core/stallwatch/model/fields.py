"""An incident's data: names, places, hosts and counts, never content."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import NamedTuple

FORMAT_VERSION = 1

PRIORITIES = {"deadlock": 10, "process_lost": 10, "dead_end": 4, "exit_hang": 6, "cancelled": 4}
QUIET, WARNING, PAGE, URGENT, TOP = 2, 5, 8, 9, 10  # from PAGE on, a person is needed


@dataclass(frozen=True)
class Culprit:
    """One root cause of an incident."""

    path: list[str]  # from the run down to the step
    blocked_on: str = "unknown"
    where: str | None = None  # the innermost frame in the user's own code
    detail: str = ""
    stack: list[str] = field(default_factory=list)  # "file:line in function", outermost first
    user_frames: list[int] = field(default_factory=list)  # indexes into `stack`
    quiet_for: float = 0.0
    reason: str = ""  # a fixed name for the wait, finer than `blocked_on`; empty in older logs
    peer: str | None = None  # whom it waits for: "host:port", a child's program, a lock's holder
    blocks_loop: bool = False  # its wait keeps an event loop from running anything else


class Explanation(NamedTuple):
    """A wait, as told by whoever knows it best. `reason` and `peer` are as in `Culprit`."""

    detail: str
    advice: str
    reason: str = ""
    peer: str | None = None
    kind: str = ""  # `blocked_on`, if it isn't the usual one for the teller


@dataclass(frozen=True)
class Span:
    """A recent or open step. Times are seconds before the incident opened."""

    name: str
    started: float
    ended: float | None  # None while it is open
    state: str  # "done", "failed", "open" or "stuck"


@dataclass(frozen=True, kw_only=True)
class IncidentFields:
    version: int = FORMAT_VERSION
    id: str = field(default_factory=lambda: os.urandom(6).hex())
    status: str = "open"  # then "resolved"; in between "escalated", if it has got worse
    kind: str
    at: float = field(default_factory=time.time)  # when it got this status
    run: str
    run_id: str | None = None
    ids: dict[str, str] = field(default_factory=dict)  # those that find its conversation again
    pid: int = field(default_factory=os.getpid)
    summary: str
    cycle: list[str] = field(default_factory=list)
    chain: list[str] = field(default_factory=list)  # from a waiting step to a culprit
    culprits: list[Culprit] = field(default_factory=list)
    more_culprits: int = 0  # those past the limit, which are only counted
    branches: int = 0  # the steps that ran side by side with the culprits, finished ones too
    steps_completed: int = 0
    last_step: str | None = None
    last_step_ago: float | None = None
    quiet_for: float = 0.0
    queue_depth: int = 0
    waits: list[list[str]] = field(default_factory=list)  # [waiter, awaited] pairs
    timeline: list[Span] = field(default_factory=list)
    advice: str = ""  # one concrete next step
    actions: list[str] = field(default_factory=list)  # what recovery did, in order
    outcome: str = ""  # how it was resolved, or what is still running when escalated
    lasted: float | None = None  # from opening to this status
    urgency: int | None = None  # a priority of its own, for a warning and for what that became
    stopped: bool = False  # it was resolved by ending the run

    @staticmethod
    def priority_of(kind: str, urgency: int | None) -> int:
        return PRIORITIES.get(kind, URGENT) if urgency is None else urgency

    @property
    def recovery_failed(self) -> bool:
        return self.status == "escalated" and self.urgency is None

    @property
    def all_clear(self) -> bool:
        """Whether a page for it may be closed. A run that was killed still needs a person."""
        return self.status == "resolved" and not self.stopped

    @property
    def priority(self) -> int:
        """From 0 to 10, as in Gotify."""
        if self.status == "resolved":
            return QUIET
        return TOP if self.recovery_failed else self.priority_of(self.kind, self.urgency)

    @property
    def is_news(self) -> bool:
        """Whether to tell a person. A dead end is over as it opens, and a cancel was their own."""
        return self.status != "resolved" or self.kind not in ("dead_end", "cancelled")
