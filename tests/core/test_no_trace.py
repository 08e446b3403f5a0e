"""Reading a stack changes nothing in the program that is read."""

import asyncio
import gc
import sys
import threading
import weakref

import pytest

from stallwatch.cpython.variables import local, variables
from stallwatch.stacks.selftest import self_test
from support import PATIENCE, run_program, until


class Thing:
    pass


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watch_while_it_waits(dog, work):
    """Run `work(wait)` as a step. During each `wait` it is read briefly, and then for an alert."""
    results, arrived, go_on = [], threading.Semaphore(0), threading.Lock()
    go_on.acquire()

    def wait():
        arrived.release()
        go_on.acquire()

    def step():
        with dog.run("r") as run:
            results.append(run.step("s").call(work, wait))
        arrived.release()

    (thread := threading.Thread(target=step, daemon=True)).start()
    while arrived.acquire(timeout=PATIENCE) and not results:
        until(lambda: dog.engine.dump(next(iter(dog.engine.runs))).culprits[0].blocked_on == "lock")
        dog.advance(3)
        go_on.release()
    thread.join()
    assert dog.opened
    return results[0]


def test_a_deleted_variable_is_freed_at_once(simulate, tmp_path):
    def work(wait):
        thing, file = Thing(), open(tmp_path / "out", "w")  # noqa: SIM115
        alive = weakref.ref(thing)
        file.write("report")
        wait()
        del thing, file
        return alive(), (tmp_path / "out").read_text()

    with pytest.warns(ResourceWarning):
        assert watch_while_it_waits(simulate(stall_after=2), work) == (None, "report")


def test_a_finished_functions_variables_are_freed_without_the_collector(simulate):
    def inner(wait):
        thing = Thing()
        wait()
        return weakref.ref(thing)

    assert watch_while_it_waits(simulate(stall_after=2), lambda wait: inner(wait)()) is None


def test_the_dict_that_locals_gave_is_left_alone(simulate):
    def work(wait, a=1):
        for name in locals():  # noqa: B007
            sys.audit("tests.no_trace", wait())
        return name

    assert watch_while_it_waits(simulate(stall_after=2), work) == "a"


async def test_a_finished_tasks_result_is_not_kept_by_a_suspicion(simulate):
    dog, lock = simulate(), asyncio.Lock()

    async def twice():
        async with lock:
            await asyncio.shield(inner := asyncio.create_task(lock.acquire()))
            await inner

    task = asyncio.create_task(dog.run("r").acall(twice))
    await asyncio.sleep(0.01)
    await asyncio.to_thread(dog.advance, 0.6)
    lock.release()
    await task
    alive = weakref.ref(task)
    del task
    await asyncio.sleep(0)
    assert (alive(), dog.opened) == (None, [])


def test_variables_of_every_sort_are_read():
    shared = "free"

    def function(argument, captured):
        unset = deleted = 1
        del deleted, unset
        frame = sys._getframe()
        names = ("argument", "captured", "shared", "deleted", "absent")
        return [local(frame, name) for name in names], lambda: (captured, shared)

    assert function("plain", "cell")[0] == ["plain", "cell", "free", None, None]


def test_a_frame_can_be_read_after_it_has_returned_or_been_cleared():
    def function(value):
        return sys._getframe()

    frame = function(thing := Thing())
    assert variables(frame) == [thing]
    frame.clear()
    assert variables(frame) == []


def test_reading_frames_that_come_and_go_never_crashes(tmp_path):
    source = """
        import sys, threading
        from stallwatch.cpython.frames import stack_of, top_frames
        from stallwatch.cpython.variables import variables
        def items(count):
            for number in range(count):
                text = str(number) * 50
                yield lambda: text
        def churn(depth):
            big = [depth] * 20
            try:
                return churn(depth - 1) if depth else [item() for item in items(3)] + 1
            except TypeError as error:
                error.__traceback__.tb_frame.f_lineno
                del big
        def work():
            while True:
                churn(300)  # deep enough that the interpreter frees part of its stack each time
        sys.setswitchinterval(1e-5)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        seen = set()
        for _ in range(150):
            for top in top_frames().values():
                seen.update(type(v).__name__ for f in stack_of(top)[::-7] for v in variables(f))
        print(seen >= {"int", "list"})
    """
    done = run_program(tmp_path, source, env={"PYTHONMALLOC": "debug"})
    assert (done.returncode, done.stdout) == (0, "True\n")


@pytest.mark.parametrize("read", ["stack_of(top_frames()[thread.ident])", "stopped_in_debugger()"])
def test_a_finaliser_can_not_let_a_thread_leave_the_frame_that_is_being_read(tmp_path, read):
    source = f"""
        import bdb, gc, linecache, sys, threading
        from stallwatch.cpython.frames import stack_of, stopped_in_debugger, top_frames
        arrived, go_on = threading.Event(), threading.Event()
        def descend(depth):
            return descend(depth - 1) if depth else arrived.set() or go_on.wait()
        def finalise(phase, _):
            frame = sys._getframe(1)
            if "f_back" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
                go_on.set()
                thread.join()
        (thread := threading.Thread(target=descend, args=[900], daemon=True)).start()
        arrived.wait()
        gc.callbacks.append(finalise)
        gc.set_threshold(1)
        {read}
        gc.callbacks.clear()
    """
    done = run_program(tmp_path, source, env={"PYTHONMALLOC": "debug"})
    assert (done.returncode, done.stderr) == (0, "")


def test_everything_can_be_read_on_this_python():
    assert set(self_test().values()) == {True}


async def test_a_large_reading_sets_off_no_collection_and_leaves_the_thresholds(simulate):
    async def work():
        await asyncio.gather(*(asyncio.wait([asyncio.Future()]) for _ in range(1000)))

    def collections_in_a_look():
        dog.clock.now += 1
        gc.collect()
        before = gc.get_stats()[1]["collections"]
        gc.enable()
        dog.look()
        gc.disable()
        return gc.get_stats()[1]["collections"] - before

    dog, thresholds = simulate(), gc.get_threshold()
    task = asyncio.create_task(dog.run("r").acall(work))
    await asyncio.sleep(0.01)
    assert await asyncio.to_thread(collections_in_a_look) == 0
    assert gc.get_threshold() == thresholds
    task.cancel()
