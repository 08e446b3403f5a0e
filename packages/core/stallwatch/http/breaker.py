"""Circuit breakers, one for each origin that is failing.

Closed, a circuit only counts failures in a row. Open, it refuses every request but one probe per
cooldown, and only the probe's outcome counts. No lock is held while a request is on its way.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from stallwatch.cpython.threads import RLock, monotonic
from stallwatch.http.errors import CircuitOpen
from stallwatch.model.durations import spoken
from stallwatch.model.fields import Culprit
from stallwatch.model.incident import Incident

MAX_ORIGINS = 1000  # past this, the origin that has been failing the longest is forgotten


class Ticket(Protocol):
    """A request that asks to pass."""

    @property
    def busy(self) -> bool:
        """Whether somebody is waiting on it now. A probe that nobody reads loses its turn."""

    def publish(self, incident: Incident) -> None: ...


@dataclass
class _Circuit:
    failures: int = 0
    reason: str = ""
    incident: Incident | None = None  # set while it is open
    opened: float = 0.0
    shut_until: float = 0.0
    probe: Ticket | None = None
    refused: int = 0


class Breakers:
    def __init__(
        self, failures: int, cooldown: float, clock: Callable[[], float] = monotonic
    ) -> None:
        self._limit, self._cooldown, self._clock = failures, cooldown, clock
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._circuits: dict[str, _Circuit] = {}
        self._lock = RLock()

    def is_open(self, origin: str) -> bool:
        circuit = self._circuits.get(origin)
        return circuit is not None and circuit.incident is not None

    def admit(self, origin: str, ticket: Ticket) -> None:
        """Raises `CircuitOpen` if the request must not be sent."""
        with self._lock:
            if not self.is_open(origin):
                return
            circuit, now = self._circuits[origin], self._clock()
            if now >= circuit.shut_until and not (circuit.probe and circuit.probe.busy):
                circuit.probe, circuit.shut_until = ticket, now + self._cooldown
                return
            circuit.refused += 1
            wait = spoken(circuit.shut_until - now)
            then = "a probe is on its way" if circuit.probe else f"the next probe is in {wait}"
            raise CircuitOpen(
                f"stallwatch: the circuit breaker for {origin} is open after {circuit.failures} "
                f"failures in a row (the last: {circuit.reason}), so the request was not sent; "
                f"{then}"
            )

    def answered(self, origin: str, ticket: Ticket, *, in_full: bool) -> None:
        """Any answer to a probe closes the circuit. A good, whole one ends a row of failures."""
        with self._lock:
            if (circuit := self._circuits.get(origin)) is None:
                return
            if circuit.incident is None and in_full:
                del self._circuits[origin]
            elif circuit.incident is not None and circuit.probe is ticket:
                del self._circuits[origin]
                ticket.publish(self._closed(origin, circuit, circuit.incident))

    def failed(self, origin: str, ticket: Ticket, reason: str, run: str) -> None:
        with self._lock:
            if origin not in self._circuits and len(self._circuits) >= MAX_ORIGINS:
                del self._circuits[next(iter(self._circuits))]
            circuit, now = self._circuits.setdefault(origin, _Circuit()), self._clock()
            if circuit.incident is not None and circuit.probe is not ticket:
                return
            circuit.failures += 1
            circuit.reason, circuit.probe = reason, None
            circuit.shut_until = now + self._cooldown
            if circuit.incident is None and circuit.failures >= self._limit:
                circuit.incident, circuit.opened = self._opened(origin, circuit, run), now
                ticket.publish(circuit.incident)

    def withdraw(self, origin: str, ticket: Ticket) -> None:
        """A request ended with no verdict on the server. If it was the probe, the next one is."""
        with self._lock:
            if (circuit := self._circuits.get(origin)) is not None and circuit.probe is ticket:
                circuit.probe, circuit.shut_until = None, self._clock()

    def _opened(self, origin: str, circuit: _Circuit, run: str) -> Incident:
        detail = (
            f"the last failure: {circuit.reason}. Calls now fail at once, except for one probe "
            f"every {spoken(self._cooldown)}"
        )
        return Incident(
            kind="breaker",
            run=run,
            summary=f"Circuit breaker open: {origin} has failed {circuit.failures} times in a row",
            culprits=[Culprit([origin], "http", detail=detail)],
            advice="check the provider's status; the breaker closes when a probe is answered",
        )

    def _closed(self, origin: str, circuit: _Circuit, incident: Incident) -> Incident:
        calls = f"{circuit.refused} call{'s' * (circuit.refused != 1)}"
        return replace(
            incident,
            status="resolved",
            at=time.time(),
            lasted=round(self._clock() - circuit.opened, 3),
            outcome=f"{origin} answers again, and the circuit is closed. {calls} failed fast.",
        )


_all: weakref.WeakSet[Breakers] = weakref.WeakSet()


def _after_fork() -> None:
    """The parent's probes, and whoever held a lock, don't exist in the child."""
    for breakers in list(_all):
        breakers._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
