"""Finds what to interrupt so that a step stops: its thread or task, or the jobs it waits for."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Iterator
from typing import Any

from stallwatch.cpython.abandoning import count_waiters
from stallwatch.cpython.cancelling import tasks_awaiting
from stallwatch.cpython.frames import is_framework, package_of
from stallwatch.cpython.variables import is_a
from stallwatch.recovery import threads
from stallwatch.stacks.blocks import Actor, Reason, Sighting
from stallwatch.stacks.snapshot import Snapshot, actor_of
from stallwatch.stacks.trail import trail_to_cause
from stallwatch.tracking.steps import Step


def workers_of(step: Step, stacks: Snapshot) -> list[Sighting]:
    """The step's own thread or task, and all that work for it alone. Waiters come first."""
    start = actor_of(step)
    actors: list[Actor] = (
        [] if start is None else [*dict.fromkeys([start, *_unlinked(step, stacks)])]
    )
    seen = set(actors)
    for actor in actors:
        block = stacks.look(actor).block
        for other in block.on if block.relation == "works" else ():
            if (
                other not in seen
                and stacks.step_of(other) in (None, step)
                and not is_shared(other, step, stacks)
            ):
                seen.add(other)
                actors.append(other)
    return [stacks.look(actor) for actor in actors]


def _unlinked(step: Step, stacks: Snapshot) -> Iterator[Actor]:
    """The step's tasks that hold it up, though no cancellation would reach them: one that blocks
    its loop, or one that a framework has shielded or collects from a queue. The user's own shielded
    or background tasks are meant to outlive it."""
    for each in trail_to_cause(step, stacks):
        block = stacks.block_of(each.actor)
        found = list(block.on) if block.reason is Reason.BLOCKED_LOOP else []
        if each.frames and is_framework(package_of(each.frames[0])):
            found.append(each.actor)
        tasks = (t for t in found if is_a(t, asyncio.Task) and stacks.step_of(t) is step)
        yield from (t for t in tasks if not is_shared(t, step, stacks))


def threads_among(workers: list[Sighting]) -> list[Sighting]:
    """The threads to interrupt. One that waits for others gets the exception from them."""
    running = [each for each in workers if each.thread is not None]
    return running[1:] if len(running) > 1 and running[0] is workers[0] else running


def handed_on(workers: list[Sighting]) -> list[Any]:
    """The futures among them whose work no interrupt reaches: a job that is still in its pool's
    queue, or a coroutine on another thread's loop."""
    tasks = {each.actor for each in workers if is_a(each.actor, asyncio.Task)}
    return [
        each.actor
        for each in workers
        if is_a(each.actor, concurrent.futures.Future)
        and (each.block.reason is Reason.POOL_FULL or tasks.intersection(each.block.on))
    ]


def is_shared(actor: Actor, step: Step, stacks: Snapshot) -> bool:
    """A future that others wait for too. A pool's job isn't, if it is known to run in this step."""
    if is_a(actor, asyncio.Future):
        waiters = tasks_awaiting(actor)
        return len(waiters) > 1 and any(stacks.step_of(each) is not step for each in waiters)
    if not is_a(actor, concurrent.futures.Future):
        return False
    if any(stacks.step_of(worker) is step for worker in stacks.look(actor).block.on):
        return False
    return count_waiters(actor) > 1


def can_interrupt(step: Step, stacks: Snapshot) -> bool:
    """Whether it would stop at once, rather than have to be abandoned."""
    workers = workers_of(step, stacks)
    if running := threads_among(workers):
        return all(threads.can_wake(step, each) for each in running)
    return bool(workers) and stacks.block_of(workers[0].actor).relation != "freezes"
