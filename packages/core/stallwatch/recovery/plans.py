"""Decides which step is stopped for a finding, and what follows."""

from __future__ import annotations

from stallwatch.cpython.frames import function_of
from stallwatch.model.policy import Recover
from stallwatch.recovery.orders import Case, Order
from stallwatch.recovery.reach import can_interrupt
from stallwatch.stacks.look import Look
from stallwatch.stacks.trail import trail_of
from stallwatch.tracking.finding import Finding
from stallwatch.tracking.steps import Run, Step
from stallwatch.tracking.tree import label


def for_finding(case: Case, finding: Finding, look: Look) -> list[Order]:
    policies, run = look.settings.on_stall, finding.run
    if run is None or run.closed:
        return []
    if finding.remedy == "run":
        concerned = [*finding.victims, *finding.steps] or [run]
        named = (name for culprit in finding.culprits for name in reversed(culprit.path))
        own = [policies.by_name[name] for name in named if name in policies.by_name]
        return [abort(case, run)] if any(own or (policies.of(s.names()) for s in concerned)) else []
    steps = [step for step in finding.steps if not step.closed and policies.of(step.names())]
    if finding.remedy == "one" and steps:
        victims = [s for s in finding.victims if s in steps and can_interrupt(s, look.stacks)]
        # Where the stopped attempt can't let go of what it holds, a second would be stuck too.
        for victim in victims:
            if order := _recovery(case, victim, policies.of(victim.names())):
                return [order]
            if victim.attempts:
                break
        return [_give_up(case, (victims or steps)[0], policies.of(steps[0].names()))]
    orders: dict[Step, Order] = {}
    for step in steps:
        order = (
            None
            if _has_done_its_work(step, look)
            else _recovery(case, step, policies.of(step.names()))
        )
        if step.closed:  # it has finished meanwhile
            continue
        if order is None:
            return [_give_up(case, step, policies.of(step.names()))]
        orders.setdefault(order.target, order)
    return list(orders.values())


def _has_done_its_work(step: Step, look: Look) -> bool:
    framework = step.origin and step.origin.framework
    after = framework.after_the_work if framework else ()
    trail = trail_of(step, look.stacks) if after else ()
    return any(function_of(frame) in after for each in trail for frame in each.frames)


def abort(case: Case, run: Run) -> Order:
    return Order(case, "abort", run, run)


def _recovery(case: Case, step: Step, policy: Recover | None) -> Order | None:
    """A retry or fallback of the innermost step that can be called again, if any is left."""
    target = next((each for each in step.lineage() if each.job is not None), None)
    if target is None or policy is None or any(each.replaced for each in step.lineage()):
        return None
    if target.attempts < policy.retries and target.retryable:
        return Order(case, "retry", target, step)
    return policy.fallback and Order(case, "fallback", target, step, policy.fallback)


def _give_up(case: Case, step: Step, policy: Recover | None) -> Order:
    if policy and (policy.retries or policy.fallback):
        again = any(each.attempts for each in step.lineage())
        why = "is stuck again, and its policy is used up" if again else "can't safely be run again"
        case.escalate(f"{label(step.name, step.agent)} {why}, so the run is being aborted.")
    return abort(case, step.run)
