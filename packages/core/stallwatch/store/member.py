"""One process's lease and table in the store, kept right through outages and restarts."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from math import inf
from pathlib import PurePath

from stallwatch.engine.engine import Engine
from stallwatch.model.guard import guarded, log
from stallwatch.model.incident import Incident
from stallwatch.store import base
from stallwatch.store.base import Batch, Change, Receipt, Store, StoreError
from stallwatch.store.records import Card, IncidentRecord, encode, storable

REWRITE_EVERY = base.KEEP / 3  # so that nothing of a live process expires, or stays damaged
MAX_INCIDENTS = 1000
PROMPT, LONGEST_GAP = 0.5, 2.0  # for one write, and between two
SAME_OUTAGE = 60.0  # a store that fails again sooner is still in the same outage


class Member:
    def __init__(self, store: Store, engine: Engine) -> None:
        self.store = store
        self.id = f"{engine.token}{os.urandom(4).hex()}"
        self.card = Card(
            host=storable(socket.gethostname()),
            pid=os.getpid(),
            program=storable(_program()),
            clock=0.0,
            beat=0,
            stall_after=engine.settings.stall_after,
            silent_after=engine.settings.silent_after,
            recovers=engine.settings.on_stall.recovers,
        )
        self.down_since: float | None = None
        self.in_step = False  # whether the store is known to have the table as last sent
        self._clock = engine.clock
        self._version = 0
        self.rewritten = self._failed = self._prompt_at = self._steady_since = -inf
        self._incidents: dict[str, Change] = {}  # written on a delivery thread
        self._sent: dict[str, Change] = {}

    @property
    def has_incidents(self) -> bool:
        return bool(self._incidents or self._sent)

    def note(self, incident: Incident) -> None:
        """List an incident for as long as it is open."""
        key = f"incident-{incident.id}"
        if incident.status == "resolved":
            self._incidents.pop(key, None)
        elif len(self._incidents) < MAX_INCIDENTS or key in self._incidents:
            with guarded("storing an incident"):
                self._incidents[key] = Change(encode(IncidentRecord(incident)))

    def write(
        self,
        changes: Mapping[str, Change],
        everything: Callable[[], Mapping[str, Change]] = dict,
        progress: Mapping[str, float] | None = None,
        *,
        has_runs: bool = False,
    ) -> Receipt:
        """Send the changes, or everything if the store turns out to lack what they build on."""
        incidents, before = self._incidents.copy(), self._sent
        self._sent, self.card.has_runs = incidents, has_runs
        keep = base.KEEP if has_runs or (self.card.monitor and incidents) else base.KEEP_EMPTY
        if self.in_step and time.monotonic() < self.rewritten + REWRITE_EVERY:
            changes = {
                **changes,
                **{key: Change(None) for key in before if key not in incidents},
                **{key: new for key, new in incidents.items() if before.get(key) is not new},
            }
            if (receipt := self._send(changes, False, progress or {}, keep)).accepted:
                return receipt
        self.rewritten = time.monotonic()
        return self._send({**changes, **everything(), **incidents}, True, progress or {}, keep)

    def leave(self, changes: Mapping[str, Change], progress: Mapping[str, float]) -> None:
        """An empty table is what tells a clean exit from a loss."""
        self._incidents.clear()
        self.write(changes, progress=progress)

    def _send(
        self, changes: Mapping[str, Change], whole: bool, progress: Mapping[str, float], keep: int
    ) -> Receipt:
        self.in_step = False
        self._version += bool(whole or changes)
        self.card.beat += 1
        self.card.clock = now = self._clock()
        if now > self._prompt_at + LONGEST_GAP:
            self._steady_since = now
        self.card.steady_for, self._prompt_at = now - self._steady_since, -inf
        ages = {group: max(now - when, 0.0) for group, when in progress.items()}
        batch = Batch(self.id, encode(self.card), self._version, whole, changes, ages, keep)
        receipt = self.store.write(batch)
        self.in_step = receipt.accepted
        if receipt.accepted and self._clock() < now + PROMPT:
            self._prompt_at = now
        return receipt

    def failed(self, error: StoreError, meanwhile: str, since: float) -> None:
        now = time.monotonic()
        if self.down_since is None:
            self.down_since = since
            if now > self._failed + SAME_OUTAGE:
                log.warning("stallwatch: %s (%s)", error, meanwhile)
        self._failed = now

    def succeeded(self) -> None:
        if self.down_since is not None:
            self.down_since = None
            log.info("stallwatch: the store %s is back", self.store.name)


def _program() -> str:
    """The script's name, or for `python -m package` the package's. Never an argument."""
    path = PurePath(sys.argv[0] if sys.argv else "")
    return (path.parent.name if path.name == "__main__.py" else path.name) or "python"
