"""Lost processes: those with an open run that have stopped renewing their lease.

Silence counts only while the monitor itself can write to the store. Otherwise an outage, or a
machine that wakes from sleep, would look like every process dying.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from stallwatch.model.guard import log
from stallwatch.model.incident import Incident
from stallwatch.store.base import KEEP, LEASE
from stallwatch.store.cache import Process, StoreCache

HEAD_START = LEASE / 2  # the most silence that is taken on trust when a process is first seen
RECENT = 3.0  # a process heard so shortly before an outage was well when that began


@dataclass
class _Watch:
    beat: int
    heard: float
    unsure: bool = False  # it was last heard before an outage, so it may have ended cleanly
    incident: Incident | None = None
    opened: float = 0.0
    expires: float = 0.0
    warned: bool = False


class Losses:
    def __init__(self, cached: StoreCache, describe: Callable[[Process], Incident]) -> None:
        self._cached, self._describe = cached, describe
        self._watches: dict[str, _Watch] = {}
        self._outage: float | None = None

    def note_outage(self, lasted: float) -> None:
        """The store is back. A write that is found next may have been on its way all that time."""
        self._outage = (self._outage or 0.0) + lasted

    def is_given_up(self, process: str) -> bool:
        watch = self._watches.get(process)
        return watch is not None and (watch.warned or watch.incident is not None)

    def check(self) -> Iterator[Incident]:
        now, outage, self._outage = self._cached.clock(), self._outage, None
        for process in list(self._cached.processes.values()):
            watch = self._watches.get(process.id)
            if watch is None or watch.beat != process.card.beat:
                if watch is not None and watch.incident is not None:
                    ending = "reports again" if process.runs else "is back, and its runs have ended"
                    yield _resolved(watch.incident, now - watch.opened, f"The process {ending}.")
                if self.is_given_up(process.id):
                    self._cached.touch(process)
                heard = now - min(process.age, HEAD_START)
                watch = self._watches[process.id] = _Watch(process.card.beat, heard)
            if outage is not None:
                watch.heard = now
                watch.unsure |= process.age < outage + RECENT
            silence = now - watch.heard
            if watch.incident is not None:
                if process.missing and now > watch.expires:
                    outcome = "The process never came back, and its records have expired."
                    yield _resolved(watch.incident, now - watch.opened, outcome)
                    self._forget(process)
            elif silence < LEASE:
                continue
            elif process.runs and (process.missing or self._may_have_left(process, watch)):
                self._wonder(process, watch)
            elif process.missing:
                self._forget(process)
            elif process.runs and process.lapsed:
                watch.incident, watch.opened = self._describe(process), now
                watch.expires = now + KEEP - process.age
                self._cached.touch(process)
                yield watch.incident

    def _may_have_left(self, process: Process, watch: _Watch) -> bool:
        """Not if another process has been writing all along: then only the monitor was cut off."""
        if watch.warned or not watch.unsure:
            return watch.warned
        return not any(
            other.runs
            and other.age < min(RECENT, process.age)
            and other.card.steady_for > process.age + RECENT
            for other in self._cached.processes.values()
        )

    def _wonder(self, process: Process, watch: _Watch) -> None:
        if not watch.warned:
            watch.warned = True
            self._cached.touch(process)
            log.warning(
                "stallwatch: %s has not come back since the store was down or emptied; "
                "it has ended or died meanwhile",
                process.card.title,
            )
        if process.missing:
            self._forget(process)

    def _forget(self, process: Process) -> None:
        del self._watches[process.id]
        self._cached.forget(process)


def _resolved(incident: Incident, lasted: float, outcome: str) -> Incident:
    return replace(
        incident, status="resolved", at=time.time(), lasted=round(lasted, 3), outcome=outcome
    )
