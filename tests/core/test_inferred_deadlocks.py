"""Deadlocks that nobody declared. The stall timer is out of reach in all of these."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from stallwatch import Recover, StallError, watched
from stallwatch.detectors import inferred
from stallwatch.stacks import locks
from stallwatch.tracking.calls import Call
from support import run_program, until

CROSSED = """
    import contextlib, stallwatch, threading
    from concurrent.futures import ThreadPoolExecutor
    locks = {{"a": threading.{kind}(), "b": threading.{kind}()}}
    both = threading.Barrier(2)
    def nested(first, second):
        with locks[first]:
            both.wait()
            with locks[second]:
                pass
    def by_hand(first, second):
        locks[first].acquire()
        try:
            both.wait()
            locks[second].acquire()
        finally:
            locks[first].release()
    def in_one_line(first, second):
        with locks[first], contextlib.nullcontext(both.wait()), locks[second]:
            pass
    try:
        with stallwatch.Watchdog(on_stall="abort").run("r") as run, ThreadPoolExecutor() as pool:
            pool.submit(run.step("left").call, {style}, "a", "b")
            pool.submit(run.step("right").call, {style}, "b", "a").result()
    except stallwatch.StallError:
        print("stopped")
"""


@pytest.mark.parametrize(
    ("kind", "style"),
    [("Lock", "nested"), ("RLock", "nested"), ("Lock", "by_hand"), ("Lock", "in_one_line")],
)
def test_crossed_thread_locks_are_found_and_the_process_still_exits(tmp_path, kind, style):
    done = run_program(tmp_path, CROSSED.format(kind=kind, style=style))
    assert (done.returncode, done.stdout) == (0, "stopped\n")
    assert [each["status"] for each in done.incidents] == ["open", "escalated", "resolved"]
    assert sorted(done.incidents[0]["cycle"]) == ["left", "right"]
    assert "held by" in done.incidents[0]["culprits"][0]["detail"]
    assert "still running" in done.incidents[1]["outcome"]


def test_a_lock_taken_twice_is_found(watch):
    lock = threading.Lock()
    with pytest.raises(StallError, match="Deadlock: r → r"), watch(on_stall="abort").run("r"), lock:
        lock.acquire()
    assert not lock.locked()


async def cross(dog, take=lambda lock: lock):
    locks, both = [asyncio.Lock(), asyncio.Lock()], asyncio.Event()

    async def work(first, second):
        async with take(first):
            await asyncio.sleep(0.01)
            async with take(second):
                both.set()
                return "done"

    with dog.run("r") as run:
        return await asyncio.gather(
            run.step("left").acall(work, *locks), run.step("right").acall(work, *locks[::-1])
        )


@contextlib.asynccontextmanager
async def transaction(lock):
    async with lock:
        yield


@pytest.mark.parametrize("take", [lambda lock: lock, transaction])
async def test_under_retry_crossed_async_locks_cost_one_victim(watch, take):
    dog = watch(on_stall="retry")
    assert await asyncio.wait_for(cross(dog, take), 60) == ["done", "done"]
    [incident] = dog.opened
    assert (incident.kind, sorted(incident.cycle)) == ("deadlock", ["left", "right"])
    assert dog.wait_for("resolved").actions == ["interrupted right", "retried right"]


async def test_a_fallback_replaces_only_the_victim(watch):
    dog = watch(on_stall=Recover(fallback=lambda incident, _: incident.kind))
    assert await cross(dog) == ["done", "deadlock"]


async def test_a_cycle_that_a_timeout_will_break_is_no_deadlock(watch):
    @contextlib.asynccontextmanager
    async def patiently(lock):
        async with asyncio.timeout(2), lock:
            yield

    dog = watch()
    with pytest.raises(TimeoutError):
        await cross(dog, patiently)
    assert not dog.opened


async def test_tasks_that_await_each_other_are_found(watch):
    tasks = {}

    async def wait_for(name):
        await asyncio.sleep(0)
        await asyncio.shield(tasks[name])

    with pytest.raises(StallError, match="Deadlock"), watch(on_stall="abort").run("r") as run:  # noqa: PT012
        for name, other in ("ab", "ba"):
            tasks[name] = asyncio.create_task(run.step(name).acall(wait_for, other))
        await asyncio.gather(*tasks.values(), return_exceptions=True)


def test_a_semaphore_whose_holders_all_want_another_permit_is_found(tmp_path):
    source = """
        import asyncio, stallwatch
        permits = asyncio.Semaphore(2)
        async def work():
            async with permits:
                await asyncio.sleep(0.01)
                async with permits:
                    pass
        async def main():
            with stallwatch.Watchdog(on_stall="abort").run("r") as run:
                await asyncio.gather(run.step("a").acall(work), run.step("b").acall(work))
        asyncio.run(main())
    """
    assert run_program(tmp_path, source).incidents[0]["kind"] == "deadlock"


def test_a_starved_pool_is_found(watch):
    with ThreadPoolExecutor(2) as pool:
        both = threading.Barrier(2)

        def outer():
            both.wait()
            return pool.submit(int).result()

        with (
            pytest.raises(StallError, match="no free thread"),
            watch(on_stall="abort").run("r") as run,
        ):
            [job.result() for job in [pool.submit(run.step(n).call, outer) for n in "ab"]]


async def test_a_loop_that_waits_on_itself_is_found(watch):
    async def load():
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), asyncio.get_running_loop()).result()

    with pytest.raises(StallError, match=r"(?s)Deadlock.*event loop"):
        await watched(load, watchdog=watch(on_stall="abort"))()


def test_contention_that_moves_gives_no_alarm_in_ten_thousand_samples(watch, monkeypatch):
    for name in ("QUIET", "PAUSE_PER_RUN", "LONGEST_PAUSE"):
        monkeypatch.setattr(inferred, name, 0)
    monkeypatch.setattr(inferred, "CONFIRM", 0.05)
    dog, stop = watch(clock=time.monotonic), threading.Event()
    outer, inner = threading.Lock(), threading.RLock()

    def contend():
        while not stop.is_set():
            with outer, inner:
                time.sleep(0.0002)
            with inner:
                time.sleep(0)

    with dog.run("r") as run, ThreadPoolExecutor() as pool:
        for name in "abc":
            pool.submit(run.step(name).call, contend)
        for _ in range(10_000):
            run.look_by(0)
            dog.look()
        stop.set()
    assert not dog.opened


def test_a_framework_with_nothing_left_to_run_is_a_deadlock(simulate):
    dog = simulate()
    with dog.run("team") as run:
        idle = [False]
        call = Call()
        call.is_idle = lambda: idle[0]
        run.blocked_in[call] = run
        dog.advance(1)
        assert not dog.opened
        idle[0] = True
        dog.advance(1.5)
        assert [c.blocked_on for c in dog.opened[0].culprits] == ["nothing"]


def test_a_semaphore_with_a_permit_that_a_timer_gives_back_is_no_deadlock(tmp_path):
    source = """
        import stallwatch, threading
        permits = threading.Semaphore(2)
        permits.acquire()
        threading.Timer(2, permits.release).start()
        with stallwatch.Watchdog().run("r"), permits, permits:
            pass
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.incidents) == (0, [])


