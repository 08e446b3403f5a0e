"""Open incidents. One opens once, may escalate, and resolves once."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stallwatch.cpython.threads import with_programs_signals
from stallwatch.detectors.scene import Scene
from stallwatch.diagnosis.incidents import diagnose, undiagnosed
from stallwatch.engine.isolation import Isolation
from stallwatch.engine.plugins import Plugins, call, name_of
from stallwatch.model.fields import PAGE
from stallwatch.model.guard import guarded
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.model.text import likeness
from stallwatch.recovery import plans
from stallwatch.recovery.stopper import Stopper
from stallwatch.recovery.stops import Status, Stop, is_aborted
from stallwatch.tracking.finding import Finding
from stallwatch.tracking.steps import Run

MAX_ACTIONS = 1000


class Case:
    """An open incident, with the findings that it stands for and what is being done about them."""

    def __init__(
        self,
        incident: Incident,
        finding: Finding,
        clock: Callable[[], float],
        publish: Callable[[Incident], None],
    ) -> None:
        self.incident, self.kind, self.run = incident, finding.kind, finding.run
        self.keys: set[object] = set()
        self._clock, self._publish, self._opened = clock, publish, clock()
        self.findings: list[Finding] = []
        self.untreated: list[Finding] = []
        self.stops: list[Stop] = []
        self.actions: list[str] = []
        self.escalated = False

    @property
    def priority(self) -> int:
        return self.incident.priority

    @property
    def is_warning(self) -> bool:
        return self.incident.urgency is not None and self.incident.urgency < PAGE

    def add(self, finding: Finding) -> None:
        if finding.action and finding.key not in self.keys:
            self.note(finding.action)
        self.keys.add(finding.key)
        self.findings.append(finding)
        for step in finding.steps:
            step.case = self

    def note(self, action: str) -> None:
        if len(self.actions) < MAX_ACTIONS:
            self.actions.append(action)

    def escalate(self, why: str) -> None:
        """Recovery has not settled it."""
        if not self.escalated:
            self.escalated = True
            self.announce(replace(self.incident, urgency=None), "escalated", why)

    def worsen(self, incident: Incident) -> None:
        """A warning has become more urgent, and this is what it looks like now."""
        self.incident = replace(incident, id=self.incident.id, urgency=incident.priority)
        self.announce(self.incident, "escalated", "")

    def announce(self, incident: Incident, status: str, outcome: str) -> None:
        lasted = round(self._clock() - self._opened, 3)
        self._publish(
            replace(
                incident,
                status=status,
                at=time.time(),
                lasted=lasted,
                outcome=outcome,
                actions=list(self.actions),
            )
        )

    def is_over(self) -> bool:
        if stops := [stop for stop in self.stops if stop.status is not Status.WITHDRAWN]:
            treated = {step for stop in stops for step in list(stop.members)}
            rest = (
                f for f in self.findings if f.remedy == "each" and not treated.issuperset(f.steps)
            )
            return all(stop.is_done() for stop in stops) and all(
                finding.over() or (self.run and self.run.closed) for finding in rest
            )
        return bool(self.run and self.run.closed) or all(each.over() for each in self.findings)

    @property
    def has_killed_the_run(self) -> bool:
        """Its own abort counts, and so does another incident's."""
        aborted = self.run is not None and self.run.interrupted and is_aborted(self.run)
        return aborted or any(stop.has_killed_the_run for stop in self.stops)

    def outcome(self) -> str:
        if self.run is None:
            return "The threads have ended."
        if self.has_killed_the_run:
            return "The run was stopped."
        return self.run.ending if self.run.closed else "Work has resumed."


