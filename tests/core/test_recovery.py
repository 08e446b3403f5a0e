import asyncio
import contextvars
import os
import queue
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stallwatch import Recover, StallError, watched
from support import run_program, until
from support.idle_time import settle

LIMIT = 0.3


def hang():
    threading.Event().wait()


def hangs_once(wait=hang):
    calls = []

    def work(item="item"):
        calls.append(threading.get_ident())
        if len(calls) == 1:
            wait()
        return f"{item} done"

    work.calls = calls
    return work


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def busy():
    while True:
        pass


def read_socket():
    import socket

    near, far = socket.socketpair()
    with near, far:
        near.recv(1)


def read_child():
    subprocess.check_output([sys.executable, "-c", "import time; time.sleep(60)"])


@pytest.mark.parametrize(
    "wait",
    [hang, lambda: queue.Queue().get(), lambda: time.sleep(60), busy, read_socket, read_child],
)
def test_a_retry_runs_in_place_after_the_first_attempt_has_cleaned_up(watch, wait):
    dog, order = watch(stall_after=LIMIT, on_stall="retry"), []

    def cleaning_up():
        try:
            wait()
        finally:
            order.append("finally")

    work = hangs_once(cleaning_up)
    assert in_thread(watched(work, watchdog=dog)) == "item done"
    assert (order, len(work.calls), len(set(work.calls))) == (["finally"], 2, 1)
    assert dog.wait_for("resolved").actions == ["interrupted work", "retried work"]


def test_only_the_innermost_step_of_the_one_stuck_worker_runs_again(watch):
    dog, started = watch(stall_after=LIMIT, on_stall="retry"), []
    flaky = watched(hangs_once())

    def worker(number):
        started.append(number)
        return flaky(number) if number == 4 else number

    with dog.run("r") as run, ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(run.step("worker").call, worker, n) for n in range(5)]
    assert [job.result() for job in jobs] == [0, 1, 2, 3, "4 done"]
    assert sorted(started) == [0, 1, 2, 3, 4]


def test_a_policy_that_is_used_up_escalates_and_aborts_within_one_incident(watch):
    dog, calls = watch(stall_after=LIMIT, on_stall=Recover(retries=2)), []
    with pytest.raises(StallError) as stopped:
        watched(lambda: calls.append(1) or hang(), watchdog=dog)()
    dog.wait_for("resolved")
    assert len(calls) == 3
    assert [(each.status, each.priority) for each in dog.events] == [
        ("open", 9),
        ("escalated", 10),
        ("resolved", 2),
    ]
    assert {each.id for each in dog.events} == {stopped.value.incident.id}


def plain_fallback(incident, given):
    return f"{incident.kind}: {given}"


async def async_fallback(incident, given):
    return plain_fallback(incident, given)


@pytest.mark.parametrize("fallback", [plain_fallback, async_fallback])
def test_a_fallback_of_either_kind_stands_in_for_a_step_of_either_kind(watch, fallback):
    dog = watch(stall_after=LIMIT, on_stall=Recover(fallback=fallback))

    async def ahang(_):
        await asyncio.Event().wait()

    assert watched(lambda _: hang(), watchdog=dog)("a") == "stall: a"
    assert asyncio.run(watched(ahang, watchdog=dog)("b")) == "stall: b"


def test_a_fallback_is_watched_too(watch):
    dog = watch(stall_after=LIMIT, on_stall=Recover(fallback=lambda *_: hang()))
    with pytest.raises(StallError):
        watched(hang, watchdog=dog)()
    assert "used up" in dog.wait_for("escalated").outcome


def test_nothing_around_a_step_that_must_not_run_twice_is_retried(watch):
    dog, charges = watch(stall_after=LIMIT, on_stall={"*": "retry", "charge": "abort"}), []
    charge = watched(charges.append, name="charge")
    with pytest.raises(StallError):
        watched(lambda: (charge(40), hang()), name="checkout", watchdog=dog)()
    assert charges == [40]


def test_a_step_whose_policy_is_alert_is_left_alone(watch):
    dog = watch(stall_after=LIMIT, on_stall={"*": "abort", "slow": "alert"})
    assert watched(lambda: dog.wait_for().kind, name="slow", watchdog=dog)() == "stall"


