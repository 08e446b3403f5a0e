"""What the monitor can say of steps whose stacks it can't read."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Sequence
from dataclasses import replace

import psutil

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.diagnosis.incidents import MAX_CULPRITS, diagnose
from stallwatch.model.durations import spoken
from stallwatch.model.fields import Culprit
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.store.cache import Process
from stallwatch.store.records import Card, Reply, storable
from stallwatch.store.remote_runs import RunCopy, copy_of, fingerprint
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import Tree, label, path_of

MAX_NAMED = 4


def waits_of(step: Step, tree: Tree) -> str:
    """The names that a step waits on, as in "a and b". Empty if it has declared no wait."""
    told = (
        (" or " if wait.any else " and ").join(map(plain, wait.names[:MAX_NAMED]))
        + (" …" if len(wait.names) > MAX_NAMED else "")
        for wait in tree.waits.get(step, ())[:MAX_NAMED]
    )
    return ", ".join(told)


def culprits(finding: Finding, scene: Scene, replies: Iterable[Reply]) -> list[Culprit]:
    """From what each process has said of its own stacks, or failing that from its records."""
    told = {
        (reply.process, *culprit.path[1:]): culprit
        for reply in replies
        for incident in reply.incidents
        for culprit in incident.culprits
    }
    found = []
    for step in finding.steps:
        copy = copy_of(step)
        source = next(iter(copy.sources([step]).values()))
        culprit = Culprit(path_of(step), quiet_for=round(scene.now - step.alive, 3))
        culprit = replace(told.get((source.id, *culprit.path[1:]), culprit), path=culprit.path)
        names = waits_of(step, scene.tree(step.run))
        # An adapter may know a wait better. For the rest, the merged run does.
        if names and (culprit.blocked_on != "agent" or culprit.reason == "declared"):
            culprit = replace(culprit, blocked_on="agent", detail=f"waits on {names}")
        detail = f"{culprit.detail or 'is quiet'}, in {source.card.title}"
        found.append(replace(culprit, detail=detail))
    return found


def loss(process: Process, copies: Sequence[RunCopy], scene: Scene) -> Incident:
    """One incident for a process, however many runs it had open."""
    doing = [(copy, step) for copy in copies for step in _last_steps(process, copy, scene)]
    # The latest first: if a call holds the GIL, that is the likeliest to have made it.
    doing.sort(key=lambda pair: -pair[1].alive)
    run, card = doing[0][0].run, process.card
    others = f" and {len(copies) - 1} more" if len(copies) > 1 else ""
    fate, advice = _fate(card)
    finding = Finding(
        kind="process_lost",
        run=run,
        summary=f"Process lost: {card.title} has not reported for {spoken(process.age)}, "
        f'with "{plain(run.name)}"{others} open{fate}',
        culprits=[_last_seen(step, process, scene) for _, step in doing[:MAX_CULPRITS]],
        waits=[pair for copy in copies for pair in _waiters(process, copy)],
        quiet_for=process.age,
        advice=advice,
    )
    return replace(
        diagnose(finding, scene),
        id=loss_id(process),
        pid=card.pid,
        chain=list(finding.waits[0]) if finding.waits else [],
        more_culprits=max(len(doing) - MAX_CULPRITS, 0),
    )


def loss_id(process: Process) -> str:
    return fingerprint(process.id, process.card.beat)


def _steps_in(process: Process, copy: RunCopy) -> list[Step]:
    places = copy.places
    return [s for s in copy.run.steps if s in places and places[s].process == process.id]


def _last_steps(process: Process, copy: RunCopy, scene: Scene) -> list[Step]:
    parents = scene.tree(copy.run).children
    return [step for step in _steps_in(process, copy) if step not in parents] or [copy.run]


def _last_seen(step: Step, process: Process, scene: Scene) -> Culprit:
    names = waits_of(step, scene.tree(step.run))
    doing = f"was waiting on {names}" if names else "was running"
    return Culprit(
        path_of(step),
        "agent" if names else "unknown",
        detail=f"{doing} when pid {process.card.pid} last reported",
        quiet_for=round(scene.now - step.alive, 3),
    )


def _waiters(process: Process, copy: RunCopy) -> list[tuple[str, str]]:
    """Steps in other processes that wait on a step of this one."""
    names = {name for step in _steps_in(process, copy) for name in (step.name, step.agent)}
    return [
        (label(wait.step.name, wait.step.agent), plain(name))
        for wait in copy.run.waits
        for name in wait.names
        if name in names and copy.places[wait].process != process.id
    ]


def _fate(card: Card) -> tuple[str, str]:
    """What became of a process, as far as this host can tell, and the advice for that."""
    look = f"py-spy dump --pid {card.pid}"
    if card.host != storable(socket.gethostname()) or card.pid <= 1:
        return "", f"see if it was killed, or its host is cut off; if it is still there, {look}"
    try:
        status = psutil.Process(card.pid).status()
    except (psutil.Error, OverflowError):
        status = psutil.STATUS_DEAD
    if status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
        return "; it is gone", "find out what killed it: a signal, a crash, or a lack of memory"
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return "; it is stopped", f"resume it with kill -CONT {card.pid}, or end it"
    return "; it is still there", f"a C call may be holding the GIL; see which with {look}"