class Cases:
    """An engine's open incidents. Used only by the thread that is looking."""

    def __init__(
        self,
        clock: Callable[[], float],
        publish: Callable[[Incident], None],
        isolation: Isolation,
        plugins: Plugins,
    ) -> None:
        self._clock, self._publish = clock, publish
        self._isolation, self._plugins = isolation, plugins
        self.open: dict[Case, None] = {}
        self._stopper = Stopper()

    @property
    def pending(self) -> bool:
        return bool(self.open or self._stopper.stops)

    @property
    def failed_recoveries(self) -> int:
        """How many steps are still open although all has been tried to stop them."""
        return self._stopper.failed

    def take(self, finding: Finding, scene: Scene) -> Case:
        """Open an incident for a finding, or add the finding to the incident that it belongs to."""
        case = _same_key(finding)
        if (
            case is not None
            and Incident.priority_of(finding.kind, finding.priority) <= case.priority
        ):
            return case
        incident = self._diagnosed(finding, scene)
        if (case := case or _same_cause(finding, incident)) is None:
            for hook in self._plugins.implementing("stallwatch_opened"):
                told = partial(call, hook, incident=incident, steps=finding.steps, scene=scene)
                self._isolation.run(f"the plugin {name_of(hook.plugin)}", told, hook)
            case = self.open_with(incident, finding)
        else:
            if incident.priority > case.priority and case.incident.urgency is not None:
                case.worsen(incident)
            case.add(finding)
        if finding.remedy != "never" and scene.settings.on_stall.recovers:
            case.untreated.append(finding)
        return case

    def _diagnosed(self, finding: Finding, scene: Scene) -> Incident:
        """Trouble is reported even if nothing more can be said about it."""
        made: list[Incident] = []
        self._isolation.run("diagnosing an incident", lambda: made.append(diagnose(finding, scene)))
        return made[0] if made else undiagnosed(finding)

    def open_with(self, incident: Incident, finding: Finding) -> Case:
        case = Case(incident, finding, self._clock, self._publish)
        case.add(finding)
        self.open[case] = None
        if finding.run is not None:
            finding.run.cases += (case,)
        self._publish(replace(incident, actions=list(case.actions)) if case.actions else incident)
        return case

    def cancel(self, run: Run, scene: Scene) -> None:
        if not is_aborted(run):
            finding = _overview(
                run, scene, "cancelled", f'Cancelled: "{plain(run.name)}" was told to stop'
            )
            finding.over = lambda: False
            self._stopper.add(plans.abort(self.take(finding, scene), run))

    def dump(self, run: Run, scene: Scene) -> Incident:
        summary = f'"{plain(run.name)}" last made progress {scene.now - run.moved:.1f}s ago'
        return diagnose(_overview(run, scene, "dump", summary), scene)

    def plan(self, scene: Scene) -> None:
        for case in [case for case in self.open if case.untreated]:
            self._isolation.run("planning a recovery", partial(self._plan, case, scene))

    def _plan(self, case: Case, scene: Scene) -> None:
        for finding in [each for each in case.untreated if each.ripe()]:
            case.untreated.remove(finding)
            for stop in plans.Planner(case, finding, scene).stops():
                self._stopper.add(stop)

    def recover(self, scene: Scene) -> None:
        self.plan(scene)
        if self._stopper.stops:
            advance = partial(self._stopper.advance, scene)  # it may give a pool a new thread
            self._isolation.run("stopping a step", partial(with_programs_signals, advance))

    def resolve(self, now: float) -> None:
        if self.open:
            self._isolation.run("checking on the open incidents", partial(self._resolve, now))

    def _resolve(self, now: float) -> None:
        for case in list(self.open):
            over = True
            with guarded("checking on an incident"):
                over = case.is_over()
            if over and case in self.open:
                del self.open[case]
                _close(case, now)


def _close(case: Case, now: float) -> None:
    for finding in case.findings:
        for step in finding.steps:
            if step.case is case:
                step.case = None
                step.run.look_soon(now)
    if case.has_killed_the_run:
        case.actions.append("raised StallError")
    if (run := case.run) is not None:
        run.cases = tuple(other for other in run.cases if other is not case)
        run.look_soon(now)
    case.announce(
        replace(case.incident, stopped=case.has_killed_the_run), "resolved", case.outcome()
    )


def _cases_of(finding: Finding) -> list[Case]:
    """Those of its run, and those that its steps have, which may be another run's."""
    found = (*(finding.run.cases if finding.run else ()), *(step.case for step in finding.steps))
    return [case for case in dict.fromkeys(found) if isinstance(case, Case)]


def _same_key(finding: Finding) -> Case | None:
    cases = () if finding.key is None else _cases_of(finding)
    return next((case for case in cases if finding.key in case.keys), None)


def _same_cause(finding: Finding, incident: Incident) -> Case | None:
    """The open case that a finding is part of: a retry that hangs again, a like branch, or an
    early warning about the same step."""
    if finding.kind == "livelock":
        alike = (case for case in _cases_of(finding) if case.kind == finding.kind)
        return next(
            (case for case in alike if set(case.incident.cycle) == set(incident.cycle)), None
        )
    if finding.kind not in ("stall", "deadlock") or finding.run is None:
        return None
    around = {each for step in finding.steps for each in step.lineage()}
    for case in _cases_of(finding):
        if any(stop.status is Status.ANSWERED and stop.target in around for stop in case.stops):
            return case
        if case.kind == finding.kind == "stall" and incident.culprits:
            known = set(map(likeness, case.incident.culprits))
            if known.issuperset(map(likeness, incident.culprits)):
                return case
            if any(step.case is case for step in finding.steps):
                return case
    return None


def _overview(run: Run, scene: Scene, kind: str, summary: str) -> Finding:
    leaves = scene.tree(run).leaves
    return Finding(
        kind=kind, run=run, summary=summary, steps=leaves, quiet_for=scene.now - run.moved
    )
