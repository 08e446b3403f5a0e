"""Abandons a thread that can't be interrupted.

The interrupt stays queued on it, so the attempt ends if it ever wakes. Meanwhile whoever waits for
it gets an answer, from a stand-in thread where the step was a pool's whole job, and the thread no
longer holds up a join or the process's exit.
"""

from __future__ import annotations

import concurrent.futures
import threading
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from stallwatch.cpython.frames import function_of, innermost_own_line, is_ours, local, module_of
from stallwatch.cpython.threads import abandoned, holding_exit
from stallwatch.model.guard import guarded
from stallwatch.recovery.orders import Order
from stallwatch.stacks.blocks import Sighting
from stallwatch.stacks.futures import PoolJob
from stallwatch.stacks.snapshot import Snapshot
from stallwatch.tracking.steps import CURRENT, Run, Step
from stallwatch.tracking.tree import label


def let_go(step: Step) -> None:
    """Stop watching a step that may still be running. It keeps its order, and so stays stopped."""
    if isinstance(step, Run):
        step.close(TimeoutError())
    step.forget()


def abandon(order: Order, step: Step, sighting: Sighting, stacks: Snapshot) -> bool:
    """False if there is nobody to tell: the thread is the user's own, and so is the call on it."""
    thread = next((t for t in threading.enumerate() if t.ident == sighting.thread), None)
    job = stacks.pools.jobs.get(sighting.thread or 0)
    lost = [s for s in step.lineage() if s.thread == sighting.thread and not s.closed]
    name, case = label(step.name, step.agent), order.case
    where = innermost_own_line(sighting.frames[-1])
    running = f'{name} is still running on the thread "{thread.name if thread else "?"}"'
    running += (
        f" at {where}, and can't be interrupted there." if where else ", and can't be interrupted."
    )
    ending = (each.origin.future for each in lost if each.origin is not None)
    futures = [future for future in ending if isinstance(future, concurrent.futures.Future)]
    on_loop = any(s.task is not None for s in lost)
    order.strike(step)
    case.retract(f"interrupted {name}")
    if thread is not None and thread is not threading.main_thread():
        abandoned.add(thread)
    if thread is None or (job is None and not futures and (on_loop or step.run in lost)):
        case.escalate(running)
        return False
    case.note(f"abandoned {name}")
    heir = _heir(order, lost, sighting, job) if job and order.plan != "abort" else None
    if job is not None:
        futures = [job.item.future]
        job.item.future = concurrent.futures.Future()  # where a late result is dropped
        _replace_worker(job)
    order.stranded = heir is None and order.target in lost and order.plan != "abort"
    case.escalate(running)
    if heir is not None:
        _stand_in(order, heir, futures[0])
    for each in lost:
        let_go(each)
    _release(thread)
    if heir is None:
        error = step.error_type(case.incident) if order.stranded else order.error(step)
        for future in futures:
            with suppress(concurrent.futures.InvalidStateError):
                future.set_exception(error)
    return True


def _heir(order: Order, lost: list[Step], sighting: Sighting, job: PoolJob) -> Step | None:
    """The order's target, if its result is all that the job has left to give."""
    origin = order.target.origin
    if lost and order.target is lost[-1] and origin is not None and origin.rejoin is not None:
        return order.target
    pass_through = {name for each in order.target.frameworks() for name in each.pass_through}
    for frame in sighting.frames[sighting.frames.index(job.frame) + 1 :]:
        if function_of(frame) == "stallwatch.tracking.steps.Step.call":
            return order.target if local(frame, "self") is order.target else None
        if not is_ours(frame) and module_of(frame) not in pass_through:
            break
    return None


def _stand_in(order: Order, step: Step, future: concurrent.futures.Future[Any]) -> None:
    run = step.run
    if step.parent is None:
        twin: Step = Run(run.host, step.name, run.id if run.shared else None)
        order.case.run = twin.run
    else:
        twin = Step(step.name, step.parent, step.kind, step.agent)
    twin.input, twin.output, twin.batch = step.input, step.output, step.batch
    twin.origin, twin.digest = step.origin, step.digest
    twin.notes = step.notes
    twin.attempts = max(step.attempts, order.target.attempts)
    fn, args, kwargs = order.successor(step, awaited=False)
    context = (step.context or Context()).copy()
    context.run(CURRENT.set, step.parent or run.outer)
    order.restart(twin)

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


def _replace_worker(job: PoolJob) -> None:
    if (pool := job.pool) is not None:
        with guarded("replacing a pool's thread"), pool._shutdown_lock:
            pool._max_workers += 1
            if not pool._shutdown and not pool._work_queue.empty():
                pool._adjust_thread_count()


def _release(thread: Any) -> None:
    """Make a thread count as ended, for `join` and for the interpreter's exit."""
    with guarded("letting go of a thread"), suppress(RuntimeError):
        if handle := getattr(thread, "_handle", None) or getattr(thread, "_os_thread_handle", None):
            handle._set_done()
            # From 3.13 on, exit waits on a list in C that a thread leaves only by really ending.
            threading._thread_shutdown = _join_the_rest  # type: ignore[attr-defined]
        elif (lock := thread._tstate_lock) is not None:
            lock.release()


def _join_the_rest() -> None:
    while holding := holding_exit():
        holding[0].join()


def release_abandoned() -> None:
    for thread in list(abandoned):
        _release(thread)
