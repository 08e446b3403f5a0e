"""Rebuilds a run from the records of all its processes, as steps and waits that detectors can read.

A step or wait stays the same object for as long as it is open, which is how a case follows it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from math import inf, isclose
from typing import NamedTuple, cast

from stallwatch.detectors.scene import Finding
from stallwatch.engine.engine import Engine
from stallwatch.store.records import Card, RunRecord, StepRecord
from stallwatch.tracking.steps import Run, Step, Wait


@dataclass
class Source:
    """A process, as another one knows it."""

    id: str
    card: Card
    age: float  # of its lease, by the store's clock
    offset: float  # added to one of its times, gives that time on the reader's clock


class Part(NamedTuple):
    source: Source
    record: RunRecord


class Place(NamedTuple):
    """Where a remote step or wait really is."""

    process: str
    key: str
    id: int


class RemoteStep(Step):
    __slots__ = ("detached", "record")
    record: StepRecord


class RemoteRun(Run):
    __slots__ = ("copy",)
    copy: RunCopy

    @property
    def ending(self) -> str:
        return "The run has ended."  # a store doesn't say how


def copy_of(step: Step) -> RunCopy:
    return cast(RemoteRun, step.run).copy


def record_of(step: Step) -> StepRecord:
    return cast(RemoteStep, step).record


class RunCopy:
    def __init__(self, engine: Engine, first: RunRecord) -> None:
        self.run = RemoteRun(engine, first.name, first.id)
        self.run.copy = self
        self.parts: Mapping[tuple[str, str], Part] = {}
        self.places: dict[Step | Wait, Place] = {}

    def show(self, parts: Mapping[tuple[str, str], Part]) -> None:
        """Make the run look like these parts, which are keyed by process and key."""
        run, old = self.run, {place: thing for thing, place in self.places.items()}
        self.parts, self.places = parts, {}
        run.steps, run.waits = {run: None}, {}
        run.started, run.alive, run.moved, run.completed = inf, -inf, -inf, 0
        run.history.clear()
        run.ids = {key: id for part in parts.values() for key, id in part.record.ids.items()}
        for (process, key), (source, record) in sorted(parts.items(), key=_by_last_step):
            steps: dict[int | None, Step] = {}
            for told in record.steps:
                place = Place(process, key, told.id)
                if told.parent is None:
                    run.started = min(run.started, told.started + source.offset)
                    run.alive = max(run.alive, told.alive + source.offset)
                    steps[told.id] = run
                else:
                    steps[told.id] = self._step(old.get(place), place, told, steps, source.offset)
                self._waits(old, place, steps[told.id], told, source.offset)
            run.moved = max(run.moved, record.moved + source.offset)
            run.completed += record.completed
            if record.last_step is not None:
                at = record.last_step_at + source.offset
                run.history.append((record.last_step, None, at, at, False, None))
        for thing in old.values():
            if isinstance(thing, Step) and thing not in self.places:
                thing.closed = True
        run.closed = not parts

    def sources(self, steps: Iterable[Step]) -> dict[str, Source]:
        """The processes that these steps are in. The run itself is in all of them."""
        keys: set[tuple[str, str]] = set()
        for step in steps:
            keys.update([self.places[step][:2]] if step in self.places else self.parts)
        return {key[0]: self.parts[key].source for key in sorted(keys)}

    def identity(self, finding: Finding, now: float) -> str:
        """The same in every process that finds the same trouble, and new each time it recurs."""
        steps = set(finding.steps)
        facts: Sequence[object]
        if finding.kind == "deadlock":
            facts = sorted(self.places[wait] for wait in self.run.waits if wait.step in steps)
        else:
            inner = sorted((self.places[s], record_of(s).alive) for s in steps if s in self.places)
            moved = [(key, self.parts[key].record.moved) for key in sorted(self.parts)]
            # Where the whole run has stalled, its steps may still show signs of life.
            whole_run = not inner or isclose(finding.quiet_for, now - self.run.moved)
            facts = [*(place for place, _ in inner), *moved] if whole_run else inner
        return fingerprint(finding.kind, self.run.id, *facts)

    def _step(
        self,
        known: Step | Wait | None,
        place: Place,
        told: StepRecord,
        steps: dict[int | None, Step],
        offset: float,
    ) -> Step:
        parent = steps[told.parent]
        step = known if isinstance(known, RemoteStep) else RemoteStep(told.name, parent, told.kind)
        # The offset jitters from one reading to the next, which must not pass for a sign of life.
        if step is not known or step.record.alive != told.alive:
            step.started, step.alive = told.started + offset, told.alive + offset
        step.name, step.agent, step.parent, step.record = told.name, told.agent, parent, told
        step.detached = told.detached
        step.excused = -inf if told.excused is None else told.excused + offset
        step.parked, step.pauses = told.parked, told.paused
        self.places[step] = place
        self.run.steps[step] = None
        return step

    def _waits(
        self,
        old: Mapping[Place, Step | Wait],
        at: Place,
        step: Step,
        told: StepRecord,
        offset: float,
    ) -> None:
        for each in told.waits:
            place = at._replace(id=each.id)
            if not isinstance(wait := old.get(place), Wait):
                wait = Wait(step, each.names, each.any, each.timed)
                wait.since = each.since + offset
            self.places[wait] = place
            self.run.waits[wait] = None


def _by_last_step(item: tuple[object, Part]) -> float:
    return item[1].record.last_step_at + item[1].source.offset


def fingerprint(*facts: object) -> str:
    return sha256(repr(facts).encode()).hexdigest()[:12]


class Suspicion:
    """Keeps snapshots of different ages from making trouble that never was.

    A process takes its next snapshot only after it has sent the last one. So by its second write
    from now, what it says is newer than all that has been read so far. Trouble that every
    process in it still shows then did exist at one moment. So the first cards must have been read
    after the records that show the trouble, and the last ones before.
    """

    def __init__(self, cards: Mapping[str, Card], now: float) -> None:
        self.since = self.last_seen = now
        self.borne_out = False
        self._beats = {id: card.beat for id, card in cards.items()}

    def confirmed(self, sources: Mapping[str, Source]) -> bool:
        beats = self._beats
        return all(
            s.card.beat >= beats.setdefault(id, s.card.beat) + 2 for id, s in sources.items()
        )
