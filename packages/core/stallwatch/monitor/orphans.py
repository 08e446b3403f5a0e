"""Incidents that a departed monitor left open, and whose trouble ended with no monitor watching.

Trouble that goes on is found again under the same id, and is then this monitor's to resolve.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import replace

from stallwatch.model.incident import Incident
from stallwatch.monitor.reports import loss_id
from stallwatch.store.cache import Process, StoreCache
from stallwatch.store.records import Card

DEPARTED = 3.0  # a monitor writes several times a second
GRACE = 2.0  # for so long the trouble must stay out of sight


class Orphans:
    def __init__(self, cached: StoreCache, me: Card) -> None:
        self._cached, self._me = cached, me
        self._taken: set[str] = set()
        self._unseen_since: dict[str, float] = {}
        self.open: list[Incident] = []  # whichever monitor has sent their alerts

    def check(self, own: Collection[str], suspected: Collection[str]) -> Iterator[Incident]:
        """The resolutions that are due, given the ids of what this monitor sees itself."""
        now = self._cached.clock()
        monitors = [p for p in self._cached.processes.values() if p.card.monitor]
        listed = {each.id: (each, p) for p in monitors for each in p.incidents.values()}
        self._taken = {id for id in listed if id in self._taken or id in own}
        self._unseen_since = {
            id: self._unseen_since.get(id, now)
            for id, (incident, monitor) in listed.items()
            if monitor.age > DEPARTED and id not in self._taken and id not in suspected
            if not self._may_go_on(incident, monitor)
        }
        for id, since in self._unseen_since.items():
            if now >= since + GRACE:
                self._taken.add(id)
                outcome = "It ended while no monitor was watching."
                yield replace(listed[id][0], status="resolved", at=time.time(), outcome=outcome)
        self.open = [each for id, (each, _) in listed.items() if id in own or id not in self._taken]

    def _may_go_on(self, incident: Incident, monitor: Process) -> bool:
        """Whether the trouble could be there without this monitor's having found it."""
        if incident.kind == "process_lost":
            processes = self._cached.processes.values()
            return any(p.runs and loss_id(p) == incident.id for p in processes)
        me, other = self._me, monitor.card
        laxer = me.stall_after > other.stall_after or me.silent_after > other.silent_after
        if incident.kind == "stall" and laxer:
            return any(id == incident.run_id for id, _ in self._cached.runs)
        return False
