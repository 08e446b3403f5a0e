"""One rule for all frameworks: a step is not retried once a tool inside it has finished, unless
that result is kept.

A tool counts however it has ended, and so does a step whose own policy allows no retry. What has
finished passes from a step to its parent as it closes: as a kept call (see `keeping`), or else as a
mark. An adapter can say that a step keeps its results itself, so that its own retry would not run
them again; a retry of any step further out still would.
"""

from __future__ import annotations

from stallwatch.model.policy import Policies
from stallwatch.recovery import keeping
from stallwatch.recovery.finished import Kept, call_of
from stallwatch.recovery.stops import Plan, StepState, state_of
from stallwatch.tracking.steps import Run, Step

MAX_CALLS = 10_000  # different tool calls that a run remembers


def keep_results(step: Step, *, for_parent: bool = False) -> None:
    """What has finished inside this step so far would not run again if it were retried. With
    `for_parent`, nor if its parent were."""
    if step.recovery is not None:
        state = state_of(step)
        state.had_effects |= bool(state.take_kept())
        state.has_effects, state.kept_for_parent = False, for_parent


def forbid_retry(step: Step) -> None:
    """This step must not run again. A fallback may still replace it."""
    state_of(step).no_retry = True


def note_end(policies: Policies, step: Step) -> None:
    """On the step's own thread, as it closes."""
    if step.kind == "tool":
        if len(calls := state_of(step.run).calls) < MAX_CALLS:
            calls.add(call_of(step))
    elif step.recovery is None and not policies.table:
        return
    state = None if step.recovery is None else state_of(step)
    if (kept := _finished_in(step, state, policies)) == []:
        return
    around = step.parent
    if around is None or around.closed:
        around = next((each for each in step.ancestry() if not each.closed), None)
    if around is not None:
        holder = state_of(around)
        if kept:
            holder.kept_size += sum(each.size for each in kept)
        if kept and holder.kept_size <= keeping.MAX_SIZE:
            keeping.note_blocks(step, kept)
            holder.kept.extend(kept)
        else:
            holder.had_effects = True
            holder.has_effects |= not (state and state.kept_for_parent)


def _finished_in(step: Step, state: StepState | None, policies: Policies) -> list[Kept] | None:
    """The tool calls that a step stands for, or None unless all their results are kept."""
    if state is None:
        return None if step.kind == "tool" or policies.forbids_retry(step) else []
    inside, returned, stop = state.take_kept(), state.returned, state.interrupted and state.stop
    state.returned = None
    # The stuck tool is stopped for a retry of a step around it: the user has asked for that.
    is_redone = stop and stop.plan is Plan.RETRY and step in stop.culprit.ancestry()
    if state.replayed:
        return inside
    if step.kind == "tool" and not is_redone:
        return keeping.keep(step, *returned) if returned and not (stop or state.attempts) else None
    is_wasted = inside and not keeping.is_of_use(step)
    return None if is_wasted or state.had_effects or policies.forbids_retry(step) else inside


def can_bar_repeats(run: Run) -> bool:
    return len(state_of(run).calls) < MAX_CALLS


def runs_once(policies: Policies, step: Step) -> bool:
    """Whether a retry of a step around this one would repeat something that it must not."""
    has_effects = step.recovery is not None and state_of(step).has_effects
    return has_effects or policies.forbids_retry(step)
