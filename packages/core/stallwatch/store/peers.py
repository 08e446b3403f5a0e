"""Lets a shared run know what its other processes do, so that it is not blamed for waiting."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from math import inf

from stallwatch.store.base import LEASE, Group, Progress, Store
from stallwatch.store.local_records import LocalRecords
from stallwatch.store.records import Card, Reader, RunRecord, storable
from stallwatch.store.remote_runs import Part, Source
from stallwatch.tracking.steps import Run

REREAD = 2.0  # no news comes of a process that dies
JITTER = 0.05  # two readings of one time differ by about the store's latency


class OtherParts:
    """The parts of one run that are open in other live processes."""

    def __init__(self, parts: dict[tuple[str, str], Part], now: float) -> None:
        self.parts, self.read_at = parts, now
        steps = [step for _, record in parts.values() for step in record.steps[1:]]
        self.names = frozenset(name for s in steps for name in (s.name, s.agent) if name)
        self.waiting = any(step.waits for part in parts.values() for step in part.record.steps)
        self.excused = max(_excuses(parts.values()), default=-inf)


def _excuses(parts: Iterable[Part]) -> Iterator[float]:
    """Until when each step is meant to be quiet. That holds off the whole run's limit."""
    for source, record in parts:
        for step in record.steps:
            if step.paused and (not step.parked or len(record.steps) == 1):
                yield inf
            if step.excused is not None:
                yield step.excused + source.offset
            if step.budget is not None and not step.reported:
                yield max(step.started, step.alive) + step.budget + source.offset


class Peers:
    def __init__(self, store: Store, me: str, local: LocalRecords) -> None:
        self._store, self._me, self._local = store, me, local
        self._reader = Reader()
        self._stamps: dict[str, float] = {}
        self.unread: set[str] = set()
        self.other_parts: dict[str, OtherParts] = {}

    def runs(self) -> Iterator[Run]:
        """The runs here that another process has open too."""
        for group in self.other_parts:
            yield from self._local.groups.get(group, ())

    def read(self, news: Collection[str], now: float) -> None:
        mine = self._local.groups
        self.other_parts = {id: each for id, each in self.other_parts.items() if id in mine}
        self._stamps = {id: stamp for id, stamp in self._stamps.items() if id in mine}
        self.unread.update(news)
        self.unread.update(id for id, c in self.other_parts.items() if now > c.read_at + REREAD)
        if ids := [id for id in self.unread if id in mine]:
            groups = self._store.groups(ids)
            others = {process for group in groups.values() for process, _, _ in group.records}
            sources = self.sources(others - {self._me}, now)
            for id, group in groups.items():
                progressed = self._progressed(id, group.progress, now)
                elsewhere = self.other_parts[id] = OtherParts(self._parts(group, sources), now)
                self._meet(id, elsewhere, progressed, now)
                if all(process == self._me for process, _, _ in group.records):
                    del self.other_parts[id]  # one that has only lapsed may yet come back
        self.unread.clear()
        for id, elsewhere in self.other_parts.items():
            if elsewhere.excused > now:
                self._hold(id, now)

    def do_without(self, down_for: float, now: float) -> None:
        """While the store is down, the others count as working for as long as a lease lasts."""
        for id in [id for id, elsewhere in self.other_parts.items() if elsewhere.parts]:
            if down_for < LEASE:
                self._hold(id, now)
            else:
                self.other_parts[id] = OtherParts({}, now)
                self._meet(id, self.other_parts[id], -inf, now)

    def sources(self, processes: Collection[str], now: float) -> dict[str, Source]:
        """Those of the processes that hold their lease."""
        leases = self._store.leases(processes) if processes else {}
        return {
            id: Source(id, card, lease.age, now - lease.age - card.clock)
            for id, lease in leases.items()
            if lease.age < LEASE and (card := self._reader.read(lease.card, Card))
        }

    def _progressed(self, id: str, progress: Progress | None, now: float) -> float:
        """When there was progress that has not been counted yet."""
        if progress is None or self._stamps.get(id) == progress.stamp:
            return -inf
        self._stamps[id] = progress.stamp
        return now - max(progress.age, 0.0)

    def _parts(self, group: Group, sources: dict[str, Source]) -> dict[tuple[str, str], Part]:
        return {
            (process, key): Part(sources[process], record)
            for process, key, body in group.records
            if process in sources and (record := self._reader.read(body, RunRecord))
        }

    def _meet(self, id: str, elsewhere: OtherParts, progressed: float, now: float) -> None:
        for run in self._local.groups.get(id, ()):
            # A name is stored in a bounded form, and waited on as it was given.
            awaited = {name: storable(name) for wait in list(run.waits) for name in wait.names}
            names = elsewhere.names | {name for name in awaited if awaited[name] in elsewhere.names}
            if progressed > run.moved + JITTER:
                run.moved = run.alive = progressed
                # The step that is waited on may have come and gone between two readings.
                local = {name for step in list(run.steps) for name in (step.name, step.agent)}
                _answer(run, awaited.keys() - local, progressed)
            if names != run.elsewhere:
                _answer(run, awaited.keys() & (run.elsewhere - names), now)
                run.alive = max(run.alive, now)
                run.elsewhere = names
                run.look_by(now)

    def _hold(self, id: str, now: float) -> None:
        for run in self._local.groups.get(id, ()):
            run.moved = run.alive = now


def _answer(run: Run, names: Iterable[str], when: float) -> None:
    for name in names:
        run.awaited[name] = max(when, run.awaited.get(name, -inf))
