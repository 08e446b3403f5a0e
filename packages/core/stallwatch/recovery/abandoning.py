"""Abandons a thread that can't be interrupted.

An interrupt stays queued on it where that is safe, so that the attempt ends if it ever wakes.
Meanwhile whoever waits for it gets an answer, from a stand-in thread where the step was a pool's
whole job, and the thread no longer holds up a join or the process's exit.
"""

from __future__ import annotations

import concurrent.futures
import threading
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from stallwatch.cpython import abandoning
from stallwatch.cpython.executors import PoolJob
from stallwatch.cpython.frames import function_of, innermost_own_line, is_ours, module_of
from stallwatch.cpython.threads import abandoned
from stallwatch.cpython.variables import local
from stallwatch.recovery import threads
from stallwatch.recovery.interrupts import Interrupts
from stallwatch.recovery.stops import Plan, Stop, state_of
from stallwatch.stacks.blocks import Reason, Sighting
from stallwatch.stacks.look import Look
from stallwatch.stacks.starters import starter_of
from stallwatch.tracking.steps import CURRENT, Run, Step
from stallwatch.tracking.tree import label


def let_go(step: Step) -> None:
    """Stop watching a step that may still be running. It stays stopped."""
    if isinstance(step, Run):
        step.close(TimeoutError())
    step.forget()


def abandon(interrupts: Interrupts, sighting: Sighting, look: Look) -> bool:
    """False if there is nobody to tell: the thread is the user's own, and so is the call on it."""
    stop, step = interrupts.stop, interrupts.step
    thread = next((t for t in threading.enumerate() if t.ident == sighting.thread), None)
    job = look.stacks.pools.jobs.get(sighting.thread or 0)
    lost = [s for s in step.lineage() if s.thread == sighting.thread and not s.closed]
    ending = (each.origin.future for each in lost if each.origin is not None)
    futures = [future for future in ending if isinstance(future, concurrent.futures.Future)]
    is_callers = any(each.task is not None or each is step.run for each in lost)
    running = _still_running(step, thread, sighting)
    if thread is not None and thread is not threading.main_thread():
        abandoned.add(thread)
    if thread is None or (job is None and not futures and is_callers):
        stop.case.escalate(running)
        return False

    stop.touch(step)
    stop.report("abandoned", step)
    # Two attempts that both went on could each have their effect. A model call has none.
    is_retry = stop.plan is Plan.RETRY and stop.target.kind != "model"
    may_go_on = is_retry and not threads.keep_from_going_on(interrupts, sighting, look)
    repeats = may_go_on or (stop.plan is Plan.RETRY and stop.would_repeat_work())
    stands_in = job is not None and not repeats and _is_all_that_is_left(stop, lost, sighting, job)
    if job is not None:
        futures = [abandoning.take_job(job.item)]
    stop.case.escalate(running)
    if stands_in:
        _stand_in(stop, futures[0])
    elif stop.plan is not Plan.ABORT and (may_go_on or stop.target in lost):
        stop = stop.abort_instead()
    error = None if stands_in else stop.error_out_of(lost[-1] if lost else step)
    for each in lost:
        let_go(each)
    abandoning.replace(thread, job and job.pool)
    joined = sighting.block.subject if sighting.block.reason is Reason.THREAD else None
    if joined and (starter := starter_of(joined)) and starter.run() is step.run:
        abandoned.add(joined)  # or it would hold up the exit in its turn
        abandoning.release(joined)
    for future in futures if error else ():
        with suppress(concurrent.futures.InvalidStateError):
            future.set_exception(error)
    return True


def _still_running(step: Step, thread: threading.Thread | None, sighting: Sighting) -> str:
    name = label(step.name, step.agent)
    running = f'{name} is still running on the thread "{thread.name if thread else "?"}"'
    if where := innermost_own_line(sighting.frames[-1]):
        return f"{running} at {where}, and can't be interrupted there."
    return f"{running}, and can't be interrupted."


def _is_all_that_is_left(stop: Stop, lost: list[Step], sighting: Sighting, job: PoolJob) -> bool:
    """Whether the result of the stop's target is all that the job has left to give."""
    target = stop.target
    if stop.plan is Plan.ABORT or target.job is None:
        return False
    if lost and target is lost[-1] and target.origin and target.origin.rejoin is not None:
        return True
    pass_through = {name for each in target.frameworks() for name in each.pass_through}
    # A note can do without the rest of the middleware around its tool, but a real result can't.
    is_note = stop.plan is Plan.TELL and lost[-1:] == [target]
    callers = {name for each in target.frameworks() for name in each.tool_callers if is_note}
    for frame in sighting.frames[sighting.frames.index(job.frame) + 1 :]:
        if function_of(frame) in callers:
            return True
        if frame.f_code is Step.call.__code__:
            return local(frame, "self") is target
        if not is_ours(frame) and module_of(frame) not in pass_through:
            break
    return False


def _stand_in(stop: Stop, future: concurrent.futures.Future[Any]) -> None:
    """Carry the plan out on a new thread, in a new step like the target."""
    step, run = stop.target, stop.target.run
    if step.parent is None:
        twin: Step = Run(run.host, step.name, run.id if run.shared else None)
        stop.case.run = twin.run
    else:
        twin = Step(step.name, step.parent, step.kind, step.agent)
    twin.input, twin.output, twin.batch = step.input, step.output, step.batch
    twin.origin = step.origin
    state_of(twin).attempts = step.attempts
    state_of(twin).had_effects = state_of(step).had_effects
    state_of(twin).kept = state_of(step).take_kept()
    fn, args, kwargs = stop.replacement(awaited=False)
    context = (step.context or Context()).copy()
    context.run(CURRENT.set, step.parent or run.outer)
    stop.restart(twin)

    # In a pool, so that the stand-in can be abandoned in its turn.
    pool = concurrent.futures.ThreadPoolExecutor(1, "stallwatch-stand-in")
    work = partial(twin.call, fn, *args, **kwargs)
    rejoin = twin.origin and twin.origin.rejoin
    job = partial(rejoin, work) if rejoin else work
    pool.submit(context.run, job).add_done_callback(lambda done: _copy(done, future))
    pool.shutdown(wait=False)


def _copy(source: concurrent.futures.Future[Any], future: concurrent.futures.Future[Any]) -> None:
    with suppress(concurrent.futures.InvalidStateError):
        if (error := source.exception()) is not None:
            future.set_exception(error)
        else:
            future.set_result(source.result())
