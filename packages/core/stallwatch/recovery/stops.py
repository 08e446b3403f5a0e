"""The state machine of recovery.

A *stop* is a request that one step, its *target*, and all inside it end. Its *plan* says what then
happens in the target's place:

    RETRY     the same call is made again
    FALLBACK  the user's function gives the result
    TELL      a note for the model is the result
    TIME_OUT  a timeout is raised. If it leaves the step around the target, that is given up too
    ABORT     the target is the run, and its caller gets a `StallError`

The states of a stop:

    ASKED ───▶ IN_FORCE ───▶ ANSWERED        ASKED       nothing has been touched yet
      │                                      IN_FORCE    nothing new starts inside the target
      ▼                                      ANSWERED    the plan has been carried out
    WITHDRAWN                                WITHDRAWN   the stuck step came round by itself

The stages of each step under it, which `stopper` moves along as time passes:

    UNTOUCHED ───▶ SOFT ───▶ HARD            SOFT   it has had an ordinary `TimeoutError`
                                             HARD   it carried on, and gets `Interrupted`, which
                                                    `except Exception` doesn't catch

A thread that outlasts those, or that no exception can reach, is abandoned (see `abandoning`).

The rules:

1. A step that ends while it is UNTOUCHED keeps its result. After that, whatever it returns or
   raises is dropped, since a cut stream or a killed child can look like a clean end.
2. Each step gets the ordinary exception before the uncatchable one, even if a step inside it
   didn't stop for the ordinary one.
3. The program's own reasons to end win: Ctrl-C, `SystemExit`, and a task's cancellation by others.
4. No step is retried once a tool inside it has finished, unless that result is kept (`effects`).
5. A caller that has had a tool's timeout may answer it by starting over. So inside the caller's
   step, that call and those before it get the timeout again, without being made.
6. An abort takes the place of any other stop, and is never withdrawn.

The watchdog's thread asks for stops and sends the interrupts. The step's own thread carries out the
plan, in `StepState.after_attempt`. They share no lock: each change is one assignment, and the one
decision that both could make, rule 1, is made on the step's thread, where an interrupt surfaces.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from enum import Enum, IntEnum, auto
from math import inf
from typing import Any, NoReturn, Protocol

from stallwatch.cpython import cancelling
from stallwatch.model.errors import Interrupted, StallError, causes_of, timing_out
from stallwatch.model.incident import Incident
from stallwatch.recovery import replacements
from stallwatch.recovery.finished import Finished, call_of
from stallwatch.tracking.pool_jobs import has_queued_job
from stallwatch.tracking.repeats import discount, start_over
from stallwatch.tracking.steps import Run, Step
from stallwatch.tracking.stoppable import Job
from stallwatch.tracking.tree import label

CLEAN_UP = 2.5  # seconds that a step gets for its `except` and `finally` blocks


class Plan(Enum):
    RETRY, FALLBACK, TELL, TIME_OUT, ABORT = auto(), auto(), auto(), auto(), auto()


class Status(Enum):
    ASKED, IN_FORCE, ANSWERED, WITHDRAWN = auto(), auto(), auto(), auto()


class Stage(IntEnum):
    UNTOUCHED, SOFT, HARD = range(3)


class Case(Protocol):
    """An open incident, as recovery sees it."""

    incident: Incident
    run: Run | None
    stops: list[Stop]

    def note(self, action: str) -> None: ...
    def escalate(self, why: str) -> None: ...


class Stop:
    """`culprit` is the stuck step: the target, or one inside it."""

    def __init__(
        self,
        case: Case,
        plan: Plan,
        target: Step,
        culprit: Step,
        fallback: Callable[[Incident, Any], Any] | None = None,
    ) -> None:
        self.case, self.plan, self.fallback = case, plan, fallback
        self.target, self.culprit = target, culprit
        self.status = Status.ASKED
        self.members: dict[Step, None] = {}  # all that it has applied to, the target first
        self.touched = False  # any of them
        self.answered_at = inf
        self.if_unhandled: Callable[[], Stop] | None = None  # for TIME_OUT
        self.successor: Stop | None = None  # took its place, and is for the stopper to carry out
        case.stops.append(self)
        if plan is Plan.ABORT:
            self.enforce()
            for step in list(target.run.steps):
                self.include(step)

    @property
    def has_killed_the_run(self) -> bool:
        return self.plan is Plan.ABORT and self.touched

    @property
    def is_note(self) -> bool:
        """Whether it tells the caller of a tool."""
        return self.plan is Plan.TELL or (self.plan is Plan.TIME_OUT and self.target.kind == "tool")

    def include(self, step: Step) -> None:
        self.members[step] = None
        state = state_of(step)
        has_restarted = self.status is Status.ANSWERED and step is self.target
        aborts = self.plan is Plan.ABORT and state.stop and state.stop.plan is not Plan.ABORT
        if aborts or not (state.stop or has_restarted):
            state.stop = self

    def enforce(self) -> None:
        if self.status is Status.ASKED:
            self.status = Status.IN_FORCE

    def withdraw_if_needless(self) -> bool:
        if self.status is Status.ASKED and (self.culprit.closed or self.culprit.case is None):
            self.status = Status.WITHDRAWN
            for state in map(state_of, self.members):
                if state.stop is self:
                    state.stop = None
        return self.status is Status.WITHDRAWN

    def touch(self, step: Step, stage: Stage = Stage.SOFT) -> None:
        """The step is getting an exception, so its result and those around it no longer count."""
        self.enforce()
        self.touched = True
        state = state_of(step)
        state.stage = max(state.stage, stage)
        each: Step | None = step
        while each is not None:
            if state_of(each).stop is self:
                state_of(each).interrupted = True
            each = None if each is self.target else each.parent or each.run.outer

    def report(self, verb: str, step: Step) -> None:
        self.case.note(f"{verb} {label(step.name, step.agent)}")

    def abort_instead(self, why: str | None = None) -> Stop:
        if why:
            self.case.escalate(f"{why}, so the run is being aborted.")
        run = self.target.run
        self.successor = Stop(self.case, Plan.ABORT, run, run)
        return self.successor

    def error(self, step: Step, *, timeout: bool) -> StallError:
        """Frameworks hand the text of a step's error to a model, or to the user as an answer. So
        only the error of an abort has the incident as its text, and not where a model reads it."""
        kind: Any = step.error_type
        incident = self.case.incident
        error: StallError = (timing_out(kind) if timeout else kind)(incident)
        is_read = step.parent and step.origin and step.origin.answers_model
        if is_read or (timeout and step.kind == "tool"):
            error.args = (replacements.text_of(incident),)
        elif timeout:
            error.args = (replacements.TIMED_OUT,)
        return error

    def error_out_of(self, step: Step) -> BaseException:
        """What a step that ends here raises to the code around it."""
        self.touch(step)
        around = step.parent and state_of(step.parent)
        if around and around.stop is self and around.stage is Stage.HARD:
            return Interrupted()
        return self.error(step, timeout=self.plan is not Plan.ABORT)

    def replacement(self, *, awaited: bool) -> Job:
        """What runs in place of the target's attempt."""
        step, incident = self.target, self.case.incident
        if self.plan is Plan.RETRY:
            assert step.job is not None
            return step.job
        if self.plan is Plan.TIME_OUT:
            return self.raise_timeout, (), {}
        if self.plan is Plan.TELL:
            return replacements.note(step, incident, awaited=awaited)
        assert self.fallback is not None
        return replacements.fallback(step, self.fallback, incident, awaited=awaited)

    def would_repeat_work(self) -> bool:
        """For a retry. A step inside that has not ended has not handed on what it has done, and a
        job that is still queued would run beside its twin."""
        if state_of(self.target).has_effects or has_queued_job(self.target):
            return True
        inside = [each for each in list(self.members) if each is not self.target]
        return any(
            state_of(each).kept
            or state_of(each).owed
            or (each.kind == "tool" and not each.closed and each not in self.culprit.ancestry())
            for each in inside
        )

    @property
    def may_have_successor(self) -> bool:
        """Whether a step's own thread may yet put another stop in this one's place."""
        if self.plan is Plan.TIME_OUT:
            return not (self.successor or self.target.parent is None or self.target.parent.closed)
        return self.status is Status.ANSWERED and self._is_owed_calls

    @property
    def _is_owed_calls(self) -> bool:
        return not self.target.closed and bool(state_of(self.target).owed)

    def restart(self, step: Step) -> None:
        """The replacement is about to run as `step`: the target, or its stand-in."""
        name, run, state = label(step.name, step.agent), step.run, state_of(step)
        self.case.note(_DONE[self.plan].format(name))
        began = self.target.started  # a stand-in has not started yet
        self.target, self.status = step, Status.ANSWERED
        self.answered_at = step.alive = run.moved = run.clock()
        state.attempts += 1
        state.replaced = self.plan is not Plan.RETRY
        if self.plan is Plan.RETRY:
            state.owed, state.retry = state.take_kept(), self
        step.io = step.case = None
        start_over(step)
        for each in step.lineage():  # the hang has had its incident, and is no loop's time too
            discount(each, self.answered_at - began, self.answered_at)
        if state.stop is self:  # an abort may have taken its place
            state.stop, state.stage, state.interrupted = None, Stage.UNTOUCHED, False
            state.exit = None
        run.look_by(self.answered_at + run.settle)

    def raise_timeout(self) -> NoReturn:
        if (around := self.target.parent) is not None:
            state_of(around).timed_out = self
        if self.is_note:
            run = state_of(self.target.run)
            run.barred += ((self, {*run.calls, call_of(self.target)}),)
        raise self.error(self.target, timeout=True) from None

    def is_done(self) -> bool:
        """Whether the target has ended, or its new attempt is getting somewhere."""
        target, run = self.target, self.target.run
        if run.closed or self.status is Status.WITHDRAWN:
            return True
        if self.plan is Plan.TIME_OUT and self.status is Status.ANSWERED and target.parent:
            return target.parent.closed or run.clock() > self.answered_at + CLEAN_UP
        stuck_again = target.case is not None or target.stopping
        moving = min(target.alive, run.moved) > self.answered_at
        return target.closed or (moving and not stuck_again and not self._is_owed_calls)


