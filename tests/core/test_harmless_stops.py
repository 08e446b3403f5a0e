"""A stop looks like a timeout, breaks nothing that others share, and works under test tools."""

import asyncio
import contextlib
import contextvars
import json
import logging
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from stallwatch import Recover, StallError, waiting_for_human, watched
from stallwatch.cpython.abandoning import abandoned_count
from support import PATIENCE, run_program, until
from support.model_server import Silence
from support.postgres import postgres  # noqa: F401

LIMIT = 0.3
SPARE = Recover(fallback=lambda *_: "spare")


@pytest.fixture(autouse=True)
def _short_clean_up(monkeypatch):
    monkeypatch.setattr("stallwatch.recovery.interrupts.CLEAN_UP", 1.0)


def hang():
    threading.Event().wait()


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def here(function):
    return function()


@pytest.mark.parametrize("call", [here, in_thread])
def test_a_rollback_runs_before_the_retry(watch, call):
    books, tries = sqlite3.connect(":memory:", check_same_thread=False), []
    books.executescript("create table a(balance); insert into a values (100);")

    def debit():
        try:
            books.execute("update a set balance = balance - 30")
            tries.append(1)
            if len(tries) == 1:
                hang()
            books.commit()
        except TimeoutError:
            books.rollback()
            raise

    call(watched(debit, watchdog=watch(stall_after=LIMIT, on_stall="retry")))
    assert books.execute("select * from a").fetchall() == [(70,)]
    books.close()


def test_a_step_that_carries_on_gets_the_uncatchable_error_and_its_parent_an_ordinary_one(watch):
    seen = []

    @watched
    def inner():
        while True:
            try:
                hang()
            except BaseException as error:
                seen.append(isinstance(error, Exception))
                if not seen[-1]:
                    raise

    def outer():
        try:
            inner()
        except Exception:
            seen.append("rolled back")

    with pytest.raises(StallError):
        watched(outer, watchdog=watch(stall_after=LIMIT, on_stall="abort"))()
    assert seen == [True, False, "rolled back"]


async def test_a_task_gets_a_timeout_first_and_a_plain_cancellation_if_it_carries_on(watch):
    seen, lock = [], asyncio.Lock()

    async def work():
        while True:
            try:
                async with lock:
                    pass
            except TimeoutError:
                seen.append("timeout")

    dog = watch(stall_after=LIMIT, on_stall=SPARE)
    async with lock:
        assert await asyncio.create_task(watched(work, watchdog=dog)()) == "spare"
    assert (seen, lock.locked()) == (["timeout"], False)


@pytest.mark.parametrize("shape", ["gather", "group", "wait_for", "asyncio.run"])
def test_the_tasks_that_work_for_a_step_all_get_the_timeout(watch, shape):
    seen = []

    async def part():
        try:
            await asyncio.sleep(3600)
        except Exception:
            seen.append("rolled back")
            raise

    async def work():
        if shape == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(part())
        else:
            await (
                asyncio.wait_for(part(), 3600) if shape == "wait_for" else asyncio.gather(part())
            )
        seen.append("went on")

    dog = watch(stall_after=LIMIT, on_stall=SPARE)
    if shape == "asyncio.run":
        assert watched(lambda: asyncio.run(work()), watchdog=dog)() == "spare"
    else:
        assert asyncio.run(watched(work, watchdog=dog)()) == "spare"
    assert seen == ["rolled back"]


@pytest.mark.parametrize("call", [here, in_thread])
def test_a_library_that_retries_on_a_timeout_sends_nothing_more(watch, tmp_path, monkeypatch, call):
    (library := tmp_path / "site-packages").mkdir()
    (library / "insistent.py").write_text(
        "import socket\n"
        "def ask(address):\n"
        "    for _ in range(3):\n"
        "        try:\n"
        "            with socket.create_connection(address) as peer:\n"
        "                peer.sendall(b'charge')\n"
        "                return peer.recv(1)\n"
        "        except OSError:\n"
        "            pass\n"
    )
    monkeypatch.syspath_prepend(library)
    ask = __import__("insistent").ask
    with socket.create_server(("127.0.0.1", 0)) as server:
        dog = watch(stall_after=1, on_stall=SPARE)
        assert call(watched(lambda: ask(server.getsockname()), watchdog=dog)) == "spare"
        server.setblocking(False)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()
    until(lambda: "connect" not in vars(socket.socket))