async def is_reported(dog, work):
    """Whether a deadlock is reported while `work` waits."""
    loop = asyncio.get_running_loop()
    task = asyncio.create_task(dog.run("r").acall(work))
    for _ in range(10):
        await asyncio.sleep(0)
    await loop.run_in_executor(None, dog.advance, 5)
    for each in asyncio.all_tasks() - {asyncio.current_task()}:
        each.cancel()
    await asyncio.wait([task])
    return bool(dog.opened)


async def take(lock):
    async with lock:
        pass


async def by_a_method(task):
    asyncio.get_running_loop().call_later(600, task.cancel)


async def by_a_closure(task):
    asyncio.get_running_loop().call_later(600, lambda: task.cancel())


async def by_a_task(task):
    async def reap():
        await asyncio.sleep(600)
        task.cancel()

    return asyncio.create_task(reap())


async def by_a_thread(task):
    timer = threading.Timer(600, asyncio.get_running_loop().call_soon_threadsafe, [task.cancel])
    timer.start()
    task.add_done_callback(lambda _: timer.cancel())


async def by_nobody(task):
    asyncio.get_running_loop().call_later(600, print)
    return asyncio.create_task(asyncio.sleep(600))


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("cancel", [by_a_method, by_a_closure, by_a_task, by_a_thread, by_nobody])
def test_a_cycle_is_no_deadlock_if_a_timer_will_cancel_a_member(simulate, cancel, loop):
    async def work():
        async with (lock := asyncio.Lock()):
            task = asyncio.create_task(take(lock))
            _kept = await cancel(task)
            await task

    assert pytest.importorskip(loop).run(is_reported(simulate(), work)) == (cancel is by_nobody)


