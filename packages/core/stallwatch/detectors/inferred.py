"""Deadlocks that nobody declared, read from the stacks of steps that have gone quiet.

The program runs on while its stacks are read, so one look can show a cycle that never was. A knot
counts only if a second look finds every member on the same spot, with no CPU time used.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import inf
from typing import Any, NamedTuple

from stallwatch.detectors.deadlock import knot_finding
from stallwatch.detectors.scene import Finding, Scene
from stallwatch.detectors.stall import excuse_if_at_terminal
from stallwatch.engine.hooks import hookimpl
from stallwatch.model.incident import Culprit, plain
from stallwatch.stacks.tasks import waits_on_nobody
from stallwatch.tracking import graph
from stallwatch.tracking.runs import Run
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import Named, path_of, run_of
from stallwatch.tracking.waits import Wait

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

    @hookimpl
    def stallwatch_detect(self, scene: Scene) -> Iterator[Finding]:
        for key, suspicion in list(self._suspects.items()):
            if scene.now > suspicion.since + 10 * CONFIRM:
                del self._suspects[key]
        quiet = [step for run in scene.runs for step in _due_for_reading(scene, run)]
        if quiet:
            yield from self._knots(scene, quiet)
        for run in scene.runs:
            if run.idle:
                yield from self._stranded(scene, run)

    def _confirmed(self, key: object, spots: object, now: float) -> bool:
        suspicion = self._suspects.get(key)
        if suspicion is None or suspicion.spots != spots:
            self._suspects[key] = Suspicion(spots, now)
        elif now >= suspicion.since + CONFIRM:
            del self._suspects[key]
            return True
        return False

    def _knots(self, scene: Scene, quiet: list[Step]) -> Iterator[Finding]:
        stacks = scene.stacks
        needs = graph.explore(quiet, lambda node: _needs(scene, node))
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
                    step.probed = -inf
                    step.run.look_by(scene.now + CONFIRM)
                continue
            knot.sort(key=lambda node: getattr(step_of(node), "started", inf))

            def over(steps: list[Step] = steps, now: float = scene.now) -> bool:
                return any(step.closed or step.alive > now for step in steps)

            yield knot_finding(scene, needs, knot, step_of, over, waiting)

    def _stranded(self, scene: Scene, run: Run) -> Iterator[Finding]:
        """A framework owes a result, and its adapter can tell that nothing will ever bring it."""
        children = scene.tree(run).children
        for step, is_idle in list(run.idle.items()):
            if step.case or step.order or step.closed or step.parked or step in children:
                continue
            run.look_by(scene.now + max(CONFIRM, _pause(scene, step)))
            if not is_idle():
                self._suspects.pop(step, None)
            elif not self._confirmed(step, run.completed, scene.now):
                run.look_by(scene.now + CONFIRM)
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
    return max(backoff, PAUSE_PER_RUN * len(scene.watchdog.runs))


def _due_for_reading(scene: Scene, run: Run) -> Iterator[Step]:
    tree = scene.tree(run)
    for step in tree.leaves:
        # A cycle with an undeclared wait in it is found from the step that has that wait.
        if step.case or step.order or step.parked or step.pauses or step in tree.waits:
            continue
        # `probed` is the time of the next reading; one from before the last sign of life is void.
        first = step.alive + QUIET
        due = first if step.probed_for != step.alive or step.probed == -inf else step.probed
        if scene.now < due:
            run.look_by(due)
            continue
        step.probed_for = step.alive
        step.probed = scene.now + max(_pause(scene, step), PAUSE_PER_RUN * len(tree.leaves))
        if _may_be_deadlocked(step):
            if excuse_if_at_terminal(scene, step):
                step.probed = scene.now + QUIET
            else:
                yield step
        run.look_by(step.probed)


def _may_be_deadlocked(step: Step) -> bool:
    io, task = step.io, step.task
    return not (io and io.in_flight) and not (task and waits_on_nobody(task))


def _needs(scene: Scene, node: Any) -> list[Collection[Any]]:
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
    if not block.on and scene.any_declared and (step := stacks.step_of(node)):
        clauses += [(wait,) for wait in scene.tree(step.run).waits.get(step, ())]
    return clauses
