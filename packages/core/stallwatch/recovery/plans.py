"""Chooses, for a finding and under the user's policies, which step is stopped and what follows."""

from __future__ import annotations

from functools import partial

from stallwatch.cpython.frames import function_of
from stallwatch.model.policy import Recover, lookup
from stallwatch.recovery import effects, keeping
from stallwatch.recovery.stops import Case, Plan, Stop, state_of
from stallwatch.recovery.workers import can_interrupt
from stallwatch.stacks.look import Look
from stallwatch.stacks.trail import frames_along, trail_of
from stallwatch.tracking.finding import Finding
from stallwatch.tracking.steps import Run, Step
from stallwatch.tracking.tree import label

MAX_NOTES = 5  # incidents of one run that are answered with notes; the next aborts it


def abort(case: Case, run: Run) -> Stop:
    return Stop(case, Plan.ABORT, run, run)


class Planner:
    """For one finding."""

    def __init__(self, case: Case, finding: Finding, look: Look) -> None:
        self._case, self._finding, self._look = case, finding, look
        self._policies = look.settings.on_stall

    def stops(self) -> list[Stop]:
        finding, run = self._finding, self._finding.run
        if run is None or run.closed:
            return []
        if finding.remedy in ("run", "loop"):
            return self._for_the_run(run)
        steps = [step for step in finding.steps if not step.closed and self._policy(step)]
        if finding.remedy == "again":
            return [Stop(self._case, Plan.RETRY, s, s) for s in steps if self._is_cheap_to_redo(s)]
        if finding.remedy == "one" and steps:
            return [self._for_one_of(steps)]
        stops: dict[Step, Stop] = {}
        for step in steps:
            choice = self._choose(step)
            if step.closed:  # it has finished meanwhile
                continue
            if choice is None:
                return [*stops.values(), self._give_up(step)]
            if choice[1] not in stops:
                stops[choice[1]] = self._stop(*choice, step)
        return list(stops.values())

    def _policy(self, step: Step) -> Recover | None:
        return self._policies.of(step, self._finding.kind)

    def _for_the_run(self, run: Run) -> list[Stop]:
        """A loop or a cap is not one step's doing. The steps of a loop may have closed."""
        finding, policies = self._finding, self._policies
        named = (name for culprit in finding.culprits for name in reversed(culprit.path))
        own = [policies.table[name] for name in named if name in policies.table]
        concerned = [*finding.victims, *finding.steps] or [run]
        chosen = own or [policies.of(step, finding.kind, by_kind=False) for step in concerned]
        if not any(chosen):
            return []
        tells = finding.remedy == "loop" and all(each.tells_model for each in chosen if each)
        if tells and (choice := _answer(self._case, concerned[0])):
            stop = self._stop(*choice, choice[1])
            stop.enforce()  # a loop keeps moving, which must not pass for its end
            return [stop]
        return [abort(self._case, run)]

    def _for_one_of(self, steps: list[Step]) -> Stop:
        """Where the stopped attempt can't let go of what it holds, a second would be stuck too."""
        stacks = self._look.stacks
        victims = [s for s in self._finding.victims if s in steps and can_interrupt(s, stacks)]
        for victim in victims:
            if choice := self._choose(victim):
                return self._stop(*choice, victim)
            if victim.attempts:
                break
        return self._give_up((victims or steps)[0])

    def _is_cheap_to_redo(self, step: Step) -> bool:
        is_first = step.kind == "model" and not step.attempts
        return (
            is_first
            and self._choose(step) == (Plan.RETRY, step)
            and can_interrupt(step, self._look.stacks)
        )

    def _choose(self, step: Step) -> tuple[Plan, Step] | None:
        """The plan for a stuck step and its target, or None if only an abort is left."""
        policy = self._policy(step)
        if policy is None or any(state_of(each).replaced for each in step.lineage()):
            return None
        callable_ = next((each for each in step.lineage() if each.job), None)  # no `with` block
        if callable_ and self._has_done_its_work(callable_):
            callable_ = None
        if callable_ and self._may_retry(callable_, policy):
            return Plan.RETRY, callable_
        if policy.fallback:
            # A fallback is written for the step that it is named for, and gets that step's input.
            named = lookup(self._policies.table, step)
            target = callable_ if named is None else named[1]
            is_fit = target and target.job and not self._has_done_its_work(target)
            return (Plan.FALLBACK, target) if target and is_fit else None
        if step.kind == "model" and policy.retries:
            return Plan.TIME_OUT, step
        return _answer(self._case, step) if policy.tells_model else None

    def _may_retry(self, step: Step, policy: Recover) -> bool:
        if step.attempts >= policy.retries_of(step.kind) or state_of(step).no_retry:
            return False
        frames = frames_along(trail_of(step, self._look.stacks))
        return not any(
            effects.runs_once(self._policies, each) or keeping.may_be_undone(each, frames)
            for each in self._look.tree(step.run).below(step)
        )

    def _has_done_its_work(self, step: Step) -> bool:
        after = {
            name for each in step.frameworks() for name in each.after_the_work.get(step.kind, ())
        }
        trail = trail_of(step, self._look.stacks) if after else []
        return any(function_of(frame) in after for frame in frames_along(trail))

    def _stop(self, plan: Plan, target: Step, culprit: Step) -> Stop:
        return _stop(self._case, plan, target, culprit, self._policy(culprit))

    def _give_up(self, step: Step) -> Stop:
        policy = self._policy(step)
        if policy is None or not (policy.retries_of(step.kind) or policy.fallback):
            if policy and policy.tells_model and state_of(step.run).notes >= MAX_NOTES:
                _escalate(self._case, step, f"is stuck, and the run has had {MAX_NOTES} notes")
        elif any(each.attempts for each in step.lineage()):
            _escalate(self._case, step, _USED_UP)
        else:
            _escalate(self._case, step, "can't safely be run again or replaced")
        return abort(self._case, step.run)


