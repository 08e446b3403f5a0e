"""Builds the incident for a finding."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import PurePath

from stallwatch.diagnosis.culprits import diagnose_step, diagnose_thread
from stallwatch.diagnosis.wording import deadlock_advice
from stallwatch.model.fields import Culprit, Span
from stallwatch.model.guard import guarded
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.stacks.look import Look
from stallwatch.tracking.finding import Finding
from stallwatch.tracking.steps import HISTORY, Run, Step
from stallwatch.tracking.tree import label, path_of

MAX_CULPRITS = 1000
MAX_CYCLE = 1000
MAX_OPEN_SPANS = 32


def diagnose(finding: Finding, look: Look) -> Incident:
    culprits, advice = list(finding.culprits[:MAX_CULPRITS]), finding.advice
    if len(culprits) == len(finding.steps) == 1 and not culprits[0].where:
        seen = diagnose_step(finding.steps[0], look).culprit  # the detector knows why, not where
        place = {"where": seen.where, "stack": seen.stack, "user_frames": seen.user_frames}
        culprits = [replace(culprits[0], **place)]  # type: ignore[arg-type]
    if not culprits:
        read = [diagnose_thread(thread, look) for thread in finding.threads[:MAX_CULPRITS]]
        read += (diagnose_step(step, look) for step in finding.steps[:MAX_CULPRITS])
        culprits = [each.culprit for each in read]
        if read and not advice and finding.kind == "deadlock":
            advice = deadlock_advice([each.wait for each in read], [c.blocked_on for c in culprits])
        elif read and not advice and finding.kind in ("stall", "exit_hang"):
            advice = read[0].advice
    incident = replace(undiagnosed(finding), culprits=culprits, advice=advice)
    return incident if finding.run is None else _with_run(incident, finding, finding.run, look)


def undiagnosed(finding: Finding) -> Incident:
    """What can be said of a finding without reading a stack."""
    culprits = list(finding.culprits[:MAX_CULPRITS]) or [
        Culprit(path_of(step)) for step in finding.steps[:MAX_CULPRITS]
    ]
    around = [each for step in [*finding.steps, *finding.victims][:1] for each in step.lineage()]
    total = len(finding.culprits or finding.threads or finding.steps)
    return Incident(
        kind=finding.kind,
        run=plain(finding.run.name if finding.run else PurePath(sys.argv[0]).name),
        run_id=plain(finding.run.id) if finding.run else None,
        ids=finding.run.known_by(around) if finding.run else {},
        urgency=finding.priority,
        summary=plain(finding.summary, 2000),
        cycle=list(finding.cycle[:MAX_CYCLE]),
        chain=list(finding.chain[:MAX_CYCLE]),
        culprits=culprits,
        more_culprits=max(total - MAX_CULPRITS, 0),
        quiet_for=round(finding.quiet_for, 3),
        waits=[list(pair) for pair in finding.waits[:MAX_CYCLE]],
        advice=finding.advice,
    )


def _with_run(incident: Incident, finding: Finding, run: Run, look: Look) -> Incident:
    now, history, stuck = look.now, run.history[-HISTORY:], set(finding.steps)
    open_steps = [step for step in look.tree(run).steps if step is not run]
    shown = sorted(open_steps, key=lambda step: step not in stuck)[:MAX_OPEN_SPANS]
    timeline = [
        Span(
            label(name, agent),
            round(now - started, 3),
            round(now - ended, 3),
            "failed" if failed else "done",
        )
        for name, agent, started, ended, failed, _ in history
    ] + [
        Span(
            label(s.name, s.agent),
            round(now - s.started, 3),
            None,
            "stuck" if s in stuck else "open",
        )
        for s in shown
    ]
    depth = 0
    with guarded("measuring a queue"):
        depth = run.queue_depth() if run.queue_depth else 0
    return replace(
        incident,
        branches=_branches(finding.steps[0], open_steps) if finding.steps else 0,
        steps_completed=run.completed,
        last_step=label(*history[-1][:2]) if history else None,
        last_step_ago=round(now - history[-1][3], 3) if history else None,
        queue_depth=depth,
        timeline=sorted(timeline, key=lambda span: -span.started),
    )


def _branches(culprit: Step, open_steps: list[Step]) -> int:
    """The size of the nearest fan-out that a step is part of."""
    for step in culprit.lineage():
        count = sum(other.parent is step.parent for other in open_steps)
        born = (step.parent or step).started  # an earlier parent may have had the same `id`
        for _, _, _, ended, _, family in list(step.run.history):
            alongside = ended >= born if step.batch is not None else ended > step.started
            count += alongside and family == (id(step.parent), step.batch)
        if count > 1:
            return count
    return 1
