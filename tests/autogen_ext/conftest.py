import asyncio

import pytest

from support import Clock

TICK = 0.05  # between two looks of a watchdog
TURN = 0.0005  # what one turn of a busy event loop takes


@pytest.fixture
async def simulate(watch):
    """Like `watch`, with the watchdog and the test's event loop on one simulated clock.

    Time jumps ahead whenever the loop has nothing to do, so a test is quick, and goes the same way
    on a busy machine. It stands still while a pool's thread works. A test in which a thread or a
    server hangs needs the real clock.
    """
    loop, clock, watchdogs, jobs = asyncio.get_running_loop(), Clock(), [], set()
    select, run_in_executor = loop._selector.select, loop.run_in_executor
    clock.now = next_look = loop.time()

    def jump(timeout):
        nonlocal next_look
        events = select(timeout if jobs else 0)
        if not events and not jobs:
            clock.now += TURN + min(TICK if timeout is None else timeout, TICK)
        if clock.now >= next_look:
            next_look = clock.now + TICK
            for watchdog in watchdogs:
                watchdog.look()
        return events

    def run_job(*arguments):
        jobs.add(job := run_in_executor(*arguments))
        job.add_done_callback(jobs.discard)
        return job

    def make(**options):
        watchdogs.append(watch(clock=clock, **options))
        return watchdogs[-1]

    loop.time, loop._selector.select, loop.run_in_executor = clock, jump, run_job
    yield make
    del loop.time, loop._selector.select, loop.run_in_executor
