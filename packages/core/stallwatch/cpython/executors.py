"""The private parts of `concurrent.futures` that say which thread has which job."""

from __future__ import annotations

import concurrent.futures
import gc
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import Context
from functools import partial, wraps
from types import FrameType
from typing import Any, NamedTuple

from stallwatch.cpython.frames import function_of
from stallwatch.cpython.patches import replaced
from stallwatch.cpython.variables import MISSING, attribute, is_a, local
from stallwatch.cpython.workers import all_threads
from stallwatch.model.guard import fault

POOL_JOB = "concurrent.futures.thread._WorkItem.run"
_WORKER = "concurrent.futures.thread._worker"
_ANYIO_WORKER = "anyio._backends._asyncio.WorkerThread."
_INTERPRETERS = "concurrent.futures.interpreter"
_WORKER_CONTEXT = "concurrent.futures.thread.WorkerContext.run"  # calls the job from 3.14 on


class PoolJob(NamedTuple):
    thread: int
    frame: FrameType  # the pool's last frame, which has called the job
    item: Any  # the pool's work item, with `future`
    pool: Any  # None once the program has dropped it

    @property
    def context(self) -> Context | None:
        """The context that `to_thread` and its like run the job in."""
        return context_of(_function_of(self.item))


def _function_of(item: Any) -> Any:
    return item.task[0] if (function := attribute(item, "fn")) is MISSING else function


def context_of(function: object) -> Context | None:
    held = gc.get_referents(function.func if type(function) is partial else function)
    return next((each for each in held if type(each) is Context), None)


def wrapping_jobs(wrap: Callable[[Any, FrameType], Any]) -> AbstractContextManager[None]:
    """Thread pools run `wrap(function, frame)` in place of a function that `frame` submits."""
    original: Any = ThreadPoolExecutor.submit

    @wraps(original)
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self).__module__ != _INTERPRETERS:  # which pickles its jobs
            try:
                fn = wrap(fn, sys._getframe(1))
            except Exception as error:
                fault("following a pool's job", error)
        return original(self, fn, *args, **kwargs)

    return replaced(ThreadPoolExecutor, "submit", submit)


def job_on(thread: int, frames: list[FrameType]) -> PoolJob | None:
    """The job that a thread with these frames is running for a pool."""
    names = [function_of(frame) for frame in frames[:12]]
    if POOL_JOB not in names or names[(index := names.index(POOL_JOB)) - 1] != _WORKER:
        return None
    item, pool = local(frames[index], "self"), local(frames[index - 1], "executor_reference")
    if item is None or pool is None:
        return None
    last = index + (names[index + 1 : index + 2] == [_WORKER_CONTEXT])
    return PoolJob(thread, frames[last], item, pool())


def anyio_job_in(frames: list[FrameType]) -> Any:
    """The future that a worker of anyio's own pool, as FastAPI and MCP use, is to complete."""
    workers = (f for f in frames[:6] if function_of(f).startswith(_ANYIO_WORKER))
    return next((job for f in workers if (job := local(f, "future")) is not None), None)


def size_of(pool: Any) -> int:
    return int(pool._max_workers)


def queued_in(pool: Any) -> list[Any]:
    """The futures of the jobs that no thread has started."""
    return [item.future for item in _items_in(pool._work_queue)]


def queued_functions() -> list[Any]:
    """What the thread pools of the process have yet to run."""
    threads = concurrent.futures.thread._threads_queues  # type: ignore[attr-defined,unused-ignore]
    queues = set(attribute(threads, "data").copy().values())
    items = (item for queue in queues for item in _items_in(queue))
    return [_function_of(item) for item in items if not is_done(item.future)]


def _items_in(queue: object) -> list[Any]:
    held = gc.get_referents(queue)  # its items, or before 3.13 a list of them
    items = (item for each in held for item in (list(each) if type(each) is list else [each]))
    return [item for item in items if type(item).__name__ == "_WorkItem"]


def processes_of(pool: Any) -> list[int]:
    return list(pool._processes or ())


def processes_behind(future: object) -> list[int] | None:
    """The workers of the process pool that has this future's job."""
    for thread in all_threads():
        if type(thread).__name__ == "_ExecutorManagerThread":
            items = list(attribute(thread, "pending_work_items").values())
            if any(item.future is future for item in items):
                return list(attribute(thread, "processes"))
    return None


def is_done(future: Any) -> bool:
    """A pool's future is asked without its lock, which a stuck thread may hold."""
    if is_a(future, concurrent.futures.Future):
        return future._state not in ("PENDING", "RUNNING")
    return bool(future.done())


def processes_of_result(result: object) -> list[int]:
    """The pids of the `multiprocessing` pool that owes this result. A `ThreadPool` has none."""
    workers = attribute(result, "_pool._pool")
    pids = [attribute(each, "_popen.pid") for each in workers] if type(workers) is list else []
    return [pid for pid in pids if type(pid) is int]