async def test_a_cycle_inside_an_anyio_deadline_is_no_deadlock(simulate):
    async def work():
        with anyio.fail_after(600):
            async with (lock := asyncio.Lock()), anyio.create_task_group() as group:
                group.start_soon(take, lock)

    assert not await is_reported(simulate(), work)


async def test_a_timeout_around_the_whole_run_does_not_excuse_a_deadlock(simulate):
    async def work():
        async with (lock := asyncio.Lock()):
            await asyncio.create_task(take(lock))

    dog = simulate()
    task = asyncio.create_task(asyncio.wait_for(dog.run("r").acall(work), 600))
    await asyncio.sleep(0.01)
    await asyncio.to_thread(dog.advance, 5)
    task.cancel()
    await asyncio.wait([task])
    assert [incident.kind for incident in dog.opened] == ["deadlock"]


@pytest.mark.parametrize("kind", ["Semaphore", "BoundedSemaphore"])
@pytest.mark.parametrize("hidden", [True, False])
def test_a_semaphore_is_deadlocked_only_if_every_permit_is_in_sight(tmp_path, kind, hidden):
    source = f"""
        import asyncio, os
        from support import Clock, Watched
        limit = asyncio.{kind}(2)
        async def stream():
            async with limit:
                yield
        async def work():
            paused = stream()
            if {hidden}:
                await anext(paused)
            async with limit, limit, limit:
                pass
        async def main():
            dog = Watched(clock=Clock())
            task = asyncio.create_task(dog.run("r").acall(work))
            await asyncio.sleep(0.01)
            await asyncio.to_thread(dog.advance, 5)
            print(len(dog.opened), flush=True)
            os._exit(0)
        asyncio.run(main())
    """
    assert run_program(tmp_path, source).stdout == f"{int(not hidden)}\n"


def test_a_lock_that_a_caller_holds_is_found_without_source_and_in_any_file(simulate):
    source = "def save():\n    with lock: pass\ndef update():\n    with lock: save()"
    dog, names = simulate(), {"lock": threading.Lock(), "__name__": "app.blocks"}
    exec(compile(source, "blocks.py", "exec"), names)
    with ThreadPoolExecutor() as pool:
        pool.submit(dog.run("r").call, names["update"])
        try:
            until(lambda: dog.advance(1) or dog.opened)
        finally:
            names["lock"].release()
    [incident] = dog.opened
    assert (incident.kind, incident.culprits[0].where) == ("deadlock", "blocks.py:2")
    assert incident.culprits[0].detail.startswith("waits for a lock that it holds itself")


async def test_a_reading_that_runs_out_of_time_proves_nothing(simulate):
    async def work():
        async with (lock := asyncio.Lock()):
            await take(lock)

    dog = simulate()
    task = asyncio.create_task(dog.run("r").acall(work))
    await asyncio.sleep(0)

    def verdicts(allowance):
        detector, found = inferred.InferredDeadlocks(), []
        for _ in range(5):
            dog.clock.now += 0.5
            found += detector.detect(dog.engine.scene().of(list(dog.engine.runs), (), allowance))
        return [each.kind for each in found if hasattr(each, "kind")]

    assert await asyncio.to_thread(verdicts, -1) == []
    assert "deadlock" in await asyncio.to_thread(verdicts, float("inf"))
    task.cancel()


async def test_a_deadlock_is_found_among_many_tasks_without_searching_them(simulate, monkeypatch):
    async def work():
        async with (lock := asyncio.Lock()):
            await asyncio.create_task(take(lock))

    searched, locks_of = [], locks.locks_of
    monkeypatch.setattr(locks, "locks_of", lambda *stack: searched.append(1) or locks_of(*stack))
    _others = [asyncio.create_task(asyncio.Event().wait()) for _ in range(2000)]
    assert await is_reported(simulate(), work)
    assert len(searched) < 20
