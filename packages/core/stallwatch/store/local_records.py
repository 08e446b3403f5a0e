"""Keeps the record of each open run, and finds those that have changed without reading them all.

A run is read when it is new, when the watchdog has looked at it, when other processes depend on
it, and otherwise in its turn.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable
from math import inf

from stallwatch.model.guard import warn_once
from stallwatch.store.base import Change
from stallwatch.store.records import RunRecord, StepRecord, WaitRecord, encode, storable
from stallwatch.tracking.limits import allowances
from stallwatch.tracking.steps import Run, Step, Wait
from stallwatch.tracking.tree import label

MAX_RUNS = 50_000
MAX_STEPS = 10_000  # of one run
IN_TURN = 200  # runs that are read in each round for no other reason


class Entry:
    __slots__ = ("body", "group", "ids", "key", "last_id", "progressed", "run", "state")

    def __init__(self, run: Run, key: str) -> None:
        self.run, self.key = run, key
        self.group = storable(run.id) if run.shared else None
        self.body: bytes | None = None
        self.state: object = None
        self.ids: dict[Step | Wait, int] = {}
        self.last_id = 0
        self.progressed = -inf

    def refresh(self) -> bool:
        """Read the run again. False if nothing has changed."""
        run = self.run
        steps, waits = list(run.steps), list(run.waits)
        stamps = [(s, s.alive, s.pauses, s.parked, s.excused, s.reported, s.io) for s in steps]
        state = (run.moved, run.completed, waits, stamps)
        if state == self.state:
            return False
        self.state = state
        self.body = encode(self._record(steps, waits))
        return True

    def record(self) -> RunRecord:
        return self._record(list(self.run.steps), list(self.run.waits))

    def _record(self, steps: list[Step], waits: list[Wait]) -> RunRecord:
        run, before = self.run, self.ids
        ids: dict[Step | Wait, int] = {}

        def number(thing: Step | Wait) -> int:
            self.last_id += thing not in before
            ids[thing] = before.get(thing, self.last_id)
            return ids[thing]

        declared: dict[Step, list[WaitRecord]] = {}
        for wait in waits:
            names = tuple(map(storable, wait.names))
            record = WaitRecord(number(wait), names, wait.since, bool(wait.any), wait.timed)
            declared.setdefault(wait.step, []).append(record)
        inherited = run not in steps  # by a fork: the run itself is another process's
        steps = [run, *(step for step in steps if step is not run)]
        unlisted, records = max(len(steps) - MAX_STEPS, 0), []
        for step in steps[:MAX_STEPS]:
            parent = next((ids[each] for each in step.lineage() if each in ids), None)
            excused, budget = allowances(step, run.host.settings)
            own = step is not run or not inherited
            records.append(
                StepRecord(
                    number(step),
                    parent,
                    storable(step.name),
                    step.started,
                    step.alive,
                    agent=storable(step.agent) if step.agent else None,
                    kind=storable(step.kind),
                    waits=tuple(declared.get(step, ())),
                    parked=own and step.parked,
                    detached=step.detached,
                    paused=own and excused == inf,
                    excused=excused if abs(excused) < inf else None,
                    budget=budget,
                    reported=step.reported,
                )
            )
        self.ids = ids
        last = run.history[-1] if run.history else None
        return RunRecord(
            storable(run.id),
            tuple(records),
            run.moved,
            run.shared,
            run.completed,
            label(last[0], last[1]) if last else None,
            last[3] if last else 0.0,
            unlisted,
            run.known_by(steps[:MAX_STEPS]),
        )


class LocalRecords:
    def __init__(self) -> None:
        self.entries: dict[Run, Entry] = {}
        self.groups: dict[str, dict[Run, Entry]] = {}
        self.progress: dict[str, float] = {}  # group -> its last progress here, until that is sent
        self.unlisted = 0
        self._keys = itertools.count(1)
        self._turns: deque[Run] = deque()

    def update(self, open_runs: set[Run], urgent: Iterable[Run]) -> dict[str, Change]:
        """The records that differ from those of the last call."""
        entries, changes = self.entries, {}
        for run in entries.keys() - open_runs:
            entry = self._drop(run)
            changes[entry.key] = Change(None, entry.group)
        new = list(itertools.islice(open_runs.difference(entries), MAX_RUNS - len(entries)))
        for run in new:
            entry = entries[run] = Entry(run, f"run-{next(self._keys)}")
            if entry.group is not None:
                self.groups.setdefault(entry.group, {})[run] = entry
        self.unlisted = len(open_runs) - len(entries)
        if self.unlisted:
            warn_once(f"more than {MAX_RUNS} runs are open; the store gets only so many")
        if not self._turns:
            self._turns.extend(entries)
        turn = [self._turns.popleft() for _ in range(min(IN_TURN, len(self._turns)))]
        for run in {*new, *urgent, *turn}:
            if (found := entries.get(run)) is not None and found.refresh():
                changes[found.key] = Change(found.body, found.group)
                if found.group is not None and run.progressed > found.progressed:
                    found.progressed = run.progressed
                    self.note_progress(found.group, run.progressed)
        return changes

    def everything(self) -> dict[str, Change]:
        return {entry.key: Change(entry.body, entry.group) for entry in self.entries.values()}

    def note_progress(self, group: str, when: float) -> None:
        if len(self.progress) < MAX_RUNS or group in self.progress:
            self.progress[group] = max(when, self.progress.get(group, -inf))

    def _drop(self, run: Run) -> Entry:
        entry = self.entries.pop(run)
        if entry.group is not None:
            del self.groups[entry.group][run]
            if not self.groups[entry.group]:
                del self.groups[entry.group]
        return entry
