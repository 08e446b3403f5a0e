"""What the user's code gives to a thread pool is part of its step."""

import asyncio
import concurrent.futures
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar

import pytest

from stallwatch import StallError, watched
from stallwatch.tracking.steps import current
from support import PATIENCE


def by_submit(work, items):
    with ThreadPoolExecutor(1) as pool:
        return [pool.submit(work, item=item).result() for item in items]


def by_map(work, items):
    with ThreadPoolExecutor(1) as pool:
        return list(pool.map(work, items))


def by_loop(work, items):
    async def main():
        loop = asyncio.get_running_loop()
        return [await loop.run_in_executor(None, work, item) for item in items]

    return asyncio.run(main())


@pytest.mark.parametrize("spread", [by_submit, by_map, by_loop])
def test_calls_that_finish_in_a_pool_are_progress(simulate, spread):
    watchdog = simulate(stall_after=10, on_stall="abort")

    @watched(watchdog=watchdog)
    def summarise(item):
        watchdog.advance(6, tick=3)
        return item * 2

    with watchdog.run("batch") as run, run.step("fan out"):
        assert spread(summarise, range(4)) == [0, 2, 4, 6]
        assert run.completed == 4
    assert watchdog.opened == []


def test_a_job_gets_none_of_the_programs_context_and_leaves_its_thread_as_it_was(simulate):
    tenant = ContextVar("tenant")
    with ThreadPoolExecutor(1, initializer=tenant.set, initargs=["the pool's"]) as pool:
        with simulate().run("job") as run:
            tenant.set("the caller's")
            assert pool.submit(lambda: (tenant.get(), current())).result() == ("the pool's", run)
            outside = []
            thread = threading.Thread(target=lambda: outside.append(pool.submit(current).result()))
            thread.start()
            thread.join(PATIENCE)
        assert outside == [None]


@pytest.mark.parametrize("queued", [False, True], ids=["running", "queued"])
def test_a_job_that_outlives_an_aborted_run_goes_on_serving_others(simulate, queued):
    watchdog, aborted = simulate(stall_after=10, on_stall="abort"), threading.Event()
    handle = watched(abs, watchdog=watchdog)

    def serve():
        aborted.wait(PATIENCE)
        return handle(-1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(aborted.wait, PATIENCE if queued else 0)
        with suppress(StallError), watchdog.run("first") as run, run.step("start") as step:
            job = pool.submit(serve)
            watchdog.advance(11)
            step.heartbeat()
        assert step.stopped
        aborted.set()
        assert job.result(PATIENCE) == 1


def test_a_librarys_job_stays_outside(simulate):
    library = {"__name__": "exporter"}
    source = "def flush(pool, job): return pool.submit(job).result()"
    exec(compile(source, "/site-packages/exporter.py", "exec"), library)
    with ThreadPoolExecutor(1) as pool, simulate().run("job"):
        assert library["flush"](pool, current) is None


@pytest.mark.skipif(not hasattr(concurrent.futures, "InterpreterPoolExecutor"), reason="from 3.14")
def test_a_pool_of_interpreters_gets_its_job_as_it_is(simulate):
    with concurrent.futures.InterpreterPoolExecutor(1) as pool, simulate().run("job"):
        assert pool.submit(abs, -1).result(PATIENCE) == 1
