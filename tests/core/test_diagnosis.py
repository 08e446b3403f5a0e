"""Real waits on real threads and tasks, and what the dump says of each."""

import asyncio
import contextlib
import inspect
import os
import queue
import selectors
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import anyio.to_thread
import pytest

import stallwatch
from stallwatch import Library, StallError
from stallwatch.stacks import system
from support import run_program, until
from support.idle_time import WatchedWhileIdle, settle

SLEEPER = [sys.executable, "-c", "import time; time.sleep(60)", "--token=hunter2"]
HELD = threading.Lock()


@pytest.fixture
def idle():
    """Like `watch`, on a clock that moves only while every thread is blocked."""
    with contextlib.ExitStack() as made:
        yield lambda **options: made.enter_context(contextlib.closing(WatchedWhileIdle(**options)))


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


async def an_anyio_thread():
    def job():
        queue.Queue().get()  # here

    await anyio.to_thread.run_sync(job)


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
    (an_anyio_thread, "queue", "empty queue"),
    (an_async_socket, "socket", "127.0.0.1:"),
    (an_async_child, "subprocess", "python"),
    (a_blocked_loop, "event", "blocks the event loop"),
    (a_dead_task, "queue", "died of KeyError"),
]


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize(("hang", "kind", "detail"), WAITS, ids=[w[0].__name__ for w in WAITS])
def test_each_wait_is_named_with_its_line_and_then_interrupted(watch, idle, hang, kind, detail):
    # A child's age tells whether it is the step's own, and is known only on the real clock.
    dog = (watch if kind in ("cpu", "subprocess") else idle)(stall_after=0.4, on_stall="abort")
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


def test_reading_a_stack_runs_none_of_the_users_code(idle):
    touched = []

    class Touchy:
        def __getattribute__(self, name):
            touched.append((threading.current_thread().name, name))
            return HELD if name == "lock" else object.__getattribute__(self, name)

        def __repr__(self):
            touched.append((threading.current_thread().name, "repr"))
            return "touchy"

    dog, touchy = idle(stall_after=0.7, on_stall="abort"), Touchy()
    with pytest.raises(StallError), dog.run("r"), HELD:
        touchy.lock.acquire()
    with pytest.raises(StallError), dog.run("r"):
        queue.Queue().get(touchy is not None)
    assert touched == [("MainThread", "lock")]


def test_like_branches_are_grouped_in_the_message(simulate):
    dog, never = simulate(stall_after=10), threading.Event()
    with dog.run("code-review") as run, ThreadPoolExecutor(5) as pool:
        for name in ("api", "db", "billing"):
            pool.submit(run.step(name).call, never.wait)
        until(lambda: [c.reason for c in dog.engine.dump(run).culprits] == ["event"] * 3)
        for name in ("web", "core"):
            run.step(name).call(dog.advance, 0.1)
        dog.advance(11, tick=1)
        message = str(dog.opened[0])
        never.set()
    assert "3 of 5 branches wait on the same thing" in message
    assert message.splitlines()[-1].startswith("  Try: ")


def test_a_step_behind_a_stuck_lock_holder_is_not_blamed(idle):
    dog, never, lock = idle(stall_after=0.5), threading.Event(), threading.Lock()

    def hold():
        with lock:
            never.wait()

    def want():
        until(lock.locked)
        with lock:
            pass

    with dog.run("r") as run, ThreadPoolExecutor() as pool:
        pool.submit(run.step("holder").call, hold)
        pool.submit(run.step("waiter").call, want)
        incident = dog.wait_for()
        never.set()
    assert [culprit.path[-1] for culprit in incident.culprits] == ["holder"]
    assert incident.chain == ["waiter", "holder"]


def test_a_blocked_loop_is_one_incident_that_names_the_runs_it_freezes(simulate):
    dog = simulate(stall_after=0.5)

    async def victim():
        with dog.run("victim"):
            await asyncio.sleep(0.2)

    async def blocker():
        dog.advance(0.05)
        with dog.run("blocker"), ThreadPoolExecutor() as pool:
            pool.submit(lambda: settle() or dog.advance(3)).result()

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


def alert_for(dog, work, settled):
    """The incident of a step that runs `work(stop)`, once a dump of it passes `settled`."""
    stop = threading.Event()
    with dog.run("r") as run, ThreadPoolExecutor() as pool:
        pool.submit(run.step("s").call, work, stop)
        try:
            until(lambda: settled(dog.engine.dump(run).culprits[0]))
            dog.advance(11, tick=11)
        finally:
            stop.set()
    return dog.opened[0]


