"""What a detector has found, before it is diagnosed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from stallwatch.model.fields import Culprit
from stallwatch.tracking.steps import Run, Step


def _at_once() -> bool:
    return True


@dataclass(kw_only=True)
class Finding:
    """Something wrong. A detector reports it once: it leaves out steps that have a `case`, or it
    gives a `key`."""

    kind: str
    run: Run | None  # None for trouble with the process as a whole
    summary: str
    steps: Sequence[Step] = ()  # the root causes, whose stacks are read for the incident
    threads: Sequence[threading.Thread] = ()  # root causes that are in no step
    culprits: Sequence[Culprit] = ()  # given outright, where no stack shows the cause
    cycle: Sequence[str] = ()
    chain: Sequence[str] = ()
    waits: Sequence[tuple[str, str]] = ()
    quiet_for: float = 0.0
    advice: str = ""
    over: Callable[[], bool] = field(default=_at_once)  # asked at every tick until it is

    priority: int | None = None  # in place of the kind's, for a warning that is no page yet
    # While a run has an open incident of this key, the finding is dropped, unless its priority is
    # higher: then that incident escalates to it.
    key: Hashable = None
    action: str = ""  # what has been done about it already, for the incident's actions

    # How a recovery policy may act: on "each" step, on "one" of `victims`, by ending the "run"
    # once `ripe` says so, or "never".
    remedy: str = "never"
    victims: Sequence[Step] = ()  # stopping any one frees the rest; the best comes first
    ripe: Callable[[], bool] = field(default=_at_once)
