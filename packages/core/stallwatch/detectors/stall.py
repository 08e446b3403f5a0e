"""Stalls: a run without progress, or a step without a sign of life."""

from __future__ import annotations

import sys
from asyncio import Task, current_task
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf

from stallwatch.cpython.variables import is_a
from stallwatch.detectors.livelock import culprits_of
from stallwatch.detectors.scene import Excuse, Finding, LookAgain, Scene, Verdict
from stallwatch.model.durations import spoken
from stallwatch.model.guard import guarded
from stallwatch.model.names import plain
from stallwatch.stacks.snapshot import Snapshot
from stallwatch.stacks.trail import awaited_steps, trail_of
from stallwatch.tracking import graph
from stallwatch.tracking.limits import allowances
from stallwatch.tracking.steps import Run, Step
from stallwatch.tracking.tree import Node, label, run_of

TOGETHER = 0.3  # branches that fall due this close together make one incident
RECHECK = 0.5


def detect(scene: Scene) -> Iterator[Verdict]:
    for run in scene.runs:
        silent, stalled = _deadlines(scene, run)
        due = {step: min(when, stalled) for step, when in silent.items()}
        first = min(due.values(), default=inf)
        near = (when for when in (*due.values(), stalled) if when <= first + TOGETHER)
        report_at = max(near) if due else inf
        if scene.now < report_at:
            yield LookAgain(run, report_at, firm=True)
            continue
        yield LookAgain(run, scene.now + RECHECK, firm=True)
        overdue = [step for step, when in due.items() if when <= scene.now]
        yield from _judge(scene, run, overdue, whole_run=stalled <= scene.now)


def _deadlines(scene: Scene, run: Run) -> tuple[dict[Step, float], float]:
    """When each leaf that could be blamed counts as silent, and when the run counts as stalled."""
    tree, settings = scene.tree(run), scene.settings
    silent: dict[Step, float] = {}
    stalled = inf if run.paged else -inf  # its owner already knows that it isn't moving
    for step in tree.leaves:
        if step.parked and step is not run:
            continue
        excused, budget = allowances(step, settings)
        alive = max(step.alive, excused)
        for wait in tree.waits.get(step, ()):  # it needs a moment to wake when its answer comes
            alive = max(alive, *(run.awaited.get(name, -inf) for name in wait.names))
        if budget is None:
            stalled = max(stalled, max(run.moved, excused) + settings.stall_after)
        else:
            stalled = max(stalled, max(run.moved, excused, step.started) + budget)
        # The process that has the steps which this one waits for reports them, if they hang.
        remote = bool(run.elsewhere) and (
            step is run or any(name in run.elsewhere for name in tree.absent(step))
        )
        if not step.reported and not step.stopping and excused < inf and not remote:
            silent[step] = alive + (budget or settings.silent_after)
    for loop in () if run.paged else run.loops:
        # Each lap starts its steps' budgets again, so the loop as a whole needs a limit.
        own = (settings.budgets.get(name, 0.0) for _, name in list(loop.members))
        limit = max(settings.stall_after, allowances(loop.scope, settings)[1] or 0.0, *own)
        if loop.last >= run.moved + limit and loop.is_going(scene.now):
            stalled = min(stalled, loop.last)
    return silent, stalled


def _judge(scene: Scene, run: Run, overdue: list[Step], whole_run: bool) -> Iterator[Verdict]:
    now, name = scene.now, plain(run.name)
    polling = [loop for loop in run.loops if loop.is_going(now)]
    if whole_run and polling:
        moved = run.moved
        yield Finding(
            kind="stall",
            run=run,
            summary=f'Stalled: "{name}" has only repeated itself for {spoken(now - moved)}',
            culprits=culprits_of(polling[0]),
            quiet_for=now - moved,
            advice="check on what it waits for, and give the loop a limit",
            over=lambda: run.moved > now,
            remedy="run",
        )
        return
    patience = scene.settings.human_limit or inf
    in_time = (step for step in overdue if now < max(step.started, run.progressed) + patience)
    asking = {step for step in in_time if is_at_terminal(step, scene.stacks)}
    yield from (Excuse(step, RECHECK) for step in asking)
    overdue = [step for step in overdue if step not in asking]
    edges = _wait_edges(scene, overdue)
    culprits = _root_causes(scene, overdue, edges)
    if not culprits:
        # They wait for steps that are doing fine, or are reported already.
        yield from (Excuse(step, 0.0 if whole_run else None) for step in overdue)
        return
    chain = _chain(edges, overdue, set(culprits))
    quiet_for = now - (run.moved if whole_run else max(step.alive for step in culprits))
    if whole_run:
        summary = f'Stalled: "{name}" has made no progress for {spoken(quiet_for)}'
    else:
        who = label(culprits[0].name, culprits[0].agent)
        who = f"{who} has" if len(culprits) == 1 else f"{who} and {len(culprits) - 1} more have"
        summary = f'Stalled: in "{name}", {who} been silent for {spoken(quiet_for)}'

    def resumed(step: Step) -> bool:
        moving = step.alive > now and (run.moved > now or not whole_run)
        return step.closed or moving or step.pauses > 0

    yield Finding(
        kind="stall",
        run=run,
        summary=f"{summary} ({' → '.join(chain)})" if chain else summary,
        steps=culprits,
        chain=chain,
        waits=list(pairwise(chain)),
        quiet_for=quiet_for,
        over=lambda: all(map(resumed, culprits)),
        remedy="each",
    )


