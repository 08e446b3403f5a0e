"""Deadlocks that nobody declared, read from the stacks of steps that have gone quiet.

A deadlock is reported only if it is proved; anything less is left to the stall timer. So whatever
can't be read, or isn't read for lack of time, counts as able to go on. And as the program runs on
while it is read, one reading can show a cycle that never was: a group counts only if a second
reading finds every member in the same position, with no CPU time used.

Most quiet steps are healthy, so readings are paced by what they cost.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from math import inf
from time import thread_time
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stallwatch.detectors.deadlock import cycle_finding
from stallwatch.detectors.scene import Excuse, LookAgain, Scene, Verdict
from stallwatch.detectors.stall import RECHECK, is_at_terminal
from stallwatch.stacks.snapshot import Snapshot, actor_of
from stallwatch.stacks.tasks import waits_on_nobody
from stallwatch.tracking import graph
from stallwatch.tracking.steps import Run, Step, Wait
from stallwatch.tracking.tree import Named, run_of

QUIET = 0.5
CONFIRM = 0.3
LONGEST_PAUSE = 30.0
PAUSE_PER_RUN = 0.003  # so that all runs together are read some 300 times a second at most
LONGEST_READING = 0.1  # seconds of CPU time
SHORTEST_TURN = 0.01  # so that the work which all readings of a look share is not the whole of it
CHEAP_READING = 0.01  # a first one also has bytecode to read
SHARE_FOR_ONE = 0.005  # of a core, for a step whose readings cost more; the rest is for the others

Key = tuple[int, float]  # a step's id and its last sign of life
Needs = dict[Any, graph.Clauses[Any]]


class Suspicion(NamedTuple):
    positions: object
    since: float
    reader: Key | None  # the step that is read again to confirm it, whatever that costs


class InferredDeadlocks:
    def __init__(self) -> None:
        self._suspects: dict[object, Suspicion] = {}
        # When each quiet step is read next. A new sign of life makes a new key.
        self._readings: WeakKeyDictionary[Run, dict[Key, float]] = WeakKeyDictionary()

    def detect(self, scene: Scene) -> Iterator[Verdict]:
        for key, suspicion in list(self._suspects.items()):
            if scene.now > suspicion.since + 2 * LONGEST_PAUSE:
                del self._suspects[key]
        needs: Needs = {}
        # No reading is begun after this. One that has begun goes on, or none might ever end.
        until = thread_time() + (max(scene.allowance, SHORTEST_TURN) if scene.allowance > 0 else 0)
        for run in scene.runs:
            yield from self._read(scene, run, needs, until)
        _allow_a_reading(scene)
        if needs:
            yield from self._deadlocks(scene, needs)

    def _read(self, scene: Scene, run: Run, needs: Needs, until: float) -> Iterator[Verdict]:
        """Add to `needs` all that is waited for by the run's steps that are due for a reading."""
        tree, before, readings = scene.tree(run), self._readings.pop(run, {}), {}
        stacks, urgent = scene.brief_stacks, {each.reader for each in self._suspects.values()}
        for step in tree.leaves:
            # A cycle with an undeclared wait in it is found from the step that has that wait.
            if step.reported or step.stopping or step.parked or step.pauses or step in tree.waits:
                continue
            key = _key(step)
            due = before.get(key, step.alive + QUIET)
            if due > scene.now and key in urgent:
                yield LookAgain(run, due, firm=True)
            elif due <= scene.now and (key in urgent or thread_time() < until):
                began, pause = thread_time(), PAUSE_PER_RUN * len(tree.leaves)
                _allow_a_reading(scene)
                if _may_be_deadlocked(step):
                    if is_at_terminal(step, stacks):
                        readings[key] = scene.now + QUIET
                        yield Excuse(step, RECHECK)
                        continue
                    found = graph.explore([step], lambda n: () if n in needs else _needs(scene, n))
                    needs.update((n, clauses) for n, clauses in found.items() if n not in needs)
                if scene.allowance < inf:
                    pause = max(pause, (thread_time() - began - CHEAP_READING) / SHARE_FOR_ONE)
                due = scene.now + max(pause, _pause(scene, step))
            readings[key] = due
        if readings:
            self._readings[run] = readings
            yield LookAgain(run, min(readings.values()))

    def _suspect(
        self, group: object, positions: object, waiting: list[Step], now: float
    ) -> Iterator[Verdict]:
        """Any one step leads to the group. If that has moved, it gets no second early reading."""
        readers = (step for step in waiting if _key(step) in self._readings.get(step.run, ()))
        step = None if group in self._suspects else next(readers, None)
        self._suspects[group] = Suspicion(positions, now, _key(step) if step else None)
        if step is not None:
            self._readings[step.run][_key(step)] = now + CONFIRM
            yield LookAgain(step.run, now + CONFIRM, firm=True)

    def _deadlocks(self, scene: Scene, needs: Needs) -> Iterator[Verdict]:
        stacks = scene.brief_stacks
        edges = graph.stuck(needs)
        if edges and (timed := [node for node in edges if stacks.is_timed(node)]):
            needs |= {node: [] for node in timed}
            edges = graph.stuck(needs)
        step_of = partial(_step_of, stacks)
        waiters: dict[Any, list[Any]] = {}
        for node, awaited in edges.items():
            for each in awaited:
                waiters.setdefault(each, []).append(node)
        for group in graph.roots(edges):
            actors = [node for node in group if not isinstance(node, Step | Wait | Named)]
            behind = graph.explore(group, lambda node: [waiters.get(node, ())])
            waiting = [node for node in behind if isinstance(node, Step)]
            steps = [step for node in group if (step := step_of(node))] or waiting
            if all(step.reported for step in steps) or not any(
                stacks.block_of(a).on for a in actors
            ):
                continue  # known, or made of declared waits alone
            # By id, so that a suspicion keeps no task or future alive.
            positions = {_id(actor): stacks.look(actor).position for actor in actors}
            suspicion = self._suspects.get(key := frozenset(positions))
            if suspicion is None or suspicion.positions != positions:
                yield from self._suspect(key, positions, waiting, scene.now)
            elif scene.now >= suspicion.since + CONFIRM:
                del self._suspects[key]
                group.sort(key=lambda node: getattr(step_of(node), "started", inf))
                over = partial(_any_has_moved, steps, scene.now)
                yield cycle_finding(scene, needs, group, step_of, over, waiting)


