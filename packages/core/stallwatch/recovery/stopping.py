"""Carries orders out, from the watchdog thread, one tick at a time.

Only leaves are interrupted. Their parents get the exception as it unwinds, and are interrupted in
turn only if they then go on waiting.
"""

from __future__ import annotations

import asyncio
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from stallwatch.guard import guarded
from stallwatch.live.tree import label
from stallwatch.recovery import interrupts, plans
from stallwatch.stacks.frames import function_of, is_a, is_importing, is_ours, stack_of

if TYPE_CHECKING:
    from stallwatch.detectors.scene import Scene
    from stallwatch.live.steps import Step
    from stallwatch.recovery.orders import Order
    from stallwatch.stacks.blocks import Sighting

GRACE = 0.25  # for a step that is moving to stop at its next hook, not amid its framework's code
UNWIND = 0.5  # for a parent to pass an exception on
WAKE = 1.0  # for a wait that we can't end to end by itself
CLEAN_UP = 2.5  # for `finally` blocks
TRIES = 2
MISSES = 50


@dataclass
class _Pressure:
    due: float = -inf
    tries: int = 0
    killed: bool = False
    misses: int = 0  # ticks at which it was not safe to interrupt
    unwoken: dict[int, object] = field(default_factory=dict)  # a thread -> where it was blocked


