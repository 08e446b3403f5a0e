"""Steps in several processes that wait on each other, as one of those processes sees them.

None of them is blamed locally, and a deadlock is a monitor's to report. A process steps in when
its policy says to recover, since only it can stop its steps, and when nobody has reported the
trouble by the time a stall would be.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from stallwatch.detectors import deadlock, stall
from stallwatch.detectors.scene import Finding, Scene
from stallwatch.engine.engine import Engine
from stallwatch.store.local_records import Entry, LocalRecords
from stallwatch.store.member import Member
from stallwatch.store.peers import OtherParts, Peers
from stallwatch.store.remote_runs import Part, RunCopy, Source, Suspicion, record_of
from stallwatch.tracking.steps import Step, Wait

CHECK_EVERY = 0.2
SHARE_OF_CPU = 0.02  # past it, checks get rarer
MONITOR_FIRST = 3.0  # a monitor gets the time that it needs, however short the limit


class SharedDeadlocks:
    def __init__(self, member: Member, peers: Peers, local: LocalRecords) -> None:
        self._member, self._peers, self._local = member, peers, local
        self._suspicions: dict[str, Suspicion | None] = {}  # None once it has been dealt with
        self._found: deque[Finding] = deque()
        self._next = 0.0

    def take(self) -> Iterator[Finding]:
        """On the watchdog thread."""
        while self._found:
            if not (finding := self._found.popleft()).over():
                yield finding

    def check(self, engine: Engine) -> None:
        now, settings, began = engine.clock(), engine.settings, time.thread_time()
        if now < self._next:
            return
        limit = max(min(settings.stall_after, settings.silent_after), MONITOR_FIRST)
        ripe = now - (CHECK_EVERY if settings.on_stall.recovers else limit)
        suspicions: dict[str, Suspicion | None] = {}
        for id, elsewhere in self._peers.other_parts.items():
            entries = list(self._local.groups[id].values()) if elsewhere.waiting else []
            waits = (wait for entry in entries for wait in list(entry.run.waits))
            if any(min(wait.since, wait.step.run.moved) <= ripe for wait in waits):
                copy = self._copy(engine, elsewhere, entries)
                for finding in _rings(Scene(now, settings, engine.runs, runs=[copy.run])):
                    key, overdue = copy.identity(finding, now), finding.quiet_for >= limit
                    suspicions[key] = self._judge(key, finding, copy, entries, overdue)
                    if suspicions[key] is not None:
                        self._peers.unread.add(id)  # for their beats
        self._suspicions = suspicions
        self._next = now + max(CHECK_EVERY, (time.thread_time() - began) / SHARE_OF_CPU)

    def _copy(self, engine: Engine, elsewhere: OtherParts, entries: list[Entry]) -> RunCopy:
        me = Source(self._member.id, self._member.card, 0.0, 0.0)
        mine = {(me.id, entry.key): Part(me, entry.record()) for entry in entries}
        copy = RunCopy(engine, next(iter(mine.values())).record)
        copy.show({**elsewhere.parts, **mine})
        return copy

    def _judge(
        self, key: str, finding: Finding, copy: RunCopy, entries: list[Entry], overdue: bool
    ) -> Suspicion | None:
        member, sources = self._member, copy.sources(finding.steps)
        if sources.pop(member.id, None) is None or not sources:
            return None
        suspicion = self._suspicions.get(
            key, Suspicion({id: s.card for id, s in sources.items()}, 0.0)
        )
        if suspicion is None:
            return None
        if not suspicion.borne_out:  # peers' cards are read after their records, so look once more
            suspicion.borne_out = suspicion.confirmed(sources)
            return suspicion
        local = self._localised(finding, copy, entries)
        if local.run is None:
            return suspicion
        policies = local.run.host.settings.on_stall
        recovering = any(policies.of(step, local.kind) for step in local.victims or local.steps)
        if recovering and (local.victims or not finding.victims or overdue):
            wanted = f"{key}:recover"
        elif overdue:
            wanted = f"{key}:open"
        else:
            return suspicion
        if member.store.claim([wanted], member.id):
            member.store.claim([f"{key}:open", f"{key}:resolved"], member.id)
            self._found.append(local)
            local.run.look_soon(local.run.clock())
        return None

    def _localised(self, finding: Finding, copy: RunCopy, entries: list[Entry]) -> Finding:
        """The finding with this process's own steps in place of their copies."""
        me = self._member.id
        real = {(me, e.key, id): thing for e in entries for thing, id in e.ids.items()}
        own = {image: real[place] for image, place in copy.places.items() if place in real}
        steps = [s for each in finding.steps if isinstance(s := own.get(each), Step)]
        waits = [w for w in own.values() if isinstance(w, Wait) and w.step in steps]
        found = copy.run.clock()

        def over() -> bool:
            if finding.kind == "deadlock":
                return any(wait not in wait.step.run.waits for wait in waits)
            return all(step.closed or min(step.alive, step.run.moved) > found for step in steps)

        return replace(
            finding,
            run=steps[0].run if steps else None,
            steps=steps,
            victims=[s for each in finding.victims if isinstance(s := own.get(each), Step)],
            over=over,
        )


def _rings(scene: Scene) -> list[Finding]:
    """Deadlocks, or else stalls of steps that wait on each other, with timeouts say."""
    if deadlocks := [each for each in deadlock.detect(scene) if isinstance(each, Finding)]:
        return deadlocks
    return [
        finding
        for finding in stall.detect(scene)
        if isinstance(finding, Finding)
        and all(_waits_for_another(step, scene) for step in finding.steps)
    ]


def _waits_for_another(step: Step, scene: Scene) -> bool:
    tree = scene.tree(step.run)
    waits = () if step is step.run or record_of(step).reported else tree.waits.get(step, ())
    return any(tree.awaited(wait) for wait in waits)
