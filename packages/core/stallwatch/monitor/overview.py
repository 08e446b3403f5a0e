"""What `stallwatch top` shows, as plain data. Times are seconds ago."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

from stallwatch.model.incident import Incident
from stallwatch.store.base import FORMAT, LEASE
from stallwatch.store.cache import Process, StoreCache
from stallwatch.store.records import StepRecord
from stallwatch.store.remote_runs import Part
from stallwatch.tracking.tree import MAX_PATH

Data = dict[str, Any]


def overview(cached: StoreCache, limit: int | None = None, only: str | None = None) -> Data:
    """The quietest runs come first, and only `limit` of them are listed.

    `only` leaves out all runs but those with this id or name, or with it among their `ids`.
    """
    now = cached.clock()
    # A monitor that has ended no longer keeps its incidents up to date.
    processes = [p for p in cached.processes.values() if p.runs or not p.lapsed]
    incidents = {each.id: each for p in processes for each in p.incidents.values()}
    by_run: dict[str | None, list[Incident]] = {}
    for incident in incidents.values():
        by_run.setdefault(incident.run_id, []).append(incident)
    runs = sorted((parts.values() for parts in cached.runs.values()), key=_moved)
    unlisted = sum(process.card.unlisted for process in processes)
    if only is not None:
        runs, unlisted = [parts for parts in runs if any(p.record.goes_by(only) for p in parts)], 0
        shown = {part.record.id for parts in runs for part in parts}
        incidents = {id: each for id, each in incidents.items() if each.run_id in shown}
    return {
        "version": FORMAT,
        "store": cached.store.name,
        "open_runs": len(runs) + unlisted,
        "runs": [_run(parts, by_run, now) for parts in runs[:limit]],
        "processes": [_process(process) for process in processes if process.runs],
        "incidents": [asdict(each) for each in sorted(incidents.values(), key=lambda i: i.at)],
        "damaged": cached.reader.damaged,
    }


def _moved(parts: Collection[Part]) -> float:
    return max(record.moved + source.offset for source, record in parts)


def _run(parts: Collection[Part], by_run: dict[str | None, list[Incident]], now: float) -> Data:
    first = min(parts, key=lambda part: part.record.steps[0].started + part.source.offset)
    last = max(parts, key=lambda part: part.record.last_step_at + part.source.offset)
    incidents = by_run.get(first.record.id, [])
    steps = [step for part in parts for step in _steps(part, now)]
    if any(source.age >= LEASE for source, _ in parts):
        state = "lost"
    elif incidents:
        state = max(incidents, key=lambda incident: incident.priority).kind
    elif all(step["paused"] for step in steps):
        state = "paused"
    else:
        state = "waiting" if all(step["waiting_on"] for step in steps) else "running"
    return {
        "id": first.record.id,
        "name": first.record.name,
        "ids": {key: id for _, record in parts for key, id in record.ids.items()},
        "state": state,
        "age": _ago(first.record.steps[0].started, first, now),
        "quiet_for": round(max(now - _moved(parts), 0.0), 3),
        "steps_completed": sum(record.completed for _, record in parts),
        "last_step": last.record.last_step,
        "processes": sorted({source.id for source, _ in parts}),
        "steps": sorted(steps, key=lambda step: -step["quiet_for"]),
        "incidents": [incident.id for incident in incidents],
    }


def _steps(part: Part, now: float) -> Iterator[Data]:
    """The innermost open steps, and any other that has declared a wait."""
    by_id = {step.id: step for step in part.record.steps}
    parents = {step.parent for step in part.record.steps}
    for step in part.record.steps:
        if step.waits or step.id not in parents:
            yield {
                "path": _path(step, by_id),
                "kind": step.kind,
                "process": part.source.id,
                "age": _ago(step.started, part, now),
                "quiet_for": _ago(step.alive, part, now),
                "paused": step.paused,
                "waiting_on": [{"names": list(w.names), "any": w.any} for w in step.waits],
            }


def _path(step: StepRecord, by_id: dict[int, StepRecord]) -> list[str]:
    names: list[str] = []
    while step.parent is not None and len(names) < MAX_PATH:
        parent = by_id[step.parent]
        names.append(step.name)
        if step.agent and step.agent not in (parent.agent, step.name):
            names.append(step.agent)
        step = parent
    return [step.name if step.parent is None else "…", *reversed(names)]


def _ago(when: float, part: Part, now: float) -> float:
    return round(max(now - when - part.source.offset, 0.0), 3)


def _process(process: Process) -> Data:
    card = process.card
    return {
        "id": process.id,
        "program": card.program,
        "host": card.host,
        "pid": card.pid,
        "open_runs": len(process.runs) + card.unlisted,
        "last_report": round(process.age, 3),
        "lost": process.lapsed,
    }