def installed(tmp_path, package, source):
    """A module that has been imported from a `site-packages` folder."""
    module = type(sys)(package)
    exec(compile(source, f"{tmp_path}/site-packages/{package}.py", "exec"), vars(module))
    return module


def test_a_polling_loop_sleeps_and_does_not_compute(simulate):
    def poll(stop):
        while not stop.is_set():
            time.sleep(0.02)

    incident = alert_for(simulate(stall_after=10), poll, lambda seen: seen.reason == "sleep")
    assert incident.culprits[0].detail == "sleeps"


def test_a_call_that_wakes_now_and_then_does_not_compute(simulate):
    def poll_in_c(stop):
        naps = map(time.sleep, [0.02] * 10**6)
        any(map(max, map(bool, naps), iter(stop.is_set, None)))

    incident = alert_for(simulate(stall_after=10), poll_in_c, lambda seen: seen.reason == "call")
    assert incident.culprits[0].detail == "is inside a call to builtins.any"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what a thread polls")
def test_a_client_that_is_caught_between_two_polls_still_has_its_peer(simulate, monkeypatch):
    def poll():
        with socket.create_connection(address) as client, selectors.EpollSelector() as selector:
            selector.register(client, selectors.EVENT_READ)
            selector.select()

    read, late = system._system_call, iter([["running"]])
    dog = simulate(stall_after=10)
    with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        pool.submit(dog.run("r").call, poll)
        with server.accept()[0]:
            settle()
            monkeypatch.setattr(system, "_system_call", lambda n: next(late, None) or read(n))
            [culprit] = dog.engine.dump(*dog.engine.runs).culprits
    assert culprit.peer == f"127.0.0.1:{address[1]}"


def test_a_timeout_that_is_set_is_not_advised(simulate):
    wait = lambda stop: stop.wait(600)  # noqa: E731
    incident = alert_for(simulate(stall_after=10), wait, lambda seen: seen.reason == "event")
    assert incident.advice == "find who should set the event"


CLIENT = """
class Client:
    host, limit = "10.0.0.7:9092", None
    def fetch(self, reply):
        while not reply.wait(600):
            pass
"""


def test_an_unknown_library_is_named_and_its_inner_timeout_is_not_taken_for_the_calls(
    simulate, tmp_path
):
    fetch = installed(tmp_path, "acme", CLIENT).Client().fetch
    incident = alert_for(simulate(stall_after=10), fetch, lambda seen: seen.reason == "event")
    assert incident.culprits[0].detail == "waits for an event, inside acme.Client.fetch"
    assert incident.advice.endswith("a timeout among the options of acme")


@pytest.mark.parametrize(
    ("limit", "detail", "advice"),
    [(None, "", "; set Client.limit"), (30, ", with a timeout of 30.0s", "")],
)
def test_a_plugin_can_add_a_library_to_the_table(simulate, tmp_path, limit, detail, advice):
    class Plugin:
        @stallwatch.hookimpl
        def stallwatch_libraries(self):
            paths = {"peer": "self.host", "timeout": ("timeout", "self.limit")}
            return [Library("acme", "the broker", "check it", "set Client.limit", **paths)]

    client = installed(tmp_path, "acme", CLIENT).Client()
    client.limit = limit
    dog = simulate(stall_after=10, plugins=[Plugin()])
    incident = alert_for(dog, client.fetch, lambda seen: seen.reason == "acme")
    [culprit] = incident.culprits
    assert (culprit.blocked_on, culprit.peer) == ("socket", "10.0.0.7:9092")
    assert (
        culprit.detail == f"waits for the broker at {client.host}, inside acme.Client.fetch{detail}"
    )
    assert incident.advice == f"check it{advice}"


def test_an_application_that_is_installed_gets_its_own_line(tmp_path):
    folder = tmp_path / "site-packages"
    (folder / "shop").mkdir(parents=True)
    (folder / "acme.py").write_text("import queue\ndef get():\n    queue.Queue().get()")
    (folder / "shop/stock.py").write_text("import acme\ndef count():\n    acme.get()")
    (folder / "shop/__init__.py").write_text(
        "from stallwatch import Watchdog\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from shop import stock\n"
        "def main():\n"
        "    with Watchdog(stall_after=1, on_stall='abort').run('r') as run:\n"
        "        ThreadPoolExecutor().submit(run.step('s').call, stock.count).result()"
    )
    done = run_program(tmp_path, "import shop; shop.main()", env={"PYTHONPATH": str(folder)})
    [culprit] = done.incidents[0]["culprits"]
    assert culprit["where"] == "shop/stock.py:3"
    assert "inside acme.get" in culprit["detail"]


