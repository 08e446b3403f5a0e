"""The life of an incident: it opens once, may escalate once, and resolves once."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from stallwatch.detectors.scene import Finding, Scene
from stallwatch.model.guard import guarded
from stallwatch.model.incident import Incident, plain
from stallwatch.model.text import likeness
from stallwatch.recovery import plans
from stallwatch.recovery.stopping import Stopper

if TYPE_CHECKING:
    from stallwatch.recovery.orders import Order
    from stallwatch.tracking.runs import Run
    from stallwatch.watchdog import Watchdog


class Case:
    """An open incident, with the findings that it stands for and what is being done about them."""

    def __init__(
        self, watchdog: Watchdog, incident: Incident, finding: Finding, now: float
    ) -> None:
        self.watchdog, self.incident, self.opened = watchdog, incident, now
        self.kind, self.run = finding.kind, finding.run
        self.findings: list[Finding] = []
        self.untreated: list[Finding] = []
        self.orders: list[Order] = []
        self.actions: list[str] = []
        self.escalated = False

    def note(self, action: str) -> None:
        if len(self.actions) < 50:
            self.actions.append(action)

    def retract(self, action: str) -> None:
        if action in self.actions:
            self.actions.remove(action)

    def escalate(self, why: str) -> None:
        if not self.escalated:
            self.escalated = True
            self.announce("escalated", why)

    def announce(self, status: str, outcome: str) -> None:
        lasted = round(self.watchdog.clock() - self.opened, 3)
        self.watchdog.publish(
            replace(
                self.incident,
                status=status,
                at=time.time(),
                lasted=lasted,
                outcome=outcome,
                actions=list(self.actions),
            )
        )

    def is_over(self) -> bool:
        if orders := [order for order in self.orders if not order.withdrawn]:
            treated = {step for order in orders for step in order.members}
            rest = (
                f for f in self.findings if f.remedy == "each" and not treated.issuperset(f.steps)
            )
            return all(order.is_done() for order in orders) and all(
                finding.over() or (self.run and self.run.closed) for finding in rest
            )
        return bool(self.run and self.run.closed) or all(each.over() for each in self.findings)

    def outcome(self) -> str:
        if self.run is None:
            return "The threads have ended."
        if any(order.plan == "abort" and order.struck for order in self.orders):
            return "The run was stopped."
        if self.run.closed:
            return "The run failed." if self.run.failed else "The run has finished."
        return "Work has resumed."


class Cases:
    """A watchdog's open incidents. Used only under its lock."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self.open: list[Case] = []
        self.stopper = Stopper()

    @property
    def pending(self) -> bool:
        return bool(self.open or self.stopper.orders)

    def take(self, finding: Finding, scene: Scene) -> Case:
        from stallwatch.diagnosis.incidents import diagnose

        incident = diagnose(finding, scene)
        case = _same_cause(finding, incident)
        if case is None:
            case = Case(self._watchdog, incident, finding, scene.now)
            self.open.append(case)
            if finding.run is not None:
                finding.run.cases += (case,)
            self._watchdog.plugins.call(
                "stallwatch_opened", incident=incident, steps=finding.steps, scene=scene
            )
            self._watchdog.publish(incident)
        case.findings.append(finding)
        if finding.remedy != "never" and scene.settings.on_stall.recovers:
            case.untreated.append(finding)
        for step in finding.steps:
            step.case = case
        return case

    def cancel(self, run: Run, scene: Scene) -> None:
        if run.order is None or run.order.plan != "abort":
            finding = _overview(
                run, scene, "cancelled", f'Cancelled: "{plain(run.name)}" was told to stop'
            )
            finding.over = lambda: False
            self.stopper.add(plans.abort(self.take(finding, scene), run))

    def dump(self, run: Run, scene: Scene) -> Incident:
        from stallwatch.diagnosis.incidents import diagnose

        summary = f'"{plain(run.name)}" last made progress {scene.now - run.moved:.1f}s ago'
        return diagnose(_overview(run, scene, "dump", summary), scene)

    def treat(self, scene: Scene) -> None:
        for case in self.open:
            for finding in [each for each in case.untreated if each.ripe()]:
                case.untreated.remove(finding)
                with guarded("planning a recovery"):
                    for order in plans.for_finding(case, finding, scene):
                        self.stopper.add(order)

    def resolve(self, now: float) -> None:
        self.open = [case for case in self.open if not self._resolves(case, now)]

    def _resolves(self, case: Case, now: float) -> bool:
        over = True
        with guarded("checking on an incident"):
            over = case.is_over()
        if over:
            for finding in case.findings:
                for step in finding.steps:
                    if step.case is case:
                        step.case = None
                        step.run.look_by(now)
            if any(order.plan == "abort" and order.struck for order in case.orders):
                case.actions.append("raised StallError")
            if (run := case.run) is not None:
                run.cases = tuple(other for other in run.cases if other is not case)
                run.look_by(now)
            case.announce("resolved", case.outcome())
        return over


def _same_cause(finding: Finding, incident: Incident) -> Case | None:
    """The open case that a finding is part of: a retry that hangs again, or a like branch."""
    if finding.kind not in ("stall", "deadlock") or finding.run is None:
        return None
    around = {each for step in finding.steps for each in step.lineage()}
    for case in {*finding.run.cases, *(step.case for step in finding.steps if step.case)}:
        if any(order.restarted is not None and order.target in around for order in case.orders):
            return case
        if case.kind == finding.kind == "stall" and incident.culprits:
            known = set(map(likeness, case.incident.culprits))
            if known.issuperset(map(likeness, incident.culprits)):
                return case
    return None


def _overview(run: Run, scene: Scene, kind: str, summary: str) -> Finding:
    leaves = scene.tree(run).leaves
    return Finding(
        kind=kind, run=run, summary=summary, steps=leaves, quiet_for=scene.now - run.moved
    )
