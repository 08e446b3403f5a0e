"""Stages each kind of wait and reads it, to learn what can be read on this interpreter.

Reading relies on private parts that a new Python may change. The timers don't, so what fails here
costs detail in an alert, or leaves a deadlock to the timer.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

from stallwatch.stacks.blocks import Reason
from stallwatch.stacks.snapshot import Snapshot

PATIENCE = 5.0


def self_test() -> dict[str, bool]:
    """Whether each thing can be read."""
    tests: dict[str, Callable[[], bool]] = {
        "what a thread waits for": _thread_waits,
        "which thread holds a lock": _thread_holds,
        "which thread has a pool's job": _pool_jobs,
        "what a task waits for, and which task holds a lock": lambda: asyncio.run(_task_holds()),
        "which tasks a timer will cancel": lambda: asyncio.run(_timers()),
    }
    results = dict.fromkeys(tests, False)
    for name, test in tests.items():
        with suppress(Exception):
            results[name] = test()
    return results


def _soon(shows: Callable[[Snapshot], object]) -> bool:
    """A thread takes a moment to reach its wait."""
    deadline = time.monotonic() + PATIENCE
    while not (seen := shows(Snapshot(list))) and time.monotonic() < deadline:
        time.sleep(0.002)
    return bool(seen)


def _while_running(
    work: Callable[[], object],
    end: Callable[[], object],
    shows: Callable[[Snapshot, int | None], object],
) -> bool:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        return _soon(lambda stacks: shows(stacks, thread.ident))
    finally:
        end()


def _thread_waits() -> bool:
    event = threading.Event()
    return _while_running(
        event.wait, event.set, lambda stacks, thread: stacks.look(thread).block.subject is event
    )


def _thread_holds() -> bool:
    lock = threading.Lock()

    def take_twice() -> None:
        with lock:
            lock.acquire()

    return _while_running(
        take_twice, lock.release, lambda stacks, thread: stacks.look(thread).block.on == [thread]
    )


def _pool_jobs() -> bool:
    event, context = threading.Event(), copy_context()
    with ThreadPoolExecutor(1) as pool:
        running, queued = pool.submit(context.run, event.wait), pool.submit(int)
        try:
            return _soon(
                lambda stacks: (
                    stacks.look(queued).block.reason is Reason.POOL_FULL
                    and stacks.pools.jobs[stacks.look(running).block.on[0]].context is context  # type: ignore[index]
                )
            )
        finally:
            event.set()


async def _task_holds() -> bool:
    lock = asyncio.Lock()

    async def take_twice() -> None:
        async with lock, lock:
            pass

    task = asyncio.create_task(take_twice())
    await asyncio.sleep(0)
    return await asyncio.to_thread(_soon, lambda stacks: stacks.look(task).block.on == [task])


async def _timers() -> bool:
    loop = asyncio.get_running_loop()
    timed, untimed = loop.create_future(), loop.create_future()
    loop.call_later(3600, timed.cancel)
    return await asyncio.to_thread(
        _soon, lambda stacks: stacks.is_timed(timed) and not stacks.is_timed(untimed)
    )
