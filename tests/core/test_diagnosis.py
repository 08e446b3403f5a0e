"""Real waits on real threads and tasks, and what the dump says of each."""

import asyncio
import contextlib
import inspect
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import stallwatch
from stallwatch import StallError
from support import run_program

SLEEPER = [sys.executable, "-c", "import time; time.sleep(60)", "--token=hunter2"]
HELD = threading.Lock()


def an_event():
    threading.Event().wait()  # here


def a_timed_event():
    threading.Event().wait(60)  # here


def a_queue():
    queue.Queue().get()  # here


def a_simple_queue():
    replies = queue.SimpleQueue()
    replies.get()  # here


def a_future():
    Future().result()  # here


def a_semaphore():
    threading.Semaphore(0).acquire()  # here


def a_sleep():
    time.sleep(60)  # here


def a_lock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire(timeout=60)  # here


def a_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        with client:
            client.recv(1)  # here


def a_socket_file():
    near, far = socket.socketpair()
    with near, far, near.makefile() as lines:
        lines.readline()  # here


def a_child():
    subprocess.run(SLEEPER, capture_output=True)  # here


def a_childs_pipe():
    with subprocess.Popen(SLEEPER, stdout=subprocess.PIPE) as child:
        for _ in child.stdout:  # here
            pass


def a_shell_line():
    subprocess.run(["KEY=$(echo hunter2 x) sleep 60; echo hunter2"], shell=True)  # here


def a_childs_lines():
    with subprocess.Popen(SLEEPER, stdout=subprocess.PIPE) as child:
        list(iter(child.stdout.readline, b""))  # here


def a_system_call():
    os.system("sleep 60")  # here


def a_busy_loop():
    while True: pass  # fmt: skip  # noqa: E701  # here


def a_pool_job():
    def job():
        threading.Event().wait()  # here

    with ThreadPoolExecutor() as pool:
        pool.submit(job).result()


def an_inner_loop():
    async def main():
        await asyncio.Queue().get()  # here

    asyncio.run(main())


async def an_async_event():
    await asyncio.Event().wait()  # here


async def an_async_sleep():
    await asyncio.sleep(60)  # here


async def an_async_future():
    await asyncio.get_running_loop().create_future()  # here


async def a_timed_await():
    await asyncio.wait_for(asyncio.Queue().get(), 60)  # here


async def a_gathered_task():
    async def slow():
        await asyncio.Queue().get()  # here

    await asyncio.gather(asyncio.sleep(0), slow())


async def a_task_group():
    async def slow():
        await asyncio.Event().wait()  # here

    async with asyncio.TaskGroup() as group:
        group.create_task(slow())


async def an_async_generator():
    async def pages():
        yield 1
        await asyncio.Queue().get()  # here

    async for _ in pages():
        pass


async def an_executor_thread():
    def job():
        queue.Queue().get()  # here

    await asyncio.to_thread(job)


async def an_async_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        reader, writer = await asyncio.open_connection(*server.getsockname())
        with contextlib.closing(writer):
            await reader.readline()  # here


async def an_async_child():
    child = await asyncio.create_subprocess_exec(*SLEEPER, stdout=subprocess.PIPE)
    try:
        await child.communicate()  # here
    finally:
        await child.wait()


async def a_blocked_loop():
    threading.Event().wait()  # here


async def a_dead_task():
    async def produce(replies):
        await replies.put({}["missing"])

    replies = asyncio.Queue()
    producer = asyncio.create_task(produce(replies))
    try:
        await replies.get()  # here
    finally:
        producer.exception()


def a_dead_pool_job():
    replies = queue.Queue()
    with ThreadPoolExecutor() as pool:
        job = pool.submit(lambda: replies.put(1 / 0))
        replies.get()  # here
    job.result()


