"""`Watchdog.health()` and `stallwatch health`."""

import asyncio
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest
from click.testing import CliRunner

from stallwatch import StallError, hookimpl, watched
from stallwatch.cli import health as health_command
from stallwatch.cli import main
from stallwatch.engine import health, workers
from support import until
from support.stores import Fleet


def probe(url, *flags):
    done = CliRunner().invoke(main, ["health", "--store", url, *flags])
    return done.exit_code, done.output


def test_an_idle_process_and_twenty_stalled_runs_are_healthy(simulate):
    dog = simulate(stall_after=1)
    assert (bool(dog.health()), str(dog.health())) == (True, "healthy")
    runs = [dog.run("job").open() for _ in range(20)]
    dog.advance(2)
    assert (len(dog.opened), dog.health().problems) == (20, ())
    for run in runs:
        run.close()


def test_a_blocked_event_loop_is_unhealthy_until_it_moves(watch, tmp_path):
    store, release = f"sqlite://{tmp_path}/store.db", threading.Event()
    dog = watch(stall_after=0.2, store=store)

    @watched(watchdog=dog)
    async def handle():
        release.wait()

    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, handle())
        try:
            until(lambda: not dog.health())
            assert dog.health().problems == ('an event loop is blocked, in "handle"',)
            until(lambda: probe(store)[0] == 1)
            assert "an event loop is blocked" in probe(store)[1]
            assert probe(store, "--pid", "1")[0] == 0
        finally:
            release.set()
    until(lambda: dog.health() and probe(store)[0] == 0)


def test_a_call_that_waits_for_a_provider_on_a_loop_of_its_own_is_no_reason(watch):
    dog = watch(stall_after=1)

    @watched(watchdog=dog)
    async def flow(port):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/")
        connection.getresponse()

    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as mute:
        pool.submit(asyncio.run, flow(mute.getsockname()[1]))
        [culprit] = dog.wait_for().culprits
        assert (culprit.blocked_on, culprit.blocks_loop, dog.health().problems) == (
            "http",
            True,
            (),
        )


def test_a_stuck_watchdog_thread_is_unhealthy_until_it_returns(watch, monkeypatch):
    monkeypatch.setattr(workers, "CHECK_EVERY", 0.05)
    release = threading.Event()
    plugin = type(
        "Blocked", (), {"stallwatch_detect": hookimpl(lambda self: release.wait() and ())}
    )
    dog = watch(plugins=[plugin()])
    with dog.run("job"):
        try:
            until(lambda: "the watchdog's thread is stuck" in dog.health().problems)
        finally:
            release.set()
        until(dog.health)


def test_a_step_that_recovery_cannot_stop_is_unhealthy(watch):
    dog, lock = watch(stall_after=0.2, on_stall="abort"), threading.Lock()

    def work():
        with suppress(StallError), dog.run("job"):
            lock.acquire()

    with lock:
        (thread := threading.Thread(target=work, daemon=True)).start()
        until(
            lambda: "a recovery has failed, and its step is still running" in dog.health().problems
        )
    thread.join()
    until(dog.health)


def test_abandoned_threads_are_unhealthy_once_they_pile_up(watch, monkeypatch):
    monkeypatch.setattr(health, "MAX_ABANDONED", health.abandoned_count() + 2)
    dog, locks = watch(stall_after=0.2, on_stall="abort"), [threading.Lock(), threading.Lock()]
    seen = []
    with locks[0], locks[1]:
        for lock in locks:
            with pytest.raises(StallError), dog.run("job") as run, ThreadPoolExecutor() as pool:
                pool.submit(run.step("wait").call, lambda lock=lock: lock.acquire()).result()
            seen.append("abandoned threads" in str(dog.health()))
    assert seen == [False, True]


def test_a_frozen_process_is_unhealthy_and_a_dead_one_is_not(tmp_path, monkeypatch):
    store = f"sqlite://{tmp_path}/store.db"
    source = """
        import stallwatch, time
        with stallwatch.Watchdog().run("job"):
            time.sleep(600)
    """
    with closing(Fleet(tmp_path, store)) as fleet:
        process = fleet.program(source)
        until(lambda: "1 busy process" in probe(store)[1])
        monkeypatch.setattr(health_command, "LEASE", 1.5)
        os.kill(process.pid, signal.SIGSTOP)
        until(lambda: probe(store)[0] == 1)
        assert f"pid {process.pid}" in probe(store)[1]
    assert probe(store)[0] == 0


def test_a_store_that_is_down_restarts_nobody(tmp_path):
    (tmp_path / "store.db").write_text("not a database" * 100)
    status, output = probe(f"sqlite://{tmp_path}/store.db")
    assert (status, output.partition(":")[0]) == (0, "unknown")


def test_a_store_that_cannot_be_made_restarts_nobody(tmp_path):
    (tmp_path / "file").touch()
    status, output = probe(f"sqlite://{tmp_path}/file/store.db")
    assert (status, output.partition(":")[0]) == (0, "unknown")
    assert "can't be written" in output


def test_the_probe_reads_a_quoted_variable_as_the_program_does(tmp_path):
    variables = {"STALLWATCH_STORE": f'"sqlite://{tmp_path}/store.db"'}
    done = CliRunner().invoke(main, ["health"], env=variables)
    assert (done.exit_code, done.output.partition(":")[0]) == (0, "healthy")