def _allow_a_reading(scene: Scene) -> None:
    scene.brief_stacks.allow(inf if scene.allowance == inf else LONGEST_READING)


def _key(step: Step) -> Key:
    return id(step), step.alive


def _id(actor: object) -> object:
    return actor if type(actor) is int else id(actor)


def _any_has_moved(steps: list[Step], since: float) -> bool:
    return any(step.closed or step.alive > since for step in steps)


def _step_of(stacks: Snapshot, node: Any) -> Step | None:
    if isinstance(node, Step | Named):
        return None
    return node.step if isinstance(node, Wait) else stacks.step_of(node)


def _pause(scene: Scene, step: Step) -> float:
    """Readings get rarer the longer a step is quiet, and the more runs there are."""
    backoff = min(max(QUIET, (scene.now - step.alive) / 2), LONGEST_PAUSE)
    return max(backoff, PAUSE_PER_RUN * len(scene.open_runs))


def _may_be_deadlocked(step: Step) -> bool:
    io, task = step.io, step.task
    return not (io and io.in_flight) and not (task and waits_on_nobody(task))


def _needs(scene: Scene, node: Any) -> list[Collection[Any]]:
    """The declared wait graph, with threads, tasks and futures added to it."""
    stacks = scene.brief_stacks
    if isinstance(node, Step | Wait | Named):
        clauses: list[Collection[Any]] = list(scene.tree(run_of(node)).needs(node))
        if isinstance(node, Step) and not node.parked and (actor := actor_of(node)):
            clauses.append((actor,))
        return clauses
    block = stacks.block_of(node)
    if block.timed:
        return []
    clauses = [block.on] if block.any and block.on else [(actor,) for actor in block.on]
    if not block.on and stacks.has_declared_waits and (step := stacks.step_of(node)):
        clauses += [(wait,) for wait in scene.tree(step.run).waits.get(step, ())]
    return clauses
