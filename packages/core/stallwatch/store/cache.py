"""All that a store holds, kept up to date by reading only what has changed."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stallwatch.model.incident import Incident
from stallwatch.store.base import LEASE, Delta, Lease, Store
from stallwatch.store.records import Card, IncidentRecord, Reader, RunRecord
from stallwatch.store.remote_runs import Part, Source

# A shared run goes by its id, and any other by its process too.
RunKey = tuple[str, str | None]


@dataclass
class Process(Source):
    version: int = 0
    runs: dict[str, RunRecord] = field(default_factory=dict)
    incidents: dict[str, Incident] = field(default_factory=dict)
    missing: bool = False  # the store no longer has it, or its lease is damaged

    @property
    def lapsed(self) -> bool:
        return self.age >= LEASE


class StoreCache:
    def __init__(self, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self.store, self.clock = store, clock
        self.reader = Reader()
        self.processes: dict[str, Process] = {}
        self.runs: dict[RunKey, dict[tuple[str, str], Part]] = {}
        self.changed: set[RunKey] = set()  # for whoever follows the cache to empty
        self._damaged: dict[str, bytes] = {}  # cards, so that each is counted once

    def refresh(self) -> None:
        """Leases come first, so that a process's records are never older than its card."""
        leases, now = self.store.leases(), self.clock()
        self._damaged = {id: card for id, card in self._damaged.items() if id in leases}
        cards = {id: card for id, lease in leases.items() if (card := self._card(id, lease))}
        known = {id: self.processes[id].version if id in self.processes else 0 for id in cards}
        behind = {id: version for id, version in known.items() if version != leases[id].version}
        deltas = self.store.read(behind) if behind else {}
        for id, process in self.processes.items():
            process.missing = id not in cards or (id in behind and id not in deltas)
        for id, card in cards.items():
            if id not in behind or id in deltas:
                age = max(leases[id].age, 0.0)
                offset = now - age - card.clock
                if (found := self.processes.get(id)) is None:
                    found = self.processes[id] = Process(id, card, age, offset)
                found.card, found.age, found.offset = card, age, offset
                if id in deltas:
                    self._apply(found, deltas[id])

    def touch(self, process: Process) -> None:
        """Count all of a process's runs as changed."""
        self.changed.update(run_key(process, record) for record in process.runs.values())

    def forget(self, process: Process) -> None:
        self._apply(process, Delta(0, True, {}))
        del self.processes[process.id]

    def forget_missing(self) -> None:
        for process in [each for each in self.processes.values() if each.missing]:
            self.forget(process)

    def _card(self, id: str, lease: Lease) -> Card | None:
        if self._damaged.get(id) == lease.card:
            return None
        if (card := self.reader.read(lease.card, Card)) is None:
            self._damaged[id] = lease.card
        return card

    def _apply(self, process: Process, delta: Delta) -> None:
        process.version = delta.version
        gone = dict.fromkeys([*process.runs, *process.incidents] if delta.whole else ())
        for key, body in {**gone, **delta.records}.items():
            record = None if body is None else self.reader.record(body)
            process.incidents.pop(key, None)
            if (old := process.runs.pop(key, None)) is not None:
                self.changed.add(run := run_key(process, old))
                del self.runs[run][process.id, key]
                if not self.runs[run]:
                    del self.runs[run]
            if isinstance(record, IncidentRecord):
                process.incidents[key] = record.incident
            elif record is not None:
                process.runs[key] = record
                self.changed.add(run := run_key(process, record))
                self.runs.setdefault(run, {})[process.id, key] = Part(process, record)


def run_key(process: Process, record: RunRecord) -> RunKey:
    return record.id, None if record.shared else process.id
