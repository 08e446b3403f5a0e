"""One try at stopping a step: cancel its task, or interrupt and wake its thread."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from types import FrameType

from stallwatch.cpython.frames import function_of, is_a, is_importing, is_ours, stack_of, top_frames
from stallwatch.model.guard import guarded
from stallwatch.recovery import interrupts
from stallwatch.recovery.orders import Order
from stallwatch.stacks.blocks import Sighting
from stallwatch.stacks.snapshot import Snapshot
from stallwatch.stacks.threads import LOOP_CALLBACK, POOL_JOB, SLICED_SLEEP
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import label

MISSES = 50


@dataclass
class Pressure:
    """How far the stopping of one step has got."""

    due: float = -inf
    tries: int = 0
    killed: bool = False
    misses: int = 0  # ticks at which it was not safe to interrupt
    unwoken: dict[int, object] = field(default_factory=dict)  # a thread -> where it was blocked


def cancel_task(order: Order, step: Step, workers: list[Sighting], stacks: Snapshot) -> None:
    actors = (each.actor for each in workers if stacks.step_of(each.actor) is step)
    own_tasks = [actor for actor in actors if is_a(actor, asyncio.Task)]

    def cancel() -> None:
        first = step not in order.struck
        if not order.cancel(step):
            return
        if first:
            order.case.note(f"interrupted {label(step.name, step.agent)}")
        for task in own_tasks:
            if not task.cancelling():  # `asyncio.wait` and its like pass no cancellation on
                task.cancel()
        for each in workers:
            if each.block.kind == "subprocess" and each.block.wake:
                with guarded("killing a child process"):
                    each.block.wake()

    if (task := step.task) is not None:
        with suppress(RuntimeError):  # its loop is closed
            task.get_loop().call_soon_threadsafe(cancel)


def interrupt_thread(order: Order, step: Step, sighting: Sighting, pressure: Pressure) -> bool:
    """False if this is no safe moment."""
    thread = sighting.thread or 0
    # A thread that the step only borrows must still be on the job or callback that was seen.
    borrowed = thread != step.thread or step.task is not None
    hosts = (f for f in reversed(sighting.frames) if function_of(f) in (POOL_JOB, LOOP_CALLBACK))
    anchor = next(hosts, None) if borrowed else None
    place = anchor.f_lasti if anchor else 0
    frames = stack_of(top_frames().get(thread))
    if not frames or (anchor is not None and anchor not in frames[:-1]):
        return False
    if is_ours(frames[-1]) and function_of(frames[-1]) != SLICED_SLEEP:
        return False  # never in the middle of our own bookkeeping
    # An exception amid an import can leave the import lock held, and a library half loaded.
    if pressure.misses < MISSES - 1 and is_importing(frames):
        return False
    action = f"interrupted {label(step.name, step.agent)}"
    if first := step not in order.struck:
        order.case.note(action)  # beforehand, since the step may answer with its own note at once
    if not interrupts.queue_exception(order, step, thread, anchor, place):
        if first:
            order.case.retract(action)
        return False
    with guarded("waking a thread"):
        _wake(step, sighting, frames[-1], pressure)
    return True


def _wake(step: Step, sighting: Sighting, top: FrameType, pressure: Pressure) -> None:
    thread, block, io = sighting.thread or 0, sighting.block, step.io
    unmoved = top is sighting.frames[-1]
    wake = block.wake if unmoved else None
    if wake and block.kind == "subprocess":
        wake()
        if not pressure.killed:  # its end wakes the wait in good order, which a signal may not
            pressure.killed, pressure.tries = True, pressure.tries - 1
            return
    if interrupts.can_signal(thread):
        interrupts.wake_by_signal(thread)
    elif wake:
        wake()
    else:
        if unmoved and io is not None and io.in_flight:
            io.abort()
        if not block.wake:
            pressure.unwoken[thread] = top
