"""Finds who will complete a future: a task, a pool's thread, or an event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import gc
import threading
from collections.abc import Iterator
from contextvars import Context
from functools import partial
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

from stallwatch.cpython.frames import function_of, is_a, local
from stallwatch.model.lazy import lazy
from stallwatch.stacks.blocks import Block
from stallwatch.stacks.source import closure_of
from stallwatch.stacks.threads import POOL_JOB

_WORKER = "concurrent.futures.thread._worker"


class PoolJob(NamedTuple):
    thread: int
    frame: FrameType
    item: Any  # the pool's work item, with `future` and `fn`
    pool: Any

    @property
    def context(self) -> Context | None:
        """The context that `to_thread` and its like run the job in."""
        function = self.item.fn
        owner = getattr(function.func if type(function) is partial else function, "__self__", None)
        return owner if type(owner) is Context else None


class Pools:
    """The thread pools that are at work in these stacks."""

    def __init__(self, stacks: dict[int, list[FrameType]]) -> None:
        self.jobs: dict[int, PoolJob] = {}
        for thread, frames in stacks.items():
            for worker, job in pairwise(frames[:8]):
                if function_of(job) == POOL_JOB and function_of(worker) == _WORKER:
                    pool = local(worker, "executor_reference")()
                    if (item := local(job, "self")) is not None:
                        self.jobs[thread] = PoolJob(thread, job, item, pool)

    @lazy
    def _running(self) -> dict[int, PoolJob]:
        return {id(job.item.future): job for job in self.jobs.values()}

    @lazy
    def _queued(self) -> dict[int, list[int]]:
        """A queued job's future -> its pool's threads, if they are all taken."""
        pools: dict[Any, list[int]] = {}
        for job in self.jobs.values():
            pools.setdefault(job.pool, []).append(job.thread)
        return {
            id(item.future): threads
            for pool, threads in pools.items()
            if pool is not None and len(threads) >= pool._max_workers
            for item in _items(pool._work_queue)
        }

    def read(self, future: object) -> Block | None:
        if job := self._running.get(id(future)):
            return Block("future", "waits on a job in a thread pool", on=[job.thread])
        if threads := self._queued.get(id(future)):
            what = f"waits on a job queued in a pool with no free thread ({len(threads)} busy)"
            return Block("future", what, on=threads, any=True, relation="holds")
        for thread in threading.enumerate():
            if type(thread).__name__ == "_ExecutorManagerThread":
                items = list(vars(thread)["pending_work_items"].values())
                if any(item.future is future for item in items):
                    return Block("subprocess", "waits on a job in a process pool")
        return None


def _items(work_queue: object) -> Iterator[Any]:
    for held in gc.get_referents(work_queue):
        for item in list(held) if type(held) is list else [held]:
            if type(item).__name__ == "_WorkItem":
                yield item


def read_future(future: Any) -> Block | None:
    """What the future itself tells: the parts of a `gather`, or the one that it mirrors."""
    if type(future).__name__ == "_GatheringFuture":
        return Block("future", "waits on tasks", on=[c for c in future._children if not c.done()])
    if is_a(future, asyncio.Future):
        callbacks = [callback for callback, _ in future._callbacks or ()]
    elif is_a(future, concurrent.futures.Future):
        callbacks = list(future._done_callbacks)  # type: ignore[attr-defined]
    else:
        return None
    for callback in callbacks:
        cells = closure_of(callback)
        if cells and callback.__module__ == "asyncio.futures" and "source" in cells:
            if cells["source"] is not future:
                return Block("future", "waits on a future", on=[cells["source"]])
        elif cells and callback.__qualname__.startswith("shield.") and "inner" in cells:
            return Block("future", "waits on a future", on=[cells["inner"]], relation="shared")
    return None


def is_scheduled_on(future: object, loop: Any) -> bool:
    """Whether `run_coroutine_threadsafe` has left the future's coroutine for this loop to start."""
    handles = list(getattr(loop, "_ready", ()))
    return any(closure_of(handle._callback).get("future") is future for handle in handles)