_DONE = {
    Plan.RETRY: "retried {}",
    Plan.FALLBACK: "replaced {} by its fallback",
    Plan.TELL: "told the model that {} was stopped",
    Plan.TIME_OUT: "raised a timeout from {}",
}


class StepState(Finished):
    """All that recovery knows of one step. It is `Step.recovery`, once there is anything."""

    stop: Stop | None = None
    stage = Stage.UNTOUCHED
    interrupted = False  # it, or a step inside it, has been touched
    exit: BaseException | None = None  # the Ctrl-C that an interrupt came on top of

    attempts = 0  # restarts
    replaced = False  # what runs now is a fallback or a note
    retry: Stop | None = None  # has started this attempt
    timed_out: Stop | None = None  # gave a timeout to this step's code
    notes = 0  # of a run: the incidents that were answered with a note
    barred: tuple[tuple[Stop, set[int]], ...] = ()  # of a run: the calls before each tool's timeout

    @property
    def stopped(self) -> bool:
        return (stop := self.stop) is not None and stop.status in (Status.IN_FORCE, Status.ANSWERED)

    def error_within(self, step: Step, *, new_work: bool) -> BaseException | None:
        """What a hook or a request inside the step raises."""
        if (stop := self.stop) is None or not self.stopped:
            return None
        if step is stop.target and stop.plan is Plan.ABORT and not step.armed:
            return stop.error_out_of(step)  # asked on behalf of the run's caller
        if self.stage is Stage.HARD:
            return Interrupted()
        if new_work and self.interrupted and sys.exception() is not None:
            return None  # it is cleaning up
        self.note_interrupt(step, Stage.SOFT)
        return stop.error(step, timeout=True)

    def refusal(self, child: Step) -> BaseException | None:
        """What is raised in place of opening a step inside this one."""
        if (stop := self.stop) and self.stopped:
            return stop.error_out_of(child)
        for stop, calls in self.barred if child.kind == "tool" else ():
            is_callers = any(each is stop.target.parent for each in child.lineage())
            if is_callers and stop.may_have_successor and call_of(child) in calls:
                error = stop.error(child, timeout=True)
                error.args = (replacements.REPEATED_CALL,)
                return error
        return None

    def note_interrupt(self, step: Step, stage: Stage) -> None:
        if (stop := self.stop) is not None:
            first = self.stage is Stage.UNTOUCHED
            stop.touch(step, stage)
            if first:
                stop.report("interrupted", step)

    def after_attempt(
        self, step: Step, error: BaseException | None, *, awaited: bool
    ) -> Job | None:
        """What runs next. None if the attempt's own outcome stands; it raises if neither does."""
        if self.stop is None and self.timed_out is not None and _is_from_a_stop(error):
            self._give_up_around(step, self.timed_out)
        if (stop := self.stop) is None:
            return None
        if (ending := self._programs_own_ending(step, error)) is not None:
            if ending is error:
                return None
            raise ending from None
        if not self.interrupted and (stop.plan is not Plan.ABORT or error is None):
            return None
        if stop.plan is Plan.RETRY and step is stop.target and stop.would_repeat_work():
            stop = stop.abort_instead(f"{label(step.name, step.agent)} can't safely be run again")
        if stop.plan is Plan.ABORT or step is not stop.target or step.closed:
            raise stop.error_out_of(step) from None
        if step.job is None and stop.plan is not Plan.TIME_OUT:  # a stream, whose first item is out
            raise stop.abort_instead().error_out_of(step) from None
        job = stop.replacement(awaited=awaited)
        stop.restart(step)
        if stop.plan is Plan.TIME_OUT:  # here, since a `with` block runs no job
            stop.raise_timeout()
        return job

    def _give_up_around(self, step: Step, timed_out: Stop) -> None:
        assert timed_out.if_unhandled is not None
        timed_out.successor = stop = timed_out.if_unhandled()
        for each in step.ancestry():
            stop.include(each)
            if each is stop.target:
                break
        stop.touch(step)

    def _programs_own_ending(self, step: Step, error: BaseException | None) -> BaseException | None:
        if step.task is not None and (theirs := cancelling.take_back(step.task, error)):
            return theirs
        return error if isinstance(error, GeneratorExit) else exit_among(error) or self.exit


def state_of(step: Step) -> StepState:
    if not isinstance(state := step.recovery, StepState):
        made = StepState()
        if step.recovery is None:  # again, with no call before the store
            step.recovery = made
        return state_of(step)
    return state


def is_aborted(run: Run) -> bool:
    return (stop := state_of(run).stop) is not None and stop.plan is Plan.ABORT


def _is_from_a_stop(error: BaseException | None) -> bool:
    return any(isinstance(each, StallError) for each in causes_of(error))


def exit_among(error: BaseException | None) -> BaseException | None:
    """The Ctrl-C or exit that is on its way up, though another error may have come on top of it."""
    return next((each for each in causes_of(error) if isinstance(each, _EXITS)), None)


_EXITS = (KeyboardInterrupt, SystemExit)
