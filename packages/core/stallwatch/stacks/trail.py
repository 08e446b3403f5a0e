"""Follows a step from the thread or task that opened it to the one that really runs it."""

from __future__ import annotations

from types import FrameType

from stallwatch.cpython.coroutines import is_in_as_completed
from stallwatch.cpython.frames import (
    function_of,
    is_framework,
    is_third_party,
    is_users,
    package_of,
)
from stallwatch.stacks.blocks import Actor, Sighting, library_tail
from stallwatch.stacks.snapshot import Snapshot, actor_of
from stallwatch.stacks.threads import LOOP_CALLBACK
from stallwatch.tracking import graph
from stallwatch.tracking.steps import Step

MAX_HOPS = 50


def trail_of(step: Step, stacks: Snapshot) -> list[Sighting]:
    """Through child tasks and pool jobs, as far as they work for this step."""
    trail = trail_from(actor_of(step), step, stacks)
    worker = step.origin and step.origin.worker
    if worker and trail and not trail[-1].frames:  # it ends at a future that tells nothing
        trail += trail_from(worker, step, stacks)
    return trail


def trail_to_cause(step: Step, stacks: Snapshot) -> list[Sighting]:
    """`trail_of`, unless that ends where a framework collects the results of the step's other
    tasks. Nothing links a queue to who fills it, so the one that is in the user's code stands for
    the step. The framework's own tasks come first, as the user's may be at something else."""
    trail = trail_of(step, stacks)
    if not trail or trail[-1].block.on or not _is_collecting(trail):
        return trail
    seen = [each.actor for each in trail]
    tasks = [task for task in stacks.tasks_of(step)[:MAX_HOPS] if task not in seen]
    tasks.sort(key=lambda task: any(map(is_users, stacks.look(task).frames[:1])))
    others = (trail_from(task, step, stacks) for task in tasks)
    return next((each for each in others if any(map(is_users, frames_along(each)))), trail)


def _is_collecting(trail: list[Sighting]) -> bool:
    tail = library_tail(frames_along(trail))
    packages = {package_of(frame) for frame in tail if is_third_party(frame)}
    waits = last_with_frames(trail).block.kind in ("future", "queue", "event")
    return (
        waits and all(map(is_framework, packages)) and (bool(packages) or is_in_as_completed(tail))
    )


def last_with_frames(trail: list[Sighting]) -> Sighting:
    return next((each for each in reversed(trail) if each.frames), trail[0])


def frames_along(trail: list[Sighting]) -> list[FrameType]:
    return [frame for each in trail for frame in each.frames]


def trail_from(actor: Actor | None, step: Step | None, stacks: Snapshot) -> list[Sighting]:
    trail: list[Sighting] = []
    while actor is not None and len(trail) < MAX_HOPS:
        trail.append(stacks.look(actor))
        block = stacks.block_of(actor)
        seen = [each.actor for each in trail]
        onward = block.on if block.relation in ("works", "shared") else ()
        mine = (a for a in onward if a not in seen and stacks.step_of(a) in (None, step))
        actor = next(mine, None)
    return trail


def awaited_steps(step: Step, stacks: Snapshot) -> list[Step]:
    """The other steps that this one waits for, going by its stack."""
    if step.io is not None and step.io.in_flight and step.task is None:
        return []
    trail = trail_of(step, stacks)
    others = (
        stacks.step_of(actor) for each in trail[-1:] for actor in stacks.block_of(each.actor).on
    )
    return [other for other in others if other and other is not step and not other.parked]


def within_loop(frames: list[FrameType]) -> list[FrameType]:
    """Without those below a running task: the line that started the loop has not called it."""
    callbacks = [index for index, frame in enumerate(frames) if function_of(frame) == LOOP_CALLBACK]
    return frames[callbacks[-1] + 1 :] if callbacks else frames


def callers_of(step: Step, stacks: Snapshot) -> list[FrameType]:
    """For a step whose own stack has none of the user's code: the nearest stack that has."""
    mine = actor_of(step)
    for ancestor in step.lineage():
        start = actor_of(ancestor)
        if start is None or start == mine or ancestor.closed:
            continue
        way: list[Actor] = graph.path(_Working(stacks), start, {mine})[:-1] or [start]
        frames = [frame for actor in way for frame in stacks.look(actor).frames]
        waiting = stacks.look(start).block.kind in ("future", "queue", "event", "thread")
        if waiting and any(map(is_users, frames)):
            return frames
    return []


class _Working(dict[Actor, list[Actor]]):
    """Edges from an actor to those that work for it, read as they are asked for."""

    def __init__(self, stacks: Snapshot) -> None:
        self.stacks = stacks

    def __missing__(self, actor: Actor) -> list[Actor]:
        block = self.stacks.look(actor).block
        # Past a wide fan-out the user's line is rarely found, and the search would be quadratic.
        return list(block.on) if block.relation != "holds" and len(block.on) <= MAX_HOPS else []