def test_an_abort_gets_through_code_that_swallows_errors(watch):
    tool = watched(hang)
    with pytest.raises(StallError), watch(stall_after=LIMIT, on_stall="abort").run("r"):  # noqa: PT012
        for _ in range(3):
            try:  # noqa: SIM105
                tool()
            except Exception:
                pass


def test_a_result_cut_short_by_the_interrupt_is_dropped(watch):
    def swallow():
        try:
            hang()
        except BaseException:
            return "half"

    results = iter([swallow, lambda: "whole"])
    dog = watch(stall_after=LIMIT, on_stall="retry")
    assert watched(lambda: next(results)(), watchdog=dog)() == "whole"


def test_a_stream_is_retried_before_its_first_item_and_never_silently_cut_after(watch):
    dog, once = watch(stall_after=LIMIT, on_stall="retry"), hangs_once()

    @watched(watchdog=dog)
    def pages():
        yield once()
        hang()

    reader = pages()
    assert next(reader) == "item done"
    with pytest.raises(StallError):
        next(reader)


async def test_an_async_retry_waits_for_the_thread_of_the_first_attempt(watch):
    order = []

    def blocking():
        order.append("start")
        try:
            return hang() if len(order) == 1 else "done"
        finally:
            time.sleep(0.1)
            order.append("end")

    dog = watch(stall_after=0.5, on_stall="retry")
    with dog.run("r") as run:
        assert await run.step("s").acall(asyncio.to_thread, blocking) == "done"
    assert order == ["start", "end", "start", "end"]
    assert asyncio.current_task().cancelling() == 0


async def test_the_programs_own_cancellation_is_not_turned_into_a_retry(watch):
    dog, cleaning = watch(stall_after=LIMIT, on_stall="retry"), asyncio.Event()

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            cleaning.set()
            await asyncio.sleep(60)

    task = asyncio.create_task(watched(work, watchdog=dog)())
    await cleaning.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_task_that_ignores_cancellation_is_escalated(watch, monkeypatch):
    monkeypatch.setattr("stallwatch.recovery.interrupts.CLEAN_UP", 0.1)
    dog = watch(stall_after=LIMIT, on_stall="abort")

    async def stubborn():
        while not any(each.status == "escalated" for each in dog.events):
            try:  # noqa: SIM105
                await asyncio.sleep(0.05)
            except (asyncio.CancelledError, TimeoutError):
                pass

    with pytest.raises(StallError):
        await watched(stubborn, watchdog=dog)()
    assert "stubborn is still running" in dog.wait_for("escalated").outcome