async def test_a_task_that_blocks_its_loop_in_a_library_gets_the_line_that_awaits_it(
    idle, tmp_path
):
    source = "import threading\nasync def fetch():\n    threading.Event().wait()"
    fetch = installed(tmp_path, "acme", source).fetch

    async def node(run):
        await asyncio.gather(run.step("model").acall(fetch))  # here

    with (
        pytest.raises(StallError) as stopped,
        idle(stall_after=1, on_stall="abort").run("r") as run,
    ):
        await node(run)
    [culprit] = stopped.value.incident.culprits
    assert culprit.where.endswith(f"test_diagnosis.py:{marked_line(node)}")
    assert culprit.blocks_loop


@pytest.mark.parametrize(
    ("start", "advice"),
    [
        ("threading.Thread(target=upload).start()", "daemon=True"),
        ("pool.submit(upload)", "every job of a thread pool"),
    ],
)
def test_a_thread_that_holds_up_the_exit_is_tied_to_the_step_that_left_it(tmp_path, start, advice):
    source = f"""
        import concurrent.futures, stallwatch, threading
        reported, pool = threading.Event(), concurrent.futures.ThreadPoolExecutor()
        def upload():
            reported.wait()
        dog = stallwatch.Watchdog(stall_after=0.5, on_incident=lambda _: reported.set())
        with dog.run("report") as run, run.step("publish"), stallwatch.waiting_for_human():
            {start}
    """
    incident = run_program(tmp_path, source).incidents[0]
    [culprit] = incident["culprits"]
    assert (incident["kind"], culprit["path"][:2]) == ("exit_hang", ["report", "publish"])
    assert culprit["where"] == "app.py:5"
    assert culprit["detail"].endswith("the thread was started at app.py:8") == ("Thread" in start)
    assert advice in incident["advice"]


def test_a_step_that_outlives_its_run_is_named_when_it_holds_up_the_exit(tmp_path):
    source = """
        import stallwatch, threading
        reported, began = threading.Event(), threading.Event()
        dog = stallwatch.Watchdog(stall_after=1, on_incident=lambda _: reported.set())
        with dog.run("report") as run:
            upload = lambda: began.set() or reported.wait()
            threading.Thread(target=run.step("upload").call, args=[upload], name="t").start()
            began.wait()
    """
    assert run_program(tmp_path, source).incidents[0]["culprits"][0]["path"] == [
        "report",
        "upload",
        "t",
    ]


@pytest.mark.parametrize("lap", ["pass", "time.sleep(0.2)"])
def test_a_client_that_is_busy_importing_is_not_said_to_wait_for_its_server(
    simulate, tmp_path, monkeypatch, lap
):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    sys.modules.pop("slow_to_load", None)
    module = f"import sys, time\nwhile not sys.stop.is_set(): {lap}"
    (folder / "slow_to_load.py").write_text(module)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "stop", None, raising=False)
    source = "import sys\ndef chat(stop):\n    sys.stop = stop\n    import slow_to_load"
    chat = installed(tmp_path, "openai", source).chat
    incident = alert_for(simulate(stall_after=10), chat, lambda seen: seen.reason == "import")
    assert incident.culprits[0].detail == "is importing a module, inside openai.chat"


def test_a_wrapper_that_a_library_generates_is_not_the_users_line(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "orm.py").write_text(
        "exec('def commit(done): done.wait()', globals())"
    )
    source = """
        import sys, threading
        sys.path.append("site-packages")
        import orm, stallwatch
        done = threading.Event()
        dog = stallwatch.Watchdog(stall_after=1, on_incident=lambda _: done.set())
        with dog.run("order") as run, run.step("save"):
            orm.commit(done)
    """
    [culprit] = run_program(tmp_path, source).incidents[0]["culprits"]
    assert culprit["where"] == "app.py:8"
    assert "inside orm.commit" in culprit["detail"]


@pytest.mark.parametrize(("first", "where"), [("", "<string>:6"), ("'crewai_cli.run_crew'", None)])
def test_a_command_line_program_is_the_users_unless_a_library_wrote_it(tmp_path, first, where):
    source = f"""{first}
import stallwatch, threading
done = threading.Event()
dog = stallwatch.Watchdog(stall_after=1, on_incident=lambda _: done.set())
with dog.run("crew") as run, run.step("task"):
    done.wait()
"""
    [culprit] = run_program(tmp_path, "", before=["-c", source]).incidents[0]["culprits"]
    assert (culprit["where"], culprit["blocked_on"]) == (where, "event")
