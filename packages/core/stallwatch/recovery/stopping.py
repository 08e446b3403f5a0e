"""Carries orders out, from the watchdog thread, one tick at a time.

Only leaves are interrupted. Their parents get the exception as it unwinds, and are interrupted in
turn only if they then go on waiting.
"""

from __future__ import annotations

from math import inf

from stallwatch.model.guard import guarded
from stallwatch.recovery import plans, reach, strikes, threads
from stallwatch.recovery.orders import Order
from stallwatch.recovery.strikes import MISSES, Pressure
from stallwatch.stacks.look import Look
from stallwatch.tracking.steps import Step
from stallwatch.tracking.tree import label

GRACE = 0.25  # for a step that is moving to stop at its next hook, not amid its framework's code
UNWIND = 0.5  # for a parent to pass an exception on
WAKE = 1.0  # for a wait that we can't end to end by itself
CLEAN_UP = 2.5  # for `finally` blocks
TRIES = 2


class Stopper:
    def __init__(self) -> None:
        self.orders: dict[Order, dict[Step, Pressure]] = {}

    def add(self, order: Order) -> None:
        self.orders[order] = {}
        if order.plan == "abort":
            for step in list(order.target.run.steps):
                step.order = order

    def advance(self, look: Look) -> None:
        for order in list(self.orders):
            going = False
            with guarded("stopping a step"):
                going = self._advance(order, look)
            if not going:
                del self.orders[order]

    def _advance(self, order: Order, look: Look) -> bool:
        if not order.fired and (order.culprit.closed or order.culprit.case is None):
            order.withdrawn = True  # it has come round by itself
            for step in order.members:
                if step.order is order and not order.fired:
                    step.order = None
            return False
        parents = self._enlist(order, look)
        steps = [step for step in order.members if step.order is order and not step.closed]
        grace = GRACE if order.plan == "abort" else 0.0
        for step in steps:
            pressure = self.orders[order].setdefault(step, Pressure(step.alive + grace))
            if step in parents or step.parked:
                pressure.due = max(pressure.due, look.now + UNWIND)
            elif look.now >= pressure.due and step.order is order and not step.closed:
                self._press(order, step, pressure, look)
        return bool(steps) and not (order.target.run.closed and all(s.parked for s in steps))

    def _enlist(self, order: Order, look: Look) -> set[Step]:
        """Put the order on all that is open inside its target. Returns those that have children."""
        parents: set[Step] = set()
        inner = [run for run in list(look.open_runs) if run.outer is not None]
        tops = [order.target] if order.restarted is None else list(order.members)[1:]
        for top in tops:
            tree = look.tree(top.run)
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

    def _press(self, order: Order, step: Step, pressure: Pressure, look: Look) -> None:
        workers = reach.workers_of(step, look.stacks)
        running = reach.threads_among(workers)
        stubborn = [
            each
            for each in running
            if pressure.tries >= TRIES or pressure.unwoken.get(each.thread or 0) == each.frames[-1]
        ]
        pressure.due = look.now + CLEAN_UP
        if not workers:  # an adapter opened it for work that hasn't started
            order.strike(step)
            threads.let_go(step)
        elif stubborn:
            pressure.due = look.now + UNWIND
            for sighting in stubborn:
                if not threads.abandon(order, step, sighting, look.stacks):
                    pressure.due = inf
                if order.plan != "abort" and step.run.order is None and order.stranded:
                    self.add(plans.abort(order.case, step.run))
        elif running:
            if not sum(strikes.interrupt_thread(order, step, each, pressure) for each in running):
                pressure.due, pressure.misses = look.now, pressure.misses + 1
                if pressure.misses == MISSES:
                    name = label(step.name, step.agent)
                    order.case.escalate(f"{name} is still running: no interrupt has reached it.")
                return
            pressure.due = look.now + (WAKE if pressure.unwoken else CLEAN_UP)
        elif step.task is not None and pressure.tries <= TRIES:
            strikes.cancel_task(order, step, workers, look.stacks)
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