WAITS = [
    (an_event, "event", "no timeout is set"),
    (a_timed_event, "event", "with a timeout of 1m 00s"),
    (a_queue, "queue", "empty queue"),
    (a_simple_queue, "queue", "no timeout is set"),
    (a_future, "future", "waits on a future, and no timeout is set"),
    (a_semaphore, "lock", "semaphore"),
    (a_sleep, "sleep", "sleeps"),
    (a_lock, "lock", "with a timeout"),
    (a_socket, "socket", "127.0.0.1:"),
    (a_socket_file, "socket", "no timeout is set"),
    (a_child, "subprocess", "python"),
    (a_childs_pipe, "subprocess", "python"),
    (a_shell_line, "subprocess", "process sleep"),
    (a_childs_lines, "subprocess", "python"),
    (a_system_call, "subprocess", "process sleep"),
    (a_busy_loop, "cpu", "computing"),
    (a_pool_job, "event", "event"),
    (an_inner_loop, "queue", "empty queue"),
    (a_dead_pool_job, "queue", "died of ZeroDivisionError"),
    (an_async_event, "event", "no timeout is set"),
    (an_async_sleep, "sleep", "sleeps"),
    (an_async_future, "future", "no timeout is set"),
    (a_timed_await, "queue", "with a timeout"),
    (a_gathered_task, "queue", "empty queue"),
    (a_task_group, "event", "event"),
    (an_async_generator, "queue", "empty queue"),
    (an_executor_thread, "queue", "empty queue"),
    (an_async_socket, "socket", "127.0.0.1:"),
    (an_async_child, "subprocess", "python"),
    (a_blocked_loop, "event", "blocks the event loop"),
    (a_dead_task, "queue", "died of KeyError"),
]


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize(("hang", "kind", "detail"), WAITS, ids=[w[0].__name__ for w in WAITS])
def test_each_wait_is_named_with_its_line_and_then_interrupted(watch, hang, kind, detail):
    dog = watch(stall_after=0.4, on_stall="abort")
    step = stallwatch.watched(hang, watchdog=dog)
    with pytest.raises(StallError) as stopped:
        asyncio.run(step()) if inspect.iscoroutinefunction(hang) else step()
    [culprit] = stopped.value.incident.culprits
    assert culprit.blocked_on == kind
    assert detail in culprit.detail
    assert culprit.where.endswith(f"test_diagnosis.py:{marked_line(hang)}")
    assert "hunter2" not in stopped.value.incident.to_json()
    assert f"interrupted {hang.__name__}" in dog.wait_for("resolved").actions


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_producer_thread_that_died_is_named(tmp_path):
    source = """
        import queue, stallwatch, threading
        replies = queue.Queue()
        with stallwatch.Watchdog(stall_after=0.5, on_stall="abort").run("r"):
            threading.Thread(target=lambda: [][0], name="bystander").start()
            threading.Thread(target=lambda: replies.put(int("secret")), name="feeder").start()
            replies.get()
    """
    detail = run_program(tmp_path, source).incidents[0]["culprits"][0]["detail"]
    assert 'the thread "feeder" that could end the wait died of ValueError at app.py:6' in detail
    assert "secret" not in detail


def test_reading_a_stack_runs_none_of_the_users_code(watch):
    touched = []

    class Touchy:
        def __getattribute__(self, name):
            touched.append((threading.current_thread().name, name))
            return HELD if name == "lock" else object.__getattribute__(self, name)

        def __repr__(self):
            touched.append((threading.current_thread().name, "repr"))
            return "touchy"

    dog, touchy = watch(stall_after=0.7, on_stall="abort"), Touchy()
    with pytest.raises(StallError), dog.run("r"), HELD:
        touchy.lock.acquire()
    with pytest.raises(StallError), dog.run("r"):
        queue.Queue().get(touchy is not None)
    assert touched == [("MainThread", "lock")]


def test_like_branches_are_grouped_in_the_message(watch):
    dog, never = watch(stall_after=0.5), threading.Event()
    with dog.run("code-review") as run, ThreadPoolExecutor(5) as pool:
        for name in ("api", "db", "billing"):
            pool.submit(run.step(name).call, never.wait)
        for name in ("web", "core"):
            pool.submit(run.step(name).call, print, end="")
        message = str(dog.wait_for())
        never.set()
    assert "3 of 5 branches wait on the same thing" in message
    assert message.splitlines()[-1].startswith("  Try: ")


def test_a_step_behind_a_stuck_lock_holder_is_not_blamed(watch):
    dog, never, lock = watch(stall_after=0.5), threading.Event(), threading.Lock()

    def hold():
        with lock:
            never.wait()

    def want():
        time.sleep(0.05)
        with lock:
            pass

    with dog.run("r") as run, ThreadPoolExecutor() as pool:
        pool.submit(run.step("holder").call, hold)
        pool.submit(run.step("waiter").call, want)
        incident = dog.wait_for()
        never.set()
    assert [culprit.path[-1] for culprit in incident.culprits] == ["holder"]
    assert incident.chain == ["waiter", "holder"]


def test_a_blocked_loop_is_one_incident_that_names_the_runs_it_freezes(watch):
    dog = watch(stall_after=0.5)

    async def victim():
        with dog.run("victim"):
            await asyncio.sleep(0.2)

    async def blocker():
        await asyncio.sleep(0.05)
        with dog.run("blocker"):
            time.sleep(1.5)

    async def main():
        await asyncio.gather(victim(), victim(), blocker())

    asyncio.run(main())
    [incident] = dog.opened
    assert incident.run == "blocker"
    assert 'freezes 3 runs ("victim", "blocker")' in incident.culprits[0].detail


def test_no_collection_starts_while_the_interpreter_lists_its_threads(tmp_path):
    """A finaliser that ran in there, and let a thread start or end, would freeze the process."""
    source = """
        import gc, threading
        from stallwatch.cpython.frames import top_frames
        class Litter:
            def __del__(self):
                threading.Thread(target=int).start()
        for _ in range(200):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        gc.collect()
        gc.set_threshold(100)
        litter = Litter()
        litter.cycle = litter
        del litter
        print(len(top_frames()) >= 200, gc.isenabled())
    """
    assert run_program(tmp_path, source, timeout=30).stdout == "True True\n"
