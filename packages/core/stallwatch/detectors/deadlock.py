"""Deadlocks among declared waits, and how any deadlocked group becomes a finding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from graphlib import CycleError, TopologicalSorter
from math import inf
from typing import Any

from stallwatch.detectors.scene import Finding, LookAgain, Scene, Verdict
from stallwatch.model.names import plain
from stallwatch.tracking import graph
from stallwatch.tracking.steps import CONFIRM_AFTER, Run, Step, Wait
from stallwatch.tracking.tree import Named, Node, label

MAX_VICTIMS = 8
MAX_SHOWN = 12


def detect(scene: Scene) -> Iterator[Verdict]:
    for run in scene.runs:
        if waits := closing_a_ring(run):
            yield from _deadlocks(scene, run, waits)


def closing_a_ring(run: Run, since: float = -inf) -> list[Node]:
    """The waits that may have closed a ring, at a fraction of the graph's cost. Mostly none have.

    The last wait of a ring is on a name that is waiting already, by a step that is waited for.
    """
    waits = list(run.waits)
    if not waits or waits[-1].since < since:
        return []
    waiting: defaultdict[str, list[str]] = defaultdict(list)  # on these names
    awaited: set[str] = set()
    found: list[Node] = []
    for wait in waits:
        own = [name for each in wait.step.lineage() for name in (each.name, each.agent) if name]
        for name in own:
            waiting[name] += wait.names
        awaited.update(wait.names)
        closes = not (awaited.isdisjoint(own) or waiting.keys().isdisjoint(wait.names))
        if closes and wait.since >= since:
            found.append(wait)
    with suppress(CycleError):
        TopologicalSorter({name: waiting[name] for name in awaited if found}).prepare()
        return []  # they only join two chains
    return found


def _deadlocks(scene: Scene, run: Run, waits: list[Node]) -> Iterator[Verdict]:
    needs = graph.explore(waits, scene.tree(run).needs)
    stuck = graph.stuck(needs)
    young = {w for w in stuck if isinstance(w, Wait) and scene.now < w.since + CONFIRM_AFTER}
    if young:
        yield LookAgain(run, max(wait.since for wait in young) + CONFIRM_AFTER, firm=True)
        needs |= {wait: [] for wait in young}
        stuck = graph.stuck(needs)
    for group in graph.roots(stuck):
        standing = sorted((n for n in group if isinstance(n, Wait)), key=lambda wait: wait.since)
        if not all(wait.step.reported for wait in standing):
            yield cycle_finding(
                scene,
                needs,
                [*standing, *(node for node in group if not isinstance(node, Wait))],
                step_of=lambda node: node.step if isinstance(node, Wait) else None,
                over=partial(_any_has_ended, standing),
            )


def _any_has_ended(waits: list[Wait]) -> bool:
    return any(wait not in wait.step.run.waits for wait in waits)


def cycle_finding(
    scene: Scene,
    needs: Mapping[Any, graph.Clauses[Any]],
    group: Sequence[Hashable],
    step_of: Callable[[Any], Step | None],
    over: Callable[[], bool],
    bystanders: Sequence[Step] = (),
) -> Finding:
    """`group` starts with the longest waiter. `step_of` gives a waiting node's step."""
    members = set(group)
    inside = {n: [clause for clause in needs[n] if members.issuperset(clause)] for n in group}
    edges = {node: [member for clause in inside[node] for member in clause] for node in group}
    ring = graph.path(edges, group[0], {group[0]})[:-1]
    steps = list(dict.fromkeys(step for node in (*ring, *group) if (step := step_of(node))))
    steps = steps or list(bystanders)
    cycle = _names(ring, step_of) or [label(steps[0].name, steps[0].agent)]
    shown = (
        cycle
        if len(cycle) <= MAX_SHOWN
        else [*cycle[: MAX_SHOWN - 1], f"… {len(cycle) - MAX_SHOWN + 1} more"]
    )

    def frees_the_rest(victim: Step) -> bool:
        if len(ring) == len(group):
            return True
        return not graph.stuck({n: [] if step_of(n) is victim else inside[n] for n in group})

    # The one that was stopped before, if any; else a leaf that has done the least work.
    ranked = sorted(
        steps, key=lambda s: (not s.attempts, s in scene.tree(s.run).children, -s.started)
    )
    return Finding(
        kind="deadlock",
        run=steps[0].run,
        summary=f"Deadlock: {' → '.join([*shown, cycle[0]])}",
        steps=steps,
        cycle=cycle,
        waits=list(zip(cycle, [*cycle[1:], cycle[0]], strict=True)),
        quiet_for=scene.now - max(step.alive for step in steps),
        over=over,
        remedy="one",
        victims=[step for step in ranked[:MAX_VICTIMS] if frees_the_rest(step)],
    )


def _names(ring: list[Any], step_of: Callable[[Any], Step | None]) -> list[str]:
    """Each step under the name that it is waited for by, or else under its agent's."""
    members: dict[Step, str | None] = {}
    called = next((node.name for node in reversed(ring) if isinstance(node, Named)), None)
    for node in ring:
        if isinstance(node, Named):
            called = node.name
        elif step := step_of(node):
            members.setdefault(step, called if called and _goes_by(step, called) else None)
    names = [name or step.agent or step.name for step, name in members.items()]
    apart = [
        name for name, after in zip(names, names[1:] + names[:1], strict=True) if name != after
    ]
    return [plain(name) for name in apart or [step.name for step in members]]


def _goes_by(step: Step, name: str) -> bool:
    return any(name in (each.name, each.agent) for each in step.lineage())