def to_blame(scene: Scene, quiet: list[Step]) -> list[Step]:
    """Those of the quiet steps that wait for neither a person nor another step."""
    quiet = [step for step in quiet if not is_at_terminal(step, scene.stacks)]
    return _root_causes(scene, quiet, _wait_edges(scene, quiet))


def _root_causes(scene: Scene, quiet: list[Step], edges: dict[Node, list[Node]]) -> list[Step]:
    causes = {node for group in graph.roots(edges) for node in group}
    blamed = (step for step in quiet if step in causes and not _has_thawed(scene, step))
    return [step for step in blamed if not step.closed]  # the stacks may be from after its end


def _has_thawed(scene: Scene, step: Step) -> bool:
    """Its event loop was blocked when the stacks were taken, and has moved on since."""
    if (task := step.task) is not None:
        with guarded("reading a stack"):
            blocker = scene.stacks.blocker_of(task.get_loop())
            return is_a(blocker, Task) and current_task(task.get_loop()) is not blocker
    return False


def is_at_terminal(step: Step, stacks: Snapshot) -> bool:
    """A bare `input()` on a terminal is a person thinking. On a pipe, nobody may be there."""
    with guarded("reading a stack"):
        if sys.stdin is not None and not sys.stdin.closed and sys.stdin.isatty():
            return any(each.block.kind == "stdin" for each in trail_of(step, stacks))
    return False


def _wait_edges(scene: Scene, overdue: list[Step]) -> dict[Node, list[Node]]:
    """Declared waits, and what the stacks show, from the overdue steps onwards."""
    starts: set[Node] = set(overdue)

    def needs(node: Node) -> list[Sequence[Node]]:
        tree = scene.tree(run_of(node))
        if isinstance(node, Step):
            declared = [each for wait in tree.waits.get(node, ()) for each in tree.awaited(wait)]
            children = (each for each in tree.children.get(node, ()) if not each.detached)
            found: list[Node] = [*declared, *children]
            if not found and node in starts:
                with guarded("reading a stack"):
                    awaited = awaited_steps(node, scene.stacks)
                    found += (each for each in awaited if not _is_stuck_elsewhere(scene, each))
            return [found]
        return [[each for clause in tree.needs(node) for each in clause]]

    explored = graph.explore(starts, needs)
    return {node: list(clauses[0]) for node, clauses in explored.items()}


def _is_stuck_elsewhere(scene: Scene, step: Step) -> bool:
    """It waits on another process, and its run stands still. No process sees the whole of a cycle
    through two such runs, so who waits behind this step has to be reported."""
    run = step.run
    if not run.elsewhere or scene.now < run.moved + scene.settings.stall_after - RECHECK:
        return False
    return any(name in run.elsewhere for name in scene.tree(run).absent(step))


def _chain(edges: dict[Node, list[Node]], quiet: list[Step], culprits: set[Step]) -> list[str]:
    """The longest way from a step that nobody waits for to a culprit."""
    waiters = [step for step in quiet if step not in culprits]
    awaited = {
        each for waiter in waiters for near in edges[waiter] for each in (near, *edges[near])
    }
    heads = [step for step in waiters if step not in awaited] or waiters
    way = max((graph.path(edges, head, culprits) for head in heads[:5]), key=len, default=[])
    return [label(n.name, n.agent) for n in way if isinstance(n, Step)]