_USED_UP = "is stuck again, and its policy is used up"


def _escalate(case: Case, step: Step, why: str) -> None:
    case.escalate(f"{label(step.name, step.agent)} {why}, so the run is being aborted.")


def _has_told(case: Case) -> bool:
    return any(stop.is_note for stop in case.stops)


def _answer(case: Case, step: Step) -> tuple[Plan, Step] | None:
    """The tool at or around a step whose caller is told, and how.

    A result that a model will read can be a note. The program's own code would take a note for a
    real result, so a tool that it has written and called itself raises a timeout.
    """
    if state_of(step.run).notes >= MAX_NOTES and not _has_told(case):
        return None
    for each in step.ancestry():
        if each.origin and each.origin.answers_model and each.job is not None:
            return Plan.TELL, each
    own = (each for each in step.ancestry() if each.kind == "tool" and each.origin is None)
    tool = next((each for each in own if not each.closed), None)
    return (Plan.TIME_OUT, tool) if tool and effects.can_bar_repeats(tool.run) else None


def _stop(case: Case, plan: Plan, target: Step, culprit: Step, policy: Recover | None) -> Stop:
    had_told = _has_told(case)
    stop = Stop(case, plan, target, culprit, policy.fallback if policy else None)
    state_of(target.run).notes += stop.is_note and not had_told
    if plan is Plan.TIME_OUT:
        stop.if_unhandled = partial(_after_timeout, case, target, policy, target.attempts)
    return stop


def _after_timeout(case: Case, step: Step, policy: Recover | None, retries: int) -> Stop:
    """No fallback model, middleware or `except` block has taken over."""
    if policy and policy.tells_model and step.parent and (choice := _answer(case, step.parent)):
        return _stop(case, *choice, step, policy)
    if step.kind == "model":
        _escalate(case, step, _USED_UP if retries else "can't safely be run again")
    return abort(case, step.run)