@pytest.mark.parametrize(
    ("policy", "printed"),
    [
        ('"retry"', "done"),
        ("Recover(fallback=lambda *_: 'spare')", "spare"),
        ('"abort"', "stopped"),
    ],
)
def test_a_thread_that_cannot_be_interrupted_is_abandoned_and_holds_nothing_up(
    tmp_path, policy, printed
):
    source = f"""
        import queue
        from concurrent.futures import ThreadPoolExecutor
        from stallwatch import *
        never, calls = queue.SimpleQueue(), []
        def work():
            calls.append(1)
            return never.get() if len(calls) == 1 else "done"
        watchdog = Watchdog(stall_after=0.3, on_stall={policy})
        try:
            with watchdog.run("r") as run, ThreadPoolExecutor(1) as pool:
                print(pool.submit(run.step("work").call, work).result())
        except StallError:
            print("stopped")
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, f"{printed}\n")
    assert "abandoned work" in done.incidents[-1]["actions"]
    assert "still running on the thread" in done.incidents[1]["outcome"]


def test_an_abandoned_attempt_goes_no_further_when_it_wakes(watch):
    dog, gate, after = watch(stall_after=LIMIT, on_stall="retry"), queue.SimpleQueue(), []
    work = hangs_once(lambda: (gate.get(), after.append("side effect")))
    assert in_thread(watched(work, watchdog=dog)) == "item done"
    gate.put(1)
    until(lambda: work.calls[0] not in sys._current_frames())
    assert after == []


def test_the_awaited_child_and_its_orphans_are_killed_but_no_other(watch, tmp_path):
    pid_file = tmp_path / "pid"

    def work():
        subprocess.check_output(f"sleep 60 & echo $! > {pid_file}", shell=True)

    def is_gone(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"

    with subprocess.Popen(["sleep", "60"]) as bystander:
        with pytest.raises(StallError):
            in_thread(watched(work, watchdog=watch(stall_after=0.5, on_stall="abort")))
        assert until(lambda: is_gone(int(pid_file.read_text())))
        assert bystander.poll() is None
        bystander.kill()


def test_cancel_stops_one_run_with_all_inside_it_and_no_other(watch):
    dog, release, stopped = watch(), threading.Event(), []

    def inner():
        try:
            release.wait()
        finally:
            stopped.append(release.is_set())

    def job(name):
        with dog.run("job", id=name) as run, run.step("outer"), dog.run("nested"):
            return watched(inner)()

    with ThreadPoolExecutor() as pool:
        doomed, spared = pool.submit(job, "doomed"), pool.submit(job, "spared")
        until(lambda: sum(len(run.steps) for run in list(dog.engine.runs)) == 8)
        assert dog.cancel("doomed")
        assert not dog.cancel("unknown")
        assert doomed.exception(30).incident.kind == "cancelled"
        release.set()
    assert spared.exception() is None
    assert stopped == [False, True]


def test_a_healthy_step_keeps_its_thread_and_its_context(watch):
    tenant, database = contextvars.ContextVar("tenant"), sqlite3.connect(":memory:")
    tenant.set("north")

    @watched(watchdog=watch(on_stall="retry"))
    def work():
        time.sleep(0.3)
        return database.execute("select ?", (tenant.get(),)).fetchone()

    assert work() == ("north",)
    database.close()


def test_ctrl_c_and_the_programs_signal_handlers_still_work(watch):
    dog, handled = watch(on_stall="retry"), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    previous = signal.signal(signal.SIGUSR1, lambda *_: handled.append(1))

    def send():
        until(lambda: dog.engine.runs)
        settle()
        os.kill(os.getpid(), signal.SIGUSR1)
        until(lambda: handled)
        settle()
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=send).start()
    with pytest.raises(KeyboardInterrupt):
        watched(time.sleep, watchdog=dog)(60)
    signal.signal(signal.SIGUSR1, previous)
    assert (handled, dog.engine.runs) == ([1], {})


async def test_a_plain_function_that_returns_a_coroutine_is_watched_as_it_is_awaited(watch):
    pauses = iter([60, 0])
    dog = watch(stall_after=LIMIT, on_stall="retry")
    assert await watched(lambda: asyncio.sleep(next(pauses), "done"), watchdog=dog)() == "done"


def test_a_nested_run_is_under_the_budgets_and_policies_of_the_step_around_it(watch):
    policy = {"*": "retry", "charge": "abort"}
    dog, charges = watch(stall_after=LIMIT, budgets={"slow": 60}, on_stall=policy), []

    def nested(work, *args):
        with dog.run("inner"):
            work(*args)

    watched(nested, name="slow", watchdog=dog)(time.sleep, 1)
    charge = watched(charges.append, name="charge")
    with pytest.raises(StallError):
        watched(lambda: (nested(charge, 40), hang()), watchdog=dog)()
    assert charges == [40]


async def test_a_task_that_the_stuck_step_only_waits_for_is_stopped_with_it(watch):
    tasks = []

    async def work():
        tasks.append(asyncio.create_task(asyncio.sleep(0 if tasks else 60)))
        await asyncio.wait(tasks[-1:])

    await watched(work, watchdog=watch(stall_after=LIMIT, on_stall="retry"))()
    assert [task.cancelled() for task in tasks] == [True, False]


def test_a_process_pool_of_the_stuck_step_is_ended(tmp_path):
    source = """
        import stallwatch, time
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context
        with stallwatch.Watchdog(stall_after=1, on_stall="abort").run("r"):
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                pool.submit(time.sleep, 600).result()
    """
    done = run_program(tmp_path, source)
    assert done.incidents[0]["culprits"][0]["detail"].startswith("waits on a job in a process pool")


def test_a_librarys_import_is_let_finish_before_the_interrupt(watch, tmp_path, monkeypatch):
    (library := tmp_path / "site-packages").mkdir()
    (library / "slow_to_load.py").write_text("import time\ntime.sleep(1)\n")
    monkeypatch.syspath_prepend(library)
    with pytest.raises(StallError), watch(stall_after=LIMIT, on_stall="abort").run("r"):
        hang() if __import__("slow_to_load") else None
    assert sys.modules.pop("slow_to_load")