def test_each_job_in_a_steps_own_pool_gets_the_ordinary_error(watch):
    seen = []

    def job():
        try:
            hang()
        except TimeoutError:
            seen.append("rolled back")

    def work():
        with ThreadPoolExecutor(1) as pool:
            for _ in range(4):
                pool.submit(job)

    assert watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))() == "spare"
    assert seen == ["rolled back"] * 4


@pytest.mark.parametrize("stuck_in", ["a wait", "a request"])
def test_a_retry_loop_of_the_steps_own_ends_at_its_pause(watch, model, stuck_in):
    charges, wait = [], hang
    if stuck_in == "a request":
        model.play(Silence())
        wait = partial(
            pytest.importorskip("urllib3").request,
            "POST",
            model.url,
            json={},
            timeout=None,
            retries=False,
        )

    def work():
        for _ in range(3):
            with contextlib.suppress(Exception):
                charges.append(30)
                return wait()
            time.sleep(0)

    result = watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))()
    assert (result, charges) == ("spare", [30])


async def test_a_tasks_retry_loop_ends_at_its_pause(watch):
    charges = []

    async def work():
        for _ in range(3):
            with contextlib.suppress(Exception):
                charges.append(30)
                await asyncio.Event().wait()
            await asyncio.sleep(0)

    result = await watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))()
    assert (result, charges) == ("spare", [30])


async def test_a_task_of_the_steps_that_blocks_its_loop_is_interrupted(watch):
    async def block():
        with contextlib.suppress(TimeoutError):
            hang()

    async def work():
        started.append(asyncio.create_task(block()))
        await asyncio.Event().wait()

    started = []
    assert await watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))() == "spare"
    assert started[0].done()


@pytest.mark.parametrize("kind", ["task", "future"])
@pytest.mark.parametrize("through", [lambda wait: wait, asyncio.create_task], ids=["own", "child"])
async def test_what_a_neighbour_awaits_too_is_not_cancelled(watch, kind, through):
    """As where the first caller starts loading something, and the others wait for that."""
    loaded, shared, seen = asyncio.Event(), [], []

    async def wait():
        try:
            return await shared[0]
        except Exception as error:
            seen.append(isinstance(error, TimeoutError))
            raise

    async def work():
        shared.append(asyncio.create_task(loaded.wait()) if kind == "task" else asyncio.Future())
        shared.append(asyncio.create_task(wait(), context=contextvars.Context()))
        await through(wait())

    assert await watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))() == "spare"
    loaded.set() if kind == "task" else shared[0].set_result(True)
    assert (await shared[1], seen) == (True, [True])


def test_a_sleep_in_a_pool_job_that_has_no_context_is_ended(watch):
    dog = watch(stall_after=LIMIT, on_stall=SPARE)
    with ThreadPoolExecutor(1) as pool:
        work = watched(lambda: pool.submit(lambda: time.sleep(3600)).result(), watchdog=dog)
        assert (work(), dog.having("escalated")) == ("spare", [])


def test_a_job_that_is_still_queued_does_not_run_after_its_step_was_stopped(watch):
    gate, charges = threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(gate.wait)
        work = watched(
            lambda: pool.submit(charges.append, 30).result(),
            watchdog=watch(stall_after=LIMIT, on_stall=SPARE),
        )
        assert work() == "spare"
        gate.set()
    assert (neighbour.result(), charges) == (True, [])


async def test_a_coroutine_that_the_step_runs_on_another_threads_loop_is_cancelled(watch):
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    async def charge():
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    @watched(watchdog=watch(stall_after=LIMIT, on_stall=SPARE))
    def work():
        return asyncio.run_coroutine_threadsafe(charge(), loop).result()

    assert await asyncio.to_thread(work) == "spare"
    await asyncio.wait_for(ended.wait(), PATIENCE)