class Stopper:
    def __init__(self) -> None:
        self.orders: dict[Order, dict[Step, _Pressure]] = {}

    def add(self, order: Order) -> None:
        self.orders[order] = {}
        if order.plan == "abort":
            for step in list(order.target.run.steps):
                step.order = order

    def advance(self, scene: Scene) -> None:
        for order in list(self.orders):
            going = False
            with guarded("stopping a step"):
                going = self._advance(order, scene)
            if not going:
                del self.orders[order]

    def _advance(self, order: Order, scene: Scene) -> bool:
        if not order.fired and (order.culprit.closed or order.culprit.case is None):
            order.withdrawn = True  # it has come round by itself
            for step in order.members:
                if step.order is order and not order.fired:
                    step.order = None
            return False
        parents = self._enlist(order, scene)
        steps = [step for step in order.members if step.order is order and not step.closed]
        grace = GRACE if order.plan == "abort" else 0.0
        for step in steps:
            pressure = self.orders[order].setdefault(step, _Pressure(step.alive + grace))
            if step in parents or step.parked:
                pressure.due = max(pressure.due, scene.now + UNWIND)
            elif scene.now >= pressure.due and step.order is order and not step.closed:
                self._press(order, step, pressure, scene)
        return bool(steps) and not (order.target.run.closed and all(s.parked for s in steps))

    def _enlist(self, order: Order, scene: Scene) -> set[Step]:
        """Put the order on all that is open inside its target. Returns those that have children."""
        parents: set[Step] = set()
        inner = [run for run in list(scene.watchdog.runs) if run.outer is not None]
        tops = [order.target] if order.restarted is None else list(order.members)[1:]
        for top in tops:
            tree = scene.tree(top.run)
            for step in tree.below(top) if not top.closed else ():
                nested = [run for run in inner if run.outer is step]
                tops += nested
                if nested or step in tree.children:
                    parents.add(step)
                order.members[step] = None
                takes_over = step.order is None or step.order.plan != "abort" == order.plan
                if takes_over and (order.restarted is None or step is not order.target):
                    step.order = order
        return parents

    def _press(self, order: Order, step: Step, pressure: _Pressure, scene: Scene) -> None:
        from stallwatch.recovery import reach, threads

        workers = reach.workers_of(step, scene.stacks)
        running = reach.threads_among(workers)
        stubborn = [
            each
            for each in running
            if pressure.tries >= TRIES or pressure.unwoken.get(each.thread or 0) == each.frames[-1]
        ]
        pressure.due = scene.now + CLEAN_UP
        if not workers:  # an adapter opened it for work that hasn't started
            order.strike(step)
            threads.let_go(step)
        elif stubborn:
            pressure.due = scene.now + UNWIND
            for sighting in stubborn:
                if not threads.abandon(order, step, sighting, scene.stacks):
                    pressure.due = inf
                if order.plan != "abort" and step.run.order is None and order.stranded:
                    self.add(plans.abort(order.case, step.run))
        elif running:
            if not sum(self._interrupt(order, step, each, pressure) for each in running):
                pressure.due, pressure.misses = scene.now, pressure.misses + 1
                if pressure.misses == MISSES:
                    name = label(step.name, step.agent)
                    order.case.escalate(f"{name} is still running: no interrupt has reached it.")
                return
            pressure.due = scene.now + (WAKE if pressure.unwoken else CLEAN_UP)
        elif step.task is not None and pressure.tries <= TRIES:
            own: list[object] = [
                each.actor for each in workers if scene.stacks.step_of(each.actor) is step
            ]
            self._cancel(order, step, workers, own)
        else:
            pressure.due = inf
            why = (
                "its event loop is blocked"
                if step not in order.struck
                else "it ignores cancellation"
            )
            order.case.escalate(f"{label(step.name, step.agent)} is still running: {why}.")
            if step is not step.run and order.plan == "abort":
                threads.let_go(step)
        pressure.tries += 1

    def _cancel(self, order: Order, step: Step, workers: list[Sighting], own: list[object]) -> None:
        def cancel() -> None:
            fresh = step not in order.struck
            order.cancel(step)
            if step in order.struck and step.order is order:
                if fresh:
                    order.case.note(f"interrupted {label(step.name, step.agent)}")
                for each in workers:
                    # `asyncio.wait` and its like pass no cancellation on.
                    if (
                        is_a(each.actor, asyncio.Task)
                        and each.actor in own
                        and not each.actor.cancelling()
                    ):
                        each.actor.cancel()
                    if each.block.kind == "subprocess" and each.block.wake:
                        with guarded("killing a child process"):
                            each.block.wake()

        if (task := step.task) is not None:
            with suppress(RuntimeError):  # its loop is closed
                task.get_loop().call_soon_threadsafe(cancel)

    def _interrupt(self, order: Order, step: Step, sighting: Sighting, pressure: _Pressure) -> bool:
        from stallwatch.stacks.threads import LOOP_CALLBACK, POOL_JOB, SLICED_SLEEP

        thread, block, io = sighting.thread or 0, sighting.block, step.io
        frames = stack_of(sys._current_frames().get(thread))
        if not frames or (is_ours(frames[-1]) and function_of(frames[-1]) != SLICED_SLEEP):
            return False  # never in the middle of our own bookkeeping
        # An exception amid an import can leave the import lock held, and a library half loaded.
        if pressure.misses < MISSES - 1 and is_importing(frames):
            return False
        # A thread that the step only borrows must still be on the job or callback that was seen.
        borrowed = thread != step.thread or step.task is not None
        hosts = (
            f for f in reversed(sighting.frames) if function_of(f) in (POOL_JOB, LOOP_CALLBACK)
        )
        anchor = next(hosts, None) if borrowed else None
        place = anchor.f_lasti if anchor else 0
        frames = stack_of(sys._current_frames().get(thread))
        if anchor is not None and anchor not in frames[:-1]:
            return False
        name = label(step.name, step.agent)
        first = step not in order.struck
        if first:  # before the interrupt, which the step may answer with its own note at once
            order.case.note(f"interrupted {name}")
        if not interrupts.queue_exception(order, step, thread, anchor, place):
            if first and f"interrupted {name}" in order.case.actions:
                order.case.actions.remove(f"interrupted {name}")
            return False
        unmoved = frames[-1:] == sighting.frames[-1:]
        by_signal = interrupts.can_signal(thread)
        with guarded("waking a thread"):
            if unmoved and block.wake and block.kind == "subprocess" and not pressure.killed:
                # The child's end wakes the wait in good order. A signal is for if it doesn't.
                pressure.killed, pressure.tries = True, pressure.tries - 1
                block.wake()
                return True
            if unmoved and block.wake and (block.kind == "subprocess" or not by_signal):
                block.wake()
            elif unmoved and io is not None and io.in_flight and not by_signal:
                io.abort()
            if by_signal:
                interrupts.wake_by_signal(thread)
        if not block.wake and not by_signal:
            pressure.unwoken[thread] = frames[-1]
        return True
