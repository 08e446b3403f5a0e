"""Any number of monitors send one alert between them: it is sent by whoever claims it first."""

from __future__ import annotations

from collections.abc import Callable

from stallwatch.guard import warn_once
from stallwatch.incident import Incident
from stallwatch.store.member import Member

HANDOVER = 3.0  # the monitor that sent an alert gets so long to send its resolution too
MAX_PENDING = 100_000


class Outbox:
    """Monitors give equal ids to the same incident."""

    def __init__(
        self, member: Member, send: Callable[[Incident], None], clock: Callable[[], float]
    ) -> None:
        self._member, self._send, self._clock = member, send, clock
        self._pending: dict[str, tuple[float, Incident]] = {}
        self._mine: set[str] = set()

    def add(self, incident: Incident) -> None:
        self._member.note(incident)
        ours = incident.id in self._mine or f"{incident.id}:open" in self._pending
        wait = 0.0 if incident.status == "open" or ours else HANDOVER
        if len(self._pending) < MAX_PENDING:
            self._pending[f"{incident.id}:{incident.status}"] = (self._clock() + wait, incident)
        else:
            warn_once(f"{MAX_PENDING} alerts wait for the store; later ones are dropped")

    def flush(self) -> None:
        """If the store is down, the alerts stay for the next call."""
        now = self._clock()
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