def test_a_thread_that_an_abandoned_step_started_and_joins_does_not_hold_up_the_exit(tmp_path):
    done = run_program(
        tmp_path,
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from stallwatch import Watchdog, waiting_for_human, watched

        @watched(watchdog=Watchdog(stall_after=1, on_stall="abort"))
        def work():
            with waiting_for_human():
                (helper := threading.Thread(target=threading.Event().wait)).start()
            helper.join()

        print(type(ThreadPoolExecutor().submit(work).exception()).__name__)
        """,
    )
    assert (done.returncode, done.stdout) == (0, "StallError\n")


@pytest.mark.parametrize("way", ["with", "by hand", "logging"])
def test_an_abandoned_thread_that_gets_its_lock_later_gives_it_back(watch, way):
    log, went_on = logging.Logger("held"), []
    log.addHandler(handler := logging.Handler())
    lock = handler.lock if way == "logging" else threading.Lock()

    def work():
        if way == "with":
            with lock:
                pass
        elif way == "logging":
            log.error("hello")
        else:
            lock.acquire()
            try:
                pass
            finally:
                lock.release()
        went_on.append(way)

    before = abandoned_count()
    with lock:
        assert (
            in_thread(watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))) == "spare"
        )
        assert abandoned_count() == before + 1
    until(lambda: abandoned_count() == before)
    assert (lock.acquire(timeout=PATIENCE), went_on) == (True, [])
    lock.release()


def test_a_step_is_not_retried_beside_an_abandoned_attempt_that_could_go_on(watch):
    lock, tries = threading.Lock(), []

    def work():
        tries.append(1)
        if lock.acquire(timeout=3600):  # nobody can tell afterwards whether this has timed out
            lock.release()

    with lock, pytest.raises(StallError):
        in_thread(watched(work, watchdog=watch(stall_after=LIMIT, on_stall="retry")))
    assert (lock.acquire(timeout=PATIENCE), tries) == (True, [1])


def test_a_step_that_computes_inside_a_library_is_stopped(watch):
    def work(rows=[list(range(100))] * 100):
        while True:
            json.dumps(rows)

    assert in_thread(watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))) == "spare"


def test_a_pool_keeps_its_size_and_its_jobs_after_an_abandonment(watch):
    lock, running, peaks = threading.Lock(), [], []

    def job():
        running.append(1)
        time.sleep(0.05)
        peaks.append(len(running))
        running.pop()

    def stuck():
        with lock:
            pass

    before, pool = abandoned_count(), ThreadPoolExecutor(1)
    with lock, watch(stall_after=LIMIT, on_stall=SPARE).run("r"):
        first = pool.submit(contextvars.copy_context().run, watched(stuck))
        queued = pool.submit(job)
        assert (first.result(), queued.result()) == ("spare", None)
    until(lambda: abandoned_count() == before)
    for _ in range(4):
        pool.submit(job)
    pool.shutdown()
    assert peaks == [1] * 5


def test_a_pool_that_is_shutting_down_finishes_the_jobs_behind_an_abandoned_one(watch):
    lock, done = threading.Lock(), []
    dog = watch(stall_after=LIMIT, on_stall=SPARE)
    with lock:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(watched(lock.acquire, watchdog=dog))
            pool.submit(lambda: (time.sleep(0.2), done.append(1)))
        assert done == [1]


SERVERS = {
    "on its stdin": "print(flush=True); input()",
    "on a port": "s = socket.create_server(('127.0.0.1', 0)); print(flush=True); s.accept()",
}


@pytest.mark.parametrize("takes_requests", SERVERS)
@pytest.mark.parametrize("reads", ["its file", "a descriptor"])
def test_a_server_that_the_stuck_step_has_started_is_not_killed(watch, takes_requests, reads):
    dog, started = watch(stall_after=LIMIT, on_stall="abort"), []

    def ask():
        stdin = subprocess.PIPE if takes_requests == "on its stdin" else subprocess.DEVNULL
        command = [sys.executable, "-uc", f"import socket; {SERVERS[takes_requests]}"]
        with waiting_for_human():  # however long it takes to start
            started.append(child := subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE))
            child.stdout.readline()
        return child.stdout.readline() if reads == "its file" else os.read(child.stdout.fileno(), 1)

    with ThreadPoolExecutor(1) as pool, pytest.raises(StallError):
        pool.submit(watched(ask, watchdog=dog)).result()
    with started[0] as child:
        child.terminate()
        assert child.wait() == -signal.SIGTERM


@pytest.mark.parametrize("waits_for", ["a reply", "its end"])
async def test_a_tasks_new_server_is_killed_only_if_the_task_waits_for_its_end(watch, waits_for):
    started = []

    async def ask():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(child := await asyncio.create_subprocess_exec("cat", **pipes))
        await (child.stdout.readline() if waits_for == "a reply" else child.wait())

    with pytest.raises(StallError):
        await watched(ask, watchdog=watch(stall_after=LIMIT, on_stall="abort"))()
    started[0].stdin.close()
    assert await started[0].wait() == (0 if waits_for == "a reply" else -signal.SIGKILL)


async def test_a_child_that_is_older_than_the_step_is_not_killed(watch):
    server = "import sys\nfor n, line in enumerate(sys.stdin):\n  if n != 1: print(n, flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", server, **pipes)

    async def ask():
        child.stdin.write(b"?\n")
        return await child.stdout.readline()

    assert await ask() == b"0\n"
    await asyncio.sleep(0.05)
    assert await watched(ask, watchdog=watch(stall_after=1, on_stall="retry"))() == b"2\n"
    child.stdin.close()
    assert await child.wait() == 0


@pytest.mark.parametrize("swallows", [False, True])
def test_ctrl_c_wins_over_a_stop_of_its_clean_up(watch, swallows):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    tries = []

    def work():
        tries.append(1)
        with contextlib.suppress(Exception if swallows else ()):
            try:
                os.kill(os.getpid(), signal.SIGINT)
                hang()
            finally:
                hang()

    with pytest.raises(KeyboardInterrupt):
        watched(work, watchdog=watch(stall_after=LIMIT, on_stall="retry"))()
    assert tries == [1]


async def test_an_earlier_cancellation_wins_over_a_stop_of_its_clean_up(watch):
    async def work():
        try:
            asyncio.current_task().cancel()
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(3600)

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(
            watched(work, watchdog=watch(stall_after=LIMIT, on_stall=SPARE))()
        )


@pytest.mark.parametrize("stuck_in", ["the pool", "a query"])
def test_a_database_pool_loses_no_connection(watch, postgres, stuck_in):  # noqa: F811
    pools = pytest.importorskip("psycopg_pool")
    dog = watch(stall_after=1, on_stall=SPARE)

    def work():
        with pool.connection(timeout=3600) as connection:
            connection.execute("select pg_sleep(3600)")

    with pools.ConnectionPool(postgres.dsn, min_size=1, max_size=1) as pool:
        pool.wait()
        with pool.connection() if stuck_in == "the pool" else contextlib.nullcontext():
            assert in_thread(watched(work, watchdog=dog)) == "spare"
        with pool.connection(timeout=PATIENCE) as connection:
            assert connection.execute("select 1").fetchone() == (1,)
    assert dog.wait_for("resolved").actions[0] == "interrupted work"


AROUND = {
    "tracer": "threading.settrace(lambda *_: None); sys.settrace(lambda *_: None)",
    "profiler": "threading.setprofile(lambda *_: None); sys.setprofile(lambda *_: None)",
    "coverage": "import coverage; coverage.Coverage(data_file=None).start()",
    "freezegun": "import freezegun; freezegun.freeze_time('2024-01-01').start()",
}


@pytest.mark.parametrize("tool", AROUND)
def test_recovery_works_under_a_test_tool(tmp_path, tool):
    if tool in ("coverage", "freezegun"):
        pytest.importorskip(tool)
    source = f"""
        import queue, sys, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from stallwatch import Recover, Watchdog, watched
        dog = Watchdog(stall_after=1, on_stall=Recover(fallback=lambda *_: "spare"))
        {AROUND[tool]}
        def spin():
            while True:
                pass
        waits = [threading.Event().wait, lambda: time.sleep(3600), spin, queue.SimpleQueue().get]
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(watched(wait, watchdog=dog)) for wait in waits]
            print(watched(waits[0], watchdog=dog)(), *(job.result() for job in jobs))
        print(watched(time.sleep, watchdog=Watchdog(on_stall="retry"))(0.3))
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, "spare spare spare spare spare\nNone\n")


def test_a_greenlet_is_stopped_and_its_neighbour_is_not(tmp_path):
    pytest.importorskip("gevent")
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, threading, time
        from stallwatch import Watchdog, mark_progress, watched
        dog, events = Watchdog(stall_after=1, on_stall="retry"), []
        def stuck(name):
            try:
                return name if name in events else threading.Event().wait()
            except TimeoutError:
                events.append(name)
        def neighbour():
            while len(events) < 2:
                time.sleep(0.05)
                mark_progress()
            return "fine"
        jobs = [gevent.spawn(watched(neighbour, watchdog=dog))]
        jobs.append(gevent.spawn(watched(stuck, watchdog=dog), "spawned"))
        print(watched(stuck, watchdog=dog)("main"), *(job.get() for job in jobs))
    """
    assert run_program(tmp_path, source).stdout == "main fine spawned\n"
