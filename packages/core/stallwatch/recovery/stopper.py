"""Carries stops out from the watchdog's thread, one tick at a time. `stops` has the rules.

Only leaves are interrupted. Their parents get the exception as it unwinds, and are interrupted in
turn only if they then go on waiting.
"""

from __future__ import annotations

from math import inf

from stallwatch.cpython.abandoning import readmit
from stallwatch.cpython.greenlets import is_greenlet
from stallwatch.model.guard import guarded
from stallwatch.recovery import abandoning, resending, tasks, threads
from stallwatch.recovery.interrupts import Interrupts
from stallwatch.recovery.stops import CLEAN_UP, Plan, Stage, Status, Stop, state_of
from stallwatch.recovery.workers import handed_on, threads_among, workers_of
from stallwatch.stacks.blocks import Reason, Sighting
from stallwatch.stacks.look import Look
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import label

GRACE = 0.25  # for a step that is moving to stop at its next hook, not amid its framework's code
UNWIND = 0.5  # for a parent to pass an exception on


class _Progress:
    """How far the stopping of one step has got."""

    def __init__(self, due: float) -> None:
        self.due = due
        self.interrupts: dict[object, Interrupts] = {}


class Stopper:
    def __init__(self) -> None:
        self.stops: dict[Stop, dict[Step, _Progress]] = {}
        self._beyond_reach: dict[Step, int | None] = {}  # with the thread that each is stuck on

    @property
    def failed(self) -> int:
        """How many steps are still open although all has been tried."""
        return len(self._beyond_reach)

    def add(self, stop: Stop) -> None:
        self.stops.setdefault(stop, {})

    def advance(self, look: Look) -> None:
        for stop in list(self.stops):
            going = False
            with guarded("stopping a step"):
                going = self._advance(stop, look)
            if stop.successor is not None:
                self.add(stop.successor)
            if not going:
                for progress in self.stops.pop(stop).values():
                    for interrupts in progress.interrupts.values():
                        resending.allow(interrupts)
        for step in [step for step in self._beyond_reach if step.closed or not step.stopping]:
            readmit(self._beyond_reach.pop(step))

    def _advance(self, stop: Stop, look: Look) -> bool:
        if stop.withdraw_if_needless():
            return False
        parents = _include_all(stop, look)
        steps = [s for s in list(stop.members) if state_of(s).stop is stop and not s.closed]
        grace = GRACE if stop.status is not Status.ASKED else 0.0
        for step in steps:
            progress = self.stops[stop].setdefault(step, _Progress(step.alive + grace))
            if step in parents or step.parked:
                progress.due = max(progress.due, look.now + UNWIND)
            elif look.now >= progress.due and state_of(step).stop is stop and not step.closed:
                self._interrupt(stop, step, progress, look)
        if stop.may_have_successor:
            return True
        return bool(steps) and not (stop.target.run.closed and all(s.parked for s in steps))

    def _interrupt(self, stop: Stop, step: Step, progress: _Progress, look: Look) -> None:
        if not (workers := workers_of(step, look.stacks)):  # its work hasn't started
            stop.touch(step)
            abandoning.let_go(step)
            return
        soonest = inf
        for sighting in _to_interrupt(step, workers):
            job = look.stacks.pools.jobs.get(sighting.thread or 0)  # each starts with the soft one
            key = sighting.actor, job and job.item
            interrupts = progress.interrupts.setdefault(key, Interrupts(stop, step, look.now))
            if look.now >= interrupts.due:
                interrupts.handed_on = handed_on(workers)
                self._send(interrupts, sighting, workers, look)
            soonest = min(soonest, interrupts.due)
        progress.due = min(soonest, look.now + UNWIND)  # it may move on to other threads

    def _send(
        self, interrupts: Interrupts, sighting: Sighting, workers: list[Sighting], look: Look
    ) -> None:
        stop, step = interrupts.stop, interrupts.step
        if sighting.thread is not None:
            if not threads.interrupt(interrupts, sighting, look):
                if not abandoning.abandon(interrupts, sighting, look):
                    self._beyond_reach[step] = sighting.thread
                interrupts.due = look.now + CLEAN_UP
        elif not interrupts.are_used_up:
            send = tasks.throw if is_greenlet(sighting.actor) else tasks.cancel
            send(interrupts, sighting, workers, look)
        else:
            interrupts.due = inf
            why = "it ignores cancellation" if step.interrupted else "its event loop is blocked"
            stop.case.escalate(f"{label(step.name, step.agent)} is still running: {why}.")
            self._beyond_reach[step] = None
            if step is not step.run and stop.plan is Plan.ABORT:
                abandoning.let_go(step)


def _to_interrupt(step: Step, workers: list[Sighting]) -> list[Sighting]:
    """The threads that work for a step, or else its task.

    A thread that only runs an event loop is spared at first: its task has the clean-up to do.
    """
    running = threads_among(workers)
    suspended = [each for each in workers if tasks.is_suspended(each)][:1]
    spared = running == workers[:1] and state_of(step).stage is Stage.UNTOUCHED
    if spared and suspended and running[0].block.reason is Reason.IDLE_LOOP:
        return suspended
    return running or suspended


def _include_all(stop: Stop, look: Look) -> set[Step]:
    """Put the stop on all that is open inside its target. Returns those that have children."""
    parents: set[Step] = set()
    inner = [run for run in list(look.open_runs) if run.outer is not None]
    has_restarted = stop.status is Status.ANSWERED
    tops = (
        [s for s in list(stop.members) if s is not stop.target] if has_restarted else [stop.target]
    )
    for top in tops:
        tree = look.tree(top.run)
        for step in tree.below(top) if not top.closed else ():
            nested = [run for run in inner if run.outer is step]
            tops += nested
            if nested or step in tree.children:
                parents.add(step)
            stop.include(step)
    return parents
