"""Finds who will complete a future: a task, a pool's thread, or another process."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from itertools import islice
from types import FrameType
from typing import Any

from stallwatch.cpython import coroutines, executors
from stallwatch.cpython.executors import PoolJob
from stallwatch.cpython.variables import is_a
from stallwatch.model.lazy import lazy
from stallwatch.stacks.blocks import Block, Reason

MAX_PARTS = 250  # of a `gather`; any one of them that is stuck holds up the whole


class Pools:
    """The thread pools that are at work in these stacks."""

    def __init__(self, stacks: Iterable[tuple[int, list[FrameType]]]) -> None:
        self.jobs: dict[int, PoolJob] = {}
        self._running: dict[int, int] = {}  # the id of a job's future -> its thread
        for thread, frames in stacks:
            if job := executors.job_on(thread, frames):
                self.jobs[thread], self._running[id(job.item.future)] = job, thread
            elif (future := executors.anyio_job_in(frames)) is not None:
                self._running[id(future)] = thread

    @lazy
    def _queued(self) -> dict[int, tuple[Any, list[int]]]:
        """A queued job's future -> its pool and the pool's threads, if they are all taken."""
        pools: dict[int, tuple[Any, list[int]]] = {}
        for job in self.jobs.values():
            pools.setdefault(id(job.pool), (job.pool, []))[1].append(job.thread)
        return {
            id(future): full
            for full in pools.values()
            if full[0] is not None and len(full[1]) >= executors.size_of(full[0])
            for future in executors.queued_in(full[0])
        }

    def read(self, future: object) -> Block | None:
        if thread := self._running.get(id(future)):
            return Block(Reason.POOL_JOB, on=[thread])
        if is_a(future, asyncio.Future):
            return None
        if full := self._queued.get(id(future)):
            return Block(Reason.POOL_FULL, subject=full[0], on=full[1], any=True, relation="holds")
        if (pids := executors.processes_behind(future)) is not None:
            return Block(Reason.PROCESS_POOL, pids=pids)
        return None


def read_future(future: Any) -> Block | None:
    """What the future itself tells: the parts of a `gather`, or the one that it mirrors."""
    if (parts := coroutines.parts_of(future)) is not None:
        pending = (part for part in parts if not part.done())
        return Block(Reason.FUTURES, on=list(islice(pending, MAX_PARTS)))
    if found := coroutines.source_of(future):
        return Block(Reason.FUTURE, on=[found[0]], relation="works" if found[1] else "shared")
    return None
