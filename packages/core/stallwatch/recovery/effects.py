"""One rule for all frameworks: a step is not retried once a tool inside it has finished.

A tool counts however it has ended, and so does a step whose own policy allows no retry. The mark
passes from a step to its parent as it closes. An adapter can say that a step keeps its results, so
that its own retry would not run them again; a retry of any step further out still would.
"""

from __future__ import annotations

from stallwatch.model.policy import Policies
from stallwatch.recovery.stops import Plan, StepState, state_of
from stallwatch.tracking.steps import Step


def keep_results(step: Step, *, for_parent: bool = False) -> None:
    """What has finished inside this step so far would not run again if it were retried. With
    `for_parent`, nor if its parent were."""
    if step.recovery is not None:
        state = state_of(step)
        state.has_effects, state.kept_for_parent = False, for_parent


def forbid_retry(step: Step) -> None:
    """This step must not run again. A fallback may still replace it."""
    state_of(step).no_retry = True


def note_end(policies: Policies, step: Step) -> None:
    """On the step's own thread, as it closes."""
    if step.recovery is None:  # the two common cases
        if step.kind != "tool" and not policies.table:
            return
        above = parent.recovery if (parent := step.parent) and not parent.closed else None
        if isinstance(above, StepState) and above.has_effects:
            return
    state = None if step.recovery is None else state_of(step)
    # Being stopped for a retry of a step around it is no end: the user has asked for that retry.
    is_redone = state and state.interrupted and state.stop and state.stop.plan is Plan.RETRY
    had_effects = (step.kind == "tool" and not is_redone) or (state and state.had_effects)
    if had_effects or policies.forbids_retry(step):
        around = (state_of(each) for each in step.ancestry() if not each.closed)
        if (holder := next(around, None)) is not None:
            holder.had_effects = True
            if not (state and state.kept_for_parent):
                holder.has_effects = True


def runs_once(policies: Policies, step: Step) -> bool:
    """Whether a retry of a step around this one would repeat something that it must not."""
    has_effects = step.recovery is not None and state_of(step).has_effects
    return has_effects or policies.forbids_retry(step)
