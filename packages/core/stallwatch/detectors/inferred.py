"""Deadlocks that nobody declared, read from the stacks of steps that have gone quiet.

The program runs on while its stacks are read, so one look can show a cycle that never was. A knot
counts only if a second look finds every member on the same spot, with no CPU time used.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stallwatch.detectors.deadlock import knot_finding
from stallwatch.detectors.scene import Excuse, Finding, LookAgain, Scene, Verdict
from stallwatch.detectors.stall import RECHECK, is_at_terminal
from stallwatch.model.fields import Culprit
from stallwatch.model.names import plain
from stallwatch.stacks.tasks import waits_on_nobody
from stallwatch.tracking import graph
from stallwatch.tracking.steps import Run, Step, Wait
from stallwatch.tracking.tree import Named, path_of, run_of

QUIET = 0.5
CONFIRM = 0.3
LONGEST_PAUSE = 30.0
PAUSE_PER_RUN = 0.003  # so that all runs together are read some 300 times a second at most


class Suspicion(NamedTuple):
    spots: object
    since: float


class InferredDeadlocks:
    def __init__(self) -> None:
        self._suspects: dict[object, Suspicion] = {}
        # When each quiet step is read next. A new sign of life makes a new key.
        self._readings: WeakKeyDictionary[Run, dict[tuple[int, float], float]] = WeakKeyDictionary()

    def detect(self, scene: Scene) -> Iterator[Verdict]:
        for key, suspicion in list(self._suspects.items()):
            if scene.now > suspicion.since + 10 * CONFIRM:
                del self._suspects[key]
        quiet: list[Step] = []
        for run in scene.runs:
            yield from self._choose(scene, run, quiet)
        if quiet:
            yield from self._knots(scene, quiet)
        for run in scene.runs:
            if run.blocked_in:
                yield from self._stranded(scene, run)

    def _choose(self, scene: Scene, run: Run, quiet: list[Step]) -> Iterator[Verdict]:
        """Add to `quiet` the steps of a run that are due for a reading."""
        tree, before, readings = scene.tree(run), self._readings.pop(run, {}), {}
        for step in tree.leaves:
            # A cycle with an undeclared wait in it is found from the step that has that wait.
            if step.case or step.order or step.parked or step.pauses or step in tree.waits:
                continue
            key = id(step), step.alive
            if (due := before.get(key, step.alive + QUIET)) <= scene.now:
                due = scene.now + max(_pause(scene, step), PAUSE_PER_RUN * len(tree.leaves))
                if _may_be_deadlocked(step):
                    if is_at_terminal(scene, step):
                        due = scene.now + QUIET
                        yield Excuse(step, RECHECK)
                    else:
                        quiet.append(step)
            readings[key] = due
        if readings:
            self._readings[run] = readings
            yield LookAgain(run, min(readings.values()))

    def _confirmed(self, key: object, spots: object, now: float) -> bool:
        suspicion = self._suspects.get(key)
        if suspicion is None or suspicion.spots != spots:
            self._suspects[key] = Suspicion(spots, now)
        elif now >= suspicion.since + CONFIRM:
            del self._suspects[key]
            return True
        return False

    def _knots(self, scene: Scene, quiet: list[Step]) -> Iterator[Verdict]:
        stacks = scene.stacks
        declared = any(run.waits for run in list(scene.open_runs))
        needs = graph.explore(quiet, lambda node: _needs(scene, node, declared))
        edges = graph.stuck(needs)
        if edges and (timed := [node for node in edges if stacks.is_timed(node)]):
            needs |= {node: [] for node in timed}
            edges = graph.stuck(needs)

        def step_of(node: Any) -> Step | None:
            if isinstance(node, Step | Named):
                return None
            return node.step if isinstance(node, Wait) else stacks.step_of(node)

        waiters: dict[Any, list[Any]] = {}
        for node, awaited in edges.items():
            for each in awaited:
                waiters.setdefault(each, []).append(node)
        for knot in graph.roots(edges):
            actors = [node for node in knot if not isinstance(node, Step | Wait | Named)]
            behind = graph.explore(knot, lambda node: [waiters.get(node, ())])
            waiting = [step for step in quiet if step in behind]
            steps = [step for node in knot if (step := step_of(node))] or waiting
            if all(step.case for step in steps) or not any(stacks.block_of(a).on for a in actors):
                continue  # known, or made of declared waits alone
            spots = {actor: stacks.look(actor).spot for actor in actors}
            if not self._confirmed(frozenset(knot), spots, scene.now):
                for step in waiting:
                    self._readings.get(step.run, {}).pop((id(step), step.alive), None)
                    yield LookAgain(step.run, scene.now + CONFIRM, firm=True)
                continue
            knot.sort(key=lambda node: getattr(step_of(node), "started", inf))

            def over(steps: list[Step] = steps, now: float = scene.now) -> bool:
                return any(step.closed or step.alive > now for step in steps)

            yield knot_finding(scene, needs, knot, step_of, over, waiting)

    def _stranded(self, scene: Scene, run: Run) -> Iterator[Verdict]:
        """A framework owes a result, and its adapter can tell that nothing will ever bring it."""
        children = scene.tree(run).children
        for call, step in list(run.blocked_in.items()):
            if step.case or step.order or step.closed or step.parked or step in children:
                continue
            if (idle := call.is_idle()) is None:
                continue
            yield LookAgain(run, scene.now + max(CONFIRM, _pause(scene, step)))
            if not idle:
                self._suspects.pop(step, None)
            elif not self._confirmed(step, run.completed, scene.now):
                yield LookAgain(run, scene.now + CONFIRM, firm=True)
            else:
                yield _stranded_finding(scene, step)


def _stranded_finding(scene: Scene, step: Step) -> Finding:
    now, run = scene.now, step.run
    detail = "waits for a result, but nothing is queued or running that could bring it"
    if failed := [name for name, _, _, _, failed, _ in list(run.history)[-1:] if failed]:
        detail += f"; the last step, {plain(failed[0])}, failed without a reply"
    return Finding(
        kind="deadlock",
        run=run,
        summary=f'Deadlock: in "{plain(run.name)}" everybody waits, and nothing is left to run',
        steps=[step],
        culprits=[Culprit(path_of(step), "nothing", detail=detail, quiet_for=now - step.alive)],
        quiet_for=now - step.alive,
        advice="look for a dropped message, or a CancelledError that escaped the last step",
        over=lambda: step.closed or step.alive > now,
        remedy="run",
    )


def _pause(scene: Scene, step: Step) -> float:
    """Readings get rarer the longer a step is quiet, and the more runs there are."""
    backoff = min(max(QUIET, (scene.now - step.alive) / 2), LONGEST_PAUSE)
    return max(backoff, PAUSE_PER_RUN * len(scene.open_runs))


def _may_be_deadlocked(step: Step) -> bool:
    io, task = step.io, step.task
    return not (io and io.in_flight) and not (task and waits_on_nobody(task))


def _needs(scene: Scene, node: Any, any_declared: bool) -> list[Collection[Any]]:
    """The declared wait graph, with threads, tasks and futures added to it."""
    stacks = scene.stacks
    if isinstance(node, Step | Wait | Named):
        clauses: list[Collection[Any]] = list(scene.tree(run_of(node)).needs(node))
        if isinstance(node, Step) and not node.parked and (actor := node.task or node.thread):
            clauses.append((actor,))
        return clauses
    block = stacks.block_of(node)
    if block.timed:
        return []
    clauses = [block.on] if block.any and block.on else [(actor,) for actor in block.on]
    if not block.on and any_declared and (step := stacks.step_of(node)):
        clauses += [(wait,) for wait in scene.tree(step.run).waits.get(step, ())]
    return clauses
