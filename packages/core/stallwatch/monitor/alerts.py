"""Any number of monitors send one alert between them: it is sent by whoever claims it first."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from stallwatch.model.guard import warn_once
from stallwatch.model.incident import Incident
from stallwatch.store.member import Member

HANDOVER = 3.0  # the monitor that sent an alert gets so long to send its resolution too
RECLAIM = 30.0  # claims expire, and an incident may stay open for longer
MAX_PENDING = 100_000


class Outbox:
    """Monitors give equal ids to the same incident."""

    def __init__(
        self, member: Member, send: Callable[[Incident], None], clock: Callable[[], float]
    ) -> None:
        self._member, self._send, self._clock = member, send, clock
        self._pending: dict[str, tuple[float, Incident]] = {}
        self._mine: set[str] = set()
        self.open: set[str] = set()  # ids, whichever monitor sent the alert
        self._reclaimed = (-inf, -inf)  # when, and when the member had last written its table whole

    def add(self, incident: Incident) -> None:
        self._member.note(incident)
        (self.open.discard if incident.status == "resolved" else self.open.add)(incident.id)
        ours = incident.id in self._mine or f"{incident.id}:open" in self._pending
        wait = 0.0 if incident.status == "open" or ours else HANDOVER
        if len(self._pending) < MAX_PENDING:
            self._pending[f"{incident.id}:{incident.status}"] = (self._clock() + wait, incident)
        else:
            warn_once(f"{MAX_PENDING} alerts wait for the store; later ones are dropped")

    def adopt(self, incident: Incident) -> None:
        """Resolve an incident whose own monitor is gone."""
        self._mine.add(incident.id)
        self.add(incident)

    def flush(self) -> None:
        """If the store is down, the alerts stay for the next call."""
        now = self._clock()
        self._reclaim(now)
        if due := [key for key, (when, _) in self._pending.items() if when <= now]:
            won = self._member.store.claim(due, self._member.id)
            for key in due:
                _, incident = self._pending.pop(key)
                if incident.status == "resolved":
                    self._mine.discard(incident.id)
                elif key in won:
                    self._mine.add(incident.id)
                if key in won:
                    self._send(incident)

    def _reclaim(self, now: float) -> None:
        """A store that has lost the claims would let the next monitor send the alerts again."""
        when, rewritten = self._reclaimed
        if now >= when + RECLAIM or rewritten != self._member.rewritten:
            if sent := {f"{id}:open" for id in self.open} - self._pending.keys():
                self._member.store.claim(sent, self._member.id)
            self._reclaimed = now, self._member.rewritten
