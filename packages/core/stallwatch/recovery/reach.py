"""Finds what to interrupt so that a step stops: its thread, or the pool jobs it waits for."""

from __future__ import annotations

import concurrent.futures
from typing import Any

from stallwatch.cpython.frames import is_a
from stallwatch.recovery.interrupts import can_signal
from stallwatch.stacks.blocks import Actor, Sighting
from stallwatch.stacks.snapshot import Snapshot, actor_of
from stallwatch.tracking.steps import Step


def workers_of(step: Step, stacks: Snapshot) -> list[Sighting]:
    """The step's own thread or task, and all that work for it alone. Waiters come first."""
    start = actor_of(step)
    actors: list[Actor] = [] if start is None else [start]
    seen = set(actors)
    for actor in actors:
        block = stacks.look(actor).block
        for other in block.on if block.relation == "works" else ():
            if (
                other not in seen
                and stacks.step_of(other) in (None, step)
                and not _shared(other, step, stacks)
            ):
                seen.add(other)
                actors.append(other)
    return [stacks.look(actor) for actor in actors]


def threads_among(workers: list[Sighting]) -> list[Sighting]:
    """The threads to interrupt. One that waits for others gets the exception from them."""
    threads = [each for each in workers if each.thread is not None]
    return threads[1:] if len(threads) > 1 and threads[0] is workers[0] else threads


def _shared(actor: Any, step: Step, stacks: Snapshot) -> bool:
    """A pool's job that others wait for too, unless it is known to run in this step."""
    if not is_a(actor, concurrent.futures.Future):
        return False
    if any(stacks.step_of(worker) is step for worker in stacks.look(actor).block.on):
        return False
    future: Any = actor
    return len(future._condition._waiters) + len(future._waiters) + len(future._done_callbacks) > 1


def can_interrupt(step: Step, stacks: Snapshot) -> bool:
    workers = workers_of(step, stacks)
    if threads := threads_among(workers):
        return all(each.block.wake or can_signal(each.thread or 0) for each in threads)
    return bool(workers) and stacks.block_of(workers[0].actor).relation != "freezes"
